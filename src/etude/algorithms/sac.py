"""Soft Actor-Critic (arXiv:1812.05905): reward and entropy, at a temperature that tunes itself."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from etude.algorithms.off_policy import (
    CriticConfig,
    OffPolicy,
    TargetConfig,
    bootstrapped,
    noise,
    squared_error,
    target_of,
)
from etude.core.batch import Batch
from etude.core.interfaces import Model, Outputs, Update

Models = Mapping[str, Any]


class SoftConfig(CriticConfig):
    temperature: float = Field(1.0, gt=0)
    """The weight of entropy at the start."""
    target_entropy: float | Literal["auto", "none"] = "auto"
    """What that is tuned toward. auto is -1 for each action dimension; none keeps it fixed."""
    backup_entropy: bool = True
    """Count the entropy of later actions in the critics' target."""


class Temperature(nn.Module):
    def __init__(self, value: float) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.tensor(math.log(value)))

    def forward(self) -> Tensor:
        return self.log.clone()


class SAC(OffPolicy):
    class Config(SoftConfig, TargetConfig):
        name: str = "sac"

    policy_keys = {"name": "squashed"}  # noqa: RUF012

    def models(self, policy: Any) -> dict[str, Model]:
        config, critics = self.config, self.build_critics(policy)
        size = math.prod(self.actor(policy).action_space.shape)
        self.target_entropy = -size if config.target_entropy == "auto" else config.target_entropy
        models = {
            "policy": policy,
            "critics": critics,
            "temperature": Temperature(config.temperature),
        }
        return {name: Model(module) for name, module in models.items()} | self.targets(critics)

    def targets(self, critics: nn.Module) -> dict[str, Model]:
        return {"targets": target_of("critics", critics, self.config.tau)}

    def updates(self) -> dict[str, Update]:
        # Adam treats each weight apart, so sharing the actor's step only saves a forward pass.
        trains, config = ("policy", "temperature"), self.config
        return {
            "critics": Update(squared_error, self.estimate, ("critics",)),
            "actor": Update(
                self.actor_loss, self.propose, trains, config.actor_delay, config.actor_lr_scale
            ),
        }

    def estimate(self, models: Models, minibatch: Batch) -> Outputs:
        actor = self.actor(models["policy"])
        with torch.no_grad():
            following = actor.act(minibatch["next_obs"], None, noise(minibatch, 1))[0]
        seen = actor.encoder(minibatch["obs"]), minibatch["action"]
        later = actor.encoder(minibatch["next_obs"]), following["action"]
        q, next_value = self.values(models, seen, later, minibatch)
        if self.config.backup_entropy:
            next_value = next_value - models["temperature"]().exp() * following["logprob"]
        return {"q": q, "target": bootstrapped(minibatch, next_value)}

    def values(
        self, models: Models, seen: Any, later: Any, minibatch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Return each critic's value of what was done, and one value of what follows."""
        return models["critics"](*seen), models["targets"](*later).amin(0)

    def propose(self, models: Models, minibatch: Batch) -> Outputs:
        actor = self.actor(models["policy"])
        drawn = actor.act(minibatch["obs"], None, noise(minibatch, 2))[0]
        q = models["critics"](actor.encoder(minibatch["obs"]), drawn["action"])
        return {"q": q, "logprob": drawn["logprob"], "log_temperature": models["temperature"]()}

    def consensus(self, q: Tensor) -> Tensor:
        """Return the value [B] that the actor climbs, given every critic's [N, B]."""
        return q.amin(0)

    def actor_loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        logprob, log_temperature = outputs["logprob"], outputs["log_temperature"]
        temperature = log_temperature.exp().detach()
        loss = temperature * logprob - self.consensus(outputs["q"])
        if self.target_entropy != "none":
            tuning = -log_temperature * (logprob.detach() + self.target_entropy)
            loss = loss + tuning - tuning.detach()  # its gradient, without its value in the metric
        return {"loss": loss, "entropy": -logprob, "temperature": temperature}
