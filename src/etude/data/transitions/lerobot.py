"""LeRobot data sets, whose frames hold an observation, the action taken there, and its outcome."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces

from etude.core import tree
from etude.core.embodiment import renamed
from etude.core.errors import InputError
from etude.data.images import resized
from etude.data.lerobot import Dataset
from etude.data.lerobot.info import ACTION, STATE
from etude.data.transitions.config import TransitionsConfig
from etude.data.transitions.reader import Reader, Stored, column, flags, tell_apart, until

DONE, TRUNCATED = "next.done", "next.truncated"
_DECODED_BYTES = 64 * 2**20  # at once, before they are scaled down


class LeRobot(Reader):
    def __init__(self, path: Path, config: TransitionsConfig) -> None:
        super().__init__(path, config)
        self._dataset = dataset = Dataset(path)
        self.numbers, body = list(dataset.lengths), dataset.embodiment
        self.find_keys(dataset.columns, "next.reward", ["next.success"])
        self._cameras = renamed({n: n for n in body.cameras}, config.cameras, "data.cameras")
        cameras: dict[str, spaces.Space] = {
            name: spaces.Box(0, 255, (*(config.image_size or body.cameras[old]), 3), np.uint8)
            for name, old in self._cameras.items()
        }
        state = spaces.Box(-np.inf, np.inf, (body.state_size,), np.float32)
        if cameras:
            parts: dict[str, spaces.Space] = {"state": state} if body.state_size else {}
            self.observation_space = spaces.Dict(parts | {"images": spaces.Dict(cameras)})
        elif body.state_size:
            self.observation_space = state
        else:
            raise InputError(f"{path} gives neither a camera nor '{STATE}' to learn from.")
        if body.action_low is not None and body.action_high is not None:
            self.action_space = spaces.Box(
                *np.array([body.action_low, body.action_high], np.float32)
            )

    def _flags(self, number: int, name: str) -> np.ndarray:
        frames = self._dataset.lengths[number]
        if name not in self._dataset.columns:
            return np.zeros(frames, bool)
        return flags(self._dataset.table(number, [name])[name], frames, name, self.where(number))

    @functools.cached_property
    def _limit(self) -> int:
        return self.config.time_limit or max(until(self._flags(n, DONE)) for n in self.numbers)

    def read(self, numbers: Iterable[int]) -> Iterator[Stored]:
        return map(self._episode, numbers)

    def _episode(self, number: int) -> Stored:
        action = self._dataset.table(number, [ACTION])[ACTION]
        reward = success = None
        if key := self.success_key:
            success = self._flags(number, key)
            if not key.startswith("next."):  # the step before a frame brought about what it shows
                success = np.append(success[1:], False)
        if (key := self.reward_key) and key == self.success_key and not key.startswith("next."):
            reward = success
        elif key:
            values = self._dataset.table(number, [key])[key]
            reward = column(values, len(action), key, self.where(number))
        done = self._flags(number, DONE)
        if TRUNCATED in self._dataset.columns:
            truncated = self._flags(number, TRUNCATED)
            terminated = done & ~truncated
        else:
            terminated, truncated = tell_apart(done, success, self._limit)
        observe = functools.partial(self._observe, number)
        # A closing frame is one after the flagged step, so it needs no case of its own.
        return Stored(action, reward, success, terminated, truncated, False, observe)

    def _observe(self, number: int, part: tree.Path, count: int) -> np.ndarray:
        if part[:1] != ("images",):
            return self._dataset.table(number, [STATE])[STATE][:count]
        camera, size = self._cameras[part[1]], self.config.image_size
        height, width = self._dataset.embodiment.cameras[camera]
        frames = np.empty((count, *(size or (height, width)), 3), np.uint8)
        block = max(1, _DECODED_BYTES // (3 * height * width))
        for start in range(0, count, block):
            read = self._dataset.images(number, start, min(start + block, count), [camera])[camera]
            frames[start : start + block] = resized(torch.from_numpy(read), size).numpy()
        return frames

    def fingerprint(self) -> str:
        return self._dataset.fingerprint()
