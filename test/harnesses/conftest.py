"""These tests drive the real Harbor and Inspect. `make test-harnesses` gives them a server."""

import http.server
import os
import threading
from collections.abc import Iterator

import dsec
import pytest


@pytest.fixture(autouse=True)
def client(tmp_path, monkeypatch) -> Iterator[dsec.Client]:
    if not (os.environ.get("DSEC_ISOLATED") and os.environ.get("DSEC_URL")):
        pytest.fail("run this through `make test-harnesses`")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HARBOR_TELEMETRY", "0")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    with dsec.Client() as client:
        yield client
        left = client.list()
        for box in left:
            box.destroy()
    assert not left, "the test left sandboxes behind"


class _Answers(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"42")


@pytest.fixture
def answers() -> Iterator[None]:
    """What the server's service "answers", at http://answers.test, leads to."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 18080), _Answers) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield
        server.shutdown()
