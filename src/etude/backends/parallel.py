"""Backend `ddp`: every rank holds the whole models and learns from its own rows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.backends.single import SingleBackend
from etude.backends.step import Step, combine, without_python_values
from etude.core import partition, shards
from etude.core.batch import Batch, Shared, num_rows, select
from etude.core.console import say
from etude.core.graph import Graph, NotCompilable
from etude.core.interfaces import Outputs
from etude.core.store import weights
from etude.core.tree import fill, leaves

_BUCKET = 2**23  # gradient elements that are reduced at once


class ParallelStep(Step):
    """Weights are normalised over all ranks, so their gradients and terms only need adding up."""

    ctx: "ParallelBackend"

    def __call__(self, batch: Batch, rows: Tensor, lr: float) -> bool:
        with self._mode():
            minibatch = self._normalised(select(batch, rows))
            parts = self._compiled(minibatch) if self._compiles() else None
            if parts is None:
                parts = [self._accumulate(part) for part in self._split(minibatch, batch)]
        self._reduce(idle=not parts)
        norm = self.optimiser.step(self.update.rate(lr, self.optimiser.steps))
        self._results.append((parts, norm))
        return bool(norm.isfinite())

    def _split(self, minibatch: Batch, batch: Batch) -> Iterator[Batch]:
        return self.ctx.micro_batches(minibatch)

    def _reduce(self, idle: bool) -> None:
        """Sum the gradients. One that no rank has stays absent, unless all rows were skipped."""
        whole = [p for p in self.optimiser.parameters.values() if not shards.is_sharded(p)]
        for part in partition.greedily([p.numel() for p in whole], _BUCKET):
            parameters = whole[part.start : part.stop]
            flags = [not idle, *(p.grad is not None for p in parameters)]
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            flat = torch.cat([*(grad.flatten() for grad in grads), grads[0].new_tensor(flags)])
            *sums, counts = self.ctx.ranks.sum(flat).split([*map(torch.numel, grads), len(flags)])
            worked, *had = counts.tolist()
            for parameter, grad, total, count in zip(parameters, grads, sums, had, strict=True):
                parameter.grad = grad.copy_(total.view_as(grad)) if count or not worked else None

    def finish_batch(self) -> dict[str, np.ndarray]:
        results, self._results = self._results, []
        mine = [[{k: float(v) for k, v in part.items()} for part in parts] for parts, _ in results]
        for (_, norm), *by_rank in zip(results, *self.ctx.ranks.gather(mine), strict=True):
            parts = [part for parts in by_rank for part in parts] or [{"": 0.0, "loss": 0.0}]
            self._results.append(combine(parts) | {"grad_norm": float(norm)})
        rows, self._results = self._results, []
        names = dict.fromkeys(name for row in rows for name in row)
        return {n: np.array([row.get(n, math.nan) for row in rows], np.float32) for n in names}

    def _compiles(self) -> bool:
        # Batch statistics would count the padding.
        return self.runtime.compile and not self.fell_back and not self.update.train_mode

    def _compiled(self, minibatch: Batch) -> list[Outputs] | None:
        """Run forward and backward as a graph, on micro-batches that are padded to one size."""
        usual = (self.algorithm.rows_per_step() or 0) / self.ctx.ranks.size
        # A rank's share of a shuffled minibatch varies by its square root.
        size = self.micro_batch_size or math.ceil(usual + 2 * usual**0.5) or self.ctx.rows
        given = without_python_values(minibatch | {"meta": None})
        tables = {k: v for k, v in given.items() if isinstance(v, Shared)}
        given = {k: v for k, v in given.items() if k not in tables}
        fixed, count = {"tables": tables, "state": self.algorithm.state}, num_rows(minibatch)
        parts = []
        for start in range(0, count, size):
            rows = torch.arange(start, start + size, device=self.runtime.device)
            part = select(given, rows % count)
            part["weight"][count - start :] = 0
            try:
                if 0 not in self._graphs:
                    self._layout = part
                    moving = leaves(part)
                    self._graphs[0] = Graph(
                        self._gradient, self.models, fixed, moving, [self.algorithm]
                    )
                elif not start:
                    self._graphs[0].bind(fixed)
                if [x.shape for x in leaves(part)] != [x.shape for x in leaves(self._layout)]:
                    raise NotCompilable("the shapes of the batch change")
            except NotCompilable as reason:
                say(f"The update '{self.name}' runs uncompiled, because {reason}.")
                self.fell_back = True
                return None
            values, *grads = self._graphs[0](*(x.contiguous() for x in leaves(part)))
            for name, grad in zip(self._reached, grads, strict=True):
                parameter = self.optimiser.parameters[name]
                grad = grad.contiguous()
                parameter.grad = grad if parameter.grad is None else parameter.grad + grad
            parts.append(dict(zip(self._names, values.tolist(), strict=True)))
        return parts

    def _gradient(self, fixed: dict[str, Any], *moving: Tensor) -> Outputs:
        with self._traced_state(fixed["state"]):
            terms = self._terms(fill(self._layout, moving) | fixed["tables"])
        parameters = self._parameters()
        grads = torch.autograd.grad(terms["loss"], list(parameters.values()), allow_unused=True)
        reached = {n: g for n, g in zip(parameters, grads, strict=True) if g is not None}
        self._reached = list(reached)
        return {"": self._stack(terms)} | reached


class ParallelBackend(SingleBackend):
    """Takes the very optimiser steps that one rank would, on the rows that this one has of each."""

    step_class = ParallelStep
    rows = 0

    def _place(self) -> None:
        super()._place()
        for tensor in weights(self.modules).values():
            self.ranks.follow(tensor)

    def _groups(self, batch: Batch) -> tuple[np.ndarray, range]:
        self.rows = num_rows(batch)
        groups: Sequence[np.ndarray] = self.ranks.gather(batch["group"].cpu().numpy())
        start = sum(map(len, groups[: self.ranks.rank]))
        return np.concatenate(groups), range(start, start + self.rows)

    def learn(self, batch: Batch, *, progress: float, lr: float) -> None:
        super().learn(batch, progress=progress, lr=lr)
        learning = {n for s in self.steps.values() if s.update.train_mode for n in s.update.trains}
        for name in sorted(learning):  # batch statistics come from a rank's own rows
            for buffer in self.models[name].buffers():
                self.ranks.follow(buffer)

    def metrics(self) -> dict[str, float]:
        by_rank = self.ranks.gather(super().metrics())
        names = dict.fromkeys(name for metrics in by_rank for name in metrics)
        return {name: float(np.mean([m[name] for m in by_rank if name in m])) for name in names}
