"""Checks of a pipeline's samples, and of learning from them."""

from collections.abc import Iterator
from typing import Any

import torch

from etude.algorithms.advantages import all_equal_in_group
from etude.backends.single import SingleBackend
from etude.core.batch import Batch, num_rows, select
from etude.run.checks import learning
from etude.run.checks.finding import Finding, verdict

_GROUPS = 2


def _check_rewards(batch: Batch) -> Finding:
    reward, equal = batch["reward"][~batch["failed"]], all_equal_in_group(batch)
    return verdict(
        "rewards",
        "Within each group all samples score the same, so every advantage is zero. Use a reward "
        "with partial credit, or a larger algorithm.group_size."
        if equal.all()
        else None,
        f"Mean {reward.mean():.3g}, from {reward.min():.3g} to {reward.max():.3g}.",
    )


def examine(task: Any, backend: SingleBackend, loaded: int) -> Iterator[Finding]:
    policy, config = task.policy, task.recipe.algorithm
    size = " × ".join(map(str, policy.family.size(policy.sampler)))
    trained = sum(p.numel() for p in policy.parameters() if p.requires_grad)
    yield Finding(
        "pipeline", "note", f"{policy.family.title} at {size}; {trained:,} weights learn."
    )
    units = min(config.minibatch_size if task.has_epochs else _GROUPS, task.units())
    batch = task.build_source(config, range(units)).collect(0)
    if not task.has_epochs:
        yield _check_rewards(batch)
        if "logprob" in batch:
            yield learning.check_ratio(backend, batch)
        # Rewards that differ, so that a dull batch does not pass for a broken network.
        batch["reward"] = torch.randn(num_rows(batch))
    prepared, batches = backend.prepare(batch, 0.0), task.units() / units
    # Rows enough that both of Wan2.2's transformers have some.
    minibatch = select(prepared, slice(max(num_rows(prepared) // units, 16)))
    finding, activations = learning.check_gradients(backend, minibatch)
    yield finding
    rows = backend.algorithm.rows_per_step() or batches * num_rows(prepared)
    growth = min(rows, backend.config.micro_batch_size or rows) / num_rows(minibatch)
    yield learning.estimate_memory(
        backend,
        batch,
        loaded=loaded,
        batches=batches,
        activations=activations * growth,
        generation=0,
    )
