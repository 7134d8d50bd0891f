"""Runs Etude's minibatch steps, compiled where they can be, with a script's own optimiser."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from etude.backends.adam import Adam
from etude.backends.config import BackendConfig
from etude.backends.single import SingleBackend
from etude.core.batch import Batch, num_rows
from etude.core.devices import Runtime
from etude.core.errors import InputError
from etude.core.interfaces import Algorithm, AlgorithmConfig, Outputs
from etude.zero.agents import AgentPolicy
from etude.zero.config import AlgoConfig

_MAX_GRAD_NORM = 0.5
_MOST_COMPILED = 3  # a batch size that keeps changing would spend the run in the compiler
_compiled: ContextVar[dict[Hashable, SingleBackend] | None] = ContextVar("compiled", default=None)


class Schedule(LambdaLR):
    """Scales the optimiser's rates, and can take up a change to `AlgoConfig.lr`."""

    def __init__(self, optimizer: Optimizer, factor: Callable[[int], float], lr: float) -> None:
        super().__init__(optimizer, factor)
        self._lr = lr

    def follow(self, lr: float) -> None:
        if lr != self._lr:
            self.base_lrs = [base / self._lr * lr if self._lr else lr for base in self.base_lrs]
            self._lr = lr
            self._apply()

    def restart(self) -> None:
        if self.last_epoch:
            self.last_epoch = 0
            self._apply()

    def _apply(self) -> None:
        self._last_lr = [
            base * factor(self.last_epoch)
            for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)
        ]
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr


@dataclass(frozen=True)
class Objective:
    terms: Callable[[Any, Batch], Outputs]
    """Gives the `loss` of an agent and a minibatch, and any metrics."""
    constants: tuple[Hashable, ...] | None
    """All that it reads besides those two, or None if that is unknown and it must run eagerly."""


class _Descent(Algorithm):
    def __init__(self, objective: Objective) -> None:
        super().__init__(AlgorithmConfig())
        self.objective = objective

    def forward(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        return self.objective.terms(models["policy"].agent, minibatch)

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        return outputs


class _Theirs(Adam):
    """Eagerly it is the script's optimiser that steps. A graph writes to that one's state."""

    def __init__(self, optimizer: Optimizer, parameters: dict[str, Tensor]) -> None:
        beta1, beta2, eps = _plain_adam(optimizer, list(parameters.values())) or (0.0, 0.0, 1.0)
        config = AlgorithmConfig(
            max_grad_norm=_MAX_GRAD_NORM, adam_beta1=beta1, adam_beta2=beta2, adam_eps=eps
        )
        self.optimizer, self.agents = optimizer, list(parameters.values())
        others = set(_held(optimizer)) - set(self.agents)
        named = {str(id(p)): p for p in others if p.requires_grad}
        super().__init__(parameters | named, config)

    def step(self, lr: float) -> Tensor:
        norm = nn.utils.clip_grad_norm_(self.agents, _MAX_GRAD_NORM)
        if norm.isfinite():
            self.optimizer.step()
        self.forget_gradients()
        return norm

    def forget_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @contextlib.contextmanager
    def sharing_state(self) -> Iterator[None]:
        states = {name: self.optimizer.state[p] for name, p in self.parameters.items()}
        for name, state in states.items():
            if not state:
                zeros = torch.zeros_like(self.parameters[name])
                state.update(step=torch.tensor(0.0), exp_avg=zeros, exp_avg_sq=zeros.clone())
        for kind, key in (("mean", "exp_avg"), ("square", "exp_avg_sq")):
            self._moments[kind] = {name: state[key] for name, state in states.items()}
        self.steps = before = int(next(iter(states.values()))["step"])
        yield
        for state in states.values():
            state["step"] += self.steps - before
        vars(self.optimizer)["_opt_called"] = True  # or a scheduler warns that it never stepped


def _held(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _plain_adam(optimizer: Optimizer, parameters: list[Any]) -> tuple[float, ...] | None:
    """Return the betas and epsilon, if a graph's step of these parameters would be the same."""
    group, *others = optimizer.param_groups
    if type(optimizer) is not torch.optim.Adam or others:
        return None
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    unusual = any(group[name] for name in ("weight_decay", "amsgrad", "maximize"))
    if hooked or unusual or not group["eps"] or set(group["params"]) != set(parameters):
        return None
    return (*map(float, group["betas"]), group["eps"])


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Let `descend` compile, and keep its graphs until the block ends."""
    token = _compiled.set({})
    try:
        yield
    finally:
        _compiled.reset(token)


def _backend(
    agent: nn.Module, optimizer: Optimizer, objective: Objective, runtime: Runtime
) -> SingleBackend:
    seed = int(torch.randint(2**62, ()))
    backend = SingleBackend(BackendConfig(), _Descent(objective), AgentPolicy(agent), runtime, seed)
    step = backend.steps["policy"]
    step.optimiser = _Theirs(optimizer, step.optimiser.parameters)
    return backend


def descend(
    agent: nn.Module, optimizer: Optimizer, objective: Objective, batch: Batch, config: AlgoConfig
) -> Outputs:
    """Take the steps of `config.epochs` passes, and return the mean of each term."""
    if not (rows := num_rows(batch)):
        raise InputError("The buffer is empty. Fill it before an update.")
    trained = [p for p in agent.parameters() if p.requires_grad]
    device = trained[0].device if trained else batch["action"].device
    adam, kept = _plain_adam(optimizer, trained), _compiled.get()
    key = (agent, optimizer, objective.constants, adam, rows, config.batch_size, *map(id, trained))
    if kept is None or not adam or objective.constants is None:
        kept = {}
    elif key not in kept and len(kept) < _MOST_COMPILED:
        kept[key] = _backend(agent, optimizer, objective, Runtime(device, compile=True))
    backend = kept.get(key) or _backend(agent, optimizer, objective, Runtime(device))

    # Not a Config, whose every change would void the graph: these two only cut up the rows.
    backend.algorithm.config = SimpleNamespace(
        epochs=config.epochs, minibatch_size=config.batch_size
    )
    theirs: Any = backend.steps["policy"].optimiser
    theirs.forget_gradients()
    if compiled := backend.runtime.compile:  # as tensors, numbers are inputs of the graph
        batch = {k: x if torch.is_tensor(x) else torch.tensor(float(x)) for k, x in batch.items()}
    batch = batch | {"weight": torch.ones(rows), "group": torch.arange(rows)}
    with theirs.sharing_state() if compiled else contextlib.nullcontext():
        backend.learn(batch, progress=0.0, lr=float(optimizer.param_groups[0]["lr"]))
    means = backend.metrics()
    del means["grad_norm"]  # zeroRL returns the loss's own terms and no more
    return {name: torch.tensor(mean, device=device) for name, mean in means.items()}
