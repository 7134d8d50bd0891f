"""The backend of an algorithm that takes its own optimiser steps."""

from typing import Any

import torch

from etude.backends.single import SingleBackend
from etude.backends.step import Step
from etude.core import timeline
from etude.core.batch import Batch, to_device
from etude.core.errors import NonFiniteError
from etude.core.interfaces import EagerAlgorithm
from etude.core.tree import tree_map


class EagerBackend(SingleBackend):
    algorithm: EagerAlgorithm

    def _build_steps(self) -> dict[str, Step]:
        self.optimisers = self.algorithm.optimisers(self.models)
        return {}

    @timeline.span("update")
    def learn(self, batch: Batch, *, progress: float, lr: float) -> None:
        prepared = self.prepare(batch, progress) | {"lr": torch.tensor(lr, dtype=torch.float64)}
        for name, value in (self.algorithm.update(prepared, self) or {}).items():
            self.log(name, value)
        for name, parameter in self.modules.named_parameters():
            if parameter.requires_grad and not parameter.isfinite().all():
                raise NonFiniteError(
                    f"{name} is not finite after the update of batch {self.version + 1}. Lower the "
                    "learning rate, or look for a log, root or division of 0 in the loss."
                )
        self.policy.update_statistics(to_device(batch, self.runtime.device), self)
        self.version += 1

    def state_dict(self) -> dict[str, Any]:
        own = {name: optimiser.state_dict() for name, optimiser in self.optimisers.items()}
        return super().state_dict() | {"own_optimisers": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name, stored in state.get("own_optimisers", {}).items():
            # JSON made text of the numbers, and the tensors are mapped from the checkpoint.
            moments = {int(number): kept for number, kept in stored["state"].items()}
            moments = tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, moments)
            if name in self.optimisers:
                self.optimisers[name].load_state_dict(stored | {"state": moments})
