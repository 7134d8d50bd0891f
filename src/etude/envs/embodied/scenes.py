"""Copies of a simulator in numbered slots, of which any may start, step or wait.

Nothing resets by itself, and nothing is drawn until it is asked for. So the members of a group can
start alike, an episode can end inside a chunk, and only the frames that a policy sees are rendered.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from etude.core.embodiment import Embodiment, Observation
from etude.envs.base import Benchmark

Report = dict[str, Any]
"""Arrays with a row for each slot that was asked about."""
Stepped = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class World:
    """What a process knows of an environment, whether or not it has it."""

    id: str
    embodiment: Embodiment
    tasks: list[str]
    has_expert: bool
    benchmark: Benchmark | None
    has_reward: bool = True
    """A video model has none, and needs a `reward.name`."""


class Slots(Protocol):
    """`Scenes`, here or in other processes."""

    def begin(self, method: str, rows: np.ndarray, *columns: np.ndarray) -> Callable[[], Any]:
        """Call a method for some slots, in ascending order. Return what waits for its result."""

    def close(self) -> None: ...


class Scenes(ABC):
    """An adapter fills in the attributes, and the methods up to `draw`."""

    embodiment: Embodiment
    tasks: list[str]
    limit: int
    """The steps after which an episode is truncated."""
    has_expert = False
    benchmark: Benchmark | None = None
    rise: Any = None
    grip: Any = None
    """What the conformance checks try, as in `etude.sims.base.Facts`."""
    gives_tensors = False
    """Whether images may stay on the simulator's device, as torch tensors."""
    advises = False
    """Whether each report holds the expert's next action, as `advice`."""

    def __init__(self, count: int) -> None:
        self._steps = np.zeros(count, np.int64)

    @abstractmethod
    def reset(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        """Start episodes. The same seed and task must give the same one, in any slot."""

    def foresee(self, rows: np.ndarray, chunks: np.ndarray) -> None:  # noqa: B027
        """Learn of the [N, H, D] actions that `step` is about to be given, one by one."""

    @abstractmethod
    def step(self, rows: np.ndarray, actions: np.ndarray) -> Stepped:
        """Return reward, terminated, truncated and success, which is NaN if the task has none."""

    @abstractmethod
    def observe(self, rows: np.ndarray) -> Observation: ...

    def advise(self, rows: np.ndarray) -> np.ndarray:
        """Return what the scripted expert would do next."""
        raise NotImplementedError

    @abstractmethod
    def draw(self, rows: np.ndarray) -> np.ndarray:
        """Return uint8 [N, H, W, 3] pictures for people to look at."""

    def close(self) -> None:  # noqa: B027 - not every simulator holds anything
        """Release the simulator."""

    def _report(self, rows: np.ndarray) -> Report:
        advice = {"advice": self.embodiment.clip(self.advise(rows))} if self.advises else {}
        return {"obs": self.observe(rows)} | advice

    def start(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> Report:
        self._steps[rows] = 0
        self.reset(rows, seeds, tasks)
        return self._report(rows)

    def run(self, rows: np.ndarray, chunks: np.ndarray) -> Report:
        """Execute [N, H, D] actions open loop. `mask` is false after an episode's end."""
        rewards, mask = np.zeros(chunks.shape[:2], np.float32), np.zeros(chunks.shape[:2], bool)
        terminated, truncated = np.zeros((2, len(rows)), bool)
        success, going = np.full(len(rows), np.nan, np.float32), np.arange(len(rows))
        self.foresee(rows, chunks)
        for time in range(chunks.shape[1]):
            slots = rows[going]
            rewards[going, time], terminated[going], cut, won = self.step(
                slots, chunks[going, time]
            )
            self._steps[slots] += 1
            mask[going, time], success[going] = True, np.fmax(success[going], won)
            truncated[going] = cut | (self._steps[slots] >= self.limit)
            if not len(going := going[~(terminated | truncated)[going]]):
                break
        flags = {"terminated": terminated, "truncated": truncated & ~terminated, "success": success}
        return self._report(rows) | flags | {"rewards": rewards, "mask": mask}
