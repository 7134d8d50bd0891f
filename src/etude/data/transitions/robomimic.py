"""HDF5 files with a group data/demo_N for each episode, as robomimic's have."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from etude.core import tree
from etude.core.errors import InputError
from etude.data.lerobot.files import digest
from etude.data.transitions import hdf5
from etude.data.transitions.config import TransitionsConfig
from etude.data.transitions.d4rl import observations, observe
from etude.data.transitions.reader import (
    SUCCESS_KEYS,
    Reader,
    Stored,
    column,
    flags,
    space_of,
    tell_apart,
)


class Robomimic(Reader):
    def __init__(self, path: Path, config: TransitionsConfig) -> None:
        super().__init__(path, config)
        with hdf5.opened(path) as file:
            data = hdf5.child(file, "data")
            self.numbers = hdf5.numbered(data, "demo_") if hdf5.is_group(data) else []
            if not self.numbers:
                raise InputError(f"{path} has no episodes: there is no group data/demo_0.")
            lengths = [len(hdf5.array(data, f"demo_{n}/actions")) for n in self.numbers]
            self._limit = config.time_limit or max(lengths)
            first = hdf5.child(data, f"demo_{self.numbers[0]}")
            if "obs" not in first and "states" in first:
                raise InputError(
                    f"{path} holds the simulator's states and no observations. Add them with "
                    "robomimic's dataset_states_to_obs.py."
                )
            self.find_keys(hdf5.names(first), "rewards", SUCCESS_KEYS)
            self.observation_space = space_of(layout := hdf5.layout(first, "obs"))
            self._parts = {part for part, _ in tree.walk(layout)}

    def read(self, numbers: Iterable[int]) -> Iterator[Stored]:
        with hdf5.opened(self.path) as file:
            for number in numbers:
                yield self._episode(hdf5.child(file, f"data/demo_{number}"), self.where(number))

    def _episode(self, group: Any, where: str) -> Stored:
        steps = len(action := hdf5.rows(hdf5.array(group, "actions")))

        def read(kind: Any, name: str | None) -> Any:
            return name and kind(hdf5.rows(hdf5.array(group, name)), steps, name, where)

        before, after = observations(group, "obs", "next_obs", steps, where)
        if {part for part, _ in tree.walk(before)} != self._parts:
            raise InputError(
                f"{where}: 'obs' has other parts than in the first episode. Store all alike, or "
                "leave it out with data.episodes."
            )
        success = read(flags, self.success_key)
        done = read(flags, "dones") if "dones" in group else np.zeros(steps, bool)
        return Stored(
            action,
            read(column, self.reward_key),
            success,
            *tell_apart(done, success, self._limit),
            closed=after is not None,
            observe=functools.partial(observe, before, after, 0, steps),
        )

    def fingerprint(self) -> str:
        return digest([self.path])
