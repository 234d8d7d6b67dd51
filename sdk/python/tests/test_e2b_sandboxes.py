"""E2B's Python client, unmodified, on the control plane."""

import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from harness import eventually

pytestmark = pytest.mark.usefixtures("e2b_env")


def test_listing_filters_and_pages_by_age():
    boxes = [e2b.Sandbox.create(metadata={"run": "a b&c=%20", "n": str(n)}) for n in range(3)]
    boxes[0].pause()
    query = e2b.SandboxQuery(metadata={"run": "a b&c=%20"})
    pages = e2b.Sandbox.list(query, limit=2)
    assert [[s.metadata["n"] for s in pages.next_items()] for _ in range(2)] == [["2", "1"], ["0"]]
    assert not pages.has_next
    paused = e2b.Sandbox.list(e2b.SandboxQuery(state=[e2b.SandboxState.PAUSED])).next_items()
    assert [s.sandbox_id for s in paused] == [boxes[0].sandbox_id]
    assert [box.kill() for box in boxes + boxes[:1]] == [True, True, True, False]


def test_a_sandbox_is_one_of_ours(client):
    with e2b.Sandbox.create(metadata={"dsec.job": "j"}, envs={"A": "1"}, cpu_count=1, memory_mb=256) as box:
        assert box.commands.run("echo $A $(whoami) $PWD $(sudo whoami)").stdout == "1 user /home/user root\n"
        [ours] = client.list(job="j")
        assert ours.id == box.sandbox_id
        assert "whoami" in str(ours.trajectory())
        info, [sample] = box.get_info(), box.get_metrics()
        assert (info.template_id, info.cpu_count, info.memory_mb) == ("base", 1, 256)
        assert 0 < sample.mem_used < sample.mem_total == 256 << 20


def test_timeouts_end_or_pause():
    doomed = e2b.Sandbox.create(timeout=600)
    end = doomed.get_info().end_at
    assert doomed.connect(timeout=10).get_info().end_at == end
    doomed.set_timeout(0)
    eventually(lambda: not doomed.is_running(), "it times out")
    with pytest.raises(e2b.SandboxNotRunningException):
        doomed.commands.run("true")

    with e2b.Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as box:
        sleeper = box.commands.run("sleep 600", background=True, timeout=0)
        box.set_timeout(0)
        eventually(lambda: box.get_info().state == e2b.SandboxState.PAUSED, "it pauses")
        assert [p.pid for p in box.commands.list()] == [sleeper.pid]
        assert box.get_info().state == e2b.SandboxState.RUNNING
        sleeper.disconnect()


def test_pause_fork_and_snapshot():
    with e2b.Sandbox.create(memory_mb=200) as box:
        box.files.write("state", "1")
        assert (box.pause(), box.pause(), box.is_running()) == (True, False, False)
        snapshot = box.connect().create_snapshot().snapshot_id
        assert [s.snapshot_id for s in box.list_snapshots().next_items()] == [snapshot]
        for copy in [*box.fork(count=2), e2b.Sandbox.create(snapshot)]:
            with copy:
                assert copy.commands.run("echo -n 2 >> state; cat state; whoami").stdout == "12user\n"
                assert copy.get_info().memory_mb == 200
        assert box.files.read("state") == "1"
    assert [e2b.Sandbox.delete_snapshot(snapshot) for _ in range(2)] == [True, False]


def test_creates_with_one_key_share_a_sandbox():
    with ThreadPoolExecutor() as pool:
        boxes = list(pool.map(lambda _: e2b.Sandbox.create(idempotency_key="once"), range(4)))
    assert len({box.sandbox_id for box in boxes}) == 1
    with boxes[0] as box:
        assert box.commands.run("grep -c ^user: /etc/passwd").stdout == "1\n"


def test_an_image_from_the_metadata_gets_the_account_and_keeps_its_path(client):
    client.build_image(
        "swe:1", dockerfile="FROM base\nRUN useradd -u 1000 other\nENV PATH=/opt/env/bin:$PATH\nWORKDIR /testbed"
    )
    with e2b.Sandbox.create(metadata={"dsec.image": "swe:1"}) as box:
        assert box.commands.run("echo $(id -u) $PWD ${PATH%%:*}").stdout == "1001 /testbed /opt/env/bin\n"
        assert box.commands.run("echo $PATH", envs={"PATH": "/bin:/x"}).stdout == "/bin:/x\n"


def test_network_rules_become_grants(client, mirror):
    fetch = "curl -s --max-time 20 http://mirror.test/"
    with e2b.Sandbox.create(network={"deny_out": [e2b.ALL_TRAFFIC], "allow_out": ["mirror.test"]}) as box:
        assert box.commands.run(fetch).stdout == mirror
        assert box.get_info().network["allow_out"] == ["mirror.test"]
        box.update_network({"allow_internet_access": False})
        with pytest.raises(e2b.CommandExitException):
            box.commands.run(fetch)
        assert client.get(box.sandbox_id).events()


def fetch(url, **headers):
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, headers=headers))
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read()


def test_ports_and_signed_urls_outlive_the_server(server):
    with e2b.Sandbox.create() as public, e2b.Sandbox.create(network={"allow_public_traffic": False}) as private:
        assert fetch(server.url, Host=public.get_host(8000))[0] == 502
        for box in public, private:
            box.files.write("page", "hello")
            box.commands.run("python3 -m http.server 8000", background=True, timeout=0).disconnect()
        link = public.download_url("page", use_signature_expiration=600)
        server.kill()
        server.start()

        page, token = server.url + "/page", {"e2b-traffic-access-token": private.traffic_access_token}
        eventually(lambda: fetch(page, Host=public.get_host(8000)) == (200, b"hello"), "the public port answers")
        eventually(lambda: fetch(page, Host=private.get_host(8000), **token) == (200, b"hello"), "the private one does")
        assert fetch(page, Host=private.get_host(8000))[0] == 403
        assert fetch(page, Host=public.get_host(8000), **token)[0] == 403

        assert fetch(link) == (200, b"hello")
        assert fetch(link.replace("path=page", "path=/etc/shadow"))[0] == 401
        assert fetch(public.download_url("page", use_signature_expiration=-5))[0] == 401
        headers = {"Content-Type": "application/octet-stream"}
        urllib.request.urlopen(urllib.request.Request(private.upload_url("new"), b"up", headers)).close()
        assert (private.files.read("new"), public.files.exists("new")) == ("up", False)


UPGRADING_SERVER = r"""
import socket
listener = socket.create_server(("127.0.0.1", 9000))
print(flush=True)
conn, _ = listener.accept()
host = [line for line in conn.recv(4096).splitlines() if line.startswith(b"Host")][0]
conn.sendall(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
conn.sendall(conn.recv(1) + host)
"""


def test_a_port_that_is_named_in_headers_carries_an_upgrade(server):
    with e2b.Sandbox.create(network={"mask_request_host": "inner:${PORT}"}) as box:
        box.files.write("serve.py", UPGRADING_SERVER)
        command = box.commands.run("python3 serve.py", background=True)
        next(iter(command))
        headers = f"Host: x\r\nE2b-Sandbox-Id: {box.sandbox_id}\r\nE2b-Sandbox-Port: 9000\r\n"
        with socket.create_connection(("127.0.0.1", server.port)) as conn, conn.makefile("rb") as replies:
            conn.sendall(f"GET / HTTP/1.1\r\n{headers}Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n".encode())
            assert b" 101 " in replies.readline()
            while replies.readline().strip():
                pass
            conn.sendall(b"!")
            assert replies.read(17) == b"!Host: inner:9000"
        command.disconnect()


def test_tokens_and_quotas_apply(server):
    server.cli("project", "create", "e2b", "--sandboxes", "1")
    server.cli("project", "share", "base")
    key = server.cli("token", "create", "--project", "e2b", "--role", "runner").split()[0]
    with e2b.Sandbox.create() as ours, e2b.Sandbox.create(api_key=key, validate_api_key=False) as theirs:
        with pytest.raises(e2b.RateLimitException, match="quota"):
            e2b.Sandbox.create(api_key=key, validate_api_key=False, retries=0)
        with pytest.raises(e2b.SandboxNotFoundException):
            e2b.Sandbox.connect(ours.sandbox_id, api_key=key, validate_api_key=False)
        for token in "", theirs._envd_access_token:
            headers = {"E2b-Sandbox-Id": ours.sandbox_id, "X-Access-Token": token}
            assert fetch(server.url + "/files?path=/etc/passwd", **headers)[0] == 401


@pytest.mark.parametrize(
    ("kind", "cause", "arguments"),
    [
        (e2b.AuthenticationException, "token", {"api_key": "e2b_" + "0" * 40}),
        (e2b.SandboxException, "no-such", {"template": "no-such"}),
        (e2b.SandboxException, "lifetime", {"timeout": 10**9}),
        (e2b.SandboxException, "501.*192.0.2.1", {"network": {"deny_out": ["192.0.2.1"]}}),
        (e2b.SandboxException, "501.*volumes", {"volume_mounts": {"/data": "v"}}),
        (e2b.SandboxException, "501.*pause", {"lifecycle": {"on_timeout": {"action": "pause", "mode": "filesystem"}}}),
    ],
)
def test_a_refusal_names_its_cause(kind, cause, arguments):
    with pytest.raises(kind, match=cause):
        e2b.Sandbox.create(**arguments)
