"""The actor ranks of a run, as one of them sees the others."""

import pickle
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from etude.core import timeline
from etude.core.shards import from_wire, to_wire

# A lost rank is noticed by the driver, so this need only outlast the longest evaluation.
PATIENCE = timedelta(days=1)


class Ranks:
    """Every rank must make the same calls in the same order. With one rank they cost nothing."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank, self.size, self.group = rank, size, group

    @classmethod
    def of(cls, group: Any) -> "Ranks":
        return cls(group.rank(), group.size(), group)

    def alike(self, label: Callable[[int], Any]) -> "Ranks":
        """Return those of all the run's ranks that have this one's label."""
        teams: dict[Any, list[int]] = {}
        for rank in range(self.size):
            teams.setdefault(label(rank), []).append(rank)
        if len(teams) in (1, self.size):
            return self if len(teams) == 1 else Ranks()
        return Ranks.of(dist.new_subgroups_by_enumeration([*teams.values()], PATIENCE)[0])

    def sum(self, values: Tensor) -> Tensor:
        """Add up a tensor over the ranks, in place."""
        if self.size > 1:
            with timeline.span("wait for ranks"):
                dist.all_reduce(values, group=self.group)
        return values

    def follow(self, values: Tensor) -> None:
        """Overwrite a tensor with rank 0's."""
        if self.size > 1:
            dist.broadcast(dense := values.contiguous(), group=self.group, group_src=0)
            values.copy_(dense)

    def exchange(self, outgoing: Sequence[Any]) -> list[Any]:
        """Give item r to rank r, and return what each rank gave to this one. None is not sent."""
        if self.size == 1:
            return list(outgoing)
        packed: dict[int, bytes] = {id(None): b""}
        for rank, item in enumerate(outgoing):
            if rank != self.rank and id(item) not in packed:
                packed[id(item)] = pickle.dumps(to_wire(item), protocol=5)
        parts = [b"" if r == self.rank else packed[id(item)] for r, item in enumerate(outgoing)]
        sent = torch.tensor([len(part) for part in parts])
        with timeline.span("wait for ranks"):
            dist.all_to_all_single(sizes := torch.empty_like(sent), sent, group=self.group)
            data = torch.from_numpy(np.frombuffer(b"".join(parts), np.uint8).copy())
            arrived = data.new_empty(int(sizes.sum()))
            dist.all_to_all_single(arrived, data, sizes.tolist(), sent.tolist(), self.group)
        incoming = [
            from_wire(pickle.loads(part.numpy().data)) if len(part) else None
            for part in arrived.split(sizes.tolist())
        ]
        incoming[self.rank] = outgoing[self.rank]
        return incoming

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value."""
        return self.exchange([value] * self.size)

    def to_first(self, value: Any) -> list[Any]:
        """Return every rank's value on rank 0, and a list of None on the others."""
        return self.exchange([value, *[None] * (self.size - 1)])

    def from_first(self, value: Any) -> Any:
        return self.exchange([value if self.rank == 0 else None] * self.size)[0]
