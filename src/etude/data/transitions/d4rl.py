"""HDF5 files whose arrays hold all episodes end to end, as D4RL's do."""

import functools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from etude.core import tree
from etude.core.console import warn
from etude.core.errors import InputError
from etude.data.lerobot.files import digest
from etude.data.transitions import hdf5
from etude.data.transitions.config import TransitionsConfig
from etude.data.transitions.reader import (
    SUCCESS_KEYS,
    Reader,
    Stored,
    column,
    first_of,
    flags,
    require_rows,
    space_of,
)

_BLOCK_VALUES = 2**20


def observations(group: Any, name: str, next_name: str, steps: int, where: str) -> tuple[Any, Any]:
    """Return the trees of arrays before and after each step. The second may be None."""
    found = {
        key: hdf5.layout(group, key) for key in (name, next_name) if key == name or key in group
    }
    for key, layout in found.items():
        for path, node in tree.walk(layout):
            require_rows(len(node), steps, "/".join([key, *path]), where)
            if node.dtype.kind == "O":
                raise InputError(
                    f"{where}: the rows of '{node.name[1:]}' differ in length. Give them one shape."
                )
    shapes = [{path: node.shape for path, node in tree.walk(part)} for part in found.values()]
    if shapes[0] != shapes[-1]:
        raise InputError(
            f"{where}: '{next_name}' differs from '{name}' in its parts or their shapes. "
            "Store both alike."
        )
    return found[name], found.get(next_name)


def observe(
    before: Any, after: Any, start: int, stop: int, part: tree.Path, count: int
) -> np.ndarray:
    """Read `count` observations of the episode that has the rows from `start` to `stop`."""
    values = hdf5.rows(tree.pick(before, part), start, min(start + count, stop))
    if count > stop - start:
        return np.concatenate([values, hdf5.rows(tree.pick(after, part), stop - 1, stop)])
    return values


def _breaks(before: Any, after: Any, steps: int) -> np.ndarray:
    """Return where a step's next observation is not the one that the next row starts from."""
    found = np.zeros(steps, bool)
    for path, node in tree.walk(before):
        block = max(1, _BLOCK_VALUES // max(1, math.prod(node.shape[1:])))
        for start in range(0, steps - 1, block):
            stop = min(start + block, steps - 1)
            reached = hdf5.rows(tree.pick(after, path), start, stop)
            begun = hdf5.rows(node, start + 1, stop + 1)
            # The two may be stored in different precisions.
            same = (
                np.isclose(reached, begun, 1e-6, 0) if node.dtype.kind == "f" else reached == begun
            )
            found[start:stop] |= ~same.reshape(stop - start, -1).all(1)
    return found


def _time_limits(ends: np.ndarray, limit: int) -> np.ndarray:
    """Flag every `limit`-th step since the last end."""
    rows = np.arange(len(ends))
    starts = np.maximum.accumulate(np.where(np.append(False, ends[:-1]), rows, 0))
    return (rows - starts + 1) % limit == 0


class D4rl(Reader):
    def __init__(self, path: Path, config: TransitionsConfig) -> None:
        super().__init__(path, config)
        with hdf5.opened(path) as file:
            self._steps = steps = len(hdf5.array(file, "actions"))
            if not steps:
                raise InputError(f"{path} holds no steps. Record some first.")
            self.find_keys(hdf5.names(file), "rewards", SUCCESS_KEYS)
            before, after = self._observations(file)
            self.observation_space = space_of(before)
            terminals = first_of(("terminals", "terminations", "dones"), self.names)
            timeouts = first_of(("timeouts", "truncations"), self.names)
            self._terminated = self._flags(file, terminals or "terminals")
            ends = self._terminated.copy()
            if after is not None:
                ends |= _breaks(before, after, steps)
            if timeouts:
                ends |= self._flags(file, timeouts)
            elif config.time_limit:
                cut = _time_limits(ends, config.time_limit)
                self._terminated &= ~cut
                ends |= cut
            elif after is None:
                warn(
                    f"{path} has neither 'timeouts' nor 'next_observations', so only 'terminals' "
                    "part its episodes. If a time limit ended some, set data.time_limit."
                )
        ends[-1] = True
        self._bounds = np.append(0, np.flatnonzero(ends) + 1)
        self.numbers = range(len(self._bounds) - 1)

    def _observations(self, file: Any) -> tuple[Any, Any]:
        return observations(file, "observations", "next_observations", self._steps, str(self.path))

    def _flags(self, file: Any, name: str) -> np.ndarray:
        return flags(hdf5.rows(hdf5.array(file, name)), self._steps, name, str(self.path))

    def where(self, number: int) -> str:
        return f"{super().where(number)} (from row {self._bounds[number]})"

    def read(self, numbers: Iterable[int]) -> Iterator[Stored]:
        with hdf5.opened(self.path) as file:
            actions, (before, after) = hdf5.array(file, "actions"), self._observations(file)
            reward = success = None
            if key := self.reward_key:
                reward = column(hdf5.rows(hdf5.array(file, key)), self._steps, key, str(self.path))
            if self.success_key:
                success = self._flags(file, self.success_key)
            for number in numbers:
                start, stop = self._bounds[number : number + 2].tolist()
                yield Stored(
                    action=hdf5.rows(actions, start, stop),
                    reward=None if reward is None else reward[start:stop],
                    success=None if success is None else success[start:stop],
                    terminated=self._terminated[start:stop],
                    truncated=np.zeros(stop - start, bool),
                    closed=after is not None,
                    observe=functools.partial(observe, before, after, start, stop),
                )

    def fingerprint(self) -> str:
        return digest([self.path])
