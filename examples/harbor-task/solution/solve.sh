#!/bin/bash
cat >/app/slug.py <<'END'
import re


def slug(title: str) -> str:
    return "-".join(re.findall(r"\w+", title.lower()))
END
