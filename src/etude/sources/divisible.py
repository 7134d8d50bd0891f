"""A source whose batch several workers can collect, and several ranks can learn from."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from etude.core.batch import Batch
from etude.core.interfaces import Source

Records = dict[str, list[float]]
State = dict[str, Any]


class Divisible(Source):
    """Its batch is a sequence of *units* that must stay whole: environments, or groups.

    A source that is built for some of the units yields exactly their part of the whole batch.
    """

    clock = 0
    """Grows with every batch, alike in all of its parts, and is saved with the state."""

    @abstractmethod
    def records(self) -> Records:
        """Return each metric's values since the last call."""

    @staticmethod
    def summarise(records: Records) -> dict[str, float]:
        return {name: float(np.mean(values)) for name, values in records.items() if values}

    def metrics(self) -> dict[str, float]:
        return self.summarise(self.records())

    @staticmethod
    @abstractmethod
    def steps_in(batch: Batch) -> int: ...

    @staticmethod
    @abstractmethod
    def costs(batch: Batch) -> list[int]:
        """Return what each of a batch's units costs to learn from."""

    @staticmethod
    @abstractmethod
    def cut(batch: Batch, units: range) -> Batch:
        """Return some of a batch's units, counted from its first."""

    @staticmethod
    @abstractmethod
    def join(batches: Sequence[Batch]) -> Batch: ...

    @staticmethod
    @abstractmethod
    def cut_state(state: State, units: range, total: int) -> State: ...

    @staticmethod
    @abstractmethod
    def join_states(states: Sequence[State]) -> State:
        """Return the state of one source over all the units, but for its `steps`."""


def merged(parts: Iterable[Records]) -> Records:
    records: Records = {}
    for part in parts:
        for name, values in part.items():
            records.setdefault(name, []).extend(values)
    return records
