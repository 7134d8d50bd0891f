"""The backend for one process and one device."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from etude.backends.average import Average
from etude.backends.config import BackendConfig
from etude.backends.step import Step
from etude.core import partition, seeds, shards, timeline
from etude.core.batch import Batch, num_rows, select, split, to_device
from etude.core.console import say
from etude.core.devices import Runtime
from etude.core.errors import InputError, NonFiniteError
from etude.core.interfaces import Algorithm, Backend, Outputs, Policy
from etude.core.ranks import Ranks
from etude.core.store import copy_weights, weights

_SCORE_ROWS = 2048  # passes without gradient keep no activations, so they can take more at once


class SingleBackend(Backend):
    """Also serves as the algorithm's `Context`, and as the base of the backends with more ranks."""

    step_class: ClassVar[type[Step]] = Step
    on_prepared: Callable[[Batch], None] | None = None

    def __init__(
        self,
        config: BackendConfig,
        algorithm: Algorithm,
        policy: Policy,
        runtime: Runtime,
        seed: int,
        ranks: Ranks | None = None,
    ) -> None:
        self.config, self.algorithm, self.policy, self.runtime = config, algorithm, policy, runtime
        self.seed, self.ranks = seed, ranks or Ranks()
        self.declared = algorithm.models(policy)
        self.models: Mapping[str, Any] = {name: m.module for name, m in self.declared.items()}
        self.modules = nn.ModuleDict(self.models).eval()
        for model in self.declared.values():
            if model.role != "trained":
                model.module.requires_grad_(False)
        algorithm.state = to_device(algorithm.state, runtime.device)
        if config.activation_checkpointing:
            trained = (m.module for m in self.declared.values() if m.role == "trained")
            policies = dict.fromkeys(m for m in (policy, *trained) if isinstance(m, Policy))
            for block in dict.fromkeys(block for each in policies for block in each.blocks()):
                recompute(block)
        if runtime.compile and (config.cpu_offload or config.micro_batch_tokens):
            say("The update runs uncompiled, because of backend.cpu_offload or micro_batch_tokens.")
            self.runtime = replace(runtime, compile=False)
        self._place()
        self.steps = self._build_steps()
        self._averages = [
            Average(model, self.models[model.follows])
            for model in self.declared.values()
            if model.role == "averaged"
        ]
        self._minibatches_seen = 0
        self._logged: defaultdict[str, list[float]] = defaultdict(list)

    def _build_steps(self) -> dict[str, Step]:
        steps = {
            name: self.step_class(name, update, self)
            for name, update in self.algorithm.updates().items()
        }
        covered = {name for step in steps.values() for name in step.update.trains}
        for name in self.declared.keys() - covered - {"policy"}:
            if self.declared[name].role == "trained":
                raise InputError(
                    f"No update trains the model '{name}'. Name it in an Update's `trains`, or "
                    "declare it as 'frozen'."
                )
        return steps

    def _place(self) -> None:
        self.modules.to(self.runtime.device)

    def micro_batches(self, batch: Batch, *, scoring: bool = False) -> Iterator[Batch]:
        """Cut rows into forward passes. Neighbours stay together, as they may share a prompt."""
        most = self.config.micro_batch_size or (_SCORE_ROWS if scoring else None)
        tokens = self.config.micro_batch_tokens
        if not tokens and self.ranks.size == 1:
            return split(batch, most) if num_rows(batch) else iter(())
        costs = self.policy.costs(batch)
        count = self._parts(len(partition.greedily(costs, tokens or sum(costs), most)))
        parts = partition.balanced(costs, count, most) if count else []
        return (select(batch, slice(part.start, part.stop)) for part in parts)

    def _parts(self, needed: int) -> int:
        return needed

    def score(self, model: str, batch: Batch) -> Outputs:
        inputs = {"obs": batch["obs"], "action": batch["action"]}
        with torch.no_grad(), self.runtime.autocast():
            parts = [
                self.models[model].evaluate(part["obs"], part["action"])
                for part in self.micro_batches(inputs, scoring=True)
            ]
        if len(parts) == 1:
            return dict(parts[0])
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def sum(self, values: Tensor) -> Tensor:
        return self.ranks.sum(values.sum(0))

    def log(self, name: str, value: Tensor | float) -> None:
        self._logged[name].append(float(value))

    @timeline.span("prepare")
    def prepare(self, batch: Batch, progress: float) -> Batch:
        batch = to_device(batch | {"progress": torch.tensor(progress)}, self.runtime.device)
        with torch.no_grad():
            prepared = self.algorithm.prepare(batch, self)
        prepared = batch if prepared is None else prepared
        if self.on_prepared is not None:
            self.on_prepared(prepared)
        return prepared

    @timeline.span("update")
    def learn(self, batch: Batch, *, progress: float, lr: float) -> None:
        prepared = self.prepare(batch, progress)
        for rows in self._minibatches(prepared):
            for step in self.steps.values():
                if self._minibatches_seen % step.update.period == 0:
                    if not step(prepared, rows, lr):  # before NaN weights trip the user's code
                        self._record(step, prefix="")
                    for average in self._averages:
                        average.follow(step.update.trains, step.optimiser.steps)
            self._minibatches_seen += 1
        for index, step in enumerate(self.steps.values()):
            self._record(step, prefix=f"{step.name}/" if index else "")
        self.policy.update_statistics(to_device(batch, self.runtime.device), self)
        self.version += 1

    def _minibatches(self, batch: Batch) -> Iterator[Tensor]:
        """Shuffle by group id, so the order is the same on any rank and groups stay together."""
        config, (groups, mine) = self.algorithm.config, self._groups(batch)
        for epoch in range(config.epochs):
            keys = groups
            if self.algorithm.shuffles_rows:
                keys = seeds.keys(seeds.key(self.seed, "minibatch", self.version, epoch), groups)
            order = torch.from_numpy(np.argsort(keys, kind="stable")).to(self.runtime.device)
            size = self.algorithm.rows_per_step() or len(groups)
            for rows in order.split(size) if size < len(groups) else [order]:
                if len(mine) < len(groups):
                    rows = rows[(rows >= mine.start) & (rows < mine.stop)] - mine.start
                yield rows

    def _groups(self, batch: Batch) -> tuple[np.ndarray, range]:
        """Return the group of every rank's every row, and which of those rows are this rank's."""
        return batch["group"].cpu().numpy(), range(num_rows(batch))

    def _record(self, step: Step, prefix: str) -> None:
        results = step.finish_batch()
        if results and not all(map(math.isfinite, both := results["grad_norm"] + results["loss"])):
            first = int(np.isfinite(both).argmin())
            broken = [name for name, values in results.items() if not np.isfinite(values[first])]
            raise NonFiniteError(
                f"The gradient of the update '{step.name}' is not finite at optimiser step "
                f"{first + 1} of batch {self.version + 1} (not finite: {', '.join(broken)}). Lower "
                "algorithm.lr, or look for a log, root or division of 0 in the loss or the policy; "
                "`etude check` names the parameters."
            )
        for name, values in results.items():
            if len(values) == 1 and math.isfinite(values[0]):  # off-policy, after every step
                self.log(prefix + name, values[0])
            elif len(known := values[np.isfinite(values)]):
                self.log(prefix + name, known.mean())

    def metrics(self) -> dict[str, float]:
        logged, self._logged = self._logged, defaultdict(list)
        order = dict.fromkeys(name for name in ("loss", "grad_norm", *logged) if name in logged)
        return {name: sum(logged[name]) / len(logged[name]) for name in order}

    def _policy_weights(self) -> dict[str, Tensor]:
        averaged = (model.module for model in self.declared.values() if model.role == "averaged")
        moving = {id(p) for module in averaged for p in module.parameters()}
        return weights(self.policy, frozen=not moving.isdisjoint(map(id, self.policy.parameters())))

    def published(self) -> shards.Named:
        """Return this rank's part of what acting needs: the policy's weights that can change."""
        whole = [(n, x) for n, x in self._policy_weights().items() if not shards.is_sharded(x)]
        mine = partition.balanced([x.numel() for _, x in whole], self.ranks.size)[self.ranks.rank]
        return dict(whole[mine.start : mine.stop])

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        """Leave the device to another process for a while."""
        with timeline.span("offload"):
            self._move(torch.device("cpu"))
            self.runtime.release()
        yield
        with timeline.span("onload"):
            self._move(self.runtime.device)

    def _move(self, device: torch.device) -> None:
        self.modules.to(device)
        for step in self.steps.values():
            step.optimiser.move(device)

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

    def _load_weights(self, stored: Mapping[str, Any]) -> None:
        for name, tensors in self._weights().items():
            copy_weights(tensors, stored.get(name, {}), f"The checkpoint's {name}")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.version, self._minibatches_seen = state["version"], state["minibatches"]
        self._load_weights(state["models"])
        for name, step in self.steps.items():
            step.fell_back = name in state["fell_back"]
            if name in state["optimisers"]:
                step.optimiser.load_state_dict(state["optimisers"][name])
        self.algorithm.state.update(to_device(state["algorithm"], self.runtime.device))


def recompute(block: nn.Module) -> None:
    """Have a block make its activations again in the backward pass, instead of keeping them."""
    block.forward = functools.partial(_recomputed, block.forward)


def _recomputed(forward: Any, *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(functools.partial(forward, **options), *arguments, use_reentrant=False)
