"""Notices a change in the Python values that a trace has turned into constants."""

from collections.abc import Iterable
from itertools import compress, repeat
from operator import is_not
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import nn

_NOT_USERS = ("builtins", "abc", "torch.", "etude.")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_MUTABLE, _INHERITED = object(), object()


class Constants:
    """Watches the plain attributes of `owners`, and those of their users' classes."""

    def __init__(self, owners: Iterable[object]) -> None:
        found = [(owner, *item) for owner in owners for item in _own_attributes(owner).items()]
        self._owners, self._names = [row[0] for row in found], [row[1] for row in found]
        self._firsts = [_MUTABLE if _can_change(value) else value for *_, value in found]
        self._snapshots = [_frozen_into_a_graph(value) for *_, value in found]

    def changed(self) -> str | None:
        """Name an attribute that has changed. Most cost no Python, as every batch asks."""
        held = map(dict.get, map(vars, self._owners), self._names, repeat(_INHERITED))
        for place in compress(range(len(self._names)), map(is_not, held, self._firsts)):
            owner, name, first = self._owners[place], self._names[place], self._firsts[place]
            now = vars(owner).get(name, getattr(type(owner), name, None))
            if now is not first and _frozen_into_a_graph(now) != self._snapshots[place]:
                return f"{type(owner).__name__}.{name}"
        return None


def _can_change(value: Any) -> bool:
    """Say whether it takes more than its identity to know that a value is still the same."""
    if isinstance(value, BaseModel):
        return not value.model_config.get("frozen")
    if isinstance(value, tuple):
        return any(map(_can_change, value))
    return isinstance(value, dict | list | np.ndarray | np.random.Generator)


def _own_attributes(owner: object) -> dict[str, Any]:
    found = {name: vars(owner)[name] for name in vars(owner).keys() - _MODULE_INTERNALS}
    for base in type(owner).__mro__:
        if base.__module__.startswith(_NOT_USERS):
            break
        found = {name: value for name, value in vars(base).items() if name[0] != "_"} | found
    return found


def _frozen_into_a_graph(value: Any, depth: int = 3) -> Any:
    """Return a snapshot of the Python values in `value`."""
    if type(value) in (int, float, bool, str) or isinstance(value, np.generic | BaseModel):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if depth and isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        snapshots = ((key, _frozen_into_a_graph(item, depth - 1)) for key, item in items)
        return [(key, snapshot) for key, snapshot in snapshots if snapshot is not None]
    return None
