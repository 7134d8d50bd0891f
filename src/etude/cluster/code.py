"""Takes the user's own modules to nodes that don't have them."""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from etude.core.console import warn
from etude.core.own_files import own_packages

_MOST = 100 * 2**20


@dataclass(frozen=True)
class Code:
    folder: str
    """The driver's working directory."""
    files: dict[str, tuple[str, bytes]]
    """For each path below an entry of `sys.path`, where the driver has it and what it holds."""

    @classmethod
    def gather(cls, modules: Iterable[str]) -> "Code":
        """Collect `modules`, those that are loaded, and whatever they import, even late."""
        files, size = dict[str, tuple[str, bytes]](), 0
        for name, found in own_packages([*list(sys.modules), *modules]):
            if (size := size + sum(file.stat().st_size for file in found.values())) > _MOST:
                warn(f"Only the code of '{name}' goes to other nodes, as the rest is too large.")
                found = {path: file for path, file in found.items() if file.suffix == ".py"}
                size = 0
            files |= {path: (str(file), file.read_bytes()) for path, file in found.items()}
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
