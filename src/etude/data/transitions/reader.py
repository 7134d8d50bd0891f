"""What each format provides, and what formats have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from etude.core import tree
from etude.core.errors import DamagedError, InputError, suggest
from etude.data.transitions.config import TransitionsConfig

SUCCESS_KEYS = ("success", "is_success", "infos/success", "infos/is_success", "infos/goal_achieved")


@dataclass(frozen=True)
class Stored:
    """An episode of N steps as it lies in the data. Its columns are [N]."""

    action: np.ndarray
    reward: np.ndarray | None
    success: np.ndarray | None
    terminated: np.ndarray
    truncated: np.ndarray
    closed: bool
    """Whether the observation after step N is there."""
    observe: Callable[[tree.Path, int], np.ndarray]
    """Reads the first rows of one part of the observations, until the next episode is asked for."""


class Reader(ABC):
    """Holds no file open, except while `read` runs."""

    observation_space: spaces.Space
    action_space: spaces.Space | None = None
    """Only if the data states it."""
    numbers: Sequence[int]
    """Those of the episodes, ascending."""
    names: Collection[str]
    """What `data.reward_key` and `data.success_key` may name."""
    reward_key: str | None
    success_key: str | None

    def __init__(self, path: Path, config: TransitionsConfig) -> None:
        self.path, self.config = path, config

    @abstractmethod
    def read(self, numbers: Iterable[int]) -> Iterator[Stored]: ...

    @abstractmethod
    def fingerprint(self) -> str: ...

    def where(self, number: int) -> str:
        return f"{self.path}, episode {number}"

    def find_keys(self, names: Collection[str], reward: str, successes: Iterable[str]) -> None:
        """Settle on the user's keys, or else on the usual ones that are among `names`."""
        for key in ("reward_key", "success_key"):
            if (name := getattr(self.config, key)) is not None and name not in names:
                hint = suggest(name, names)
                raise InputError(f"data.{key}: {self.path} has no '{name}'. {hint}".strip())
        self.names = names
        self.reward_key = self.config.reward_key or first_of([reward], names)
        self.success_key = self.config.success_key or first_of(successes, names)


def first_of(wanted: Iterable[str], names: Collection[str]) -> str | None:
    return next((name for name in wanted if name in names), None)


def require_rows(found: int, wanted: int, name: str, where: str) -> None:
    if found != wanted:
        raise DamagedError(
            f"{where}: '{name}' has {found} rows, and the actions call for {wanted}. "
            "Write the data again, with a row for each step."
        )


def column(values: np.ndarray, steps: int, name: str, where: str) -> np.ndarray:
    """Return one number for each step, from [N] or [N, 1]."""
    require_rows(len(values), steps, name, where)
    if values.size != steps or values.dtype.kind not in "biuf":
        raise InputError(
            f"{where}: '{name}' is {values.dtype} of shape {values.shape}. "
            "It must hold one number for each step."
        )
    return values.reshape(steps)


def flags(values: np.ndarray, steps: int, name: str, where: str) -> np.ndarray:
    values = column(values, steps, name, where)
    if (missing := np.isnan(values)).any():
        raise InputError(f"{where}: '{name}' is NaN in row {missing.argmax()}. Store 0 or 1.")
    return values > 0


def until(ends: np.ndarray) -> int:
    """Count the steps up to and with the first that is flagged, or all."""
    return int(ends.argmax()) + 1 if ends.any() else len(ends)


def tell_apart(
    done: np.ndarray, success: np.ndarray | None, limit: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `terminated` and `truncated` from one flag for both.

    An end at the time limit is the limit's doing, unless the first success comes just then.
    """
    steps = until(done)
    won = success is not None and success.any() and until(success) == steps
    never = np.zeros_like(done)
    return (done, never) if steps < limit or won else (never, done)


def space_of(layout: Any) -> spaces.Space:
    """Describe a tree of arrays [N, ...] that come without a space."""
    if isinstance(layout, dict):
        return spaces.Dict({key: space_of(part) for key, part in layout.items()})
    if isinstance(layout, tuple):
        return spaces.Tuple(map(space_of, layout))
    shape = layout.shape[1:] or (1,)
    if layout.dtype == np.uint8:
        return spaces.Box(0, 255, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shape, np.float32)
