"""Starts a run's processes where they were placed, watches them, and replaces those that die."""

import shlex
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray

from etude.cluster.board import Board
from etude.cluster.brief import Brief
from etude.cluster.host import Failure, Host, Lost, outcome
from etude.cluster.placement import Place, relocate
from etude.cluster.survey import Machine, on
from etude.core import devices
from etude.core.config import seconds
from etude.core.console import warn
from etude.core.errors import EtudeError
from etude.run.cluster_config import ClusterConfig

_ROLES = {
    "actor": "etude.cluster.actor:ActorRank",
    "rollout": "etude.cluster.rollout:RolloutWorker",
    "env": "etude.cluster.env:EnvWorker",
    "reward": "etude.cluster.reward:RewardWorker",
    "profiler": "etude.cluster.profiler:ProfilerWorker",
}
_PULSE_SECONDS = 1


@dataclass
class _Worker:
    component: str
    rank: int
    place: Place
    generation: int = -1
    restarts: int = 0
    handle: Any = None
    pulse: Any = None
    """A call that fails if the process dies. Behind a long call it simply waits."""
    starting_since: float | None = None

    def __str__(self) -> str:
        return f"{self.component} rank {self.rank}"


class Workers:
    """All of it runs in `wait`, where the driver spends its time."""

    def __init__(
        self,
        config: ClusterConfig,
        machines: Sequence[Machine],
        places: dict[str, list[Place]],
        brief: Brief,
        supplies: Any,
    ) -> None:
        self.config, self.machines = config, machines
        self._simulates = "env" in brief.settings
        self._brief, self._supplies = ray.put(brief), ray.put(supplies)
        here = on(ray.get_runtime_context().get_node_id())
        self.board = ray.remote(Board).options(**here, max_concurrency=100_000).remote()
        self._board_pulse = self.board.read.remote("closing", 0)  # or else it fails
        self.all = [
            _Worker(name, rank, place)
            for name in reversed(places)  # helpers first, as the others wait for them
            for rank, place in enumerate(places[name])
        ]
        self._next_look = 0.0
        for worker in self.all:
            self._launch(worker)

    def of(self, component: str) -> list[_Worker]:
        return [worker for worker in self.all if worker.component == component]

    def _environment(self, worker: _Worker) -> dict[str, str]:
        place, machine = worker.place, self.machines[worker.place.node]
        fellows = [w for w in self.of(worker.component) if w.place.node == place.node]
        if place.kind == "cpu":
            users = Counter(slot for fellow in fellows for slot in fellow.place.slots)
            cores = min(sum(1 / users[slot] for slot in place.slots), machine.node.cpus)
        else:
            cores = machine.node.cpus / len(fellows)
        threads = str(max(1, int(cores)))
        variables = {
            "ETUDE_COMPONENT": worker.component,
            "RANK": str(worker.rank),
            "WORLD_SIZE": str(len(self.of(worker.component))),
            "LOCAL_RANK": "0",
            "NODE_RANK": str(place.node),
            "OMP_NUM_THREADS": threads,
            "ETUDE_CPU_SLOTS": threads,
        }
        variables |= self.config.setup(place.node)[1]
        if machine.node.devices and place.kind in ("device", "cpu"):
            shown = place.slots if place.kind == "device" else ()
            row = devices.by_name(machine.node.accelerator)
            variables |= row.showing(shown, machine.found["visible"])
        return variables

    def _launch(self, worker: _Worker) -> None:
        machine, options = self.machines[worker.place.node], {}
        python, variables = self.config.setup(worker.place.node)
        if python or variables:  # some, such as LD_LIBRARY_PATH, count only as a process starts
            interpreter = (
                {"py_executable": shlex.quote(machine.found["executable"])} if python else {}
            )
            options["runtime_env"] = {"env_vars": variables, **interpreter}
        # `ps` shows the class's name, and Ray puts it before what the worker prints.
        host: Any = ray.remote(type(f"etude_{worker.component}_{worker.rank}", (Host,), {}))
        worker.handle = host.options(**on(machine.id), **options).remote(self._environment(worker))
        worker.generation += 1
        worker.starting_since = time.monotonic()
        seat = worker.component, worker.rank, worker.generation, self.board
        supplies = [self._supplies] if worker.component in ("rollout", "profiler") else []
        start = worker.handle.start
        worker.pulse = start.remote(_ROLES[worker.component], seat, self._brief, *supplies)

    def _started(self, worker: _Worker) -> None:
        """Let others call it. Ray keeps the order of each caller's calls, but not among callers."""
        worker.starting_since = None
        self.board.post.remote((worker.component, worker.rank), worker.generation, worker.handle)
        if worker.component in ("env", "reward"):
            worker.pulse = worker.handle.call.remote("serve")

    def wait(self, references: Sequence[Any]) -> list[Any]:
        """Return the results of calls to the actor ranks.

        Raises:
            Lost: If a rank has died. Call `restart_actors` then.
        """
        results: dict[Any, Any] = {}
        while pending := [reference for reference in references if reference not in results]:
            starting = [w.pulse for w in self.all if w.starting_since is not None]
            ready = ray.wait([*pending, *starting], timeout=_PULSE_SECONDS)[0]
            if set(ready) - set(pending) or time.monotonic() > self._next_look:
                self._look()
            for reference in set(ready) & set(pending):
                try:
                    results[reference] = ray.get(reference)
                except ray.exceptions.RayError:
                    raise Lost(f"actor rank {references.index(reference)} died") from None
                if isinstance(results[reference], Failure):
                    self._look()
                    outcome(results[reference])
        return [results[reference] for reference in references]

    def _look(self) -> None:
        self._next_look = time.monotonic() + _PULSE_SECONDS
        pulses = [self._board_pulse, *(worker.pulse for worker in self.all)]
        ready = set(ray.wait(pulses, num_returns=len(pulses), timeout=0)[0])
        if self._board_pulse in ready:
            raise EtudeError(
                "The process through which the workers find each other has died. The same "
                "command resumes from the last checkpoint."
            )
        for worker in self.all:
            if worker.pulse in ready:
                self._check(worker)
            elif worker.component != "actor" and self._is_stuck_starting(worker):
                ray.kill(worker.handle)

    def _is_stuck_starting(self, worker: _Worker) -> bool:
        since = worker.starting_since
        return since is not None and time.monotonic() - since > 60 * seconds(self.config.timeout)

    def _check(self, worker: _Worker) -> None:
        try:
            outcome(ray.get(worker.pulse))
        except ray.exceptions.RayError:
            if worker.component == "actor":
                raise Lost(f"{worker} died") from None
            ray.kill(worker.handle)  # it may only be out of reach
            self._count(self._resettled(worker), f"{worker} died or hung")
            warn(f"{worker} died or hung. It is replaced, and its work is done again.")
            self._launch(worker)
            return
        worker.pulse = worker.handle.ping.remote()
        if worker.starting_since is not None:
            self._started(worker)

    def _count(self, worker: _Worker, reason: str) -> None:
        worker.restarts += 1
        if worker.restarts > self.config.max_restarts:
            raise EtudeError(
                f"{reason}, after {self.config.max_restarts} restarts (cluster.max_restarts) "
                "without a new iteration. Look for a crash or a lack of memory in what it printed; "
                "if it is only slow, raise cluster.timeout. The same command resumes."
            )

    def _resettled(self, worker: _Worker) -> _Worker:
        """Move a worker whose node has died."""
        living = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        home = self.machines[worker.place.node]
        if home.id not in living:
            alive = [machine.node for machine in self.machines if machine.id in living]
            taken = [other.place for other in self.all]
            apart = [w.place for w in self.of("actor")] if worker.component == "actor" else []
            place = relocate(worker.place, self.config, alive, taken, home.node.accelerator, apart)
            if place is None:
                raise EtudeError(
                    f"Node {home.node.rank} ({home.address}) has died, and no other can take its "
                    f"{worker}. Start Ray on it again, or place the run on fewer nodes. It then "
                    "resumes."
                )
            warn(f"Node {home.node.rank} has died, so {worker} moves to node {place.node}.")
            worker.place = place
            for each in self.of(worker.component):  # they were not to blame
                each.restarts = 0
        return worker

    def progressed(self) -> None:
        for worker in self.all:
            worker.restarts = 0

    def restart_actors(self, reason: Lost) -> None:
        ranks = self.of("actor")
        for worker in ranks:
            ray.kill(self._resettled(worker).handle)
        self._count(ranks[0], str(reason))
        warn(f"{str(reason).splitlines()[0][:200]}. The actor restarts from the last checkpoint.")
        for worker in ranks:
            self._launch(worker)

    def close(self) -> None:
        """End every process, however the run has ended. Environments get a moment to close."""
        hosts = self.of("env") or (self.of("rollout") if self._simulates else [])
        hosts = [worker for worker in hosts if worker.starting_since is None]
        try:
            for worker in reversed(self.all):
                if worker not in hosts:
                    ray.kill(worker.handle)
            self.board.post.remote("closing", 0, None)
            closing = [
                w.pulse if w.component == "env" else w.handle.call.remote("work", "close", None, ())
                for w in hosts
            ]
            ray.wait(closing, num_returns=len(closing), timeout=seconds(self.config.timeout))
        finally:
            for handle in (*(worker.handle for worker in hosts), self.board):
                ray.kill(handle)
