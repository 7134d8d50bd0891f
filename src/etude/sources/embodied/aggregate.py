"""A source over a source of labels, which keeps them all and draws batches from them."""

from typing import Any

import numpy as np
import torch

from etude.core import partition, seeds
from etude.core.batch import Batch, concat, num_rows, select
from etude.core.interfaces import Source
from etude.core.ranks import Ranks
from etude.data.buffer import Buffer

_KEPT = ("obs", "action", "mask")


class Aggregate(Source):
    """Every rank keeps every label, and draws its share of `size` examples.

    Args:
        demonstrated: How many recorded frames count as part of the buffer. They stay on disk:
            what is drawn of them is taken from the sample that comes with each batch.
    """

    def __init__(
        self, inner: Source, size: int, demonstrated: int, seed: int, ranks: Ranks
    ) -> None:
        self.inner, self.size, self.demonstrated, self.ranks = inner, size, demonstrated, ranks
        self.buffer, self._key = Buffer(), seeds.key(seed, "aggregate")

    def _everyones(self, batch: Batch, rows: Any = slice(None)) -> Batch:
        return concat(self.ranks.gather(select({key: batch[key] for key in _KEPT}, rows)))

    def collect(self, version: int) -> Batch:
        new = self.inner.collect(version)
        self.steps = self.inner.steps
        self.buffer.add(self._everyones(new, new["mask"][:, 0]))
        mine = np.array(partition.evenly(range(self.size), self.ranks.size)[self.ranks.rank])
        keys = seeds.keys(seeds.key(self._key, version), mine)
        labels, pool = len(self.buffer), Buffer(list(self.buffer.parts))
        if self.demonstrated:
            pool.add(demos := self._everyones(new["demo"]))
            drawn = keys % (labels + self.demonstrated)
            rows = np.where(drawn < labels, drawn, labels + (keys >> 24) % num_rows(demos))
        elif labels:
            rows = keys % labels
        else:  # nobody has intervened yet, so these rows are all masked
            pool.add(new)
            rows = np.zeros_like(keys)
        batch = {key: value for key, value in pool.take(rows).items() if key in _KEPT}
        ids = {"key": torch.from_numpy(keys), "group": torch.from_numpy(mine)}
        return batch | ids | {"weight": torch.ones(len(mine))}

    def metrics(self) -> dict[str, float]:
        return self.inner.metrics() | {"labels": len(self.buffer) + self.demonstrated}

    def state_dict(self) -> dict[str, Any]:
        return {"inner": self.inner.state_dict(), "buffer": self.buffer.parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state["inner"])
        self.steps, self.buffer = self.inner.steps, Buffer(state["buffer"])

    def close(self) -> None:
        self.inner.close()
