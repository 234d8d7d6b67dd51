"""Finds the server's addresses and the token."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from .errors import InvalidArgument

DEFAULT_ENV_FILE = Path("/var/lib/dsec/client.env")


def read_env_file(path: Path) -> dict[str, str]:
    """Read the NAME=value lines that a server writes in its data folder."""
    values = {}
    for line in path.read_text(encoding="utf-8-sig").splitlines():
        name, _, value = line.strip().removeprefix("export ").partition("=")
        values[name.strip()] = value.strip("\"' ")
    return values


def find_server(url: str | Sequence[str] | None, token: str | None) -> tuple[list[str], str]:
    """Fill in what is missing from the environment, and then from the default server's file."""
    if url is not None and not isinstance(url, str):
        url = ",".join(url)
    url = url or os.environ.get("DSEC_URL", "")
    token = (token or os.environ.get("DSEC_TOKEN", "")).strip()
    if not url or not token:
        try:
            local = read_env_file(DEFAULT_ENV_FILE)
        except OSError as error:
            if not url:
                advice = "set DSEC_URL and DSEC_TOKEN, or run `dsec serve`"
                raise InvalidArgument(f"no server to talk to: {advice} ({error})") from None
            local = {}
        url = url or local.get("DSEC_URL", "")
        # The local server's token goes to no other server.
        if not token and url == local.get("DSEC_URL"):
            token = local.get("DSEC_TOKEN", "")
    if not token.isprintable():
        raise InvalidArgument("the token contains a control character")
    return [_base_url(address) for address in url.replace(",", " ").split() or [url]], token


def _base_url(address: str) -> str:
    url = address if "://" in address else f"http://{address}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    except ValueError:
        pass
    raise InvalidArgument(f"server address {address!r} is not an http or https URL")
