"""Keeps HTTP connections for each event loop and process that uses a client."""

import asyncio
import contextlib
import ctypes
import os
import resource
import socket
import weakref
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp

_MAX_CONNECTIONS = 60_000
# Probes wait while a request is unanswered, so that needs a limit of its own, in milliseconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 25_000}


class Pool:
    """An aiohttp session belongs to one loop, so a pool has one for each."""

    def __init__(self) -> None:
        self._sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[Any, None]]] = {}
        _pools.add(self)

    def __reduce__(self) -> tuple[type["Pool"], tuple[()]]:
        return Pool, ()

    async def session(self) -> aiohttp.ClientSession:
        loop = asyncio.get_running_loop()
        held = self._sessions.get(loop)
        if held is None or held[0].closed:
            for old in list(self._sessions):
                if old.is_closed():
                    self._sessions.pop(old, None)
            holder = _hold_session()
            held = self._sessions[loop] = (await anext(holder), holder)
        return held[0]

    async def close(self) -> None:
        if held := self._sessions.pop(asyncio.get_running_loop(), None):
            await held[1].aclose()

    def abandon(self) -> None:
        keep_forever(self._sessions)
        self._sessions = {}


_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


async def _hold_session() -> AsyncGenerator[aiohttp.ClientSession, None]:
    """A loop closes its generators when it ends or when they are dropped, and so this session."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limit = _MAX_CONNECTIONS if hard == resource.RLIM_INFINITY else min(_MAX_CONNECTIONS, hard * 3 // 4)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=limit, socket_factory=_new_socket),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=5),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["Accept-Encoding"],
        read_bufsize=1 << 19,
    ) as session:
        yield session


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    sock = socket.socket(*address[:3])
    # Each call in flight has a connection, and the usual soft limit is 1,024 descriptors.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != hard and 0 < soft * 3 // 4 < sock.fileno():
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft * 2, hard) if hard > 0 else soft * 2, hard))
    # A command may be silent for hours, so only TCP's probes can tell that its gateway is gone.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


def keep_forever(inherited: object) -> None:
    """Keep a forked child from ever finalizing what it inherited, even as it exits.

    Parent and child share one epoll set, so closing a connection here would deafen the parent to it.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _after_fork() -> None:
    for pool in list(_pools):
        pool.abandon()


os.register_at_fork(after_in_child=_after_fork)
