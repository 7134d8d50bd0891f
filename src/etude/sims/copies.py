"""The base of simulators that hold one scene in each of their environments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import Simulator


class Scene(ABC):
    """One copy of one task. It is used for episode after episode."""

    @abstractmethod
    def reset(self, seed: int) -> None:
        """As in `Simulator.reset`."""

    @abstractmethod
    def step(self, action: np.ndarray) -> tuple[float, bool, bool, float]:
        """Return reward, terminated, truncated and success, without drawing anything."""

    @abstractmethod
    def state(self) -> np.ndarray: ...

    @abstractmethod
    def image(self, camera: str) -> np.ndarray:
        """Draw uint8 [H, W, 3], upright."""

    @abstractmethod
    def instruction(self) -> str: ...

    def advice(self) -> np.ndarray:
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 - not every scene holds anything
        """Release it."""


class Copies(Simulator):
    """Scenes are opened when they are needed, and a few are kept for their task's next turn."""

    spare_scenes = 8

    def __init__(self) -> None:
        self.busy: dict[int, tuple[str, Any]] = {}
        self._spare: list[tuple[str, Any]] = []

    @abstractmethod
    def open(self, task: str) -> Scene: ...

    def scenes(self, rows: np.ndarray) -> list[Any]:
        return [self.busy[row][1] for row in rows.tolist()]

    def reset(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        self._spare += [self.busy.pop(row) for row in rows.tolist() if row in self.busy]
        for row, seed, number in zip(rows.tolist(), seeds.tolist(), tasks.tolist()):
            task = self.facts.tasks[number]
            fitting = [place for place, spare in enumerate(self._spare) if spare[0] == task]
            self.busy[row] = self._spare.pop(fitting[-1]) if fitting else (task, self.open(task))
            self.busy[row][1].reset(seed)
        while len(self._spare) > self.spare_scenes:
            self._spare.pop(0)[1].close()

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Sequence[np.ndarray]:
        results = [scene.step(action) for scene, action in zip(self.scenes(rows), actions)]
        return [np.array(column) for column in zip(*results)]

    def observe(self, rows: np.ndarray) -> dict[str, Any]:
        scenes, cameras = self.scenes(rows), self.facts.body["cameras"]
        return {
            "images": {name: np.array([s.image(name) for s in scenes]) for name in cameras},
            "state": np.array([scene.state() for scene in scenes], np.float32),
            "instruction": [scene.instruction() for scene in scenes],
        }

    def advise(self, rows: np.ndarray) -> np.ndarray:
        return np.array([scene.advice() for scene in self.scenes(rows)], np.float32)

    def close(self) -> None:
        held, self.busy, self._spare = [*self.busy.values(), *self._spare], {}, []
        for _, scene in held:
            scene.close()
