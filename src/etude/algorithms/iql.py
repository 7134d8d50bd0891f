"""Implicit Q-learning (arXiv:2110.06169), which never asks for the value of an untried action."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeInt

from etude.algorithms.off_policy import (
    OffPolicy,
    TargetConfig,
    bootstrapped,
    squared_error,
    target_of,
)
from etude.core.batch import Batch
from etude.core.interfaces import Model, Outputs, Update
from etude.policies.critics import Critics


class IQL(OffPolicy):
    class Config(TargetConfig):
        takes = ("Box", "Discrete")
        needs_recordings = True

        name: str = "iql"
        offline_steps: NonNegativeInt | Literal["all"] = "all"
        start_steps: NonNegativeInt = 0
        random_start: bool = False
        expectile: float = Field(0.7, gt=0, lt=1)
        """Which of the recorded actions' values a state is worth: 0.5 is their mean, 1 the best."""
        beta: float = Field(3.0, ge=0)
        """An action is imitated with the weight exp(beta * advantage). 0 is plain cloning."""
        max_weight: float = Field(100.0, ge=1)
        """The most that one action weighs."""

    policy_keys = {"name": "actor"}  # noqa: RUF012

    def models(self, policy: Any) -> dict[str, Model]:
        critics = self.build_critics(policy)
        return {
            "policy": Model(policy),
            "critics": Model(critics),
            "targets": target_of("critics", critics, self.config.tau),
            "value": Model(Critics(policy.observation_space, None, 1, self.config.critic_hidden)),
        }

    def updates(self) -> dict[str, Update]:
        pace = self.config.actor_delay, self.config.actor_lr_scale
        return {
            "critics": Update(squared_error, self.estimate, ("critics",)),
            "value": Update(self.value_loss, self.compare, ("value",)),
            "actor": Update(self.actor_loss, self.propose, ("policy",), *pace),
        }

    def estimate(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        encode = models["policy"].encoder
        with torch.no_grad():
            target = bootstrapped(minibatch, models["value"](encode(minibatch["next_obs"]))[0])
        q = models["critics"](encode(minibatch["obs"]), minibatch["action"])
        return {"q": q, "target": target}

    def compare(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        seen = models["policy"].encoder(minibatch["obs"])
        q = models["targets"](seen, minibatch["action"]).amin(0)
        return {"advantage": q - models["value"](seen)[0]}

    def value_loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        advantage, expectile = outputs["advantage"], self.config.expectile
        return {"loss": torch.where(advantage > 0, expectile, 1 - expectile) * advantage.square()}

    def propose(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        with torch.no_grad():
            compared = self.compare(models, minibatch)
        return compared | self.forward(models, minibatch)

    def actor_loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        weight = (self.config.beta * outputs["advantage"]).exp().clamp(max=self.config.max_weight)
        return {"loss": -weight * outputs["logprob"], "weight": weight}
