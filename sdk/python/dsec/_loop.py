"""The event loop that runs the calls of every synchronous client in a process.

It has a thread of its own, so those clients work from any thread and from inside another loop.
"""

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import TypeVar

from ._pool import keep_forever

T = TypeVar("T")

_lock = threading.Lock()  # guards _loop
_loop: asyncio.AbstractEventLoop | None = None


def _get_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="dsec", daemon=True).start()
            _loop = loop
        return _loop


async def _wait_for(work: Awaitable[T]) -> T:
    return await work


def run(work: Awaitable[T]) -> T:
    """Wait for work. Ctrl-C, or any exception from a signal handler, cancels it."""
    future = asyncio.run_coroutine_threadsafe(_wait_for(work), _get_loop())
    try:
        return future.result()
    finally:
        future.cancel()


def iterate(items: AsyncIterator[T]) -> Iterator[T]:
    """Yield each item. If this is dropped early, the loop closes items."""

    async def step() -> list[T]:
        async for item in items:
            return [item]
        return []

    while found := run(step()):
        yield found[0]


@atexit.register
def _close_connections() -> None:
    if _loop is not None:
        with contextlib.suppress(Exception):
            _loop.call_soon_threadsafe(_loop.set_exception_handler, lambda *_: None)  # about streams in use
            asyncio.run_coroutine_threadsafe(_loop.shutdown_asyncgens(), _loop).result(timeout=1)


def _after_fork() -> None:
    global _lock, _loop
    keep_forever(_loop)
    _lock, _loop = threading.Lock(), None


os.register_at_fork(after_in_child=_after_fork)
