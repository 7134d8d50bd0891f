"""Hashes the user's own code and objects, so that a resume notices when they have changed."""

import ast
import dis
import functools
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from etude.core.own_files import is_installed
from etude.core.registry import name_of

_SCALARS = (bool, int, float, str, bytes, Path, np.generic, type(None))


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _plain(value: Any, depth: int = 4) -> Any:
    """Return plain data as it is, and of any other object only its name, which is stable."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if depth and isinstance(value, dict):
        return [(_plain(key, 1), _plain(item, depth - 1)) for key, item in value.items()]
    if depth and isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    return name_of(value)


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _captured(function: FunctionType) -> dict[str, Any]:
    """Return the outer variables that a function reads, less those that it keeps records in."""
    steps = [
        step for code in _code_objects(function.__code__) for step in dis.get_instructions(code)
    ]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    values = {name: cell.cell_contents for name, cell in cells if "empty" not in repr(cell)}
    if function.__module__ == "__main__":  # any other module is hashed whole
        read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        values |= {name: function.__globals__[name] for name in read & function.__globals__.keys()}
    written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    collects = any(step.opname == "STORE_SUBSCR" or step.argval == "append" for step in steps)
    return {
        name: values[name]
        for name in sorted(values.keys() - written)
        if not (collects and isinstance(values[name], list | dict))
    }


def _arguments(part: Any) -> Any:
    if isinstance(part, functools.partial):
        return name_of(part.func), _arguments(part.func), _plain((part.args, part.keywords))
    if isinstance(part, FunctionType):
        return _plain((part.__defaults__, part.__kwdefaults__, _captured(part)))
    if inspect.ismethod(part):
        return _arguments(part.__self__)
    if inspect.isclass(part):
        return None
    taken = inspect.signature(type(part).__init__).parameters
    attributes = getattr(part, "__dict__", {})
    own = {k: v for k, v in attributes.items() if k in taken or isinstance(v, _SCALARS)}
    return name_of(type(part)), _plain(own), isinstance(part, gym.Wrapper) and _arguments(part.env)


def arguments_fingerprints(given: dict[str, Any]) -> dict[str, str]:
    """Tell apart objects of one name: by their attributes, bound arguments or captured values."""
    return {f"the arguments of {kind}=": _hash(_arguments(p))[:12] for kind, p in given.items()}


def _own_file(module: ModuleType | None) -> Path | None:
    name = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(name, str) or is_installed(Path(name)):
        return None
    return Path(name) if Path(name).is_file() else None


def _imported_by(module: ModuleType, source: bytes) -> Iterator[ModuleType | None]:
    """Yield what a module imports at its top level. What it imports later may not be loaded."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            yield from (sys.modules.get(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            name = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(name, module.__package__)
            yield sys.modules.get(base)
            yield from (sys.modules.get(f"{base}.{alias.name}") for alias in node.names)


def _behaviour(function: FunctionType) -> list[Any]:
    """Describe a function by its bytecode, as a notebook keeps no source to read."""
    return [
        (code.co_code, code.co_names, [_plain(constant) for constant in code.co_consts])
        for code in _code_objects(function.__code__)
    ]


def code_fingerprints(parts: Iterable[Any]) -> dict[str, str]:
    """Hash the modules that define `parts`, and those of the user's that they import.

    Of a script or a notebook only what the parts refer to counts, as the budget stands there too.
    """
    found: dict[str, Any] = {}
    pending, seen = list(parts), {}
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen[id(part)] = part
        if isinstance(part, ModuleType):
            if part.__name__ != "__main__" and (file := _own_file(part)):
                source = found[f"the module {part.__name__}"] = file.read_bytes().replace(
                    b"\r\n", b"\n"
                )
                pending += _imported_by(part, source) if file.suffix == ".py" else ()
        elif isinstance(part, functools.partial):
            pending += [part.func, *part.args, *part.keywords.values()]
        elif inspect.ismethod(part):
            pending.append(part.__self__)
        elif not isinstance(part, type | FunctionType):
            pending += [type(part), part.env if isinstance(part, gym.Wrapper) else None]
        else:
            pending += [sys.modules.get(part.__module__), *getattr(part, "__bases__", ())]
            if isinstance(part, FunctionType) and (
                part.__module__ == "__main__" or "<" in part.__qualname__
            ):
                captured = _captured(part)
                if not str(part.__module__).startswith("etude."):  # ours changes with every release
                    described = _behaviour(part), _plain((part.__defaults__, captured))
                    found.setdefault(f"the code of {part.__qualname__}", []).append(described)
                pending += captured.values()
            elif part.__module__ == "__main__":
                members = {k: v for k, v in vars(part).items() if k[0] != "_" or callable(v)}
                found[f"the code of {part.__qualname__}"] = _plain(members)
                pending += [getattr(v, "fget", getattr(v, "__func__", v)) for v in members.values()]
    return {label: _hash(value) for label, value in found.items()}
