"""What the algorithms that learn from sampled tokens share. Each of them is one small file."""

from typing import ClassVar, Literal

import torch
from pydantic import Field, NonNegativeInt

from etude.algorithms import token_options as options
from etude.algorithms.losses import Estimator, as_terms, corrected, decoupled, kl_estimate
from etude.algorithms.token_options import Average as Average
from etude.core import registry
from etude.core.batch import Batch, per_row
from etude.core.interfaces import Algorithm, Context, GroupConfig, Model, Outputs, Policy

Place = Literal["loss", "reward"]


class SurrogateConfig(GroupConfig):
    added_keys: ClassVar[tuple[str, ...]] = ("importance_cap", "clip_high", "dual_clip")

    lr: float = Field(1e-6, ge=0)
    clip: float = Field(0.2, gt=0)
    """How far the probability ratio may leave 1 and still gain."""
    clip_high: float | None = Field(None, gt=0)
    """How far it may rise, if that is to differ from how far it may fall."""
    dual_clip: float | None = Field(None, gt=1)
    """The ratio beyond which a negative advantage costs no more; null sets none."""
    kl_coef: float = Field(0.0, ge=0)
    """Weight of the KL term to the starting model; 0 keeps no reference model."""
    importance_cap: float = Field(2.0, gt=1)
    """With train.max_staleness: a token whose probability has grown by more is dropped."""
    loss: str = "clipped"
    """The policy's loss: clipped, sequence, sequence_mean, a registered name or module:function."""


class TokenConfig(SurrogateConfig):
    added_keys: ClassVar[tuple[str, ...]] = (
        *SurrogateConfig.added_keys,
        *("kl_estimator", "kl_in", "engine_cap", "refills", "overlong_tokens", "max_ratio"),
    )
    needs = (("kl_estimator", "kl_coef"), ("kl_in", "kl_coef"))

    kl_estimator: Estimator = "k3"
    """With x = log(policy / reference): k1 is x, k2 is x² / 2, and k3 is exp(-x) - 1 + x."""
    kl_in: Place = "loss"
    """Whether the KL term is a loss, or is taken from the reward."""
    average: Average = "token"
    """What weighs the same: each sequence, token, or agent of a team. constant: by the limit."""
    engine_cap: float | None = Field(None, ge=1)
    """Weight each token by the trainer's over the engine's probability, up to this; null by 1."""
    max_ratio: float | None = Field(None, gt=1)
    """A sequence whose mean probability ratio is above it gives no gradient; null keeps all."""
    refills: int = Field(0, ge=0)
    """How often a group that is all right or all wrong is replaced, before it is left out."""
    overlong_tokens: NonNegativeInt | Literal["auto"] = 0
    """Over this many tokens before the limit, the reward falls by up to 1. auto is a fifth."""


class Anchored(Algorithm):
    """Keeps the starting model if there is a KL term."""

    def __init__(self, config: SurrogateConfig) -> None:
        super().__init__(config)
        self.policy_loss = registry.find("loss", config.loss, "algorithm.loss")

    def models(self, policy: Policy) -> dict[str, Model]:
        models = super().models(policy)
        if self.config.kl_coef:
            models["reference"] = Model(policy.reference(), "frozen")
        return models

    def _surrogate(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        """The terms of `algorithm.loss`: by default, min(ratio × A, clipped ratio × A)."""
        return corrected(as_terms(self.policy_loss(outputs, minibatch, self.config)), minibatch)


class TokenAlgorithm(Anchored):
    """A clipped policy gradient with a KL term. A subclass says what the advantages are.

    It minimises Σ weight × (-min(ratio × A, clipped ratio × A) + kl_coef × KL) over the tokens
    (arXiv:2402.03300, eq. 3). `prepare` finds A and the weights, `loss` the bracket, and the
    backend takes the sum.
    """

    Config = TokenConfig

    def estimate(self, batch: Batch, ctx: Context) -> Batch:
        """Add `advantage`, [B] or [B, T]. `penalty` [B, T] is the KL that the reward pays."""
        raise NotImplementedError(f"{type(self).__name__} must define estimate(batch, ctx).")

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        batch = self._with_old_logprobs(batch, ctx)
        batch = self._with_penalties(batch, ctx)
        batch = self.estimate(batch, ctx)
        batch["weight"] = options.averaged(batch, self.config.average)
        return batch | {"skip": ~batch["weight"].any(1) | batch.get("skip", False)}

    def prepare_step(self, minibatch: Batch, ctx: Context) -> Batch:
        if self.config.average == "constant":
            minibatch["weight"] = options.by_limit(minibatch, ctx)
        return minibatch

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        config, logprob = self.config, outputs["logprob"]
        old = logprob.detach().where(minibatch["single_step"], minibatch["logprob"])
        minibatch = minibatch | {"logprob": old}
        terms = self._surrogate(outputs, minibatch)
        if self._has_kl_in("loss"):
            kl = self._kl(logprob, minibatch)
            terms |= {"loss": per_row(terms["loss"], kl) + config.kl_coef * kl, "kl": kl}
        if config.max_ratio:
            kept = options.within_ratio(logprob, minibatch, config.max_ratio)
            terms["loss"] = terms["loss"] * per_row(kept, terms["loss"])
        return terms | {"entropy": outputs["entropy"]}

    def needs_old_logprobs(self) -> bool:
        """Say whether anything but the ratio reads the trainer's probabilities before a step."""
        return bool(self.config.engine_cap) or self._has_kl_in("reward")

    def _with_old_logprobs(self, batch: Batch, ctx: Context) -> Batch:
        """Put the trainer's `logprob` in place of the engine's, and weight by their ratio."""
        config, weight, sampled = self.config, batch["weight"], batch["logprob"]
        rows = int(ctx.sum(torch.ones_like(batch["group"])))
        stale = "staleness" in batch and bool(ctx.sum(batch["staleness"]))
        # With one step to a batch, the policy being trained is still the one that sampled.
        single_step = config.steps_per_batch(rows) == 1 and not stale
        batch["single_step"] = torch.tensor(single_step, device=weight.device)
        if single_step and not self.needs_old_logprobs():
            return batch
        present = ctx.score("policy", batch)["logprob"]
        if stale:
            batch = decoupled(batch, present, config.importance_cap, ctx)
        if config.engine_cap:  # a stale row's weight has the engine's part in it already
            fresh = weight * (batch["staleness"] == 0)[:, None] if stale else weight
            ratio = options.engine_importance(present, sampled, fresh, config.engine_cap, ctx)
            batch["importance"] = batch.get("importance", 1.0) * ratio
        return batch | {"logprob": present}

    def _with_penalties(self, batch: Batch, ctx: Context) -> Batch:
        """Add `reference_logprob` and the tokens' `penalty`. Excess length costs `reward`."""
        config = self.config
        batch["penalty"] = torch.zeros_like(batch["weight"])
        if config.kl_coef:
            batch["reference_logprob"] = ctx.score("reference", batch)["logprob"]
        if self._has_kl_in("reward"):
            kl = self._kl(batch["logprob"], batch)
            ctx.log("kl", options.token_mean(kl, batch["weight"], ctx))
            batch["penalty"] = config.kl_coef * kl
        if span := config.overlong_tokens:
            batch["reward"] = batch["reward"] - options.overlong_penalty(batch, span)
        return batch

    def _has_kl_in(self, place: Place) -> bool:
        return bool(self.config.kl_coef) and self.config.kl_in == place

    def _kl(self, logprob: torch.Tensor, batch: Batch) -> torch.Tensor:
        reference, weight = batch["reference_logprob"], batch["weight"]
        return kl_estimate(logprob, reference, weight, self.config.kl_estimator)
