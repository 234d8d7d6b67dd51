"""Use the screen of a guest through the Python SDK."""

import struct
import sys

import dsec

with dsec.Client() as client:
    box = client.get(sys.argv[1])
    shot = box.screenshot()
    assert struct.unpack(">II", shot.png[16:24]) == (shot.width, shot.height)
    box.hover(0, 0)
    box.click(1, 1, count=2)
    box.drag(1, 1, 20, 20)
    box.scroll(1, 1, -2)
    try:
        box.click(1, 1, button="fourth")
        sys.exit("a mouse has no fourth button")
    except dsec.InvalidArgument:
        pass
    box.type("a")
    box.press("enter")
    typed = [entry.data["actions"] for entry in box.trajectory() if entry.kind == "acted"][-2:]
    assert typed == [[{"text": "a"}], [{"keys": "enter"}]], typed
