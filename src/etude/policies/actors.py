"""The built-in networks of off-policy algorithms. Their critics are models of their own.

A Box's log-probability is the density of the action scaled to the cube from -1 to 1, so that a
target entropy means the same in any units.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from gymnasium import spaces
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from etude.core.errors import InputError
from etude.core.interfaces import Outputs
from etude.core.rng import Rng
from etude.policies.backbones import ACTIVATIONS, Features
from etude.policies.bounds import Bounds, log_tanh_slope
from etude.policies.control import NetworkConfig
from etude.policies.heads import make_head
from etude.policies.renorm import BatchRenorm

_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
LOG_STD_RANGE = (-10.0, 2.0)


class ActorConfig(NetworkConfig):
    hidden: list[PositiveInt] = [256, 256]  # noqa: RUF012 - pydantic copies it
    activation: Literal["tanh", "relu", "elu", "silu"] = "relu"
    normalize_obs: bool = False


def layers(widths: Sequence[int], activation: str, batch_norm: bool = False) -> nn.Sequential:
    found: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        found += [BatchRenorm(1, inputs)] if batch_norm else []
        found += [nn.Linear(inputs, outputs), ACTIVATIONS[activation]()]
    return nn.Sequential(*found[:-1])


def normal_logprob(distance: Tensor, log_std: Tensor | float) -> Tensor:
    """Return the log-density [B] of a point that is `distance` [B, D] deviations from the mean."""
    return (-0.5 * distance.square() - log_std - _HALF_LOG_TAU).sum(1)


def draw(rng: Rng | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if rng is None else rng.normal(like.shape[1])


class Squashed(nn.Module):
    """A normal whose width depends on the observation, through tanh."""

    class Config(ActorConfig):
        name: str = "squashed"
        batch_norm: bool = False
        """Renormalise each layer's input by batch, as CrossQ does."""

    def __init__(self, observation_space: spaces.Space, action_space: Any, config: Config) -> None:
        super().__init__()
        self.features, self.bounds = Features(observation_space), Bounds(action_space)
        widths = [self.features.size, *config.hidden, 2 * self.bounds.size]
        self.actor, self.log_std = (
            layers(widths, config.activation, config.batch_norm),
            config.log_std,
        )

    def _normal(self, obs: Any) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(self.features(obs)).float().chunk(2, 1)
        return mean, (log_std + self.log_std).clamp(*LOG_STD_RANGE)

    def act(self, obs: Any, state: Any, rng: Rng | None) -> tuple[Outputs, Any]:
        mean, log_std = self._normal(obs)
        x = mean + log_std.exp() * (distance := draw(rng, mean))
        logprob = normal_logprob(distance, log_std) - log_tanh_slope(x).sum(1)
        return {"action": self.bounds.from_unit(x.tanh()), "logprob": logprob}, state

    def evaluate(self, obs: Any, action: Tensor) -> Outputs:
        (mean, log_std), most = self._normal(obs), 1 - 1e-6
        x = self.bounds.to_unit(action).clamp(-most, most).atanh()
        logprob = normal_logprob((x - mean) * (-log_std).exp(), log_std)
        return {"logprob": logprob - log_tanh_slope(x).sum(1)}


class Deterministic(nn.Module):
    """One action for each observation. It explores by noise of a fixed width."""

    class Config(ActorConfig):
        name: str = "deterministic"
        log_std: float = Field(-2.3, ge=-20, le=5)

    def __init__(self, observation_space: spaces.Space, action_space: Any, config: Config) -> None:
        super().__init__()
        self.features, self.bounds = Features(observation_space), Bounds(action_space)
        widths = [self.features.size, *config.hidden, self.bounds.size]
        self.actor, self.log_std = layers(widths, config.activation), config.log_std

    def _mean(self, obs: Any) -> Tensor:
        mean: Tensor = self.actor(self.features(obs)).float().tanh()
        return mean

    def act(self, obs: Any, state: Any, rng: Rng | None) -> tuple[Outputs, Any]:
        distance = draw(rng, mean := self._mean(obs))
        action = self.bounds.from_unit(mean + math.exp(self.log_std) * distance)
        return {"action": action, "logprob": normal_logprob(distance, self.log_std)}, state

    def evaluate(self, obs: Any, action: Tensor) -> Outputs:
        distance = (self.bounds.to_unit(action) - self._mean(obs)) / math.exp(self.log_std)
        return {"logprob": normal_logprob(distance, self.log_std)}


class Actor(nn.Module):
    """A distribution to fit to recorded actions, of which many may lie on a bound."""

    class Config(ActorConfig):
        name: str = "actor"
        normalize_obs: bool = True

    def __init__(self, observation_space: spaces.Space, action_space: Any, config: Config) -> None:
        super().__init__()
        self.features, self.head = (
            Features(observation_space),
            make_head(action_space, config.log_std),
        )
        self.actor = layers([self.features.size, *config.hidden, self.head.size], config.activation)
        if isinstance(action_space, spaces.Box):
            self.actor.append(nn.Tanh())
            for name, scale in list(self.head.named_buffers()):  # stored, as `Bounds` is
                self.head.register_buffer(name, scale, persistent=True)

    def act(self, obs: Any, state: Any, rng: Rng | None) -> tuple[Outputs, Any]:
        action = self.head.sample(outputs := self.actor(self.features(obs)).float(), rng)
        return {"action": action, "logprob": self.head.score(outputs, action)[0]}, state

    def evaluate(self, obs: Any, action: Tensor) -> Outputs:
        logprob, entropy = self.head.score(self.actor(self.features(obs)).float(), action)
        return {"logprob": logprob, "entropy": entropy}


class QNetwork(nn.Module):
    """Values every action. It takes the best, or with the chance `epsilon` any."""

    class Config(ActorConfig):
        name: str = "q"
        duelling: bool = True
        """Learn a state's value and its actions' advantages apart (arXiv:1511.06581)."""

    epsilon: Tensor

    def __init__(self, observation_space: spaces.Space, action_space: Any, config: Config) -> None:
        super().__init__()
        if not isinstance(action_space, spaces.Discrete):
            raise InputError(f"policy.name=q takes Discrete actions, and these are {action_space}.")
        self.features, self.choices = Features(observation_space), int(action_space.n)
        widths = [self.features.size, *config.hidden, self.choices + config.duelling]
        self.values, self.duelling = layers(widths, config.activation), config.duelling
        self.register_buffer("epsilon", torch.ones(()))

    def _q(self, obs: Any) -> Tensor:
        q: Tensor = self.values(self.features(obs)).float()
        return q[:, :1] + q[:, 1:] - q[:, 1:].mean(1, keepdim=True) if self.duelling else q

    def _logprob(self, q: Tensor, action: Tensor) -> Tensor:
        return (self.epsilon / self.choices + (1 - self.epsilon) * (action == q.argmax(1))).log()

    def act(self, obs: Any, state: Any, rng: Rng | None) -> tuple[Outputs, Any]:
        action = (q := self._q(obs)).argmax(1)
        if rng is not None:
            any_one = rng.categorical(torch.zeros_like(q))
            action = torch.where(rng.uniform() < self.epsilon, any_one, action)
        return {"action": action, "logprob": self._logprob(q, action)}, state

    def evaluate(self, obs: Any, action: Tensor) -> Outputs:
        return {"q": (q := self._q(obs)), "logprob": self._logprob(q, action)}
