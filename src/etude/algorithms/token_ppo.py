"""PPO for a language model (arXiv:2203.02155): each token is an action, valued by a critic."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field
from torch.nn.functional import pad

from etude.algorithms.advantages import discounted_sum, whiten_tokens
from etude.algorithms.losses import Estimator, value_error
from etude.algorithms.tokens import Place, TokenAlgorithm, TokenConfig
from etude.core.batch import Batch
from etude.core.interfaces import Context, Model, Outputs, Update


class TokenPPO(TokenAlgorithm):
    class Config(TokenConfig):
        added_keys = (*TokenConfig.added_keys, "critic_decay_steps")

        name: str = "ppo"
        lr: float = Field(1e-6, gt=0)
        prompts: int = Field(64, ge=1)
        group_size: int = Field(1, ge=1)
        kl_estimator: Estimator = "k1"
        kl_in: Place = "reward"
        critic_lr: float = Field(1e-5, gt=0)
        """The critic's learning rate, which follows the same schedule."""
        critic_decay_steps: int | None = Field(None, ge=1)
        """Optimiser steps over which the critic's rate also falls linearly to 0."""
        gamma: float = Field(1.0, ge=0, le=1)
        """The discount for each token."""
        gae_lambda: float = Field(1.0, ge=0, le=1)
        """0 trusts the critic after one token; 1 uses whole returns."""
        value_clip: float | None = Field(0.5, gt=0)
        """How far a value may move from that of sampling and still gain; null sets no limit."""
        normalize_advantage: bool = True
        """Whiten advantages over the batch's tokens."""

    def models(self, policy: Any) -> dict[str, Model]:
        from etude.policies.critic import TokenCritic

        return super().models(policy) | {"critic": Model(TokenCritic(policy))}

    def updates(self) -> dict[str, Update]:
        rate = self.config.critic_lr / self.config.lr
        critic = Update(
            self.value_loss, self.values, ("critic",), lr_scale=rate, schedule=self._critic_decay
        )
        return super().updates() | {"critic": critic}

    def _critic_decay(self, steps: int) -> float:
        span = self.config.critic_decay_steps
        return max(0.0, 1 - steps / span) if span else 1.0

    def estimate(self, batch: Batch, ctx: Context) -> Batch:
        """GAE, in which the score comes with the last token. Nothing follows the length limit."""
        config, value = self.config, ctx.score("critic", batch)["value"]
        # What an agent is told between its turns takes no time, so the sampled tokens close up.
        obs, times = batch["obs"], torch.arange(value.shape[1], device=value.device)
        sampled = obs["mask"] > 0 if "mask" in obs else times < obs["length"][:, None]
        order = (~sampled).int().argsort(dim=1, stable=True)
        own, penalty = value.gather(1, order), batch["penalty"].gather(1, order)
        last = times == sampled.sum(1, keepdim=True) - 1
        rewards = last * batch["reward"][:, None] - penalty
        errors = rewards + config.gamma * pad(own[:, 1:], (0, 1)) - own  # padding is worth 0
        decay = torch.full_like(errors.T, config.gamma * config.gae_lambda)
        advantage = torch.zeros_like(own).scatter(1, order, discounted_sum(errors.T, decay).T)
        batch |= {"value": value, "return": advantage + value}
        if config.normalize_advantage:
            advantage = whiten_tokens(advantage, batch["weight"], ctx)
        return batch | {"advantage": advantage}

    def values(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        return models["critic"].evaluate(minibatch["obs"], minibatch["action"])

    def value_loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        error = value_error(outputs["value"], minibatch, self.config.value_clip)
        return {"loss": error / 2, "value": outputs["value"]}
