"""The `rollout` component in a process of its own, and the stand-in by which a rank calls it."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
import torch

from etude.cluster import files, line
from etude.cluster.brief import HELPERS
from etude.cluster.env import RemoteFactory
from etude.cluster.host import Lost, RankLost, Seat, outcome
from etude.cluster.peer import Peer
from etude.cluster.reward import RemoteScorer
from etude.cluster.robots import RemoteStations
from etude.cluster.scenes import RemoteScenes
from etude.core import partition, seeds, shards, store, timeline
from etude.core.rng import seed_globals
from etude.run.fingerprint import code_fingerprints
from etude.run.rollouts import Rollouts
from etude.sources.feed import Weights


@dataclass(frozen=True)
class Facts:
    """What the first rollout worker has found out, for the actor ranks, which open nothing."""

    task: Any
    settled: dict[str, Any]
    fingerprints: dict[str, str]
    generator: torch.Tensor
    """torch's state after building the policy, from which an algorithm's other models start."""


def fetched(references: Sequence[Any]) -> Iterator[shards.Bucket]:
    """Map one bucket after another from the node's shared memory."""
    return (ray.get(reference) for reference in references)


def served_by(rank: int, size: int, helpers: int) -> range:
    """Return the helpers of a rollout worker: several of its own, or one that it shares."""
    if helpers >= size:
        return partition.evenly(range(helpers), size)[rank]
    return range(first := rank * helpers // size, first + 1)


class RolloutWorker:
    def __init__(self, seat: Seat, supplies: Any) -> None:
        sizes, self.seat = seat.brief.sizes, seat
        helpers = {name: sizes[name] for name in HELPERS if name in sizes}
        self.job = job = seat.brief.job(helpers=[name for name in HELPERS if name not in helpers])
        task, self.peers = job.task, []
        task.supplies = supplies
        for name, count in helpers.items():
            self.peers = [
                Peer(seat, name, r) for r in served_by(seat.rank, sizes["rollout"], count)
            ]
            if name == "reward":
                task.remote = RemoteScorer(self.peers, seat.rank == 0)
            elif task.is_on_robot:
                task.remote = RemoteStations(seat)
            else:
                task.remote = (RemoteScenes if task.is_embodied else RemoteFactory)(self.peers)
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(job.running())
        generator = torch.get_rng_state()
        task.require_units_for(sizes)
        units = partition.evenly(range(task.units()), sizes["rollout"])[seat.rank]
        self.rollouts = Rollouts(task, units, seat.brief.offload)
        self._outbox = files.Outbox()
        if seat.rank == 0 and job.recipe.backend.sharded:
            # Ranks that restart need them again, if only for their reference models.
            buckets = shards.buckets(store.weights(job.policy), job.recipe.cluster.bucket_bytes)
            self._initial = list(map(ray.put, buckets))
        if seat.rank == 0:
            own = code_fingerprints(task.own_code()) | getattr(task.remote, "fingerprints", {})
            decided = {k: v for k, v in job.settled.items() if k not in ("device", "train.compile")}
            settled, known = decided | task.evaluation_sizes(), task.data_fingerprints() | own
            seat.post("facts", shards.to_wire(vars(Facts(task.facts(), settled, known, generator))))

    def work(self, method: str, weights: Weights | None, arguments: Sequence[Any]) -> Any:
        if weights is not None:
            self.rollouts.call("ready", Weights(weights.version, fetched(weights.buckets)))
        if method == "collect":  # so that work done again draws what it drew before
            clock = self.rollouts.source.clock if self.rollouts.source else 0
            key = seeds.key(self.job.recipe.seed, "collect", self.seat.rank, clock)
            seed_globals(key, self.job.runtime.device)
        owner = self.rollouts if hasattr(self.rollouts, method) else self
        return shards.to_wire(getattr(owner, method)(*shards.from_wire(list(arguments))))

    def initial_weights(self) -> list[Any]:
        return self._initial

    def write(self, method: str, *arguments: Any) -> dict[str, int]:
        """Call a method that fills a folder, and return the sizes of the files, to be `read`."""
        getattr(self.rollouts, method)(self._outbox.empty(), *arguments)
        return self._outbox.sizes()

    def read(self, name: str, offset: int) -> bytes:
        return self._outbox.read(name, offset)

    def timelines(self) -> dict[str, timeline.Timeline]:
        found = {f"{p.component} {p.rank}": line.ask(p, "timeline") for p in self.peers}
        return {f"rollout {self.seat.rank}": timeline.stop()} | found


class RemoteRollouts:
    """Makes each call happen once in effect, however often the worker or its helpers are lost.

    It keeps the source's state after the last part that arrived. To do lost work again, the
    worker rebuilds its source from that state.
    """

    def __init__(self, seat: Seat, rank: int) -> None:
        self.peer = Peer(seat, "rollout", rank)
        self._helper = next((name for name in ("env", "reward") if name in seat.brief.sizes), None)
        self._state: Any = None
        self._sent: Weights | None = None
        self._intact, self._excused_at = True, 0.0

    def call(self, method: str, weights: Weights | None, *arguments: Any) -> Any:
        self._excused_at = time.monotonic()
        while True:
            try:
                if not self._intact and self._state is not None:
                    self._call("open", None)
                    self._call("seek", None, self._state)
                self._intact = True
                result = self._call(method, weights, *arguments)
            except RankLost:  # and with it a part of the weights
                raise
            except Lost:
                self._intact, self._sent = False, None
                continue
            if method in ("open", "seek", "collect"):
                self._state = result[-1] if method == "collect" else result
            return result

    def _call(self, method: str, weights: Weights | None, *arguments: Any) -> Any:
        peer, began = self.peer, time.monotonic()
        peer.find()
        news = None if weights is self._sent else weights
        asked = peer.handle.call.remote("work", method, news, shards.to_wire(arguments))
        limit = peer.limit(method) * (2 if self._helper else 1)  # a hung helper is noticed first
        while True:
            try:
                result = ray.get(asked, timeout=limit)
                break
            except ray.exceptions.GetTimeoutError:
                if not self._waits_for_a_helper():
                    raise peer.give_up(peer.generation, method, hung=True) from None
                limit = max(limit, peer.longest)
            except ray.exceptions.RayError:
                raise peer.give_up(peer.generation, method, hung=False) from None
        result = shards.from_wire(outcome(result))
        peer.answered(method, began)
        self._sent = weights or self._sent
        return result

    def _waits_for_a_helper(self) -> bool:
        """Say whether a helper was lost during this call, and has not excused a delay yet."""
        before, self._excused_at = self._excused_at, time.monotonic()
        ago = ray.get(self.peer.seat.board.seconds_since_loss.remote(self._helper))
        return bool(ago < self._excused_at - before)
