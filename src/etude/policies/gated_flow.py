"""SAC-Flow's Flow-G actor (arXiv:2509.25756): a few noisy Euler steps, and then tanh.

The steps are a residual recurrent network. A gate, as in a GRU, keeps its gradients in check.
"""

from typing import Any

import torch
from gymnasium import spaces
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from etude.core.errors import InputError
from etude.core.interfaces import Outputs
from etude.core.rng import Rng
from etude.policies.actors import LOG_STD_RANGE, ActorConfig, draw, layers, normal_logprob
from etude.policies.backbones import ACTIVATIONS, Features
from etude.policies.bounds import Bounds, log_tanh_slope

_GATE_BIAS = 5.0  # open at the start


class GatedFlow(nn.Module):
    class Config(ActorConfig):
        name: str = "gated-flow"
        hidden: list[PositiveInt] = Field([256, 256], min_length=1)
        log_std: float = Field(-1.0, ge=-20, le=5)
        flow_steps: PositiveInt = 4
        """Steps from noise to an action."""

    def __init__(self, observation_space: spaces.Space, action_space: Any, config: Config) -> None:
        super().__init__()
        self.features, self.bounds = Features(observation_space), Bounds(action_space)
        size, width = self.bounds.size, config.hidden[-1]
        self.steps, self.log_std = config.flow_steps, config.log_std
        # What the observation says is worked out once, and each step adds its point and its time.
        self.seen = layers([self.features.size, *config.hidden], config.activation)
        self.point = nn.Linear(size, width, bias=False)
        self.times = nn.Parameter(torch.zeros(self.steps, width))
        self.activation = ACTIVATIONS[config.activation]()
        self.gate, self.candidate, self.noise = (nn.Linear(width, size) for _ in range(3))
        nn.init.zeros_(self.gate.weight)
        nn.init.constant_(self.gate.bias, _GATE_BIAS)

    def velocity(self, seen: Tensor, x: Tensor, step: int) -> Tensor:
        hidden = self.activation(seen + self.point(x) + self.times[step])
        velocity: Tensor = self.gate(hidden).sigmoid() * (self.candidate(hidden) - x)
        return velocity.float()

    def act(self, obs: Any, state: Any, rng: Rng | None) -> tuple[Outputs, Any]:
        """`logprob` is the whole path's. Without `rng`, the path starts at 0 and has no noise."""
        seen = self.seen(self.features(obs))
        log_std = (self.noise(self.activation(seen)).float() + self.log_std).clamp(*LOG_STD_RANGE)
        logprob = normal_logprob(x := draw(rng, log_std), 0.0)
        for step in range(self.steps):
            distance = draw(rng, x)
            x = x + self.velocity(seen, x, step) / self.steps + log_std.exp() * distance
            logprob = logprob + normal_logprob(distance, log_std)
        logprob = logprob - log_tanh_slope(x).sum(1)
        return {"action": self.bounds.from_unit(x.tanh()), "logprob": logprob}, state

    def evaluate(self, obs: Any, action: Tensor) -> Outputs:
        raise InputError(
            "policy.name=gated-flow has no likelihood for an action without its path. Train it "
            "with algorithm.name=sac-flow, or leave policy.name unset."
        )
