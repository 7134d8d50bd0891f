"""Deep deterministic policy gradient (arXiv:1509.02971): an actor that climbs its critic."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveInt
from torch import Tensor

from etude.algorithms.off_policy import (
    OffPolicy,
    TargetConfig,
    bootstrapped,
    squared_error,
    target_of,
)
from etude.core.batch import Batch
from etude.core.interfaces import Model, Outputs, Update


class DDPG(OffPolicy):
    class Config(TargetConfig):
        name: str = "ddpg"
        lr: float = Field(1e-3, ge=0)
        critics: PositiveInt = 1

    policy_keys = {"name": "deterministic"}  # noqa: RUF012

    def models(self, policy: Any) -> dict[str, Model]:
        critics, config = self.build_critics(policy), self.config
        return {
            "policy": Model(policy),
            "critics": Model(critics),
            "target_policy": target_of("policy", policy, config.tau),
            "targets": target_of("critics", critics, config.tau, config.actor_delay),
        }

    def updates(self) -> dict[str, Update]:
        pace = self.config.actor_delay, self.config.actor_lr_scale
        return {
            "critics": Update(squared_error, self.estimate, ("critics",)),
            "actor": Update(self.actor_loss, self.propose, ("policy",), *pace),
        }

    def next_action(self, models: Mapping[str, Any], minibatch: Batch) -> Tensor:
        action: Tensor = models["target_policy"].act(minibatch["next_obs"], None, None)[0]["action"]
        return action

    def estimate(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        encode = self.actor(models["policy"]).encoder
        later = encode(minibatch["next_obs"]), self.next_action(models, minibatch).detach()
        return {
            "q": models["critics"](encode(minibatch["obs"]), minibatch["action"]),
            "target": bootstrapped(minibatch, models["targets"](*later).amin(0)),
        }

    def propose(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        actor = self.actor(models["policy"])
        action = actor.act(minibatch["obs"], None, None)[0]["action"]
        return {"q": models["critics"](actor.encoder(minibatch["obs"]), action, slice(1))[0]}

    def actor_loss(self, outputs: Outputs, minibatch: Batch) -> Tensor | Outputs:
        return -outputs["q"]
