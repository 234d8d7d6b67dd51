"""How long a call keeps trying, on a clock of the test's own."""

import asyncio
from types import SimpleNamespace

import dsec
import pytest
from dsec import _transport


def give_up_time(monkeypatch, attempts: list[float]) -> float:
    """Return when a call fails whose attempts last so long, and then no time at all."""
    now = [0.0]

    async def sleep(seconds):
        now[0] += seconds

    async def call_once(method, request):
        now[0] += attempts.pop(0) if attempts else 0
        raise dsec.Unavailable("down")

    monkeypatch.setattr(_transport, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(_transport, "asyncio", SimpleNamespace(sleep=sleep, TimeoutError=asyncio.TimeoutError))
    client = dsec.AsyncClient("http://127.0.0.1:1", "token")
    monkeypatch.setattr(client._transport, "call_once", call_once)
    with pytest.raises(dsec.Unavailable):
        asyncio.run(client.get("x"))
    return now[0]


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [([], 60), ([3600], 3660), ([3600, 0, 0, 1000], 4660), ([5] * 100, 65)],
    ids=["from the start", "after an hour's work", "a second outage", "slow refusals"],
)
def test_an_outage_is_counted_from_its_start(monkeypatch, attempts, expected):
    assert expected <= give_up_time(monkeypatch, attempts) <= expected + 6
