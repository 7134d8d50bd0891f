"""Predicts the throughput of each placement from a profile. It does not look at memory."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from etude.cluster.profiler import Profile
from etude.core.errors import InputError
from etude.run.job import Job

# Seconds, from `benchmarks/cluster.py latency`; the bytes each second are round figures.
_CALL_TO_HELPER, _COLLECTIVE, _BATCH = 1e-3, 7e-4, 2.5e-2
_HOST_BANDWIDTH, _DEVICE_BANDWIDTH = 1e9, 5e10
_COLLECTIVES_IN_A_STEP = 4
_AS_GOOD = 1.02


@dataclass(frozen=True)
class Layout:
    """Ranges of slots, with one process on each. Without `helpers`, the rollouts do that work."""

    actor: range
    rollout: range
    helpers: range
    stages: int

    def placement(self, helper: str) -> dict[str, str]:
        ranges = {"actor": self.actor, "rollout": self.rollout, helper: self.helpers}
        return {n: f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for n, r in ranges.items() if r}

    def settings(self, helper: str) -> dict[str, Any]:
        placement = self.placement(helper)
        return {"cluster.component_placement": placement, "rollout.pipeline_stages": self.stages}


def _counts(most: int) -> list[int]:
    powers = (2**power for power in range(most.bit_length()))
    return sorted(
        {*range(1, min(most, 8) + 1), *powers, *(most * n // 8 for n in range(1, 9))} - {0}
    )


def layouts(job: Job, profile: Profile, slots: int) -> Iterator[Layout]:
    """Yield the placements that can run, less those that another must beat."""
    backend, units = job.recipe.backend.name, profile.units
    widest = min(slots, units)
    each, experts = job.recipe.backend.ranks_per_copy, job.recipe.backend.expert_parallel
    if each * experts > slots:
        raise InputError(
            f"The backend's parallel sizes take {each * experts} devices, and there are {slots}. "
            "Lower them, or plan for more."
        )
    copies = max(1, min(slots // each, units) // experts) * experts
    actors = {"single": [1], "fsdp": [widest], "megatron": [copies * each]}.get(backend)
    actors = actors or _counts(widest)
    workers = _counts(widest) if profile.divisible else [1]
    for actor, rollout in itertools.product(actors, workers):
        rest = slots - rollout
        wanted = {0, *workers, rest, rest - actor} if profile.divisible else {0, 1}
        for helpers, stages in itertools.product(sorted(wanted), (1, 2)):
            fits = 0 <= helpers <= min(rest, units) and rollout * stages <= units
            if fits and (profile.divisible or stages == 1):
                # Rollouts take the last slots, and so share the actor's only if they must.
                first = slots - rollout - helpers
                first = min(first, actor) if job.recipe.train.max_staleness else 0
                acting = range(first + helpers, first + helpers + rollout)
                yield Layout(range(actor), acting, range(first, acting.start), stages)


def _collecting(profile: Profile, layout: Layout) -> tuple[float, float]:
    """Return the seconds that a batch takes, and those of them in which a slot is busy."""
    stages, workers, helpers = layout.stages, len(layout.rollout), len(layout.helpers)
    size = -(-profile.units // workers) / stages
    act = stages * (profile.act(size) - profile.act.fixed * (1 - profile.compiled))
    callers, spread = -(-workers // (helpers or workers)), max(1, helpers // workers)
    helping = stages * callers * profile.helper(-(-size // spread))
    busy = [act * profile.act.busy, helping * profile.helper.busy]
    calls = stages * spread * _CALL_TO_HELPER if helpers or stages > 1 else 0.0
    occupied = (max(busy) if helpers else sum(busy)) + calls
    if stages == 1:
        return profile.turns * max(
            act + helping / callers + calls, helping
        ), profile.turns * occupied
    turn = max(act + calls, helping, occupied)
    return profile.turns * turn + min(act, helping) / stages, profile.turns * occupied


def learning_seconds(job: Job, profile: Profile, ranks: int) -> float:
    config, update = job.recipe.algorithm, profile.update
    share = -(-profile.units // ranks) / profile.units
    step = update(share * min(config.minibatch_size or profile.rows, profile.rows))
    step -= update.fixed * (1 - profile.compiled) * (1 if ranks == 1 else 0.5)
    if ranks > 1:
        bandwidth = _HOST_BANDWIDTH if profile.on_cpu else _DEVICE_BANDWIDTH
        step += _COLLECTIVES_IN_A_STEP * _COLLECTIVE + 2 * profile.weight_bytes / bandwidth
    return profile.prepare(share * profile.rows) + config.steps_per_batch(profile.rows) * step


def steps_per_second(job: Job, profile: Profile, layout: Layout) -> float:
    collect, occupied = _collecting(profile, layout)
    learn = learning_seconds(job, profile, len(layout.actor))
    handover = _BATCH + profile.weight_bytes / _HOST_BANDWIDTH
    if not job.recipe.train.max_staleness:
        return profile.rows / (collect + learn + handover)
    shared = (layout.helpers or layout.rollout).start < layout.actor.stop
    together = occupied + learn * profile.update.busy if shared else 0.0
    return profile.rows / (max(collect, learn, together) + handover)


def ranked(job: Job, profile: Profile, slots: int) -> list[tuple[Layout, float]]:
    """Return layouts with their throughput: the pick first, and the others from fast to slow."""
    found = [(each, steps_per_second(job, profile, each)) for each in layouts(job, profile, slots)]
    found.sort(key=lambda pair: -pair[1])

    def parts(pair: tuple[Layout, float]) -> tuple[int, int]:
        layout = pair[0]
        return len(layout.actor) + len(layout.rollout) + len(layout.helpers), layout.stages

    simplest = min((pair for pair in found if pair[1] * _AS_GOOD >= found[0][1]), key=parts)
    return [simplest, *(pair for pair in found if pair is not simplest)]
