"""What the algorithms that learn from replay have in common."""

import copy
from typing import Any, ClassVar, Literal, Self

import numpy as np
from gymnasium import spaces
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from etude.core.batch import Batch
from etude.core.errors import InputError
from etude.core.interfaces import Algorithm, Model, Outputs, RolloutConfig
from etude.core.rng import Rng
from etude.policies.critics import Critics


class ReplayConfig(RolloutConfig):
    free = ("buffer_folder",)
    takes: ClassVar[tuple[str, ...]] = ("Box",)
    """The kinds of action space that the algorithm fits. A Box must be bounded."""
    needs_recordings: ClassVar[bool] = False

    rollout_steps: PositiveInt = 1000
    minibatch_size: PositiveInt = 256
    epochs: Literal[1] = 1
    """Stays 1. updates_per_step sets how much is learned from each step."""
    max_grad_norm: float | None = Field(None, gt=0)
    cycle_steps: PositiveInt = 1
    """Steps per environment between rounds of updates, and so between weight versions."""
    updates_per_step: float = Field(1.0, gt=0)
    """Minibatches for each step of any environment."""
    start_steps: NonNegativeInt = 1000
    """Steps that are collected before the first update."""
    random_start: bool = True
    """Take those with uniform actions instead of the policy's."""
    n_step: PositiveInt = 1
    """Steps of reward in a target, before the critic takes over."""
    buffer_size: PositiveInt = 1_000_000
    """Observations that are kept. An episode has one more of them than steps."""
    buffer_folder: str | None = None
    """Keep them in a temporary file in this folder; null keeps them in memory."""
    demo_share: float = Field(0.5, ge=0, le=1)
    """With data.path, the share of each minibatch that is drawn from it."""
    offline_steps: NonNegativeInt | Literal["all"] = 0
    """The first steps of the budget, which learn from data.path alone and step no environment."""

    @model_validator(mode="after")
    def _has_whole_cycles(self) -> Self:
        if self.rollout_steps % self.cycle_steps:
            raise ValueError(
                f"algorithm.rollout_steps={self.rollout_steps} is not a whole number of cycles of "
                f"{self.cycle_steps} steps. Make it a multiple of algorithm.cycle_steps."
            )
        return self

    def updates_per_cycle(self, envs: int) -> int:
        updates = self.updates_per_step * self.cycle_steps * envs
        if abs(updates - round(updates)) > 1e-3 * updates:
            raise InputError(
                f"A cycle would have {updates:g} updates. Choose algorithm.cycle_steps so that "
                f"it makes a whole number with env.num_envs={envs} and "
                f"algorithm.updates_per_step={self.updates_per_step:g}."
            )
        return round(updates)

    def seconds_of_dispatch(self, steps: int | None, iterations: int | None, envs: int) -> float:
        """Return what compiling saves over a budget, at about 3 ms for each round of updates."""
        steps = steps or (iterations or 0) * self.rollout_steps * envs
        return 3e-3 * steps * self.updates_per_step

    def require_actions(self, space: spaces.Space) -> None:
        kind = next((k for k in self.takes if isinstance(space, getattr(spaces, k))), None)
        if kind is None:
            others = {spaces.Box: "sac, td3 or ppo", spaces.Discrete: "dqn or ppo"}
            raise InputError(
                f"algorithm.name={self.name} takes {' or '.join(self.takes)} actions, and these "
                f"are {space}. Use the recipe {others.get(type(space), 'ppo')}."
            )
        if isinstance(space, spaces.Box) and not (np.abs([space.low, space.high]) < 1e6).all():
            raise InputError(
                f"algorithm.name={self.name} needs actions within bounds, and these are {space}. "
                "Give the space finite bounds, or use the recipe ppo."
            )


class CriticConfig(ReplayConfig):
    critics: PositiveInt = 2
    """How many estimate Q."""
    critic_hidden: list[PositiveInt] = [256, 256]  # noqa: RUF012 - pydantic copies it
    """Widths of their hidden layers."""
    critic_layer_norm: bool = False
    """Normalise those layers, which bounds Q where no action was tried."""
    actor_delay: PositiveInt = 1
    """Updates of the critics for each of the actor."""
    actor_lr_scale: float = Field(1.0, ge=0)
    """The actor's learning rate, as a multiple of lr."""


class TargetConfig(CriticConfig):
    tau: float = Field(0.005, gt=0, le=1)
    """How far a target network moves toward its model at a time."""


class OffPolicy(Algorithm):
    """Its minibatches are transitions, each with the target `reward + discount * V(next_obs)`."""

    Config: ClassVar[type[ReplayConfig]] = ReplayConfig
    shuffles_rows = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.cycles = config.rollout_steps // config.cycle_steps

    def actor(self, policy: Any) -> Any:
        """Return the part of a policy that the transitions are about."""
        return policy

    def build_critics(self, policy: Any) -> Critics:
        actor, config = self.actor(policy), self.config
        shape = actor.observation_space, actor.action_space, config.critics, config.critic_hidden
        return Critics(*shape, norm="layer" if config.critic_layer_norm else None)


def target_of(name: str, module: nn.Module, rate: float, period: int = 1) -> Model:
    return Model(copy.deepcopy(module), "averaged", name, rate, period)


def noise(minibatch: Batch, use: int) -> Rng:
    """Return each row's own random numbers, which differ for each use."""
    return Rng(minibatch["key"] ^ (use << 32))


def bootstrapped(minibatch: Batch, next_value: Tensor) -> Tensor:
    return (minibatch["reward"] + minibatch["discount"] * next_value).detach()


def squared_error(outputs: Outputs, minibatch: Batch) -> Outputs:
    """Regress every critic's `q` [N, B] on the `target` [B]."""
    return {"loss": (outputs["q"] - outputs["target"]).square().mean(0), "q": outputs["q"].mean(0)}
