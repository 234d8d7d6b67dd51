"""The display, keyboard and mouse of a full VM."""

import base64
from dataclasses import dataclass, field
from typing import Any

from ._wire import Message, key_or
from .errors import InvalidArgument

_MOST_CLICKS = 10


@dataclass(frozen=True)
class Screenshot:
    """A PNG of a display, and its size in pixels."""

    png: bytes = field(repr=False)
    width: int
    height: int


class Screen:
    """The calls of the "vm" backend that need no agent. The same key performs an action once."""

    async def _call(self, method: str, **fields: Any) -> Message:
        raise NotImplementedError

    async def _act(self, key: str | None, *actions: Message) -> None:
        await self._call("SandboxService/Act", actions=list(actions), key=key_or(key))

    async def screenshot(self) -> Screenshot:
        """Return what the display shows."""
        reply = await self._call("SandboxService/Screenshot")
        return Screenshot(base64.b64decode(reply["png"]), reply["width"], reply["height"])

    async def type(self, text: str, *, key: str | None = None) -> None:
        """Type text as on a US keyboard."""
        await self._act(key, {"text": text})

    async def press(self, keys: str, *, key: str | None = None) -> None:
        """Press keys together, as in "ctrl+alt+f2"."""
        await self._act(key, {"keys": keys})

    async def hover(self, x: int, y: int, *, key: str | None = None) -> None:
        """Move the mouse to a pixel, counted from the top left corner."""
        await self._act(key, _at(x, y))

    async def click(self, x: int, y: int, *, button: str = "left", count: int = 1, key: str | None = None) -> None:
        """Click "left", "middle" or "right" at a pixel. A count of 2 is a double click."""
        if not 1 <= count <= _MOST_CLICKS:
            raise InvalidArgument(f"count must be from 1 to {_MOST_CLICKS}, not {count}")
        await self._act(key, _at(x, y), *[{"press": button, "release": button}] * count)

    async def drag(self, x: int, y: int, to_x: int, to_y: int, *, key: str | None = None) -> None:
        """Move the mouse from one pixel to another with its left button down."""
        await self._act(key, {**_at(x, y), "press": "left"}, {**_at(to_x, to_y), "release": "left"})

    async def scroll(self, x: int, y: int, notches: int, *, key: str | None = None) -> None:
        """Turn the wheel at a pixel: downwards, or upwards if notches is negative."""
        await self._act(key, {**_at(x, y), "scroll": notches})


def _at(x: int, y: int) -> Message:
    return {"move_to": {"x": x, "y": y}}
