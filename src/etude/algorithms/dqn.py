"""Deep Q-learning, with double Q-learning's target (arXiv:1509.06461)."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch.nn import functional

from etude.algorithms.off_policy import OffPolicy, ReplayConfig, bootstrapped, target_of
from etude.core.batch import Batch
from etude.core.errors import InputError
from etude.core.interfaces import Context, Model, Outputs


class DQN(OffPolicy):
    class Config(ReplayConfig):
        takes = ("Discrete",)

        name: str = "dqn"
        minibatch_size: PositiveInt = 64
        max_grad_norm: float | None = Field(10.0, gt=0)
        cycle_steps: PositiveInt = 4
        updates_per_step: float = Field(0.25, gt=0)
        double: bool = True
        """The policy chooses a target's action and the target network values it."""
        target_period: PositiveInt = 250
        """Updates between moves of the target network."""
        tau: float = Field(1.0, gt=0, le=1)
        """How far it moves toward the policy; 1 copies."""
        epsilon: float = Field(0.05, ge=0, le=1)
        """The chance of a random action in the end."""
        epsilon_start: float = Field(1.0, ge=0, le=1)
        """That chance at first. It falls from one iteration to the next."""
        exploration: float = Field(0.2, ge=0, le=1)
        """The share of the budget over which that chance falls."""

    policy_keys = {"name": "q"}  # noqa: RUF012

    def models(self, policy: Any) -> dict[str, Model]:
        if "epsilon" not in dict(policy.network.named_buffers()):
            raise InputError(
                "DQN needs a network with a buffer `epsilon`, whose evaluate() returns every "
                "action's value as 'q'. Leave policy.name unset for the built-in one."
            )
        policy.network.epsilon.fill_(self.config.epsilon_start)
        target = target_of("policy", policy, self.config.tau, self.config.target_period)
        return {"policy": Model(policy), "target": target}

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        config = self.config
        left = 1 - float(batch["progress"]) / config.exploration if config.exploration else 0
        epsilon = config.epsilon + (config.epsilon_start - config.epsilon) * max(0, left)
        ctx.models["policy"].network.epsilon.fill_(epsilon)  # it travels with the weights
        ctx.log("epsilon", epsilon)
        return batch

    def forward(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        action, later = minibatch["action"], minibatch["next_obs"]
        with torch.no_grad():
            valued = models["target"].evaluate(later, action)["q"]
            chosen = models["policy"].evaluate(later, action)["q"] if self.config.double else valued
            next_value = valued.gather(1, chosen.argmax(1, keepdim=True))[:, 0]
        q = models["policy"].evaluate(minibatch["obs"], action)["q"]
        taken = torch.arange(q.shape[1], device=q.device) == action[:, None]
        return {"q": (q * taken).sum(1), "target": bootstrapped(minibatch, next_value)}

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        loss = functional.huber_loss(outputs["q"], outputs["target"], reduction="none")
        return {"loss": loss, "q": outputs["q"]}
