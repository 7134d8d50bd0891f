"""Backend `fsdp`: each rank holds some rows of every weight, its gradient and its moments."""

import functools
from collections import Counter
from collections.abc import Iterable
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

from etude.backends.lockstep import LockstepBackend, LockstepStep
from etude.core import shards, skeleton
from etude.core.batch import Batch
from etude.core.console import say
from etude.core.interfaces import Outputs, Policy
from etude.core.tree import tree_map


class ShardedStep(LockstepStep):
    ctx: "ShardedBackend"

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


def _copied(method: Any, *arguments: Any, **options: Any) -> Any:
    """FSDP hooks the outputs, and a loss that changed a view in place would drop the hook."""
    outputs = method(*arguments, **options)
    return tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, outputs)


class ShardedBackend(LockstepBackend):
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
        into = [(name, p) for name, p in self.policy.named_parameters()]
        into += [(o, self.modules.get_parameter(name)) for name, o in self._origins.items()]
        shards.pour(buckets, {id(p): (name, p) for name, p in into}.values())

    def _move(self, device: torch.device) -> None:
        if not self.config.cpu_offload:  # or else the host has them all the time
            super()._move(device)

    def published(self) -> shards.Named:
        shared = dict(super().published())
        mine = self._policy_weights()
        return shared | {name: x for name, x in mine.items() if shards.is_sharded(x)}
