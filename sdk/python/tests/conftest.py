import contextlib
import http.server
import threading
from collections.abc import Iterator

import dsec
import pytest
from harness import Relay, Server


class Mirror(http.server.BaseHTTPRequestHandler):
    text = "the mirror"

    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.text.encode())


@pytest.fixture(scope="session")
def mirror_port() -> Iterator[int]:
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield listener.server_port
        listener.shutdown()


@pytest.fixture
def mirror() -> str:
    """What the service "mirror", at http://mirror.test/, answers."""
    return Mirror.text


@pytest.fixture(scope="session")
def running_server(mirror_port: int) -> Iterator[Server]:
    server = Server("--service", f"mirror=mirror.test:80@127.0.0.1:{mirror_port}", "--e2b-network", "mirror")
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


@pytest.fixture
def e2b_env(server: Server, monkeypatch: pytest.MonkeyPatch) -> None:
    """Points E2B's client at the server."""
    for name in "E2B_API_URL", "E2B_SANDBOX_URL", "E2B_API_KEY", "E2B_DOMAIN":
        monkeypatch.setenv(name, server.env[name])
