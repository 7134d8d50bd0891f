"""What a replay buffer gets from recorded data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np


@dataclass(frozen=True)
class Episode:
    """T transitions, at least one."""

    obs: Any
    """Arrays [T + 1, ...], structured as `space_tree(observation_space)`, in `network_dtype`."""
    action: np.ndarray
    """[T, ...] in the action space and its type, as the environment took them."""
    reward: np.ndarray
    """[T] float32."""
    terminated: bool
    """Whether the last step ended it for good. A time limit does not."""


class Transitions(ABC):
    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    rows: int
    """An upper bound on the sum of T + 1."""

    @abstractmethod
    def episodes(self) -> Iterator[Episode]:
        """Read one episode after another, always in the same order."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Identify the content, wherever it lies. Large files are only sampled."""
