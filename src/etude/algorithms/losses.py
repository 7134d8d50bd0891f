"""Terms of a loss, for each sample or token. The backend weights and sums them."""

from typing import Any

import torch
from torch import Tensor

from etude.core.batch import Batch, per_row
from etude.core.interfaces import Outputs


def log_ratio(logprob: Tensor, other: Tensor, weight: Tensor) -> Tensor:
    # Mask before any exp: padding may hold inf, and inf * 0 is NaN.
    return torch.where(weight > 0, logprob - other, 0.0)


def clipped_policy_loss(outputs: Outputs, minibatch: Batch, config: Any) -> Outputs:
    """PPO's clipped surrogate (arXiv:1707.06347, eq. 7), with how far the policy has moved."""
    shift = log_ratio(outputs["logprob"], minibatch["logprob"], minibatch["weight"])
    ratio = shift.exp()
    advantage = per_row(minibatch["advantage"], ratio)
    clipped = ratio.clamp(1 - config.clip, 1 + config.clip)
    return {
        "loss": -torch.minimum(ratio * advantage, clipped * advantage),
        "approx_kl": ratio - 1 - shift,
        "clip_fraction": (ratio != clipped).float(),
    }


def kl_estimate(logprob: Tensor, reference: Tensor, weight: Tensor) -> Tensor:
    """The k3 estimate of KL(policy || reference): unbiased, and never negative."""
    shift = log_ratio(reference, logprob, weight)
    return shift.exp() - 1 - shift


def as_terms(result: Tensor | Outputs) -> Outputs:
    return dict(result) if isinstance(result, dict) else {"loss": result}
