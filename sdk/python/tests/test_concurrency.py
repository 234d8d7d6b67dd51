import asyncio
import os
import pickle
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import dsec
from harness import PATIENCE, eventually


def test_thousands_of_calls_wait_at_once(server, box):
    process = box.start("read; echo done")
    script = f"""
        import asyncio, os, resource, dsec
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        async def main():
            process = dsec.AsyncClient(retry=0).sandbox({box.id!r}).process({process.id!r})
            waiting = asyncio.gather(*(process.wait() for _ in range(2000)))
            while len(os.listdir("/proc/self/fd")) < 2000 and not waiting.done():
                await asyncio.sleep(0.05)
            await process.send("\\n")
            print([result.text for result in await waiting].count("done\\n"))
        asyncio.run(main())
    """
    assert server.run(sys.executable, "-c", textwrap.dedent(script)) == "2000\n"


def test_threads_share_a_client(box):
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda i: int(box.exec(f"echo {i}").text), range(64))) == list(range(64))


def test_clients_work_inside_and_across_event_loops(server, box):
    twin = dsec.AsyncClient(server.url, server.token).sandbox(box.id)

    async def main():
        return box.exec("echo sync").text + (await twin.exec("echo async")).text

    assert [asyncio.run(main()) for _ in range(2)] == ["sync\nasync\n"] * 2


def test_a_handle_can_be_pickled(box):
    assert pickle.loads(pickle.dumps(box)).exec("echo hi").text == "hi\n"


def test_a_fork_disturbs_neither_side(server, box):
    script = f"""
        import os, sys, threading, dsec
        box = dsec.Client(retry=0).get({box.id!r})
        process = box.start("echo ready; read; echo parent")
        output = process.stream()
        next(output)
        box.exec("true")
        if os.fork() == 0:
            print(box.exec("echo child").text, end="")
            sys.exit()
        assert os.wait()[1] == 0
        process.send("\\n")
        print(next(output).data.decode(), end="")
    """
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=os.environ | server.env, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.stdout, done.stderr) == ("child\nparent\n", "")


def test_ctrl_c_ends_a_call_and_its_sandbox(server, client):
    script = """
        import signal, dsec
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with dsec.Client() as client, client.create(job="interrupted") as box:
            box.exec("sleep 1000")
    """
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)], env=os.environ | server.env, stderr=subprocess.PIPE
    ) as child:
        eventually(lambda: any(box.processes() for box in client.list(job="interrupted")), "the command starts")
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=PATIENCE)[1].endswith(b"KeyboardInterrupt\n")
    eventually(lambda: not client.list(job="interrupted"), "the sandbox ends")
