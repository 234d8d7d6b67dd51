from urllib.request import Request, urlopen


def test_a_port_is_reached_through_the_gateway(client):
    with client.create(workdir="/www") as box:
        box.write("/www/page", b"served")
        box.start("python3 -m http.server --bind 127.0.0.1 8000")
        box.exec("until curl -s localhost:8000; do sleep 0.05; done", timeout=60)
        port = box.endpoint(8000)
        with urlopen(Request(f"{port.url}/page", headers=port.headers)) as reply:
            assert reply.read() == b"served"
        assert "Bearer" not in repr(port)
