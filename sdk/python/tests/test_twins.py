import inspect

import dsec
import pytest
from dsec._sync import TWINS


def signatures(kind: type) -> dict[str, object]:
    names = [name for name in dir(kind) if not name.startswith("_")]
    if kind in (dsec.Client, dsec.AsyncClient):
        names.append("__init__")
    members = {name: getattr(kind, name) for name in names}
    return {name: inspect.signature(member) if callable(member) else None for name, member in members.items()}


@pytest.mark.parametrize("kind", TWINS)
def test_both_forms_have_the_same_methods(kind):
    assert signatures(TWINS[kind]) == signatures(kind)
