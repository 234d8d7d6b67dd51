"""Time a create and a first command through both clients, by turns. Arguments: ROUNDS SDK_FOLDER."""

import collections
import functools
import importlib.metadata
import json
import sys
import time
from collections.abc import Callable

sys.path.append(sys.argv[2])  # for a checkout in which the SDK is not installed

import dsec
import e2b

WARM_UP = 10
client = dsec.Client()
idle = client.create()


def ours(internet: bool) -> Callable[[], object]:
    box = client.create(network=["*:*"] if internet else [])
    assert box.exec("true").ok
    return box.destroy


def theirs(internet: bool) -> Callable[[], object]:
    box = e2b.Sandbox.create(allow_internet_access=internet)
    box.commands.run("true")
    return box.kill


def shell(*flags: str) -> Callable[[], object]:
    assert idle.exec(["/bin/bash", *flags, "-c", "true"]).ok
    return lambda: None


trials = [
    ("dsec, no network", functools.partial(ours, False)),
    ("e2b, no network", functools.partial(theirs, False)),
    ("dsec, internet", functools.partial(ours, True)),
    ("e2b, internet", functools.partial(theirs, True)),
    ("plain", functools.partial(shell)),
    ("login", functools.partial(shell, "-l")),
]
times = collections.defaultdict(list)
for turn in range(-WARM_UP, int(sys.argv[1])):
    for name, trial in trials:
        time.sleep(0.03)  # or the last trial's clean-up would count against this one
        start = time.perf_counter_ns()
        clean_up = trial()
        if turn >= 0:
            times[name].append(time.perf_counter_ns() - start)
        clean_up()
idle.destroy()
json.dump({"nanoseconds": times, "version": importlib.metadata.version("e2b")}, sys.stdout)
