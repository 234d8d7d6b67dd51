import os
from concurrent.futures import ThreadPoolExecutor

import dsec
import pytest
from harness import eventually, free_port


@pytest.fixture
def flaky(server, relay, box):
    """The sandbox, as seen through the relay."""
    with dsec.Client(relay.url, server.token) as client:
        yield client.sandbox(box.id)
    assert relay.breaks_left == 0


def test_a_call_whose_reply_is_lost_runs_once(server, relay, flaky):
    relay.break_next(3, "down", after=0)
    assert flaky.exec("echo x >> f; wc -l < f").text == "1\n"
    relay.break_next(3, "down", after=0)
    with dsec.Client(relay.url, server.token) as client, client.create(job="once"):
        assert len(client.list(job="once")) == 1


def test_a_read_goes_on_from_its_offset(relay, flaky, box):
    data = os.urandom(6 << 20)
    box.write("f", data)
    relay.break_next(3, "down", after=2 << 20)
    assert flaky.read("f") == data


def test_output_goes_on_from_its_offset(relay, flaky):
    process = flaky.start("for i in 1 2 3 4 5 6; do seq 20000; read; done")
    expected, output = "".join(f"{i}\n" for i in range(1, 20001)).encode(), b""
    relay.break_next(2, "down", after=250_000)
    for chunk in process.stream():
        output += chunk.data
        if len(output) % len(expected) == 0:
            process.send("\n")
    assert output == expected * 6


def test_an_upload_and_a_folder_download_start_again(relay, flaky, tmp_path):
    data = os.urandom(3 << 20)
    (tmp_path / "f").write_bytes(data)
    relay.break_next(2, "up", after=1 << 20)
    flaky.upload(tmp_path / "f", "d/f")
    assert relay.breaks_left == 0
    relay.break_next(2, "down", after=1 << 20)
    flaky.download("d", tmp_path / "back")
    assert (tmp_path / "back/f").read_bytes() == data


def test_failover_and_giving_up(server):
    dead = f"http://127.0.0.1:{free_port()}"
    for _ in range(8):
        with dsec.Client([dead, server.url, dead], server.token, retry=0) as client:
            assert client.list() == []
    with dsec.Client(dead, server.token, retry=0.1) as client, pytest.raises(dsec.Unavailable, match=dead):
        client.list()


def test_a_killed_server_is_only_a_slow_call(server, box):
    shell = box.shell()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(
            shell.run, "echo x >> started; until [ -e go ]; do sleep 0.02; done; cat started; (exit 3)"
        )
        eventually(lambda: box.exec("test -e started").ok, "the command starts")
        server.kill()
        releasing = pool.submit(box.write, "go", b"")
        server.start()
        releasing.result()
        assert (running.result().text, running.result().exit_code) == ("x\n", 3)
