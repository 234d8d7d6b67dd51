"""E2B's Python client, unmodified, on the data plane."""

import asyncio
import io
import os

import e2b
import pytest
from harness import eventually


@pytest.fixture
def box(e2b_env):
    with e2b.Sandbox.create() as box:
        yield box


def test_commands(box):
    with pytest.raises(e2b.CommandExitException) as failure:
        box.commands.run("echo $A $PWD $(whoami); echo no >&2; exit 3", envs={"A": "é"}, cwd="/tmp", user="root")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (3, "é /tmp root\n", "no\n")
    assert box.commands.run("seq 700000").stdout == "".join(f"{n}\n" for n in range(1, 700001))
    for wrong in {"user": "nemo"}, {"cwd": "/nemo"}:
        with pytest.raises(e2b.InvalidArgumentException, match="nemo"):
            box.commands.run("true", **wrong)


def test_a_timeout_ends_the_command(box):
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 600", timeout=0.5)
    eventually(lambda: not box.commands.list(), "the command ends")


def test_a_daemon_outlives_its_command(box):
    pid = box.commands.run("sleep 600 & echo $!").stdout
    box.commands.run(f"kill {pid}")


def test_input_and_kill(box):
    cat = box.commands.run("cat", background=True, stdin=True)
    cat.send_stdin("a")
    box.commands.stream_input(cat.pid, [b"b", "c"])
    cat.close_stdin()
    assert cat.wait().stdout == "abc"

    sleeper = box.commands.run("sleep 600", background=True)
    assert [(p.pid, p.args[-1]) for p in box.commands.list()] == [(sleeper.pid, "sleep 600")]
    assert (sleeper.kill(), sleeper.kill()) == (True, False)
    with pytest.raises(e2b.CommandExitException, match="-1"):
        sleeper.wait()


def test_reconnecting_after_the_exit_returns_the_output(box):
    command = box.commands.run("read line; echo got $line", background=True, stdin=True)
    command.disconnect()
    box.commands.send_stdin(command.pid, "it\n")
    eventually(lambda: not box.commands.list(), "the command ends")
    assert box.commands.connect(command.pid).wait().stdout == "got it\n"
    with pytest.raises(e2b.NotFoundException):
        box.commands.connect(999999)


def test_the_end_of_the_sandbox_is_not_the_commands_failure(box):
    command = box.commands.run("sleep 600", background=True)
    box.kill()
    with pytest.raises(e2b.SandboxNotRunningException):
        command.wait()
    for call in box.files.read, box.files.exists, box.files.remove:
        with pytest.raises(e2b.SandboxNotRunningException):
            call("/etc/passwd")


def test_terminal(box):
    terminal = box.pty.create(e2b.PtySize(rows=24, cols=80))
    terminal.disconnect()
    box.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=100))
    again = box.pty.connect(terminal.pid)
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    screen = []
    again.wait(on_pty=screen.append)
    assert b"30 100" in b"".join(screen)


def test_files(box):
    odd = 'a/b c;"é".txt'
    written = box.files.write_files(
        [{"path": odd, "data": "1"}, {"path": "/etc/new/x", "data": b""}], metadata={"k": "v"}
    )
    assert [w.path for w in written] == ["/home/user/" + odd, "/etc/new/x"]
    info = box.files.get_info(odd)
    assert (info.size, info.owner, info.permissions, info.metadata) == (1, "user", "-rw-r--r--", {"k": "v"})
    assert (box.files.read("/etc/new/x"), box.files.read("/proc/sys/kernel/ostype")) == ("", "Linux\n")

    blob = os.urandom(3 << 20)
    for options in {"gzip": True}, {"use_octet_stream": False}:
        box.files.write("~/blob", io.BytesIO(blob), user="root", **options)
        assert box.files.read("/root/blob", format="bytes") == blob

    assert (box.files.make_dir("a/d"), box.files.make_dir("a/d")) == (True, False)
    box.files.rename(odd, "a/d/f")
    box.commands.run("ln -s d a/link")
    listed = box.files.list("a", depth=2)
    assert [(e.name, e.type.value) for e in listed] == [("d", "dir"), ("f", "file"), ("link", "symlink")]
    assert listed[2].symlink_target == "/home/user/a/d"
    box.files.remove("a")
    with pytest.raises(e2b.FileNotFoundException):
        box.files.read("a/d/f")
    with pytest.raises(e2b.InvalidArgumentException):
        box.files.read("/etc")


def test_watches_by_polling_and_by_stream(box):
    watcher, seen = box.files.watch_dir(".", recursive=True, include_entry=True), []
    box.files.write("d/f", "1")
    eventually(lambda: seen.extend(watcher.get_new_events()) or any(e.name == "d/f" for e in seen), "a change shows")
    assert (seen[0].name, seen[0].entry.type) == ("d", e2b.FileType.DIR)
    watcher.stop()

    async def stream():
        events, same = asyncio.Queue(), await e2b.AsyncSandbox.connect(box.sandbox_id)
        handle = await same.files.watch_dir("d", on_event=events.put_nowait)
        await same.files.remove("d/f")
        event = await events.get()
        await handle.stop()
        return event.name, event.type

    assert asyncio.run(stream()) == ("f", e2b.FilesystemEventType.REMOVE)
