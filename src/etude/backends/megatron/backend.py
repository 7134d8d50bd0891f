"""Backend `megatron`: the ranks split a language model's layers, its stages and its experts."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from etude.backends.lockstep import LockstepBackend, LockstepStep
from etude.backends.megatron import cpu
from etude.backends.megatron.optimiser import DistributedAdam
from etude.backends.megatron.settings import Blueprint
from etude.backends.megatron.stage import ONE_PASS, Stage
from etude.core import shards, skeleton
from etude.core.batch import Batch, select
from etude.core.errors import InputError
from etude.core.interfaces import Outputs
from etude.core.ranks import PATIENCE
from etude.core.store import copy_weights


class MegatronStep(LockstepStep):
    optimiser: Any

    def _build_optimiser(self) -> Any:
        self.stage: Stage = self.ctx.models[self.update.trains[0]]
        return DistributedAdam(self.stage, self._parameters(), self.algorithm.config)

    def __call__(self, batch: Batch, rows: Tensor, lr: float) -> bool:
        parts = list(self._split(self._normalised(select(batch, rows)), batch))
        if parts and self.stage.stages.size > 1:
            self._require_one_pass(parts[0])
        self.optimiser.zero_grad()
        terms = self.stage.run(parts, self._outputs, self._weighted)
        norm = self.optimiser.step(self.update.rate(lr, self.optimiser.steps))
        self._results.append((terms, norm))
        return bool(norm.isfinite())

    def _require_one_pass(self, part: Batch) -> None:
        """Try the forward on stand-ins, as one stage's error would leave the next waiting."""
        called: list[Stage] = []

        def evaluate(stage: Stage, obs: Any, action: Tensor) -> Outputs:
            called.append(stage)
            return stage.zeros(action)

        models = self.ctx.models.items()
        stand_ins = {n: SimpleNamespace(evaluate=functools.partial(evaluate, m)) for n, m in models}
        self.update.forward(stand_ins, part)
        if called != [self.stage]:
            raise InputError(ONE_PASS)


class MegatronBackend(LockstepBackend):
    """Its `ranks` have one place in every copy of the model. All of a copy get the same batches.

    The algorithm's modules keep only their shapes, and `models` holds a `Stage` for each.
    """

    step_class = MegatronStep
    models: Mapping[str, Stage]

    def _place(self) -> None:
        config, device = self.config, self.runtime.device
        self._require_plain_updates()
        plans = [Blueprint(name, model.module, config) for name, model in self.declared.items()]
        if device.type not in ("cpu", "cuda"):
            raise InputError(f"Megatron-Core does not run on {device}. Use backend.name=fsdp.")
        self._origins = {plan.name: skeleton.origins(plan.module) for plan in plans}
        parallel_state.destroy_model_parallel()  # of an earlier run in this process
        with cpu.running_on(device):
            parallel_state.initialize_model_parallel(
                config.tensor_parallel,
                config.pipeline_parallel,
                expert_model_parallel_size=config.expert_parallel,
                distributed_timeout_minutes=int(PATIENCE.total_seconds() / 60),
                create_gloo_process_groups=False,
            )
        assert parallel_state.get_data_parallel_rank() == self.ranks.rank
        self.models = {plan.name: Stage(plan, device) for plan in plans}
        self._parked: list[tuple[torch.UntypedStorage, Tensor]] = []

    def _require_plain_updates(self) -> None:
        updates = self.algorithm.updates().values()
        trained = [name for update in updates for name in update.trains]
        modules = [model.module for model in self.declared.values()]
        learning = [id(p) for module in modules for p in module.parameters() if p.requires_grad]
        reasons = {
            "has an averaged model": any(m.role == "averaged" for m in self.declared.values()),
            "has an update with train_mode": any(update.train_mode for update in updates),
            "does not have one update for each trained model": (
                not len(updates) == len(trained) == len(set(trained))
            ),
            "has models that share trained weights": len(learning) > len(set(learning)),
        }
        for reason in (reason for reason, holds in reasons.items() if holds):
            raise InputError(
                f"algorithm.name={self.algorithm.config.name} {reason}, which backend.name="
                "megatron does not allow. Use fsdp."
            )

    def load_initial(self, buckets: Iterable[shards.Bucket]) -> None:
        shapes = {name: p.shape for name, p in self.policy.named_parameters()}
        pieces = itertools.chain.from_iterable(buckets)
        for origin, some in itertools.groupby(pieces, lambda piece: piece[0]):
            if origin in shapes:
                stored = shards.Pieces(shapes[origin], [(at, x.view()) for _, at, x in some])
                for model, origins in self._origins.items():
                    copies = (name for name, source in origins.items() if source == origin)
                    self.models[model].weights.load(dict.fromkeys(copies, stored))

    def _scored(self, model: str, parts: list[Batch]) -> list[Outputs]:
        stage = self.models[model]
        return stage.run(parts, lambda part: stage.evaluate(part["obs"], part["action"]))

    def published(self) -> shards.Named:
        return self.models["policy"].weights.shares(self._policy_weights())

    def _weights(self) -> dict[str, dict[str, Tensor]]:
        shapes = super()._weights()
        return {name: dict(self.models[name].weights.shares(shapes[name])) for name in shapes}

    def _load_weights(self, stored: Mapping[str, Any]) -> None:
        for name, shapes in super()._weights().items():
            # These have no values, so this only checks that all fits.
            copy_weights(shapes, stored.get(name, {}), f"The checkpoint's {name}")
            self.models[name].weights.load({key: stored[name][key] for key in shapes})

    def _move(self, device: torch.device) -> None:
        """Free the memory itself, or fill it again, as Megatron keeps many views into it."""
        if self._parked:
            for storage, values in self._parked:
                storage.resize_(len(values)).copy_(values.untyped_storage())
            self._parked = []
            return
        tensors = [p for stage in self.models.values() for p in stage.network.parameters()]
        for step in self.steps.values():
            assert isinstance(step, MegatronStep)
            tensors += step.optimiser.tensors()
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.nbytes():
                values = torch.empty(storage.nbytes(), dtype=torch.uint8)
                values.untyped_storage().copy_(storage)
                self._parked.append((storage, values))
                storage.resize_(0)
