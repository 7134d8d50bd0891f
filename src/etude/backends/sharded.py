"""Backend `fsdp`: each rank holds some rows of every weight, its gradient and its moments."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

from etude.backends.parallel import ParallelBackend, ParallelStep
from etude.core import shards, skeleton
from etude.core.batch import Batch, num_rows, select
from etude.core.console import say
from etude.core.interfaces import Outputs, Policy
from etude.core.tree import tree_map


class ShardedStep(ParallelStep):
    ctx: "ShardedBackend"

    def _split(self, minibatch: Batch, batch: Batch) -> Iterator[Batch]:
        """Every pass gathers weights from every rank, so one with nothing to do makes one too."""
        for part in self.ctx.micro_batches(minibatch):
            yield part if num_rows(part) else _padding(part, batch)

    def _accumulate(self, part: Batch) -> Outputs:
        terms = self._terms(part)
        (terms["loss"] * self.ctx.ranks.size).backward()  # FSDP takes the mean over ranks
        return {name: value.detach() for name, value in terms.items()}

    def _reduce(self, idle: bool) -> None:
        mine = set(map(id, self.optimiser.parameters.values()))
        for parameter in self.models.parameters():
            if id(parameter) not in mine:
                parameter.grad = None
            elif not shards.is_sharded(parameter) and parameter.grad is not None:
                parameter.grad /= self.ctx.ranks.size
            elif idle and shards.is_sharded(parameter):  # all were skipped; momentum still counts
                parameter.grad = torch.zeros_like(parameter)
        super()._reduce(idle)


def _padding(empty: Batch, batch: Batch) -> Batch:
    """Return a row that weighs nothing: a real one, with harmless values for what a step added."""

    def harmless(x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.ndim or len(x):
            return x
        return x.new_full((1, *x.shape[1:]), x.is_floating_point())

    row = tree_map(harmless, empty) | select(batch, slice(1))
    return row | {"weight": torch.zeros_like(row["weight"])}


def _copied(method: Any, *arguments: Any, **options: Any) -> Any:
    """FSDP hooks the outputs, and a loss that changed a view in place would drop the hook."""
    outputs = method(*arguments, **options)
    return tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, outputs)


class ShardedBackend(ParallelBackend):
    """Takes a policy with or without its weights. `load_initial` fills in those that it lacks."""

    step_class = ShardedStep

    def _place(self) -> None:
        if self.runtime.compile:
            say("The update runs uncompiled, because its weights are sharded.")
            self.runtime = replace(self.runtime, compile=False)
        device, offload = self.runtime.device, self.config.cpu_offload
        self._origins = skeleton.origins(self.modules)
        options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (self.ranks.size,)),
            "reshard_after_forward": True,
            "offload_policy": CPUOffloadPolicy(device.type != "cpu")
            if offload
            else OffloadPolicy(),
            "ignored_params": {p for p in self.modules.parameters() if not p.ndim},
        }
        uses = Counter(id(p) for _, p in self.modules.named_parameters(remove_duplicate=False))
        models = list(dict.fromkeys(self.models.values()))
        for model in models:
            for part in model.shards() if isinstance(model, Policy) else ():
                # Tied weights must be gathered together, so they stay with the whole model.
                if {uses[id(p)] for p in part.parameters()} == {1}:
                    fully_shard(part, **options)
            if not isinstance(model, FSDPModule):
                fully_shard(model, **options)
            for method in ("evaluate", "act", "imitate"):
                if hasattr(model, method):
                    setattr(model, method, functools.partial(_copied, getattr(model, method)))
                    register_fsdp_forward_method(model, method)
        home = torch.device("cpu") if offload else device
        self.modules._apply(lambda x: torch.empty_like(x, device=home) if x.is_meta else x)
        for tensor in (*self.modules.parameters(), *self.modules.buffers()):
            if not shards.is_sharded(tensor):
                tensor.data = tensor.data.to(device)

    def load_initial(self, buckets: Iterable[shards.Bucket]) -> None:
        """Take this rank's rows of the policy's weights, for the policy and for its copies."""
        into = [(name, p) for name, p in self.policy.named_parameters()]
        into += [(o, self.modules.get_parameter(name)) for name, o in self._origins.items()]
        shards.pour(buckets, {id(p): (name, p) for name, p in into}.values())

    def _parts(self, needed: int) -> int:
        return max(self.ranks.gather(needed))

    def score(self, model: str, batch: Batch) -> Outputs:
        inputs = {"obs": batch["obs"], "action": batch["action"]}
        outputs: list[Outputs] = []
        with torch.no_grad(), self.runtime.autocast():
            for part in self.micro_batches(inputs, scoring=True):
                given = part if num_rows(part) else self._row
                scored = self.models[model].evaluate(given["obs"], given["action"])
                outputs.append(select(scored, slice(num_rows(part))))
        return {name: torch.cat([part[name] for part in outputs]) for name in outputs[0]}

    def prepare(self, batch: Batch, progress: float) -> Batch:
        self._row = tree_map(
            lambda x: x.to(self.runtime.device),
            select({"obs": batch["obs"], "action": batch["action"]}, slice(1)),
        )
        return super().prepare(batch, progress)

    def _move(self, device: torch.device) -> None:
        if not self.config.cpu_offload:  # or else the host has them all the time
            super()._move(device)

    def published(self) -> dict[str, Tensor]:
        shared = super().published()
        mine = self._policy_weights()
        return shared | {name: x for name, x in mine.items() if shards.is_sharded(x)}
