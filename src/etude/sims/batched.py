"""The base of simulators that step all their environments at once, often on an accelerator."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import Simulator, to_numpy


class Batched(Simulator):
    """A slot that is left out of a step moves on all the same, so its last observation is kept.

    The methods that a subclass defines may return arrays or torch tensors, on any device. Images
    stay there.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._live = np.zeros(count, bool)
        self._actions: np.ndarray | None = None
        self._kept: dict[int, dict[str, Any]] = {}

    @abstractmethod
    def begin(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        """As `Simulator.reset`."""

    @abstractmethod
    def advance(self, actions: np.ndarray) -> Sequence[Any]:
        """Step every slot, and return the four columns of `Simulator.step` for them all."""

    @abstractmethod
    def look(self) -> dict[str, Any]:
        """Observe every slot."""

    def reset(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        self.begin(rows, seeds, tasks)
        self._live[rows] = True
        for row in rows.tolist():
            self._kept.pop(row, None)

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Sequence[np.ndarray]:
        self._live[rows] = False
        if len(leaving := np.flatnonzero(self._live)):
            seen = self._now(leaving)
            self._kept.update({row: _row(seen, i) for i, row in enumerate(leaving.tolist())})
        self._live[:] = False
        self._live[rows] = True
        if self._actions is None:
            self._actions = np.zeros((self.count, actions.shape[1]), np.float32)
        self._actions[rows] = actions  # the others repeat their last, which is at least valid
        return [to_numpy(column)[rows] for column in self.advance(self._actions.copy())]

    def _now(self, rows: np.ndarray) -> dict[str, Any]:
        seen, wanted = self.look(), rows.tolist()
        return {
            "images": {name: all_[wanted] for name, all_ in seen["images"].items()},
            "state": to_numpy(seen["state"][wanted]).astype(np.float32),
            "instruction": [seen["instruction"][row] for row in wanted],
        }

    def observe(self, rows: np.ndarray) -> dict[str, Any]:
        seen = self._now(rows)
        for place, row in enumerate(rows.tolist()):
            if row in self._kept:
                _put_row(seen, place, self._kept[row])
        return seen


def _row(seen: dict[str, Any], place: int) -> dict[str, Any]:
    images = {name: images[place] for name, images in seen["images"].items()}
    rest = {"state": seen["state"][place], "instruction": seen["instruction"][place]}
    return {"images": images, **rest}


def _put_row(seen: dict[str, Any], place: int, row: dict[str, Any]) -> None:
    for name, image in row["images"].items():
        seen["images"][name][place] = image
    seen["state"][place], seen["instruction"][place] = row["state"], row["instruction"]
