"""Proximal Policy Optimization (arXiv:1707.06347) for environment rollouts."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from etude.algorithms.advantages import discounted_sum, whiten, with_values
from etude.algorithms.losses import as_terms, corrected, decoupled, value_error
from etude.core import registry
from etude.core.batch import Batch
from etude.core.interfaces import Algorithm, Context, Outputs, RolloutConfig


class PPO(Algorithm):
    class Config(RolloutConfig):
        added_keys: ClassVar[tuple[str, ...]] = (
            *("importance_cap", "clip_high", "dual_clip"),
            *("value_clip", "huber_delta", "bootstrap"),
        )

        lr_schedule: Literal["constant", "linear", "cosine"] = "linear"
        epochs: int = Field(10, ge=1)
        minibatch_size: int | None = Field(64, ge=1)
        max_grad_norm: float | None = Field(0.5, gt=0)
        adam_eps: float = Field(1e-5, gt=0)
        gae_lambda: float = Field(0.95, ge=0, le=1)
        """0 trusts the critic after one step; 1 uses whole returns."""
        clip: float = Field(0.2, gt=0)
        """How far the probability ratio may leave 1 and still gain."""
        clip_high: float | None = Field(None, gt=0)
        """How far it may rise, if that is to differ from how far it may fall."""
        dual_clip: float | None = Field(None, gt=1)
        """The ratio beyond which a negative advantage costs no more; null sets none."""
        value_coef: float = Field(0.5, ge=0)
        """Weight of the critic's squared error."""
        value_clip: float | None = Field(None, gt=0)
        """How far a value may move from that of sampling and still gain; null sets no limit."""
        huber_delta: float | None = Field(None, gt=0)
        """Beyond it the critic's error costs linearly; null keeps it squared."""
        bootstrap: Literal["time_limit", "never", "always"] = "time_limit"
        """At which ends of an episode the critic's value stands for the rewards to come."""
        entropy_coef: float = Field(0.0, ge=0)
        """Weight of the entropy bonus."""
        normalize_reward: bool = True
        """Divide rewards by the running deviation of the discounted return."""
        normalize_advantage: bool = True
        """Whiten advantages within each minibatch."""
        importance_cap: float = Field(2.0, gt=1)
        """With train.max_staleness: a sample whose probability has grown by more is dropped."""
        advantage: str = "gae"
        """The estimator: a registered name or module:function."""
        loss: str = "clipped"
        """The policy's loss: a registered name or module:function."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.advantage = registry.find("advantage", config.advantage, "algorithm.advantage")
        self.policy_loss = registry.find("loss", config.loss, "algorithm.loss")

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        if self.config.normalize_reward:
            batch["reward"] = self._scaled_reward(batch, ctx)
        scored = ctx.score("policy", batch)
        batch = with_values(batch, ctx, scored)
        if "staleness" in batch:
            batch = decoupled(batch, scored["logprob"], self.config.importance_cap, ctx)
        batch["advantage"] = self.advantage(batch | self._ends(batch), self.config)
        batch["return"] = batch["advantage"] + batch["value"]
        return batch

    def prepare_step(self, minibatch: Batch, ctx: Context) -> Batch:
        if self.config.normalize_advantage:
            advantage, weight = minibatch["advantage"], minibatch["weight"]
            whitened = whiten(advantage.flatten(), weight.flatten(), ctx)
            minibatch["advantage"] = whitened.view_as(advantage)
        return minibatch

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        terms = corrected(as_terms(self.policy_loss(outputs, minibatch, self.config)), minibatch)
        value_loss = self._value_error(outputs["value"], minibatch)
        entropy = outputs["entropy"] if "entropy" in outputs else -outputs["logprob"]
        loss = terms["loss"] + self.config.value_coef * value_loss
        return terms | {
            "loss": loss - self.config.entropy_coef * entropy,
            "policy_loss": terms["loss"],
            "value_loss": value_loss,
            "entropy": entropy,
        }

    def _ends(self, batch: Batch) -> Batch:
        """Return `terminated` for the estimator: the rows that have no future."""
        terminated = batch["terminated"]
        if self.config.bootstrap == "never":
            return {"terminated": terminated | batch["truncated"]}
        return {"terminated": terminated & (self.config.bootstrap != "always")}

    def _value_error(self, value: Tensor, minibatch: Batch) -> Tensor:
        return value_error(value, minibatch, self.config.value_clip, self.config.huber_delta)

    def _scaled_reward(self, batch: Batch, ctx: Context) -> Tensor:
        """Track each environment's discounted return so far, and scale rewards by its deviation."""
        reward, env, gamma = batch["reward"], batch["env"], self.config.gamma
        starts = env.diff(prepend=env[:1] - 1) != 0
        goes_on = ~(batch["terminated"] | batch["truncated"])
        carried, envs = self.state.get("running_return"), int(ctx.sum(starts.long()))
        running = reward.clone()
        if carried is not None and len(carried) == envs:
            running[starts] += gamma * carried[env[starts]]
        factors = (goes_on.roll(1) & ~starts) * gamma
        running = discounted_sum(running.flip(0), factors.flip(0)).flip(0)
        mine = reward.new_zeros(envs).index_put_(
            (env[starts],), (running * goes_on)[starts.roll(-1)]
        )
        self.state["running_return"] = ctx.sum(mine[None])
        returns = ctx.models["policy"].returns
        returns.update(running, batch["weight"], ctx)
        scaled: Tensor = reward * returns.scale
        return torch.clamp(scaled, -10, 10)
