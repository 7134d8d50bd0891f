"""The backend for one process and one device."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from etude.backends.step import Step
from etude.core import seeds
from etude.core.batch import Batch, num_rows, split, to_device
from etude.core.config import Config
from etude.core.devices import Precision, Runtime
from etude.core.errors import InputError, NonFiniteError
from etude.core.interfaces import Algorithm, Backend, Outputs, Policy
from etude.core.store import copy_weights, weights

_SCORE_ROWS = 2048  # passes without gradient keep no activations, so they can take more at once


class BackendConfig(Config):
    free = "all"

    name: Literal["single"] = "single"
    """One process on one device."""
    precision: Precision = "fp32"
    """fp32, or bf16 for mixed precision. Weights and the optimiser stay in fp32."""
    micro_batch_size: int | None = Field(None, ge=1)
    """Samples per forward pass; null takes a whole minibatch. The gradient is the same."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass: less memory, about a third more time."""


class SingleBackend(Backend):
    """Also serves as the algorithm's `Context`."""

    def __init__(
        self,
        config: BackendConfig,
        algorithm: Algorithm,
        policy: Policy,
        runtime: Runtime,
        seed: int,
    ) -> None:
        self.config, self.algorithm, self.policy, self.runtime = config, algorithm, policy, runtime
        self.seed = seed
        self.declared = algorithm.models(policy)
        self.models: Mapping[str, Any] = {name: m.module for name, m in self.declared.items()}
        modules = nn.ModuleDict(self.models).to(runtime.device).eval()
        for model in self.declared.values():
            if model.role != "trained":
                model.module.requires_grad_(False)
        algorithm.state = to_device(algorithm.state, runtime.device)
        if config.activation_checkpointing:
            for block in policy.blocks():
                block.forward = functools.partial(_recomputed, block.forward)
        self.steps = {
            name: Step(name, update, algorithm, modules, self, runtime, config.micro_batch_size)
            for name, update in algorithm.updates().items()
        }
        covered = {name for step in self.steps.values() for name in step.update.trains}
        for name in self.declared.keys() - covered - {"policy"}:
            if self.declared[name].role == "trained":
                raise InputError(
                    f"No update trains the model '{name}'. Name it in an Update's `trains`, or "
                    "declare it as 'frozen'."
                )
        self._minibatches_seen = 0
        self._logged: defaultdict[str, list[float]] = defaultdict(list)

    def score(self, model: str, batch: Batch) -> Outputs:
        inputs = {"obs": batch["obs"], "action": batch["action"]}
        with torch.no_grad(), self.runtime.autocast():
            parts = [
                self.models[model].evaluate(part["obs"], part["action"])
                for part in split(inputs, self.config.micro_batch_size or _SCORE_ROWS)
            ]
        if len(parts) == 1:
            return dict(parts[0])
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def sum(self, values: Tensor) -> Tensor:
        return values.sum(0)

    def log(self, name: str, value: Tensor | float) -> None:
        self._logged[name].append(float(value))

    def prepare(self, batch: Batch, progress: float) -> Batch:
        batch = to_device(batch | {"progress": torch.tensor(progress)}, self.runtime.device)
        with torch.no_grad():
            prepared = self.algorithm.prepare(batch, self)
        return batch if prepared is None else prepared

    def learn(self, batch: Batch, *, progress: float, lr: float) -> None:
        prepared = self.prepare(batch, progress)
        averaged = [model for model in self.declared.values() if model.role == "averaged"]
        for rows in self._minibatches(prepared):
            for step in self.steps.values():
                if self._minibatches_seen % step.update.period == 0:
                    if not step(prepared, rows, lr):  # before NaN weights trip the user's code
                        self._record(step, prefix="")
                    for model in averaged:
                        if model.follows in step.update.trains:
                            _move_toward(model.module, self.models[model.follows], model.rate)
            self._minibatches_seen += 1
        for index, step in enumerate(self.steps.values()):
            self._record(step, prefix=f"{step.name}/" if index else "")
        self.policy.update_statistics(to_device(batch, self.runtime.device), self)
        self.version += 1

    def _minibatches(self, batch: Batch) -> Iterator[Tensor]:
        """Shuffle by group id, so the order is the same on any rank and groups stay together."""
        config, groups = self.algorithm.config, batch["group"].cpu().numpy()
        for epoch in range(config.epochs):
            keys = seeds.keys(seeds.key(self.seed, "minibatch", self.version, epoch), groups)
            order = torch.from_numpy(np.argsort(keys, kind="stable")).to(self.runtime.device)
            yield from order.split(config.minibatch_size or num_rows(batch))

    def _record(self, step: Step, prefix: str) -> None:
        results = {name: values.numpy() for name, values in step.finish_batch().items()}
        if results and not (finite := np.isfinite(results["grad_norm"] + results["loss"])).all():
            first = int(finite.argmin())
            broken = [name for name, values in results.items() if not np.isfinite(values[first])]
            raise NonFiniteError(
                f"The gradient of the update '{step.name}' is not finite at optimiser step "
                f"{first + 1} of batch {self.version + 1} (not finite: {', '.join(broken)}). Lower "
                "algorithm.lr, or look for a log, root or division of 0 in the loss or the policy; "
                "`etude check` names the parameters."
            )
        for name, values in results.items():
            if len(known := values[np.isfinite(values)]):
                self.log(prefix + name, known.mean())

    def metrics(self) -> dict[str, float]:
        logged, self._logged = self._logged, defaultdict(list)
        order = dict.fromkeys(name for name in ("loss", "grad_norm", *logged) if name in logged)
        return {name: sum(logged[name]) / len(logged[name]) for name in order}

    def _weights(self) -> dict[str, dict[str, Tensor]]:
        return {
            name: weights(model.module, frozen=model.role == "averaged")
            for name, model in self.declared.items()
            if model.role != "frozen"
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": self.version,
            "minibatches": self._minibatches_seen,
            "models": self._weights(),
            "optimisers": {name: step.optimiser.state_dict() for name, step in self.steps.items()},
            "algorithm": self.algorithm.state,
            # The two paths round differently, so a resumed run must stay on the one it fell to.
            "fell_back": [name for name, step in self.steps.items() if step.fell_back],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.version, self._minibatches_seen = state["version"], state["minibatches"]
        for name, tensors in self._weights().items():
            copy_weights(tensors, state["models"].get(name, {}), f"The checkpoint's {name}")
        for name, step in self.steps.items():
            step.fell_back = name in state["fell_back"]
            if name in state["optimisers"]:
                step.optimiser.load_state_dict(state["optimisers"][name])
        self.algorithm.state.update(to_device(state["algorithm"], self.runtime.device))


def _recomputed(forward: Any, *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(functools.partial(forward, **options), *arguments, use_reentrant=False)


def _move_toward(average: nn.Module, source: nn.Module, rate: float) -> None:
    for mine, theirs in zip(weights(average).values(), weights(source).values(), strict=True):
        mine.lerp_(theirs, rate) if mine.is_floating_point() else mine.copy_(theirs)
