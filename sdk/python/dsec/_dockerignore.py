"""Reads a .dockerignore file as Docker does."""

import codecs
import posixpath
import re
from pathlib import Path

from .errors import InvalidArgument

_TOKEN = re.compile(r"\*\*/?|\\.|\[\^?(?:\\.|[^\]\\])+\]|.")
_WILDCARDS = {"*": "[^/]*", "?": "[^/]"}


class Ignore:
    """Patterns in order. The last that matches a path, or a folder above it, decides."""

    def __init__(self, file: Path) -> None:
        self._rules: list[tuple[bool, str, re.Pattern[str]]] = []
        data = file.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        for number, line in enumerate(data.decode("utf-16" if wide else "utf-8-sig", "replace").splitlines(), 1):
            if line.startswith("#") or not (line := line.strip()):
                continue
            try:
                self._add(line)
            except (ValueError, re.error) as error:
                raise InvalidArgument(f"{file}: line {number}: {error}") from None

    def _add(self, line: str) -> None:
        if "\0" in line or "\ufffd" in line:
            raise ValueError("not UTF-8 text; save the file as UTF-8")
        if line == "!":
            raise ValueError("an exception needs a pattern")
        pattern = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
        tokens = _TOKEN.findall(pattern)
        regex = "".join(_translate(token, last=i == len(tokens)) for i, token in enumerate(tokens, 1))
        self._rules.append((not line.startswith("!"), pattern, re.compile(regex + "(/.*)?", re.DOTALL)))

    def skips(self, name: str) -> bool:
        return next((skip for skip, _, regex in reversed(self._rules) if regex.fullmatch(name)), False)

    def skips_all_beneath(self, folder: str) -> bool:
        """Say whether a folder is left out, and no exception can bring back anything inside it."""
        for skip, pattern, _ in self._rules:
            fixed = re.split(r"[*?[\\]", pattern)[0]
            if not skip and (fixed.startswith(folder + "/") or (fixed != pattern and f"{folder}/".startswith(fixed))):
                return False
        return self.skips(folder)


def _translate(token: str, last: bool) -> str:
    if token.startswith("**"):
        return ".*" if last else "(.*/)?"
    if token in ("[", "\\"):
        raise ValueError("syntax error in pattern")
    if token.startswith("["):
        return token
    return _WILDCARDS.get(token) or re.escape(token[-1])
