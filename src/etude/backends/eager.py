"""The backend of an algorithm that takes its own optimiser steps."""

import functools
from collections import Counter
from typing import Any

import torch
from torch.optim import Optimizer

from etude.backends.average import Average
from etude.backends.single import SingleBackend
from etude.backends.step import Step
from etude.core import timeline
from etude.core.batch import Batch, to_device
from etude.core.errors import InputError, NonFiniteError
from etude.core.interfaces import EagerAlgorithm, Model
from etude.core.tree import tree_map


class EagerBackend(SingleBackend):
    algorithm: EagerAlgorithm

    def _build_steps(self) -> dict[str, Step]:
        self.optimizers = self.algorithm.optimizers(self.models)
        self._followed = Counter[str]()
        for name, model in self.declared.items():
            if model.role == "averaged":
                follow = functools.partial(
                    self._follow, name, Average(model, self.models[model.follows])
                )
                for optimiser in self._trainers_of(name, model):
                    optimiser.register_step_post_hook(follow)
        return {}

    def _trainers_of(self, name: str, model: Model) -> list[Optimizer]:
        followed = set(self.models[model.follows].parameters())
        found = [
            optimiser
            for optimiser in self.optimizers.values()
            if any(p in followed for group in optimiser.param_groups for p in group["params"])
        ]
        if not found:
            raise InputError(
                f"The model '{name}' follows '{model.follows}', which no optimiser trains. Return "
                "one from optimizers()."
            )
        return found

    def _follow(self, name: str, average: Average, *_: Any) -> None:
        self._followed[name] += 1
        average.follow([average.model.follows], self._followed[name])

    @timeline.span("update")
    def learn(self, batch: Batch, *, progress: float, lr: float) -> None:
        prepared = self.prepare(batch, progress) | {"lr": torch.tensor(lr, dtype=torch.float64)}
        metrics = self.algorithm.update(prepared, self) or {}
        with torch.no_grad():
            for name, value in metrics.items():
                self.log(name, value)
            for name, parameter in self.modules.named_parameters():
                if parameter.requires_grad and not parameter.isfinite().all():
                    raise NonFiniteError(
                        f"{name} is not finite after the update of batch {self.version + 1}. Lower "
                        "the learning rate, or look for a log, root or division of 0 in the loss."
                    )
        self.policy.update_statistics(to_device(batch, self.runtime.device), self)
        self.version += 1

    def state_dict(self) -> dict[str, Any]:
        own = {name: optimiser.state_dict() for name, optimiser in self.optimizers.items()}
        return super().state_dict() | {"own_optimisers": own, "followed": dict(self._followed)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._followed = Counter(state.get("followed", {}))
        for name, stored in state.get("own_optimisers", {}).items():
            # JSON made text of the numbers, and the tensors are mapped from the checkpoint.
            moments = {int(number): kept for number, kept in stored["state"].items()}
            moments = tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, moments)
            if name in self.optimizers:
                self.optimizers[name].load_state_dict(stored | {"state": moments})
