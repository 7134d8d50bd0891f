"""Hashes the user's own code, so that a resume notices when it has changed."""

import functools
import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

_INSTALLED = (
    Path(__file__).parents[1],
    *map(Path, (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())),
)


def _own_file(module: ModuleType | None) -> Path | None:
    name = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(name, str) or any(Path(name).is_relative_to(root) for root in _INSTALLED):
        return None
    return Path(name) if Path(name).is_file() else None


def _home(part: Any) -> ModuleType | None:
    if isinstance(part, ModuleType):
        return part
    named = part if inspect.isclass(part) or inspect.isfunction(part) else type(part)
    return sys.modules.get(getattr(named, "__module__", ""))


def _hash(text: bytes) -> str:
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()


def code_fingerprints(parts: Iterable[Any]) -> dict[str, str]:
    """Hash the modules that define `parts`, and those of the user's that they import.

    Of a script or a notebook only the parts themselves count, as the budget stands there too.
    """
    found: dict[str, str] = {}
    pending: list[ModuleType | None] = []
    for part in parts:
        part = part.func if isinstance(part, functools.partial) else part
        if part is None:
            continue
        if not (inspect.isclass(part) or inspect.isfunction(part)):
            part = type(getattr(part, "unwrapped", part))
        for piece in inspect.getmro(part) if inspect.isclass(part) else [part]:
            if piece.__module__ != "__main__":
                pending.append(_home(piece))
                continue
            try:
                found[f"the code of {piece.__qualname__}"] = _hash(
                    inspect.getsource(piece).encode()
                )
            except (OSError, TypeError):  # typed at a prompt, so there is no source
                continue
    while pending:
        module = pending.pop()
        if module is None or module.__name__ == "__main__" or not (file := _own_file(module)):
            continue
        if (label := f"the module {module.__name__}") not in found:
            found[label] = _hash(file.read_bytes())
            pending += map(_home, list(vars(module).values()))
    return found
