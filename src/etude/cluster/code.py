"""Takes the user's own modules to nodes that don't have them."""

import ast
import atexit
import contextlib
import os
import shutil
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from etude.core.console import warn

_LARGEST = 10 * 2**20  # of a file that a package keeps beside its code, such as a robot's model
_MOST = 100 * 2**20
_INSTALLED = (
    Path(__file__).parents[1],
    *map(Path, (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())),
)


def _files_of(name: str, search: list[str]) -> dict[str, Path]:
    """Return the files of a top-level module or package of the user's, by where they belong."""
    loaded = getattr(sys.modules.get(name), "__spec__", None)
    if name == "__main__" or (spec := loaded or PathFinder.find_spec(name, search)) is None:
        return {}
    roots = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    found = {}
    for root in (Path(str(root)).absolute() for root in roots):
        if not any(map(root.is_relative_to, _INSTALLED)):
            # A folder without __init__.py may as well be one of runs or of data.
            for file in root.rglob("*" if spec.origin else "*.py") if root.is_dir() else [root]:
                parts = file.relative_to(root.parent).parts
                hidden = any(part.startswith((".", "__pycache__")) for part in parts)
                if not hidden and file.is_file() and file.stat().st_size <= _LARGEST:
                    found["/".join(parts)] = file
    return found


def _imported_by(source: bytes) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield str(node.module)


@dataclass(frozen=True)
class Code:
    folder: str
    """The driver's working directory."""
    files: dict[str, tuple[str, bytes]]
    """For each path below an entry of `sys.path`, where the driver has it and what it holds."""

    @classmethod
    def gather(cls, modules: Iterable[str]) -> "Code":
        """Collect `modules`, those that are loaded, and whatever they import, even late."""
        search, files = [*sys.path, os.getcwd()], {}
        pending, seen, size = [*list(sys.modules), *modules], set(), 0
        while pending:
            if (name := pending.pop().partition(".")[0]) in seen or not name:
                continue
            seen.add(name)
            found = _files_of(name, search)
            if (size := size + sum(file.stat().st_size for file in found.values())) > _MOST:
                warn(f"Only the code of '{name}' goes to other nodes, as the rest is too large.")
                found = {path: file for path, file in found.items() if file.suffix == ".py"}
                size = 0
            for path, file in found.items():
                files[path] = str(file), file.read_bytes()
                pending += _imported_by(files[path][1]) if file.suffix == ".py" else ()
        return cls(os.getcwd(), files)

    def install(self) -> None:
        """Work where the driver does, if this node has that folder, and find the same modules."""
        with contextlib.suppress(OSError):
            os.chdir(self.folder)
        try:
            if all(Path(file).read_bytes() == content for file, content in self.files.values()):
                roots = (file.removesuffix(path) for path, (file, _) in self.files.items())
                sys.path[:0] = dict.fromkeys(roots)
                return
        except OSError:
            pass
        folder = tempfile.mkdtemp(prefix="etude-code-", dir=scratch())
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for path, (_, content) in self.files.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_bytes(content)
        sys.path.insert(0, folder)


def scratch() -> str:
    """Return Ray's folder on this node, which goes with the cluster even if a worker is killed."""
    import ray

    return str(ray._private.worker._global_node.get_session_dir_path())
