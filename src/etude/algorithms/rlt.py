"""RL Token (arXiv:2604.23073): compress a frozen policy's embeddings, then refine its chunks."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from gymnasium import spaces
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from etude.algorithms.imitation import SFT
from etude.algorithms.off_policy import (
    OffPolicy,
    TargetConfig,
    bootstrapped,
    noise,
    squared_error,
    target_of,
)
from etude.core.batch import Batch
from etude.core.interfaces import Algorithm, Context, Model, Outputs, Update
from etude.policies.critics import Critics


class RlToken(Algorithm):
    class Config(SFT.Config):
        name: str = "rl-token"
        lr: float = Field(1e-3, ge=0)

    steering = "rl-token"

    def forward(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        return {"error": models["policy"].reconstruction_error(minibatch["obs"])}

    def loss(self, outputs: Outputs, minibatch: Batch) -> Tensor:
        return outputs["error"]


def _unaided(seen: Mapping[str, Any]) -> dict[str, Any]:
    """A critic values an action by itself, whatever the base proposed."""
    return {name: part for name, part in seen.items() if name != "reference"}


class RLT(OffPolicy):
    class Config(TargetConfig):
        name: str = "rlt"
        rollout_steps: PositiveInt = 256
        cycle_steps: PositiveInt = 16
        updates_per_step: float = Field(0.25, gt=0)
        random_start: Literal[False] = False
        critic_layer_norm: bool = True
        actor_delay: PositiveInt = 2
        base_updates: NonNegativeInt = 1000
        """Updates during which the base policy still acts, while the actor learns to follow it."""
        reference_coef: float = Field(1.0, ge=0)
        """Weight, beside Q, of the mean squared distance from the base's chunk in half-ranges."""
        reference_dropout: float = Field(0.5, ge=0, le=1)
        """The chance that the actor does not see that chunk, so that it can't only copy."""

    steering = "rlt"

    def models(self, policy: Any) -> dict[str, Model]:
        config, actor = self.config, policy.actor
        seen = spaces.Dict(_unaided(actor.observation_space))
        norm = "layer" if config.critic_layer_norm else None
        critics = Critics(seen, actor.action_space, config.critics, config.critic_hidden, norm)
        self.state["updates"] = torch.zeros((), dtype=torch.int64)
        targets = target_of("critics", critics, config.tau)
        return {"policy": Model(policy), "critics": Model(critics), "targets": targets}

    def updates(self) -> dict[str, Update]:
        pace = self.config.actor_delay, self.config.actor_lr_scale
        return {
            "critics": Update(squared_error, self.estimate, ("critics",)),
            "actor": Update(self.actor_loss, self.propose, ("policy",), *pace),
        }

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        self.state["updates"] += ctx.sum(batch["weight"].long()) // self.config.minibatch_size
        ctx.models["policy"].refines.copy_(self.state["updates"] >= self.config.base_updates)
        return batch

    def estimate(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        later = minibatch["next_obs"]
        with torch.no_grad():
            action = models["policy"].actor.act(later, None, noise(minibatch, 1))[0]["action"]
            target = bootstrapped(minibatch, models["targets"](_unaided(later), action).amin(0))
        q = models["critics"](_unaided(minibatch["obs"]), minibatch["action"])
        return {"q": q, "target": target}

    def propose(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        seen, actor = minibatch["obs"], models["policy"].actor
        shown = noise(minibatch, 2).uniform(1) >= self.config.reference_dropout
        action = actor.act(seen | {"reference": seen["reference"] * shown}, None, None)[0]["action"]
        distance = (actor.network.bounds.to_unit(action) - seen["reference"]).square().mean(1)
        return {"q": models["critics"](_unaided(seen), action, slice(1))[0], "distance": distance}

    def actor_loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        distance = outputs["distance"]
        return {"loss": self.config.reference_coef * distance - outputs["q"], "distance": distance}
