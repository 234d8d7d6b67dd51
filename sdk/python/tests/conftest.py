import contextlib
from collections.abc import Iterator

import dsec
import pytest
from harness import Relay, Server


@pytest.fixture(scope="session")
def running_server() -> Iterator[Server]:
    server = Server()
    yield server
    server.down()


@pytest.fixture
def server(running_server: Server) -> Iterator[Server]:
    """The shared server. A test must destroy the sandboxes that it makes."""
    yield running_server
    with dsec.Client(running_server.url, running_server.token) as client:
        left = client.list()
        for box in left:
            box.destroy()
    assert not left, "the test left sandboxes behind"


@pytest.fixture
def client(server: Server) -> Iterator[dsec.Client]:
    with dsec.Client(server.url, server.token) as client:
        yield client


@pytest.fixture
def box(client: dsec.Client) -> Iterator[dsec.Sandbox]:
    with client.create(workdir="/tmp") as box:
        yield box


@pytest.fixture
def relay(server: Server) -> Iterator[Relay]:
    with contextlib.closing(Relay(server.port)) as relay:
        yield relay
