"""The two stored forms of a policy, a model folder and a checkpoint, and how to find them."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from etude.core import store
from etude.core.console import warn
from etude.core.errors import DamagedError, InputError, suggest
from etude.core.ledger import Ledger, holds_rows
from etude.core.tree import leaves

MODEL_FORMAT = 1
CHECKPOINT_FORMAT = 3  # 2 has no ledgers and 1 no shards either; the lowest that fits is written
CARD = "etude.json"
_MANIFEST = "checkpoint.json"


def save_model(path: Path, write_weights: Callable[[Path], Any], card: dict[str, Any]) -> None:
    with store.atomic_folder(path) as folder:
        write_weights(folder)
        store.write_manifest(folder / CARD, MODEL_FORMAT, folder.glob("*.safetensors"), **card)


class Checkpoints:
    """The folder `RUN/checkpoints`, which holds a folder for each saved iteration."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def all(self) -> list[Path]:
        found = self.folder.iterdir() if self.folder.is_dir() else ()
        return sorted(
            (p for p in found if re.fullmatch(r"[0-9]+", p.name)), key=lambda p: int(p.name)
        )

    def path(self, state: dict[str, Any]) -> Path:
        return self.folder / f"{state['position']['iteration']:08d}"

    @contextmanager
    def writing(
        self, state: dict[str, Any], keep: int, earlier: Path | None = None
    ) -> Iterator[tuple[Path, dict[str, str]]]:
        """Save `state`. The block adds its shards to the folder, and any checksums that it has.

        Args:
            earlier: A checkpoint that `state` grew from, whose ledgers need not be written again.
        """
        for leftover in self.folder.glob(".*"):  # from a process that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        with store.atomic_folder(self.path(state)) as folder:
            known: dict[str, str] = {}
            yield folder, known
            version = 2 if any(folder.iterdir()) else 1
            for ledger in (value for value in leaves(state) if isinstance(value, Ledger)):
                version, known = 3, known | ledger.save(folder, earlier and earlier / _MANIFEST)
            store.save_state(folder, state)
            store.write_manifest(folder / _MANIFEST, version, folder.iterdir(), known)
        for old in self.all()[:-keep]:
            store.remove_folder(old)

    def newest(self, ledgers: bool = True) -> tuple[Path, dict[str, Any]] | None:
        """Return the newest whole checkpoint, or nothing if there never was one."""
        paths = self.all()
        for path in reversed(paths):
            try:
                return path, read_checkpoint(path, ledgers)
            except DamagedError as error:
                if path == paths[0]:
                    raise DamagedError(
                        f"{error} No whole checkpoint is left. Restore one from a copy, or start "
                        "again with --fresh."
                    ) from None
                warn(f"{error} Falling back to the checkpoint before it.")
        return None

    def set_aside_after(self, iteration: int) -> None:
        """Take the damaged checkpoints that a resume passed over out of the sequence."""
        for path in self.all():
            if int(path.name) > iteration:
                store.remove_folder(path.with_suffix(".damaged"))
                path.rename(path.with_suffix(".damaged"))


def read_checkpoint(path: Path, ledgers: bool = True) -> dict[str, Any]:
    """Without `ledgers`, those are not verified, and must not be read."""
    store.read_manifest(path / _MANIFEST, CHECKPOINT_FORMAT, lambda f: ledgers or not holds_rows(f))
    return store.load_state(path)


def find_checkpoint(path: Path, ledgers: bool = True) -> tuple[Path, dict[str, Any]] | None:
    """Read a checkpoint, or the newest of a run."""
    if (path / _MANIFEST).exists() or (path / "state.safetensors").exists():
        return path, read_checkpoint(path, ledgers)
    return Checkpoints(path).newest(ledgers)


@dataclass(frozen=True)
class Stored:
    """A policy on disk whose files have been verified."""

    folder: Path
    card: dict[str, Any]
    """Its `recipe`, and whatever else its task needs to rebuild it."""
    trained_weights: dict[str, Tensor] | None = None
    """Given for a checkpoint, which leaves frozen weights out."""


def open_stored(name: str | Path) -> Stored | None:
    """Open a run, a checkpoint or a model folder. Return nothing for what Etude did not write."""
    path = Path(name).expanduser()
    if path.is_file():
        raise InputError(f"{path} is a file. Give the folder of a run, a checkpoint or a model.")
    unfinished = Checkpoints(path).all() and not (path / "summary.json").exists()
    if (path / "model").is_dir() and not (path / "config.json").exists() and not unfinished:
        path /= "model"
    if (path / CARD).exists():
        try:
            card = store.read_manifest(path / CARD, MODEL_FORMAT)
            if not isinstance(card.get("recipe"), dict):
                raise DamagedError(f"{path / CARD} is damaged: it has no recipe.")
        except DamagedError as error:
            raise DamagedError(f"{error} Copy it again, or use a checkpoint of its run.") from None
        return Stored(path, card)
    if found := find_checkpoint(path, ledgers=False):
        return Stored(found[0], found[1]["card"], found[1]["backend"]["models"]["policy"])
    if path.is_dir() and not _is_published(path):
        raise InputError(
            f"{path} holds no model: there is no {CARD}, config.json or checkpoint in it. Give the "
            "folder of a run that has saved one."
        )
    return None


def _is_published(folder: Path) -> bool:
    from etude.policies.embodied.families.base import recognise

    marks = ("config.json", "model_index.json", "vae/config.json")
    return any((folder / mark).exists() for mark in marks) or bool(recognise(folder))


def require_stored(name: str, key: str) -> Stored:
    if (stored := open_stored(name)) is None:
        beside = Path(name).parent.glob("*/") if Path(name).parent.is_dir() else ()
        hint = suggest(name, map(str, beside))
        raise InputError(
            f"{key}={name} is not a run or model of Etude. {hint or 'Check the path.'}"
        )
    return stored
