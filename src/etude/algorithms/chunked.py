"""PPO and GRPO for a policy that emits H actions of D dimensions at once.

A row is a chunk. Its `mask` [B, H] is false where the episode had ended before an action.
"""

from collections.abc import Mapping
from typing import Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from etude.algorithms.advantages import discounted_sum
from etude.algorithms.grpo import ComparingConfig, equal_groups, may_skip, without_advantage
from etude.algorithms.losses import as_terms, corrected, decoupled, kl_estimate
from etude.algorithms.ppo import PPO
from etude.algorithms.tokens import Anchored
from etude.core import registry
from etude.core.batch import Batch, per_row
from etude.core.config import Config
from etude.core.interfaces import Context, Outputs, Update

Level = Literal["chunk", "action", "dimension"]


class LevelSettings(Config):
    """The settings of an algorithm that knows chunks."""

    logprob_level: Level = "action"
    """What has a probability ratio of its own: a chunk, each action, or each dimension."""


class ChunkSettings(LevelSettings):
    demo_coef: float = Field(0.0, ge=0)
    """Weight of the imitation loss on the demonstrations of data.path."""


def at_level(values: Tensor, mask: Tensor, level: Level) -> Tensor:
    """Sum the executed entries of [B, H, D] to [B], [B, H] or [B, H, D]."""
    values = torch.where(mask[..., None], values, 0.0)
    return values if level == "dimension" else values.sum((1, 2) if level == "chunk" else 2)


def leveled(batch: Batch, config: Any, ctx: Context) -> Batch:
    """Give `logprob`, `weight` and `advantage` the shape of `config.logprob_level`."""
    mask, level = batch["mask"], config.logprob_level
    executed = at_level(torch.ones_like(batch["logprob"]), mask, level) > 0
    batch = batch | {
        "logprob": at_level(batch["logprob"], mask, level),
        "weight": per_row(batch["weight"], executed) * executed,
        "advantage": per_row(batch["advantage"], executed).expand(executed.shape),
    }
    if "staleness" in batch:
        proximal = at_level(ctx.score("policy", batch)["logprob"], mask, level)
        batch = decoupled(batch, proximal, config.importance_cap, ctx)
    return batch


def episode_of(batch: Batch) -> Tensor:
    """Return [B], the number of each row's episode."""
    last: Tensor = batch["last"]
    return last.cumsum(0) - last.long()


def by_episode(batch: Batch) -> Tensor:
    """Return the weights with which each episode counts the same, however long it is."""
    weight, episode = batch["weight"], episode_of(batch)
    entries = (weight > 0).reshape(len(episode), -1).sum(1).float()
    sizes = torch.zeros_like(entries).index_add_(0, episode, entries).clamp(min=1)
    return weight / per_row(sizes[episode], weight)


def forward(models: Mapping[str, Any], minibatch: Batch, config: Any) -> Outputs:
    outputs = dict(models["policy"].evaluate(minibatch["obs"], minibatch["action"]))
    for name in ("logprob", "entropy"):
        outputs[name] = at_level(outputs[name], minibatch["mask"], config.logprob_level)
    if getattr(config, "demo_coef", 0):  # each row comes with a demonstrated chunk
        demo = minibatch["demo"]
        losses = models["policy"].imitate(demo["obs"], demo["action"], demo["key"])
        outputs["demo_loss"] = (losses * demo["mask"]).sum(1) / demo["mask"].sum(1).clamp(min=1)
    return outputs


def with_terms(terms: Outputs, **added: tuple[float, Tensor]) -> Outputs:
    """Add each named term to the loss, times its coefficient."""
    loss = terms["loss"]
    for coefficient, term in added.values():
        loss = loss + coefficient * per_row(term, loss)
    return terms | {"loss": loss} | {name: term for name, (_, term) in added.items()}


def _with_demos(terms: Outputs, outputs: Outputs, config: Any) -> Outputs:
    if not config.demo_coef:
        return terms
    return with_terms(terms, demo_loss=(config.demo_coef, outputs["demo_loss"]))


class ChunkPPO(PPO):
    class Config(ChunkSettings, PPO.Config):
        added_keys = (
            *PPO.Config.added_keys,
            *("average", "critic_lr_scale", "critic_warmup", "reward_scale"),
        )

        lr: float = Field(1e-4, ge=0)
        epochs: int = Field(2, ge=1)
        minibatch_size: int | None = Field(256, ge=1)
        rollout_steps: int = Field(64, ge=1)
        """Steps per environment per iteration, rounded up to whole episodes."""
        normalize_reward: bool = False
        reward_scale: float = Field(1.0, gt=0)
        """What rewards are multiplied by before they are learned from."""
        reward_level: Literal["chunk", "action"] = "chunk"
        """What has a reward, a value and an advantage of its own. Dimensions share an action's."""
        critic_lr_scale: float = Field(1.0, gt=0)
        """The critic's learning rate, as a multiple of the policy's."""
        critic_warmup: int = Field(0, ge=0)
        """Optimiser steps at the start in which only the critic has a gradient."""
        average: Literal["sequence", "token"] = "token"
        """Whether each episode weighs the same (sequence), or each chunk (token)."""

        @model_validator(mode="after")
        def _has_a_ratio_for_each_advantage(self) -> Self:
            if (self.reward_level, self.logprob_level) == ("action", "chunk"):
                raise ValueError(
                    "algorithm.reward_level=action gives each action an advantage, and "
                    "logprob_level=chunk one ratio for them all. Set that to action or dimension."
                )
            return self

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.critic_warmup:
            self.state["steps"] = torch.tensor(0)

    def updates(self) -> dict[str, Update]:
        critic = ("policy.critic.", self.config.critic_lr_scale)
        return {"policy": Update(self.loss, self.forward, part_scales=[critic])}

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        config, by_action = self.config, self.config.reward_level == "action"
        value = batch["value"] if by_action else batch["value"][:, 0]
        steps = self._steps(batch, ctx)
        steps["next_value"] = steps["next_value"].where(steps["last"], steps["value"].roll(-1))
        advantage = self.advantage(steps, config)
        if by_action:
            advantage = torch.zeros_like(value).masked_scatter(batch["mask"], advantage)
        batch |= {"advantage": advantage, "value": value, "return": advantage + value}
        batch = leveled(batch, config, ctx)
        if config.average == "sequence":
            batch["weight"] = by_episode(batch)
        return batch

    def _steps(self, batch: Batch, ctx: Context) -> Batch:
        """Return what the estimator takes for steps: the chunks, or their executed actions."""
        mask, gamma = batch["mask"], self.config.gamma
        rewards = self.config.reward_scale * batch["rewards"]
        times, length = torch.arange(mask.shape[1], device=mask.device), mask.sum(1)
        discounted, discount = (rewards * gamma**times).sum(1), gamma**length
        scale = self._scale(discounted, discount, batch, ctx)
        steps = {key: batch[key] for key in ("last", "next_value")} | self._ends(batch)
        if self.config.reward_level == "chunk":
            value = batch["value"][:, 0]
            return steps | {"reward": scale * discounted, "value": value, "discount": discount}
        ends = times == length[:, None] - 1  # a chunk's last action takes the chunk's flags
        steps = {key: (x[:, None] * ends)[mask] for key, x in steps.items()}
        return steps | {"reward": scale * rewards[mask], "value": batch["value"][mask]}

    def _scale(self, reward: Tensor, discount: Tensor, batch: Batch, ctx: Context) -> Any:
        """Return what `normalize_reward` multiplies by, after tracking these chunks' returns."""
        if not self.config.normalize_reward:
            return 1.0
        returns = ctx.models["policy"].returns
        returns.update(discounted_sum(reward, ~batch["last"] * discount), batch["weight"], ctx)
        return returns.scale.clamp(max=100)  # all returns may be 0 at first

    def prepare_step(self, minibatch: Batch, ctx: Context) -> Batch:
        minibatch = super().prepare_step(minibatch, ctx)
        if self.config.critic_warmup:
            self.state["steps"] = self.state["steps"] + 1
            minibatch["warming"] = self.state["steps"] <= self.config.critic_warmup
        return minibatch

    def forward(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        return forward(models, minibatch, self.config)

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        config, target = self.config, minibatch["return"]
        terms = corrected(as_terms(self.policy_loss(outputs, minibatch, config)), minibatch)
        value, warming = outputs["value"], minibatch.get("warming")
        if warming is not None:
            value = outputs.get("detached_value", value).where(warming, value)
        value_loss = self._value_error(value if target.ndim == 2 else value[:, 0], minibatch)
        terms = with_terms(
            terms | {"policy_loss": terms["loss"]},
            value_loss=(config.value_coef, value_loss),
            entropy=(-config.entropy_coef, outputs["entropy"]),
        )
        terms = _with_demos(terms, outputs, config)
        if warming is not None:
            alone = config.value_coef * per_row(value_loss, terms["loss"])
            terms["loss"] = torch.where(warming, alone, terms["loss"])
        return terms


class ChunkGRPO(Anchored):
    """A group is episodes from one initial state. Each chunk gets its episode's advantage."""

    class Config(ChunkSettings, ComparingConfig):
        added_keys = (*ComparingConfig.added_keys, "shared_start")

        lr: float = Field(1e-4, ge=0)
        minibatch_size: int | None = Field(256, ge=1)
        """Chunks per optimiser step; null takes the whole batch."""
        average: Literal["sequence", "token"] = "sequence"
        """Whether each episode weighs the same (sequence), or each chunk (token)."""
        success_band: tuple[float, float] = (0.0, 1.0)
        """Groups whose share of successes lies outside it are dropped. Its ends are inside."""
        shared_start: bool = True
        """Whether a group's episodes have one task and initial state, or each its own."""

        @model_validator(mode="after")
        def _is_a_band(self) -> Self:
            if not 0 <= self.success_band[0] <= self.success_band[1] <= 1:
                raise ValueError(
                    f"algorithm.success_band={list(self.success_band)} holds no share. Give "
                    "[low, high] between 0 and 1, such as [0.1, 0.9]."
                )
            return self

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.advantage = registry.find("advantage", config.advantage, "algorithm.advantage")

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        config, last, episode = self.config, batch["last"], episode_of(batch)
        total = batch["reward"].new_zeros(int(last.sum())).index_add_(0, episode, batch["reward"])
        episodes = {"reward": total, "group": batch["group"][last]}
        equal = equal_groups(episodes, ctx)[episode]
        kept = self._in_band(episodes["group"], batch["success"][last], ctx)[episode]
        batch["advantage"] = self.advantage(episodes, config)[episode]
        batch = leveled(self._keeping(kept, batch), config, ctx)
        if config.average == "sequence":
            batch["weight"] = by_episode(batch)
        if config.kl_coef:
            reference = ctx.score("reference", batch)["logprob"]
            batch["reference_logprob"] = at_level(reference, batch["mask"], config.logprob_level)
        if may_skip(config) and self._loss_is_only_the_surrogate():
            batch["skip"] |= equal & without_advantage(batch)
        return batch

    def _in_band(self, group: Tensor, success: Tensor, ctx: Context) -> Tensor:
        """Say of each episode whether its group's share of successes is in `success_band`."""
        low, high = self.config.success_band
        member = torch.unique(group, return_inverse=True)[1]
        share = (member.bincount(success.double()) / member.bincount())[member]
        kept: Tensor = (share >= low) & (share <= high)
        ctx.log("dropped_groups", ctx.sum((~kept).float()) / ctx.sum(torch.ones_like(kept).float()))
        return kept

    def _keeping(self, kept: Tensor, batch: Batch) -> Batch:
        if self.config.demo_coef:  # a dropped group's rows still carry their demonstrations
            return batch | {"advantage": batch["advantage"] * kept, "skip": torch.zeros_like(kept)}
        return batch | {"weight": batch["weight"] * kept, "skip": ~kept}

    def forward(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        return forward(models, minibatch, self.config)

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        config, terms = self.config, self._surrogate(outputs, minibatch)
        if config.kl_coef:
            reference, weight = minibatch["reference_logprob"], minibatch["weight"]
            kl = kl_estimate(outputs["logprob"], reference, weight)
            terms = with_terms(terms, kl=(config.kl_coef, kl))
        return _with_demos(terms, outputs, config) | {"entropy": outputs["entropy"]}

    def _loss_is_only_the_surrogate(self) -> bool:
        added = self.config.kl_coef or self.config.demo_coef
        return type(self).loss is ChunkGRPO.loss and not added
