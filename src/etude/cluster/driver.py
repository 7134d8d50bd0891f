"""Runs a session on a cluster. The driver places, keeps the books and supervises."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import ray

from etude.cluster import placement, planner
from etude.cluster.brief import Brief
from etude.cluster.connection import connected, running_address
from etude.cluster.host import Lost
from etude.cluster.placement import Place
from etude.cluster.profiler import Profile
from etude.cluster.survey import Machine, survey, this_machine
from etude.cluster.trainer import RemoteTrainer
from etude.cluster.workers import Workers
from etude.core.console import warn
from etude.core.errors import EtudeError, InputError
from etude.run.cluster_config import ClusterConfig
from etude.run.job import Job
from etude.run.session import Session
from etude.run.summary import Result

Places = dict[str, list[Place]]


def supervise(session: Session) -> Result:
    job, address = session.job, running_address()
    supplies = job.task.read_files()
    job.settle(job.task.absolute_paths())
    with session.signals.installed(), _machines(job, address) as machines:

        def start(places: Places) -> Any:
            sizes = {name: len(held) for name, held in places.items()}
            brief = Brief.of(job, sizes, _offloads(job, places))
            return contextlib.closing(
                Workers(job.recipe.cluster, machines, places, brief, supplies)
            )

        if job.recipe.cluster.component_placement == "auto":
            session.say("Profiling the components, to choose a placement.")
            slots = placement.slots(job.recipe.cluster, [machine.node for machine in machines])
            with start({"profiler": slots[:1]}) as one:
                profile = _profile(one)
            best = planner.ranked(job, profile, len(slots))[0][0]
            job.settle(best.settings(job.task.helper))
        places = _place(job, machines)
        for name in places.keys() & {"env", "reward"} - {job.task.helper}:
            warn(f"This recipe has no {name} component, so its placement is not used.")
            del places[name]
        job.choose_backend(len(places["actor"]))
        session.say(f"Placement, {placement.mode(places)}:\n{placement.describe(places)}")
        with start(places) as workers:
            trainer = RemoteTrainer(workers, session)
            while True:
                try:
                    return session.run(trainer)
                except Lost as reason:
                    workers.restart_actors(reason)


def _profile(workers: Workers) -> Profile:
    try:
        return workers.wait([workers.of("profiler")[0].handle.call.remote("measure")])[0]
    except Lost:
        raise EtudeError(
            "The process that profiles the recipe died, perhaps as one device can't hold it all. "
            "Write out cluster.component_placement instead of auto."
        ) from None


@contextlib.contextmanager
def _machines(job: Job, address: str | None) -> Iterator[list[Machine]]:
    config: ClusterConfig = job.recipe.cluster
    alone = []
    if address is None:  # what can't work is refused before Ray starts
        if config.nodes > 1:
            raise InputError(
                f"cluster.num_nodes={config.nodes}, and no Ray cluster runs here. Run `ray "
                "start --head` here and `ray start --address=HEAD:PORT` on the others, or set "
                "RAY_ADDRESS."
            )
        if config.setup(0) == (None, {}):
            alone = [this_machine()]
            if config.component_placement != "auto":
                _place(job, alone)
    with connected(address):
        here = ray.get_runtime_context().get_node_id()
        yield [replace(machine, id=here) for machine in alone] or survey(config)


def _place(job: Job, machines: Sequence[Machine]) -> Places:
    nodes = [machine.node for machine in machines]
    places = placement.place(job.recipe.cluster, nodes, job.task.units())
    job.require_backend_for(len(places["actor"]))
    _offloads(job, places)
    if len(places["rollout"]) > 1:  # or else it may be a VectorEnv, which has a size of its own
        job.task.require_units_for({name: len(held) for name, held in places.items()})
    if job.recipe.device != "cpu":
        placement.require_one_group(places["actor"], nodes)
    return places


def _offloads(job: Job, places: Places) -> bool:
    wanted, staleness = job.recipe.cluster.offload, job.recipe.train.max_staleness
    if wanted is True and staleness:
        raise InputError(
            f"With train.max_staleness={staleness} the actor and the rollouts run at once, so they "
            "can't take turns. Set cluster.offload=auto."
        )
    if wanted != "auto":
        return bool(wanted)
    actor, rollout = (
        {(p.node, slot) for p in places.get(name, ()) if p.kind == "device" for slot in p.slots}
        for name in ("actor", "rollout")
    )
    return not staleness and not actor.isdisjoint(rollout)
