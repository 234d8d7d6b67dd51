import signal

import dsec
import pytest


def test_exec(box):
    result = box.exec("cat; echo $A $PWD >&2; printf '\\377'; exit 3", stdin=b"in", env={"A": "é"}, cwd="/usr")
    assert (result.exit_code, result.outcome, result.ok, result.truncated) == (3, "exited", False, False)
    assert (result.stdout, result.stderr) == (b"in\xff", "é /usr\n".encode())
    assert result.text == "in\ufffdé /usr\n"
    assert result.duration > 0
    assert box.exec(["id", "-un"], user="nobody").text == "nobody\n"
    assert box.exec("").ok


def test_a_timeout_and_a_flood_are_results(box):
    assert box.exec("sleep 100", timeout=0.1).outcome == "timeout"
    flood = box.exec("head -c 20M /dev/zero")
    assert flood.truncated
    assert len(flood.stdout) + flood.stdout_gap.size == 20 << 20


def test_a_script_of_one_mebibyte_runs(box):
    assert box.exec("#" * ((1 << 20) - 8) + "\necho ok").text == "ok\n"


def test_a_key_runs_a_command_once(box):
    assert [box.exec("echo x >> f; wc -l < f", key="k").text for _ in range(2)] == ["1\n", "1\n"]
    with pytest.raises(dsec.InvalidArgument, match="key"):
        box.exec("true", key="k")


def test_a_shell_keeps_its_state(box):
    with box.shell(env={"A": "1"}) as shell:
        shell.run("cd /usr; B=2")
        assert shell.run("echo $A $B $PWD", timeout=60).text == "1 2 /usr\n"
        assert shell.run("exit 4").exit_code == 4
        assert shell.run("pwd").text == "/usr\n"


def test_a_process_outlives_its_client(server, box):
    with dsec.Client(server.url, server.token) as other:
        started = other.get(box.id).start("tr a-z A-Z; echo bye >&2", tag="upper")
        started.send(b"hello ")
    assert [(p.id, p.tag) for p in box.processes()] == [(started.id, "upper")]
    process = box.process(started.id)
    process.send("world")
    process.close_stdin()
    assert process.wait().stdout == b"HELLO WORLD"
    chunks = sorted(process.stream(stdout_offset=6), key=lambda chunk: chunk.stream)
    assert chunks == [dsec.Chunk(b"bye\n", "stderr", 0), dsec.Chunk(b"WORLD", "stdout", 6)]


def test_output_streams_while_the_process_runs(box):
    process = box.start("echo ready; exec sleep 100")
    assert next(process.stream()).data == b"ready\n"
    process.kill(signal.SIGTERM)
    assert (process.wait().outcome, process.wait().exit_code) == ("signaled", 143)


def test_a_terminal_has_a_size(box):
    process = box.start("stty size; read; stty size", terminal=(80, 24))
    assert next(process.stream()).data.startswith(b"24 80")
    process.resize(100, 30)
    process.send("\n")
    assert process.wait().text.endswith("30 100\r\n")


@pytest.mark.parametrize(
    ("kind", "cause", "call"),
    [
        (dsec.NotFound, "no-such-image", lambda client, box: client.create(image="no-such-image")),
        (dsec.NotFound, "/no/file", lambda client, box: box.read("/no/file")),
        (dsec.NotFound, "/no/local", lambda client, box: box.upload("/no/local", "x")),
        (dsec.NotFound, "nemo", lambda client, box: box.exec("true", user="nemo")),
        (dsec.InvalidArgument, "memory_mb", lambda client, box: client.create(memory_mb=-1)),
        (dsec.InvalidArgument, "must be a list", lambda client, box: client.create(layers="repo")),
        (dsec.InvalidArgument, "timeout", lambda client, box: box.exec("true", timeout=0)),
        (dsec.InvalidArgument, "env", lambda client, box: box.exec("true", env={"A": 1})),
        (dsec.InvalidArgument, "surrogate", lambda client, box: box.exec("echo \ud800")),
        (dsec.InvalidArgument, "large|bytes|MiB", lambda client, box: box.exec("true", stdin=bytes(70 << 20))),
        (TypeError, "memory_mb", lambda client, box: client.create(memory=1)),
    ],
)
def test_an_error_has_its_class_and_names_its_cause(client, box, kind, cause, call):
    with pytest.raises(kind, match=cause):
        call(client, box)


def test_a_bad_token_is_denied(server):
    with dsec.Client(server.url, "dsec_00") as client:
        for call in client.list, lambda: client.sandbox("x").write("f", bytes(8 << 20)):
            with pytest.raises(dsec.PermissionDenied, match="token"):
                call()
