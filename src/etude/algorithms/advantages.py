"""Advantages. An estimator takes `(batch, config)` and returns one value for each row."""

from typing import Any

import torch
from torch import Tensor

from etude.core.batch import Batch
from etude.core.errors import InputError
from etude.core.interfaces import Context, Outputs


def discounted_sum(values: Tensor, factors: Tensor) -> Tensor:
    """Return x with x[t] = values[t] + factors[t] * x[t + 1], and 0 beyond the last row.

    Each pass doubles how far the sums reach, so T steps take log2(T) passes, on any device.
    """
    total = values.clone()
    x: Any = total
    links: Any = factors.clone()
    if total.is_cpu:  # the same memory, with a fifth of the overhead for each operation
        x, links = x.numpy(), links.numpy()
    reach = 1
    while reach < len(x) and links[:-reach].any():
        x[:-reach] += links[:-reach] * x[reach:]
        links[:-reach] = links[:-reach] * links[reach:]
        reach *= 2
    return total


def with_values(batch: Batch, ctx: Context, scored: Outputs | None = None) -> Batch:
    """Add the critic's `value` of each observation, and `next_value` of the one that followed.

    Args:
        scored: What `ctx.score("policy", batch)` gave, if it has been called already.
    """
    scored, last = scored or ctx.score("policy", batch), batch["last"]
    if "value" not in scored:
        raise InputError("This algorithm needs a critic. Return 'value' from evaluate().")
    final = ctx.score("policy", {"obs": batch["final"]["obs"], "action": batch["action"][last]})
    following = scored["value"].roll(-1).masked_scatter(last, final["value"])
    return batch | {"value": scored["value"], "next_value": following}


def gae(batch: Batch, config: Any) -> Tensor:
    """Generalised advantage estimation (arXiv:1506.02438, eq. 16).

    A time limit bootstraps from `next_value` and a termination does not. Both end the trace.
    A row that spans several steps has a `discount` of its own.
    """
    gamma = batch.get("discount", config.gamma)
    future = torch.where(batch["terminated"], 0.0, batch["next_value"])
    errors = batch["reward"] + gamma * future - batch["value"]
    return discounted_sum(errors, ~batch["last"] * (gamma * config.gae_lambda))


def _group_sum(values: Tensor, member: Tensor) -> Tensor:
    return torch.zeros_like(values).index_add_(0, member, values)[member]


def all_equal_in_group(batch: Batch) -> Tensor:
    """Return [B], true where every reward in the row's group is the same."""
    reward, member = batch["reward"], batch["group"].unique(return_inverse=True)[1]
    best = reward.scatter_reduce(0, member, reward, "amax", include_self=False)[member]
    return _group_sum((reward != best).long(), member) == 0


def group_relative(batch: Batch, config: Any) -> Tensor:
    """Each reward's distance from its group's mean, in standard deviations (arXiv:2402.03300)."""
    reward, member = batch["reward"], batch["group"].unique(return_inverse=True)[1]
    size = _group_sum(torch.ones_like(reward), member)
    # Rounding in the mean of equal rewards must not be blown up by their tiny deviation.
    centred = torch.where(
        all_equal_in_group(batch), 0.0, reward - _group_sum(reward, member) / size
    )
    deviation = (_group_sum(centred.square(), member) / (size - 1).clamp(min=1)).sqrt()
    return centred / (deviation + 1e-6)


def whiten(values: Tensor, weight: Tensor, ctx: Context) -> Tensor:
    """Scale to mean 0 and variance 1 under `weight`, which sums to 1. A lone value becomes 0."""
    centred = values - ctx.sum(weight * values)
    return centred / (ctx.sum(weight * centred.square()).sqrt() + 1e-8)
