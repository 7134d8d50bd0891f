"""What the loop connects: a Source, an Algorithm, a Backend and a Policy."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.optim import Optimizer

from etude.core.batch import Batch, num_rows
from etude.core.config import Config
from etude.core.errors import InputError

Outputs = dict[str, Tensor]


class Context(Protocol):
    """What a backend offers an algorithm, so that it is right on any number of ranks."""

    models: Mapping[str, Any]

    def score(self, model: str, batch: Batch) -> Outputs:
        """Return `evaluate(obs, action)` of a named model for every row, without gradient."""

    def sum(self, values: Tensor) -> Tensor:
        """Sum over the first axis: over this rank's rows and those of every other."""

    def log(self, name: str, value: Tensor | float) -> None:
        """Add a metric to this iteration's line. Call it from `prepare`."""


class Policy(nn.Module, ABC):
    """What a run trains and saves: raw observations in, actions out."""

    traceable: ClassVar[bool] = True
    """Whether its shapes are fixed, so that an update can become one compiled graph."""

    @abstractmethod
    def evaluate(self, obs: Any, action: Tensor) -> Outputs:
        """Return `logprob` of the given actions, and `entropy` and `value` where it has them."""

    @abstractmethod
    def predict(self, obs: Any, *, deterministic: bool = True) -> Any:
        """Answer one raw observation."""

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """Return the parts whose activations a backend may recompute instead of keeping."""

    def shards(self) -> list[nn.Module]:
        """Return the parts whose weights a backend may gather only while they are called."""
        return self.blocks()

    def reference(self) -> "Policy":
        """Return a policy that stays as this one is before training."""
        return copy.deepcopy(self)

    def costs(self, batch: Batch) -> list[int]:
        """Return how many tokens each row adds to a forward pass."""
        return [1] * num_rows(batch)

    def update_statistics(self, batch: Batch, ctx: Context) -> None:
        """Learn what is not learned by gradient, after a batch's updates."""


class Source(ABC):
    """Yields experience, stamped with the version of the weights that made it."""

    steps: int = 0
    """How much experience it has yielded, in the unit of `train.steps`."""

    @abstractmethod
    def collect(self, version: int) -> Batch:
        """Return a batch, which is empty if there is nothing to learn from yet."""

    def poll(self, version: int) -> bool:
        """Say whether an iteration can begin. If not, it has waited a moment."""
        return True

    def collect_alone(self, version: int) -> Batch:
        """Collect, and leave nothing running meanwhile, as the next update may be traced."""
        return self.collect(version)

    @abstractmethod
    def metrics(self) -> dict[str, float]:
        """Describe what was collected since the last call."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None:  # noqa: B027 - not every source holds anything
        """Release processes and simulators."""


class Backend(ABC):
    """Turns an algorithm's losses into new weights."""

    version: int = 0
    """How many batches it has learned from."""

    @abstractmethod
    def learn(self, batch: Batch, *, progress: float, lr: float) -> None: ...

    @abstractmethod
    def metrics(self) -> dict[str, float]:
        """Return the means over the optimiser steps since the last call."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Model:
    """A network that an algorithm needs. The backend places and saves it."""

    module: nn.Module
    role: Literal["trained", "frozen", "averaged"] = "trained"
    follows: str = "policy"
    """The model that an averaged one moves toward, after each step that trains it."""
    rate: float = 0.005
    period: int = 1
    """It moves after every `period`-th of those steps."""


@dataclass(frozen=True)
class Update:
    """One optimiser, and the loss that it descends."""

    loss: Callable[[Outputs, Batch], Tensor | Outputs]
    forward: Callable[[Mapping[str, Any], Batch], Outputs]
    trains: Sequence[str] = ("policy",)
    period: int = 1
    """It runs on every `period`-th minibatch."""
    lr_scale: float = 1.0
    part_scales: Sequence[tuple[str, float]] = ()
    """Further factors of the rate, for parameters whose names begin so, such as policy.critic."""
    train_mode: bool = False
    """Whether dropout and batch statistics are on. With them, a ratio does not start at 1."""
    schedule: Callable[[int], float] | None = None
    """A further factor of the rate, from the number of steps that this optimiser has taken."""

    def rate(self, lr: float, steps: int) -> float:
        return lr * self.lr_scale * (self.schedule(steps) if self.schedule else 1.0)


class AlgorithmConfig(Config):
    earlier: ClassVar[dict[str, Any]] = {"lr_floor": 0.0}

    name: str = "ppo"
    """A built-in or registered name, or module:Class."""
    lr: float = Field(3e-4, ge=0)
    """Adam's learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls over the budget: constant (it doesn't), linear or cosine."""
    lr_floor: float = Field(0.0, ge=0, le=1)
    """The share of the rate to which a linear or cosine schedule falls."""
    warmup: int = Field(0, ge=0)
    """Iterations over which the rate rises at the start."""
    epochs: int = Field(1, ge=1)
    """Passes over each batch."""
    minibatch_size: int | None = Field(None, ge=1)
    """Samples per optimiser step; null takes the whole batch."""
    max_grad_norm: float | None = Field(1.0, gt=0)
    """Longer gradients are scaled down to this; null leaves them."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """Decay of Adam's mean gradient."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """Decay of Adam's mean squared gradient."""
    adam_eps: float = Field(1e-8, gt=0)
    """Added to Adam's denominator."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay, as in AdamW."""

    def steps_per_batch(self, rows: int) -> int:
        return self.epochs * -(-rows // (self.minibatch_size or rows))


class RolloutConfig(AlgorithmConfig):
    """The settings of an algorithm that learns from environment rollouts."""

    rollout_steps: int = Field(256, ge=1)
    """Steps per environment per iteration."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount."""


class GroupConfig(AlgorithmConfig):
    """The settings of an algorithm that learns from groups of answers to a prompt."""

    prompts: int = Field(8, ge=1)
    """Groups per iteration."""
    group_size: int = Field(8, ge=1)
    """Samples per group."""


class ImitationConfig(AlgorithmConfig):
    """The settings of an algorithm that learns from recorded frames."""

    lr_schedule: Literal["constant", "linear", "cosine"] = "cosine"
    minibatch_size: int = Field(64, ge=1)
    """Examples per optimiser step."""
    examples: PositiveInt | Literal["auto"] = "auto"
    """Examples per iteration. auto: an epoch, or an equal part of one that fits in memory."""


class LabellingConfig(ImitationConfig):
    """The settings of an algorithm that learns from labels of the states that its policy visits."""

    examples: PositiveInt = 8192
    """Examples per iteration, drawn from all that were ever labelled."""
    rollout_steps: int = Field(32, ge=1)
    """Steps per environment per iteration, rounded up to whole episodes."""


class Algorithm:
    """Maths only: it knows no backend, device or cluster. See docs/own-algorithm.md."""

    Config: ClassVar[type[AlgorithmConfig]] = AlgorithmConfig
    cycles: int = 1
    """Rounds of collecting and learning in one iteration."""
    policy_keys: ClassVar[dict[str, Any]] = {}
    """The `policy` keys of a recipe that leaves `policy.name` unset."""
    shuffles_rows: ClassVar[bool] = True
    """If not, minibatches take the rows in the order of their `group`."""
    steps_in_a_row: int = 1
    """How many of a minibatch's samples each row holds once the batch is prepared."""
    carries_state: ClassVar[bool] = False
    uses_batch_statistics: ClassVar[bool] = False
    """Then a minibatch can't be split over ranks or forward passes."""
    open_model: Callable[[str | None, str], Policy]
    """Opens a model that can score the policy's actions, given its name and the key of that."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.state: dict[str, Tensor] = {}
        """What changes during a run. It is checkpointed, and is an input of compiled updates."""

    def rows_per_step(self) -> int | None:
        size: int | None = self.config.minibatch_size
        return size and size // self.steps_in_a_row

    def models(self, policy: Policy) -> dict[str, Model]:
        return {"policy": Model(policy)}

    def updates(self) -> dict[str, Update]:
        return {"policy": Update(self.loss, self.forward)}

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        """Add targets and advantages, once for each batch."""
        return batch

    def prepare_step(self, minibatch: Batch, ctx: Context) -> Batch:
        """Add what depends on a whole optimiser step's samples, before they are split."""
        return minibatch

    def forward(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        outputs: Outputs = models["policy"].evaluate(minibatch["obs"], minibatch["action"])
        return outputs

    def loss(self, outputs: Outputs, minibatch: Batch) -> Tensor | Outputs:
        """Return each sample's loss, or a dict with that under "loss" and metrics beside it.

        The backend takes the mean under `minibatch["weight"]`.
        """
        raise InputError(f"{type(self).__name__} must define loss(outputs, minibatch).")


class EagerAlgorithm(Algorithm):
    """Takes its own optimiser steps, in one process and uncompiled."""

    def optimizers(self, models: Mapping[str, Any]) -> dict[str, Optimizer]:
        """Build those that checkpoints are to hold. `update` finds them in `ctx.optimizers`."""
        return {}

    def update(self, batch: Batch, ctx: Context) -> Mapping[str, Tensor | float] | None:
        """Learn from a prepared batch, whose `lr` is the scheduled rate. Return any metrics."""
        raise InputError(f"{type(self).__name__} must define update(batch, ctx).")
