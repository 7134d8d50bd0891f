"""Finds the files of the user's own modules, without importing them."""

import ast
import contextlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

_LARGEST = 10 * 2**20  # of a file that a package keeps beside its code, such as a robot's model
_INSTALLED = (
    Path(__file__).parents[1],
    *map(Path, (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())),
)


def is_installed(path: Path) -> bool:
    return any(map(path.is_relative_to, _INSTALLED))


def _files_of(name: str, search: list[str]) -> dict[str, Path]:
    loaded = getattr(sys.modules.get(name), "__spec__", None)
    if name == "__main__" or (spec := loaded or PathFinder.find_spec(name, search)) is None:
        return {}
    roots = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    found = {}
    for root in (Path(str(root)).absolute() for root in roots):
        if not is_installed(root):
            # A folder without __init__.py may as well be one of runs or of data.
            for file in root.rglob("*" if spec.origin else "*.py") if root.is_dir() else [root]:
                parts = file.relative_to(root.parent).parts
                hidden = any(part.startswith((".", "__pycache__")) for part in parts)
                if not hidden and file.is_file() and file.stat().st_size <= _LARGEST:
                    found["/".join(parts)] = file
    return found


def _imported_by(file: Path) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield str(node.module)


def own_packages(modules: Iterable[str]) -> Iterator[tuple[str, dict[str, Path]]]:
    """Yield the top-level modules behind `modules`, and whatever they import, even late.

    Each comes with its files, by their paths below an entry of `sys.path`.
    """
    search, pending, seen = [*sys.path, os.getcwd()], list(modules), set()
    while pending:
        if (name := pending.pop().partition(".")[0]) in seen or not name:
            continue
        seen.add(name)
        if found := _files_of(name, search):
            yield name, found
        for file in found.values():
            pending += _imported_by(file) if file.suffix == ".py" else ()
