"""A robot's episodes on disk, a file each. They cost a person's time, so none is ever removed."""

import json
import secrets
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from etude.core import disk, store
from etude.core.errors import DamagedError, InputError, first_line
from etude.core.tree import leaves, tree_map

FOLDER, FORMAT = "robot-episodes", 1


class Spool:
    """An episode is nested dicts of arrays.

    Args:
        kind: Describes what they hold. Episodes of another kind are refused.
    """

    def __init__(self, run: Path, robot: int, kind: str) -> None:
        self.folder, self._kind = run.expanduser() / FOLDER / str(robot), kind

    @property
    def mark(self) -> str:
        """Tells it from the spool of any other run, wherever it is moved."""
        if not (path := self.folder / "mark").exists():
            store.write_text(path, secrets.token_hex(8))
        return path.read_text()

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:09d}.safetensors"

    def __contains__(self, number: int) -> bool:
        return self._path(number).exists()

    def numbers(self) -> list[int]:
        return sorted(int(p.stem) for p in self.folder.glob("*.safetensors") if p.stem.isdecimal())

    def write(self, number: int, episode: dict[str, Any]) -> None:
        arrays = {str(i): np.array(leaf, order="C") for i, leaf in enumerate(leaves(episode))}
        names = iter(arrays)
        layout = json.dumps(tree_map(lambda _: next(names), episode))
        self.folder.mkdir(parents=True, exist_ok=True)
        notes = {"format": str(FORMAT), "kind": self._kind, "layout": layout}
        disk.write_bytes(self._path(number), save(arrays, notes))
        disk.sync(self.folder)

    def read(self, number: int) -> dict[str, Any]:
        path = self._path(number)
        try:
            with safe_open(path, "numpy") as file:
                notes = file.metadata()
                is_newer, kind = int(notes["format"]) > FORMAT, notes["kind"]
                episode = tree_map(file.get_tensor, json.loads(notes["layout"]))
        except (SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
            raise DamagedError(f"{path} is damaged ({first_line(error)}). Move it away.") from None
        if is_newer:
            raise InputError(f"{path} has a later format than {FORMAT}. Upgrade Etude.")
        if kind != self._kind:
            raise InputError(
                f"{path} was recorded with another robot, policy or reward. Undo that, or set the "
                "run aside with --fresh."
            )
        return episode
