"""Minari data sets, in HDF5, Arrow or Parquet.

Minari's package decodes the spaces. Its loader is not used: that builds the environment which the
metadata names, follows links to other files, and decodes every image to give a reward.
"""

import functools
import hashlib
import io
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from etude.core import tree
from etude.core.errors import DamagedError, InputError, first_line, require
from etude.data.lerobot.files import FETCH_AGAIN, digest
from etude.data.lerobot.info import parse_object, read_metadata
from etude.data.transitions import hdf5
from etude.data.transitions.config import TransitionsConfig
from etude.data.transitions.fitting import parts_of
from etude.data.transitions.minari_stores import ArrowEpisode, Hdf5Episode
from etude.data.transitions.reader import (
    SUCCESS_KEYS,
    Reader,
    Stored,
    column,
    flags,
    require_rows,
    space_of,
)

METADATA, HDF5_FILE = "metadata.json", "main_data.hdf5"
_FORMATS = ("hdf5", "arrow", "parquet")


def _stated_space(metadata: dict[str, Any], key: str, where: Path) -> spaces.Space | None:
    if metadata.get(key) is None:
        return None
    deserialize = require("minari.serialization", "offline").deserialize_space
    try:
        return deserialize(metadata[key])
    except (
        ValueError,
        TypeError,
        KeyError,
        AssertionError,
        OverflowError,
        RecursionError,
    ) as error:
        raise DamagedError(
            f"{where}: '{key}' describes no space that Minari knows ({first_line(error)}). "
            f"{FETCH_AGAIN}"
        ) from None


def _decoded(frames: np.ndarray, shape: tuple[int, ...], where: str) -> np.ndarray:
    pillow, images = require("PIL.Image", "offline"), np.empty((len(frames), *shape), np.uint8)
    for row, data in enumerate(frames):
        try:
            image = pillow.open(io.BytesIO(bytes(data)), formats=["JPEG"])
            images[row] = np.asarray(image).reshape(shape)
        except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError):
            raise DamagedError(
                f"{where}: observation {row} is not a whole JPEG image of shape {shape}. "
                f"{FETCH_AGAIN}"
            ) from None
    return images


class Minari(Reader):
    """`path` is the folder that holds metadata.json."""

    def __init__(self, path: Path, config: TransitionsConfig) -> None:
        super().__init__(path, config)
        source = path / METADATA
        metadata = parse_object(read_metadata(source), str(source))
        self._format, total = metadata.get("data_format", "hdf5"), metadata.get("total_episodes")
        if self._format not in _FORMATS:
            raise InputError(
                f"{source} has the data_format {self._format!r}, and Etude reads "
                f"{', '.join(_FORMATS)}. Store the data set as one of those."
            )
        if not isinstance(total, int) or total < 1:
            raise InputError(f"{source} counts no episodes in 'total_episodes'. Record some first.")
        self.numbers = range(total)
        self._stated = [metadata.get(key) for key in ("observation_space", "action_space")]
        self.action_space = _stated_space(metadata, "action_space", source)
        if isinstance(self.action_space, spaces.Dict | spaces.Tuple | spaces.Text):
            raise InputError(
                f"{path} has the action space {self.action_space}. Store its actions as one Box, "
                "Discrete, MultiDiscrete or MultiBinary."
            )
        stated = _stated_space(metadata, "observation_space", source)
        with self._opened() as episode:
            first = episode(0)
            self.find_keys(first.names(), "rewards", SUCCESS_KEYS)
            self.observation_space = space_of(first.layout()) if stated is None else stated
        self._parts = parts_of(self.observation_space)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """Yield what opens an episode by its number."""
        if self._format == "hdf5":
            with hdf5.opened(self.path / HDF5_FILE) as file:
                yield functools.partial(Hdf5Episode, file)
        else:
            yield functools.partial(ArrowEpisode, self.path, self._format)

    def read(self, numbers: Iterable[int]) -> Iterator[Stored]:
        with self._opened() as episode:
            for number in numbers:
                yield self._episode(episode(number), self.where(number))

    def _episode(self, stored: Hdf5Episode | ArrowEpisode, where: str) -> Stored:
        steps = len(action := stored.column("actions"))
        shape = None if self.action_space is None else self.action_space.shape

        def read(kind: Any, name: str | None) -> Any:
            if name is None:
                return None
            values = stored.column(name)
            from_reset = name.startswith("infos/") and len(values) == steps + 1
            return kind(values[1:] if from_reset else values, steps, name, where)

        return Stored(
            action=_unflattened(action, shape),
            reward=read(column, self.reward_key),
            success=read(flags, self.success_key),
            terminated=read(flags, "terminations"),
            truncated=read(flags, "truncations"),
            closed=True,
            observe=functools.partial(self._observe, stored, steps, where),
        )

    def _observe(
        self,
        stored: Hdf5Episode | ArrowEpisode,
        steps: int,
        where: str,
        part: tree.Path,
        count: int,
    ) -> np.ndarray:
        values, space = stored.observations(part), self._parts[part]
        require_rows(len(values), steps + 1, tree.spell("observations", part), where)
        values, shape = _unflattened(values[:count], space.shape), space.shape or ()
        # Whether images are JPEG depends on Minari's release, so the data decides.
        packed = values.dtype.kind == "O" or (values.dtype == np.uint8 and values.ndim == 2)
        return _decoded(values, shape, where) if packed and len(shape) > 1 else values

    def fingerprint(self) -> str:
        paths = [self.path / HDF5_FILE]
        if self._format != "hdf5":
            paths = [
                f for n in self.numbers for f in ArrowEpisode(self.path, self._format, n).files
            ]
        content = [self._stated, len(self.numbers), digest(paths)]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _unflattened(values: np.ndarray, shape: tuple[int, ...] | None) -> np.ndarray:
    """Arrow holds each array as one row of numbers."""
    if shape is not None and values.shape[1:] == (math.prod(shape),):
        return values.reshape(len(values), *shape)
    return values
