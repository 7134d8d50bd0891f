"""Times each component of a recipe for a moment, at two sizes, on one device or one core."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch

from etude.algorithms.off_policy import ReplayConfig
from etude.backends.single import SingleBackend
from etude.cluster.brief import HELPERS
from etude.core import timeline
from etude.core.batch import Batch, num_rows
from etude.core.errors import InputError
from etude.run.job import Job

if TYPE_CHECKING:
    from etude.cluster.host import Seat

_TURNS, _GROUPS, _SECONDS = 32, 4, 0.5
_COMPILED_DISPATCH = 0.2  # the share of a call's fixed cost that compiling leaves


@dataclass(frozen=True)
class Cost:
    """The seconds that one call takes, as a line in its size."""

    fixed: float
    each: float
    busy: float = 1.0
    """The share of them in which it keeps its slot from others, rather than waits."""

    def __call__(self, size: float) -> float:
        return self.fixed + self.each * size

    @classmethod
    def through(cls, large: tuple[int, float], small: tuple[int, float], busy: float) -> "Cost":
        each = large[1] / large[0]
        if large[0] > small[0]:  # noise must not make either term negative
            each = min(each, max(0.0, (large[1] - small[1]) / (large[0] - small[0])))
        return cls(large[1] - each * large[0], each, min(1.0, busy))


@dataclass(frozen=True)
class Profile:
    units: int
    """Environments or groups in a batch."""
    turns: int
    """How often acting and the helper alternate for a batch."""
    rows: int
    act: Cost
    helper: Cost
    """Stepping or scoring. This and `act` are by units, and the next two by rows."""
    prepare: Cost
    update: Cost
    weight_bytes: int
    divisible: bool = True
    on_cpu: bool = True
    compiled: float = 1.0
    """What compiling leaves of the fixed costs of acting and of one rank's update."""


def measure(job: Job) -> Profile:
    job.settle({"train.threads": 1, "rollout.pipeline_stages": 1})
    with mock.patch.dict(os.environ, {"ETUDE_CPU_SLOTS": "1"}), job.running():
        compiled = job.runtime.compile
        job.runtime = replace(job.runtime, compile=False)
        job.task.connect(job.policy, job.runtime)
        return _measure(job, _COMPILED_DISPATCH if compiled else 1.0)


def _measure(job: Job, compiled: float) -> Profile:
    task, config, on_cpu = job.task, job.recipe.algorithm, job.runtime.device.type == "cpu"
    units, turns = task.units(), getattr(config, "rollout_steps", 1)
    if isinstance(config, ReplayConfig) or job.algorithm_class.carries_state:
        raise InputError(
            f"algorithm.name={config.name} is not planned for. Write cluster.component_placement."
        )
    if task.is_embodied:
        return _measure_episodes(job, compiled)
    if task.has_epochs or not task.helper:
        raise InputError("This kind of run is not planned for. Write cluster.component_placement.")
    steps = task.helper == "env"
    divisible = not (steps and task.facts().is_vector)
    brief = config.model_copy(update={"rollout_steps": min(turns, _TURNS)}) if steps else config
    large = units if steps else min(units, _GROUPS)
    names = ("act", "simulate") if steps else ("generate", "score")
    seen: list[tuple[int, timeline.Timeline]] = []
    for size in (max(1, large // 2) if divisible else large, large):
        with contextlib.closing(task.build_source(brief, range(size))) as source:
            if steps or not seen:
                source.collect(0)  # first calls are slow
            timeline.start()
            batch = source.collect(0)
            seen.append((size, timeline.stop()))

    def cost(name: str) -> Cost:
        small, big = (
            (size, t.seconds[name] / (t.counts[name] if steps else 1)) for size, t in seen
        )
        waits = on_cpu or name == names[1]  # with a device, the host waits while it is busy
        last = seen[-1][1]
        return Cost.through(big, small, last.busy[name] / last.seconds[name] if waits else 1.0)

    rows = units * (turns if steps else num_rows(batch) // large)
    prepare, update = _learning(job, batch, config.minibatch_size or rows)
    size = sum(p.nbytes for p in job.policy.parameters() if p.requires_grad)
    acting, helper = map(cost, names)
    return Profile(
        units, turns, rows, acting, helper, prepare, update, size, divisible, on_cpu, compiled
    )


def _measure_episodes(job: Job, compiled: float) -> Profile:
    """A batch of whole episodes has as many turns and rows as it turns out to need."""
    task, config, on_cpu = job.task, job.recipe.algorithm, job.runtime.device.type == "cpu"
    if not hasattr(config, "logprob_level"):
        raise InputError(
            f"Only PPO and GRPO are planned for, not {config.name}. Write out "
            "cluster.component_placement."
        )
    units, seen = task.units(), []
    for size in (max(1, units // 2), units):
        with contextlib.closing(task.build_source(config, range(size))) as source:
            timeline.start()
            batch = source.collect(0)
            seen.append((size, timeline.stop()))
    last = seen[-1][1]

    def cost(name: str, waits: bool) -> Cost:
        small, big = ((size, t.seconds[name] / last.counts["act"]) for size, t in seen)
        return Cost.through(big, small, last.busy[name] / last.seconds[name] if waits else 1.0)

    rows, size = num_rows(batch), sum(p.nbytes for p in job.policy.parameters() if p.requires_grad)
    stepping = "simulate" if last.counts["simulate"] else "wait for env"
    costs = (
        cost("act", on_cpu),
        cost(stepping, True),
        *_learning(job, batch, config.minibatch_size or rows),
    )
    return Profile(units, last.counts["act"], rows, *costs, size, True, on_cpu, compiled)


def _learning(job: Job, batch: Batch, minibatch: int) -> tuple[Cost, Cost]:
    recipe, count, on_cpu = job.recipe, num_rows(batch), job.runtime.device.type == "cpu"
    algorithm = job.build_algorithm()
    backend = SingleBackend(recipe.backend, algorithm, job.policy, job.runtime, recipe.seed)
    batch = batch | {"reward": torch.randn(count)}  # or else groups of equal rewards are skipped

    def timed(call: Callable[[], Any]) -> tuple[float, float]:
        times: list[tuple[float, float]] = []
        while len(times) < 20 and (len(times) < 2 or sum(t for t, _ in times) < _SECONDS):
            wall, cpu = time.perf_counter(), time.process_time()
            call()
            job.runtime.wait()
            times.append((time.perf_counter() - wall, time.process_time() - cpu))
        seconds, busy = sorted(times[1:])[(len(times) - 1) // 2]
        return seconds, busy / seconds if on_cpu else 1.0

    seconds, busy = timed(lambda: backend.prepare(batch, 0.0))
    prepared = backend.prepare(batch, 0.0)

    def update(size: int) -> tuple[float, float]:
        rows = torch.arange(size, device=job.runtime.device)
        return timed(lambda: [step(prepared, rows, 0.0) for step in backend.steps.values()])

    sizes = min(minibatch, count), max(1, min(minibatch, count) // 2)
    (large, share), (small, _) = map(update, sizes)
    return (
        Cost(0.0, seconds / count, min(1.0, busy)),
        Cost.through((sizes[0], large), (sizes[1], small), share),
    )


class ProfilerWorker:
    """Measures on a node that has the devices, which the driver's may not."""

    def __init__(self, seat: "Seat", supplies: Any) -> None:
        self.job = seat.brief.job(helpers=HELPERS)
        self.job.task.supplies = supplies

    def measure(self) -> Profile:
        return measure(self.job)
