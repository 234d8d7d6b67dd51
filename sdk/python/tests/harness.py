"""Runs the real dsec binaries, and a relay that breaks connections to them."""

import contextlib
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import pytest
from dsec._config import read_env_file

REPO = Path(__file__).parents[3]
DEV = Path(os.environ.get("DSEC_DEV", "~/.cache/dsec-dev")).expanduser()
PATIENCE = 90


def need(path: Path) -> Path:
    """Skip the test if a prerequisite is missing, except in CI."""
    if not path.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{path} is missing: run `make test-python`")
    return path


def eventually(condition: Callable[[], object], what: object) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, what() if callable(what) else f"never happened: {what}"
        time.sleep(0.02)


def free_port() -> int:
    """Pick one below the ephemeral range, which no outgoing connection can take while a server is down."""
    for port in range(20000, 30000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no free port")


def inventory() -> set[str]:
    """List the processes, cgroups and mounts that a server could leave behind."""
    found = set(Path("/proc/self/mountinfo").read_text().splitlines())
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if command := (process / "cmdline").read_bytes():
                found.add(f"process {process.name} {command!r}")
    for root in filter(None, os.environ.get("DSEC_TEST_CGROUPS", "").split(":")):
        found.update(f"cgroup {folder}" for folder, _, _ in os.walk(root))
    return found


class Server:
    """A `dsec serve` with the image "base". Its address stays the same across restarts."""

    def __init__(self, *flags: str) -> None:
        if not os.environ.get("DSEC_ISOLATED"):
            pytest.fail("sandboxes outlive their server, so run this through `make test-python`")
        self.binary = need(REPO / "bin/dsec")
        base = need(DEV / "base.tar")
        self.folder = Path(tempfile.mkdtemp(prefix="s"))
        self.folder.chmod(0o755)
        self.data = self.folder / "data"
        self.port = free_port()
        self.flags = ["--data", str(self.data), "--listen", f"127.0.0.1:{self.port}", *flags]
        if Path("/sys/fs/cgroup/cgroup.controllers").exists():
            root = Path(os.environ["DSEC_TEST_CGROUPS"], self.folder.name)
            root.mkdir()
            self.flags += ["--cgroup-root", str(root)]
        self._before = inventory()
        self.start()
        self.cli("image", "import", str(base), "--name", "base")

    def start(self) -> None:
        settings = self.data / "client.env"
        settings.unlink(missing_ok=True)
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen([self.binary, "serve", *self.flags], stdout=log, stderr=log)
        eventually(lambda: settings.exists() or self.process.poll() is not None, "the server starts")
        assert self.process.poll() is None, (self.folder / "log").read_text()
        self.env = read_env_file(settings)
        self.url, self.token = self.env["DSEC_URL"], self.env["DSEC_TOKEN"]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def cli(self, *args: str) -> str:
        return self.run(self.binary, *args)

    def run(self, *command: object, cwd: Path | None = None, **env: str) -> str:
        """Run a program that is pointed at this server and must succeed."""
        done = subprocess.run(
            list(map(str, command)), env=os.environ | self.env | env, cwd=cwd, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def down(self) -> None:
        self.cli("down", "--data", str(self.data))
        self.process.wait(PATIENCE)
        eventually(lambda: inventory() <= self._before, lambda: f"leaked: {inventory() - self._before}")


class Relay:
    """Passes connections on to a port, and breaks the next few once enough bytes have gone by."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.breaks_left = 0
        self._direction, self._after = "down", 0
        threading.Thread(target=self._accept, daemon=True).start()

    def break_next(self, times: int, direction: str, after: int) -> None:
        self.breaks_left, self._direction, self._after = times, direction, after

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        with near, socket.create_connection(("127.0.0.1", self._port)) as far:
            up = threading.Thread(target=self._copy, args=[near, far, "up"], daemon=True)
            up.start()
            self._copy(far, near, "down")
            up.join()

    def _copy(self, source: socket.socket, target: socket.socket, direction: str) -> None:
        passed = 0
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if self.breaks_left and direction == self._direction:
                    passed += len(data)
                    if passed > self._after:
                        self.breaks_left -= 1
                        break
                target.sendall(data)
        for end in source, target:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
