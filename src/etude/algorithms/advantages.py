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


def _group_sum(values: Tensor, batch: Batch) -> Tensor:
    """Sum over the rows of each row's group that have a reward."""
    member = batch["group"].unique(return_inverse=True)[1]
    values = values.masked_fill(batch["failed"], 0) if "failed" in batch else values
    return torch.zeros_like(values).index_add_(0, member, values)[member]


def _group_size(batch: Batch) -> Tensor:
    return _group_sum(torch.ones_like(batch["reward"]), batch)


def all_equal_in_group(batch: Batch) -> Tensor:
    """Return [B], true where every reward in the row's group is the same."""
    reward, member = batch["reward"], batch["group"].unique(return_inverse=True)[1]
    reward = reward.masked_fill(batch["failed"], -torch.inf) if "failed" in batch else reward
    best = reward.scatter_reduce(0, member, reward, "amax", include_self=False)[member]
    return _group_sum((reward != best).long(), batch) == 0


def _centred(batch: Batch, counts: Tensor) -> Tensor:
    mean = _group_sum(counts * batch["reward"], batch) / _group_sum(counts, batch).clamp(min=1)
    # Rounding in the mean of equal rewards must not be blown up by their tiny deviation.
    idle = all_equal_in_group(batch) | batch.get("failed", False)
    return torch.where(idle, 0.0, batch["reward"] - mean)


def _standardised(batch: Batch, counts: Tensor) -> Tensor:
    """Each row stands `counts` times in its group."""
    distance, size = _centred(batch, counts), _group_sum(counts, batch)
    variance = _group_sum(counts * distance.square(), batch) / (size - 1).clamp(min=1)
    return distance / (variance.sqrt() + 1e-6)


def centred(batch: Batch, config: Any) -> Tensor:
    """Each reward less its group's mean."""
    return _centred(batch, torch.ones_like(batch["reward"]))


def group_relative(batch: Batch, config: Any) -> Tensor:
    """Each reward's distance from its group's mean, in standard deviations (arXiv:2402.03300)."""
    return _standardised(batch, torch.ones_like(batch["reward"]))


def by_turn(batch: Batch, config: Any) -> Tensor:
    """As `group_relative`, in a group where an episode counts once for each of its `turns`."""
    return _standardised(batch, batch.get("turns", torch.ones_like(batch["reward"])).float())


def leave_one_out(batch: Batch, config: Any) -> Tensor:
    """Each reward less the mean of the others in its group."""
    size = _group_size(batch)
    return centred(batch, config) * size / (size - 1).clamp(min=1)


def whiten(values: Tensor, weight: Tensor, ctx: Context) -> Tensor:
    """Scale to mean 0 and variance 1 under `weight`, which sums to 1. A lone value becomes 0."""
    distance = values - ctx.sum(weight * values)
    return distance / (ctx.sum(weight * distance.square()).sqrt() + 1e-8)


def whiten_tokens(values: Tensor, weight: Tensor, ctx: Context) -> Tensor:
    """Whiten [B, T] over the tokens that count, on every rank. Equal values all become 0."""
    share = weight.flatten().double()
    share = share / ctx.sum(share).clamp(min=1e-12)
    return whiten(values.flatten().double(), share, ctx).float().view_as(weight) * (weight > 0)
