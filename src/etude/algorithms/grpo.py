"""Group Relative Policy Optimization (arXiv:2402.03300): a group's answers replace the critic."""

import copy
from typing import Literal

from pydantic import Field, field_validator

from etude.algorithms.advantages import all_equal_in_group
from etude.algorithms.losses import as_terms, corrected, decoupled, kl_estimate
from etude.core import registry
from etude.core.batch import Batch
from etude.core.interfaces import Algorithm, Context, GroupConfig, Model, Outputs, Policy


class GRPO(Algorithm):
    class Config(GroupConfig):
        added_keys = ("importance_cap", "clip_high", "dual_clip")

        name: str = "grpo"
        lr: float = Field(1e-6, ge=0)
        clip: float = Field(0.2, gt=0)
        """How far the probability ratio may leave 1 and still gain."""
        clip_high: float | None = Field(None, gt=0)
        """How far it may rise, if that is to differ from how far it may fall."""
        dual_clip: float | None = Field(None, gt=1)
        """The ratio beyond which a negative advantage costs no more; null sets none."""
        kl_coef: float = Field(0.0, ge=0)
        """Weight of the KL term to the starting model; 0 keeps no reference model."""
        average: Literal["sequence", "token"] = "sequence"
        """Whether each completion weighs the same, as in the paper, or each token."""
        skip_equal_groups: bool = True
        """Don't compute groups whose rewards are all equal, where their gradient is 0."""
        importance_cap: float = Field(2.0, gt=1)
        """With train.max_staleness: a token whose probability has grown by more is dropped."""
        advantage: str = "group"
        """The estimator: a registered name or module:function."""
        loss: str = "clipped"
        """The policy's loss: a registered name or module:function."""

        @field_validator("group_size")
        @classmethod
        def _has_something_to_compare(cls, size: int) -> int:
            if size < 2:
                raise ValueError(
                    "GRPO scores a sample against its group's mean, so with one sample every "
                    "advantage is zero. Set it to 2 or more."
                )
            return size

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.advantage = registry.find("advantage", config.advantage, "algorithm.advantage")
        self.policy_loss = registry.find("loss", config.loss, "algorithm.loss")

    def models(self, policy: Policy) -> dict[str, Model]:
        models = super().models(policy)
        if self.config.kl_coef:
            models["reference"] = Model(copy.deepcopy(policy), "frozen")
        return models

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        batch["advantage"] = self.advantage(batch, self.config)
        if self.config.average == "sequence":
            batch["weight"] = batch["weight"] / batch["weight"].sum(1, keepdim=True).clamp(min=1)
        equal = all_equal_in_group(batch)
        rows = int(ctx.sum(equal.new_ones(equal.shape)))
        ctx.log("equal_groups", ctx.sum(equal.float()) / rows)
        if self.config.kl_coef:
            batch["reference_logprob"] = ctx.score("reference", batch)["logprob"]
        elif self.config.skip_equal_groups and self._loss_is_only_the_surrogate():
            batch["skip"] = equal & (batch["advantage"] == 0).reshape(len(equal), -1).all(1)
        # With one step to a batch, the policy being trained is still the one that sampled.
        stale = "staleness" in batch and bool(ctx.sum(batch["staleness"]))
        single_step = self.config.steps_per_batch(rows) == 1 and not stale
        batch["single_step"] = equal.new_tensor(single_step)
        if stale:
            proximal = ctx.score("policy", batch)["logprob"]
            batch = decoupled(batch, proximal, self.config.importance_cap, ctx)
        elif not single_step:
            batch["logprob"] = ctx.score("policy", batch)["logprob"]
        return batch

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        old = outputs["logprob"].detach().where(minibatch["single_step"], minibatch["logprob"])
        minibatch = minibatch | {"logprob": old}
        terms = corrected(as_terms(self.policy_loss(outputs, minibatch, self.config)), minibatch)
        if self.config.kl_coef:
            kl = kl_estimate(
                outputs["logprob"], minibatch["reference_logprob"], minibatch["weight"]
            )
            terms |= {"loss": terms["loss"] + self.config.kl_coef * kl, "kl": kl}
        return terms | {"entropy": outputs["entropy"]}

    def _loss_is_only_the_surrogate(self) -> bool:
        """A user's loss may have a gradient where the advantage is zero, so nothing is skipped."""
        return bool(self.config.loss == "clipped") and type(self).loss is GRPO.loss
