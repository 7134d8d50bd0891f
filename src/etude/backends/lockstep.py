"""What backends share whose ranks need each other in every forward pass."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from etude.backends.parallel import ParallelBackend, ParallelStep
from etude.core import shards
from etude.core.batch import Batch, num_rows, select
from etude.core.interfaces import Outputs
from etude.core.tree import tree_map


class LockstepStep(ParallelStep):
    def _split(self, minibatch: Batch, batch: Batch) -> Iterator[Batch]:
        """Every pass needs every rank, so one with nothing to do makes one too."""
        for part in self.ctx.micro_batches(minibatch):
            yield part if num_rows(part) else _padding(part, batch)


def _padding(empty: Batch, batch: Batch) -> Batch:
    """Return a row that weighs nothing: a real one, with harmless values for what a step added."""

    def harmless(x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.ndim or len(x):
            return x
        return x.new_full((1, *x.shape[1:]), x.is_floating_point())

    row = tree_map(harmless, empty) | select(batch, slice(1))
    return row | {"weight": torch.zeros_like(row["weight"])}


class LockstepBackend(ParallelBackend):
    """Takes a policy with or without its weights. `load_initial` fills in those that it lacks."""

    def load_initial(self, buckets: Iterable[shards.Bucket]) -> None:
        """Take this rank's part of the policy's weights, for the policy and for its copies."""
        raise NotImplementedError

    def _parts(self, needed: int) -> int:
        return max(self.ranks.gather(needed))

    def score(self, model: str, batch: Batch) -> Outputs:
        inputs = {"obs": batch["obs"], "action": batch["action"]}
        parts = list(self.micro_batches(inputs, scoring=True))
        with torch.no_grad(), self.runtime.autocast():
            scored = self._scored(model, [part if num_rows(part) else self._row for part in parts])
        outputs = [select(x, slice(num_rows(part))) for x, part in zip(scored, parts, strict=True)]
        return {name: torch.cat([part[name] for part in outputs]) for name in outputs[0]}

    def _scored(self, model: str, parts: list[Batch]) -> list[Outputs]:
        return [self.models[model].evaluate(part["obs"], part["action"]) for part in parts]

    def prepare(self, batch: Batch, progress: float) -> Batch:
        self._row = tree_map(
            lambda x: x.to(self.runtime.device),
            select({"obs": batch["obs"], "action": batch["action"]}, slice(1)),
        )
        return super().prepare(batch, progress)
