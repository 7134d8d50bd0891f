"""Runs the checks in order, on the very parts that training would use."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from etude.algorithms.off_policy import ReplayConfig
from etude.backends.single import SingleBackend
from etude.core.batch import num_rows, select
from etude.core.errors import NonFiniteError
from etude.core.interfaces import GroupConfig
from etude.core.recipe import read_recipe
from etude.run.checks import control, embodied, generation, language, learning, replay
from etude.run.checks.finding import Finding, conformance_findings
from etude.run.job import Job
from etude.run.stages.plan import has_stages
from etude.run.stages.run import Stages, job_of

_GROUPS, _ROLLOUT_STEPS = 8, 128


def check(
    recipe: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Any = None,
    policy: Any = None,
    algorithm: Any = None,
    reward: Any = None,
    agent: Any = None,
) -> list[Finding]:
    """Find out why a recipe would not learn. The arguments are as in `etude.train`."""
    given = {"env": env, "policy": policy, "algorithm": algorithm, "reward": reward, "agent": agent}
    return list(findings(recipe, overrides, given))


def findings(
    recipe: str | Path, overrides: Mapping[str, Any] | None, given: dict[str, Any]
) -> Iterator[Finding]:
    draft = read_recipe(recipe, overrides)
    if not has_stages(draft):
        yield from _of_training(Job(draft, given))
        return
    for stage in Stages(draft, given, time.monotonic()).stages:
        name = f"stage {stage.name}"
        if stage.references() or stage.job not in ("train", "collect"):
            later = f"Once it has begun, check RUN/stages/{stage.name}/config.yaml."
            advice = f" It needs an earlier stage. {later}" if stage.job == "train" else ""
            yield Finding(name, "note", f"Its keys are valid.{advice}")
            continue
        yield Finding(name, "ok", "Its keys are valid, and it needs no earlier stage.")
        job = job_of(stage, Path("RUN"), given)
        yield from _of_training(job) if stage.job == "train" else _of_recording(job)


def _of_recording(job: Job) -> Iterator[Finding]:
    task: Any = job.task
    with job.running(placed=job.recipe.policy.model is not None):
        if task.is_on_robot:
            from etude.run.checks import robot

            yield from robot.examine(task.factory)
        else:
            yield from conformance_findings(task.factory.simulator)


def _of_training(job: Job) -> Iterator[Finding]:
    if not job.recipe.cluster.enabled:
        job.require_backend_for(1)
    job.settle({"train.compile": False})
    with job.running():
        if job.task.is_server:
            yield Finding("serve", "note", "The keys are valid, and the model opens.")
            return
        if job.task.is_on_robot:
            from etude.run.checks import robot

            yield from robot.examine(job.task.factory)  # type: ignore[attr-defined]
            return
        try:
            yield from _examine(job)
        except NonFiniteError as error:
            yield Finding("finite", "problem", f"{error} The remaining checks did not run.")


def _examine(job: Job) -> Iterator[Finding]:
    task: Any = job.task
    recipe, config = job.recipe, job.recipe.algorithm
    backend = SingleBackend(
        recipe.backend, job.build_algorithm(), job.policy, job.runtime, recipe.seed
    )
    # Mapped weights count only once they have been read.
    for module in backend.models.values():
        sum(parameter.detach().sum() for parameter in module.parameters())
    loaded, is_language = learning.process_bytes(), isinstance(config, GroupConfig)
    if hasattr(job.policy, "showing"):
        yield from generation.examine(task, backend, loaded)
        return
    if isinstance(config, ReplayConfig):
        if recipe.env.id and not task.is_embodied:
            yield from control.check_environment(task.factory, taught=bool(recipe.data.path))
        yield from replay.examine(task, backend, loaded)
        return
    if task.is_embodied:
        yield from embodied.examine(task, backend, loaded)
        return
    if task.has_epochs:
        yield from language.examine_examples(task, backend, loaded)
        return
    if is_language:
        size, small = "prompts", _GROUPS
        config = config.model_copy(update={"refills": 0})  # equal groups are to be seen
    else:
        yield from control.check_environment(task.factory)
        whole = -(-_ROLLOUT_STEPS // (steps := backend.algorithm.steps_in_a_row)) * steps
        size, small = "rollout_steps", min(config.rollout_steps, whole)
    with contextlib.closing(task.build_source(config.model_copy(update={size: small}))) as source:
        batch = source.collect(0)
    if is_language:
        yield from language.check_completions(task, batch)
        if not batch["weight"].any():
            yield Finding("tokens", "problem", "No token would be trained. Have the agent ask.")
            return
    yield learning.check_ratio(backend, batch, is_language and recipe.rollout.engine != "builtin")

    # Rewards that differ, so that a dull batch does not pass for a broken network.
    prepared = backend.prepare(batch | {"reward": torch.randn(num_rows(batch))}, progress=0.0)
    batches = getattr(config, size) / small
    rows = round(batches * num_rows(batch))
    rows = min(rows, config.minibatch_size or rows, recipe.backend.micro_batch_size or rows)
    rows //= backend.algorithm.steps_in_a_row
    minibatch = select(prepared, slice(max(rows, 2)))
    finding, activations = learning.check_gradients(backend, minibatch)
    yield finding
    growth = (
        language.growth_at_worst(task, minibatch, rows)
        if is_language
        else rows / num_rows(minibatch)
    )
    yield learning.estimate_memory(
        backend,
        batch,
        loaded=loaded,
        batches=batches,
        activations=activations * growth,
        generation=language.generation_bytes(task) if is_language else 0,
    )
