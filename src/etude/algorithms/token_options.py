"""What a `TokenAlgorithm` can add to its objective. Each function serves one of its keys."""

from typing import Literal

from torch import Tensor

from etude.algorithms.losses import log_ratio
from etude.core.batch import Batch
from etude.core.interfaces import Context

Average = Literal["sequence", "token", "constant", "agent"]


def token_mean(values: Tensor, weight: Tensor, ctx: Context) -> Tensor:
    """The mean over every rank of [B, T] values, which are 0 where `weight` is."""
    return ctx.sum(values.flatten()) / ctx.sum(weight.flatten()).clamp(min=1)


def averaged(batch: Batch, average: Average) -> Tensor:
    """Return the tokens' weights. The backend divides by their sum over an optimiser step."""
    weight: Tensor = batch["weight"]
    if average == "agent" and "speaker" in batch:
        weight = by_agent(weight, batch["speaker"])
    if average in ("sequence", "agent"):
        weight = weight / weight.sum(1, keepdim=True).clamp(min=1)
    return weight


def by_agent(weight: Tensor, speaker: Tensor) -> Tensor:
    """Have each agent's tokens in an episode add up to 1 (WideSeek-R1, arXiv:2602.04634)."""
    totals = weight.new_zeros(len(weight), int(speaker.max()) + 1).scatter_add_(1, speaker, weight)
    return weight / totals.gather(1, speaker).clamp(min=1)


def by_limit(minibatch: Batch, ctx: Context) -> Tensor:
    """Divide by the tokens that there was room for, however many came (arXiv:2503.20783)."""
    counted: Tensor = minibatch["weight"] > 0
    return counted / ctx.sum(minibatch["limit"] * counted.any(1)).clamp(min=1)


def overlong_penalty(batch: Batch, tokens: int | Literal["auto"]) -> Tensor:
    """Rise from 0 to 1 over the last `tokens` before the limit (arXiv:2503.14476, eq. 13)."""
    obs, limit = batch["obs"], batch["limit"]
    left: Tensor = limit - (obs["mask"].sum(1) if "mask" in obs else obs["length"])
    used: Tensor = 1 - left / (limit / 5 if tokens == "auto" else tokens)
    return used.clamp(0, 1)


def engine_importance(
    trainer: Tensor, engine: Tensor, weight: Tensor, cap: float, ctx: Context
) -> Tensor:
    """Return each token's ratio of the trainer's to the engine's probability, up to `cap`."""
    gap = log_ratio(trainer, engine, weight)
    ctx.log("engine_gap", token_mean(gap.abs(), weight, ctx))
    return gap.exp().clamp(max=cap)


def within_ratio(logprob: Tensor, minibatch: Batch, most: float) -> Tensor:
    """Return [B], true where a sequence's mean probability ratio is at most `most`."""
    counted: Tensor = minibatch["weight"] > 0
    ratio = log_ratio(logprob.detach(), minibatch["logprob"], minibatch["weight"]).exp()
    return (ratio * counted).sum(1) <= most * counted.sum(1)
