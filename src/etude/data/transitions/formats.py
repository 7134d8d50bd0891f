"""Finds what `data.path` names, and tells its format."""

import os
from pathlib import Path

from gymnasium import Space

from etude.core.errors import InputError, suggest
from etude.data.lerobot.files import stays_inside
from etude.data.lerobot.info import FACTS, INFO
from etude.data.transitions import hdf5
from etude.data.transitions.base import Transitions
from etude.data.transitions.config import TransitionsConfig
from etude.data.transitions.d4rl import D4rl
from etude.data.transitions.lerobot import LeRobot
from etude.data.transitions.minari import HDF5_FILE, METADATA, Minari
from etude.data.transitions.reader import Reader
from etude.data.transitions.robomimic import Robomimic
from etude.data.transitions.selection import Selection

_KINDS = "a LeRobot folder, a Minari folder or id, or an HDF5 file"


def _sets_in(folder: Path, marker: str) -> list[Path]:
    depth = marker.count("/")
    return sorted(f.parents[depth] for up in range(1, 4) for f in folder.glob("*/" * up + marker))


def _locate(name: str) -> Path:
    if os.path.lexists(path := Path(os.path.expanduser(name))):
        return path
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    if not stays_inside(str(path)) or path.suffix in (".hdf5", ".h5"):
        raise InputError(f"There is no file or folder {path}. Set data.path to {_KINDS}.")
    if os.path.isdir(root / path):
        return root / path
    ids = [found.relative_to(root).as_posix() for found in _sets_in(root, f"data/{METADATA}")]
    raise InputError(
        f"There is no file or folder {path}, and no Minari data set of that id in {root}. Etude "
        "downloads none: fetch it with `minari download ID`, or for LeRobot with `hf download NAME "
        f"--repo-type dataset --local-dir FOLDER`. {suggest(name, ids)}".strip()
    )


def _format(path: Path) -> tuple[type[Reader], Path]:
    if path.name in (HDF5_FILE, METADATA) and (path.parent / METADATA).exists():
        return Minari, path.parent
    if not path.is_dir():
        with hdf5.opened(path) as file:
            keys = list(file)
        if "episode_0" in keys:
            raise InputError(
                f"{path} is part of a Minari data set, without its {METADATA}. Give the whole "
                "folder. One from before Minari 0.5 must be downloaded or written again."
            )
        return Robomimic if "data" in keys and "actions" not in keys else D4rl, path
    if any(os.path.lexists(path / name) for name in (INFO, FACTS)):
        return LeRobot, path
    for folder in (path / "data", path):
        if os.path.lexists(folder / METADATA):
            return Minari, folder
    near = [folder for folder in path.parents[:3] if (folder / INFO).exists()]
    near += [*_sets_in(path, INFO), *_sets_in(path, f"data/{METADATA}")]
    near += sorted(f for end in ("*.hdf5", "*.h5", f"data/{HDF5_FILE}") for f in path.glob(end))
    fix = f"Did you mean {near[0]}?" if near else f"Set data.path to {_KINDS}."
    raise InputError(f"{path} is no data set: it has neither {INFO} nor data/{METADATA}. {fix}")


def open_transitions(
    config: TransitionsConfig, spaces: tuple[Space, Space] | None, sparse: bool = False
) -> Transitions:
    """Open `config.path`. Nothing is downloaded, and nothing that the data names is run.

    Args:
        spaces: The environment's observation and action space, to which the data is held and whose
            structure it takes. Without them, they come from the data.
        sparse: Reward an episode's first success with 1 and all else with 0, and end it there.
            `reward_scale` and `reward_shift` apply afterwards.
    """
    if not config.path:
        raise InputError(f"There is no data to learn from. Set data.path to {_KINDS}.")
    kind, path = _format(_locate(config.path))
    if kind is not LeRobot and (config.cameras or config.image_size):
        raise InputError(
            f"data.cameras and data.image_size are for LeRobot data sets, and {path} is none. "
            "Remove them."
        )
    return Selection(kind(path, config), spaces, sparse)
