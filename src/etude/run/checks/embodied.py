"""Checks of an embodied recipe, on one small batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from etude.backends.single import SingleBackend
from etude.core.batch import Batch, num_rows, select
from etude.run.checks import learning
from etude.run.checks.finding import Finding, conformance_findings, verdict

_UNITS = 8


def _check_rewards(batch: Batch) -> Finding:
    return verdict(
        "reward",
        None
        if len(batch["reward"].unique()) > 1
        else f"Every chunk of {int(batch['last'].sum())} episodes has the reward "
        f"{batch['reward'][0]:g}, so there is nothing to learn from. Fine-tune on demonstrations "
        "first, and give that run as policy.model.",
        f"{batch['success'][batch['last']].float().mean():.0%} of the episodes succeed.",
    )


def examine(task: Any, backend: SingleBackend, loaded: int) -> Iterator[Finding]:
    config, total = task.recipe.algorithm, task.units()
    if task.factory:
        yield from conformance_findings(task.factory.simulator)
    for count in sorted({total if task.has_epochs else min(total, _UNITS), total}):
        source = task.layered(task.build_source(config, range(count)), backend.ranks)
        with contextlib.closing(source):
            batch = source.collect(0)
        if "logprob" not in batch or len(batch["reward"].unique()) > 1:
            break  # or else a rare success may take a whole batch to show
    if "logprob" in batch:
        yield _check_rewards(batch)
        yield learning.check_ratio(backend, batch)
        # Rewards that differ, so that a dull batch does not pass for a broken network.
        rewards = torch.randn(batch["mask"].shape) * batch["mask"]
        batch = batch | {"rewards": rewards, "reward": rewards.sum(1)}
    if getattr(config, "critic_warmup", 0):  # during which no gradient reaches the policy
        backend.algorithm.config = config.model_copy(update={"critic_warmup": 0})
    prepared = backend.prepare(batch, progress=0.0)
    rows = task.recipe.backend.micro_batch_size or config.minibatch_size or num_rows(batch)
    minibatch = select(prepared, slice(max(rows, 2)))
    if minibatch["weight"].any():
        finding, activations = learning.check_gradients(backend, minibatch)
        yield finding
        yield learning.estimate_memory(
            backend,
            batch,
            loaded=loaded,
            batches=1 if task.labels else total / count,
            activations=activations * max(1, rows / num_rows(minibatch)),
            generation=0,
        )
    else:
        yield Finding("gradients", "note", "Not checked, as these few episodes gave no sample.")
