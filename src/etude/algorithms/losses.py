"""Terms of a loss, for each sample or token. The backend weights and sums them."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from etude.core.batch import Batch, per_row
from etude.core.errors import InputError
from etude.core.interfaces import Context, Outputs

Estimator = Literal["k1", "k2", "k3"]


def log_ratio(logprob: Tensor, other: Tensor, weight: Tensor) -> Tensor:
    # Mask before any exp: padding may hold inf, and inf * 0 is NaN.
    return torch.where(weight > 0, logprob - other, 0.0)


def clipped_policy_loss(outputs: Outputs, minibatch: Batch, config: Any) -> Outputs:
    """PPO's clipped surrogate (arXiv:1707.06347, eq. 7), with how far the policy has moved.

    `clip_high` sets the upper bound apart. `dual_clip` caps what a sample can lose as its ratio
    grows against a negative advantage (arXiv:1912.09729).
    """
    shift = log_ratio(outputs["logprob"], minibatch["logprob"], minibatch["weight"])
    return _clipped(shift, minibatch["advantage"], config)


def sequence_policy_loss(outputs: Outputs, minibatch: Batch, config: Any) -> Outputs:
    """The same with one ratio for each sequence: the product of its tokens' ratios."""
    shift = log_ratio(outputs["logprob"], minibatch["logprob"], minibatch["weight"])
    return _clipped(shift.sum(1).clamp(max=20), _of_sequences(minibatch), config)


def sequence_mean_policy_loss(outputs: Outputs, minibatch: Batch, config: Any) -> Outputs:
    """The same with their geometric mean (arXiv:2507.18071, eq. 7)."""
    shift = log_ratio(outputs["logprob"], minibatch["logprob"], minibatch["weight"])
    length = (minibatch["weight"] > 0).sum(1).clamp(min=1)
    return _clipped(shift.sum(1) / length, _of_sequences(minibatch), config)


def _of_sequences(minibatch: Batch) -> Tensor:
    if minibatch["advantage"].ndim > 1:
        raise InputError(
            "This algorithm gives each token an advantage, and this algorithm.loss takes one for "
            "each sequence. Set algorithm.loss=clipped."
        )
    return minibatch["advantage"]


def _clipped(shift: Tensor, advantage: Tensor, config: Any) -> Outputs:
    ratio = shift.exp()
    advantage = per_row(advantage, ratio)
    clipped = ratio.clamp(1 - config.clip, 1 + (getattr(config, "clip_high", None) or config.clip))
    gain = torch.minimum(ratio * advantage, clipped * advantage)
    if cap := getattr(config, "dual_clip", None):
        gain = torch.where(advantage < 0, torch.maximum(gain, cap * advantage), gain)
    return {
        "loss": -gain,
        "approx_kl": ratio - 1 - shift,
        "clip_fraction": (ratio != clipped).float(),
    }


def value_error(
    value: Tensor, minibatch: Batch, clip: float | None, huber_delta: float | None = None
) -> Tensor:
    """The critic's squared error. Beyond `huber_delta` it goes on along its tangent.

    A value gains nothing by moving further than `clip` from that of sampling.
    """

    def cost(value: Tensor) -> Tensor:
        if huber_delta:
            return 2 * huber_loss(value, minibatch["return"], reduction="none", delta=huber_delta)
        return (value - minibatch["return"]).square()

    if not clip:
        return cost(value)
    old = minibatch["value"]
    return cost(value).maximum(cost(value.clamp(old - clip, old + clip)))


def decoupled(batch: Batch, proximal: Tensor, cap: float, ctx: Context) -> Batch:
    """Prepare samples of older weights for the decoupled objective (arXiv:2110.00641).

    `logprob` becomes `proximal`, that of the weights about to be updated, so the clip bounds this
    update alone. `importance` makes up for the older weights, and is 0 where it would pass `cap`.
    """
    weight = batch["weight"]
    stale = weight * per_row(batch["staleness"] > 0, weight)
    importance = log_ratio(proximal, batch["logprob"], stale).exp()
    over = importance > cap
    ctx.log("over_cap", ctx.sum((weight * over).flatten()) / ctx.sum(weight.flatten()).clamp(1e-12))
    return batch | {
        "logprob": proximal,
        "behaviour_logprob": batch["logprob"],
        "importance": importance.masked_fill(over, 0.0),
    }


def corrected(terms: Outputs, minibatch: Batch) -> Outputs:
    """Weight a policy's loss by `importance`, if its samples came from other probabilities."""
    if "importance" not in minibatch:
        return terms
    importance, weight = minibatch["importance"], minibatch["weight"]
    loss = per_row(terms["loss"], weight)  # one that is given for a whole sequence, to its tokens
    return terms | {"loss": loss * importance}


def kl_estimate(
    logprob: Tensor, reference: Tensor, weight: Tensor, estimator: Estimator = "k3"
) -> Tensor:
    """Estimate KL(policy || reference). k1 is unbiased, k2 is never negative, and k3 is both."""
    shift = log_ratio(reference, logprob, weight)
    if estimator != "k3":
        return -shift if estimator == "k1" else shift.square() / 2
    return shift.exp() - 1 - shift


def as_terms(result: Tensor | Outputs) -> Outputs:
    return dict(result) if isinstance(result, dict) else {"loss": result}
