"""The `actor` component on a cluster: a `Learner` whose rollouts and fellow ranks are elsewhere."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist

from etude.cluster import files, line
from etude.cluster.brief import named_interface
from etude.cluster.code import scratch
from etude.cluster.host import Seat
from etude.cluster.rollout import Facts, RemoteRollouts, fetched
from etude.core import devices, partition, shards, store, timeline
from etude.core.errors import InputError
from etude.core.ranks import PATIENCE, Ranks
from etude.core.scores import Scores
from etude.run import resume
from etude.run.learner import Learner
from etude.run.loop import Budget, Metrics, Position
from etude.run.stored import Checkpoints, save_model
from etude.sources.feed import Feed, Worker


def _form_group(seat: Seat, size: int, device: torch.device) -> None:
    address = ray.util.get_node_ip_address()
    held = (
        n for n, given in psutil.net_if_addrs().items() if address in (a.address for a in given)
    )
    named = named_interface() or seat.brief.interface
    if interface := named or next(held, None):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if (named or address == "127.0.0.1") and (variable := devices.of_device(device).interface):
        os.environ.setdefault(variable, str(interface))
    timeout = PATIENCE
    rendezvous: dist.Store
    if address == "127.0.0.1":  # a TCPStore would ask a name server who its clients are
        path = Path(scratch(), f"{seat.board._actor_id.hex()}-{seat.generation}")
        rendezvous = dist.FileStore(str(path), size)
        rendezvous.set_timeout(timeout)
    elif seat.rank == 0:
        listener = line.listening()  # torch's own would listen on every interface
        host, port = listener.getsockname()[:2]
        seat.post("rendezvous", (host, port))
        plug = listener.detach()
        rendezvous = dist.TCPStore(host, port, size, True, timeout, master_listen_fd=plug)
    else:
        host, port = seat.read("rendezvous", seat.generation)
        rendezvous = dist.TCPStore(host, port, size, False, timeout)
    backend = devices.collectives(device)
    dist.init_process_group(
        backend, timeout=timeout, store=rendezvous, rank=seat.rank, world_size=size
    )


class ActorRank(Learner):
    """Rank 0 must see the run folder. The others use it if they do, and else go through rank 0."""

    def __init__(self, seat: Seat) -> None:
        self.seat, cleanup, self._round = seat, contextlib.ExitStack(), 0
        job, size = seat.brief.job(helpers=()), seat.brief.sizes["actor"]
        self.facts = Facts(**shards.from_wire(seat.read("facts")))
        job.task.adopt(self.facts.task)
        job.settle(self.facts.settled)
        cleanup.enter_context(job.running(hollow=job.recipe.backend.sharded))
        if size > 1:
            _form_group(seat, size, job.runtime.device)
        torch.set_rng_state(self.facts.generator)
        super().__init__(job, cleanup, Ranks(seat.rank, size))

    def _workers(self) -> dict[range, Worker]:
        count, ranks = self.seat.brief.sizes["rollout"], self.ranks
        mine = {
            units: RemoteRollouts(self.seat, rank)
            for rank, units in enumerate(partition.evenly(range(self.task.units()), count))
            if rank * self.peers.size // count == self.peers.rank and not self.fellows.rank
        }
        if self.sharded:  # the buffers now, as the algorithm is about to copy the policy
            first = (
                next(iter(mine.values())).call("initial_weights", None) if not ranks.rank else []
            )
            self._initial = self._everyones(first)
            shards.pour(fetched(self._initial), self.job.policy.named_buffers())
        return dict(mine)

    def _feed(self, workers: dict[range, Worker]) -> Feed:
        if self.sharded:
            self.backend.load_initial(fetched(self._initial))  # type: ignore[attr-defined]
            del self._initial
        return super()._feed(workers)

    def _everyones(self, references: list[Any]) -> list[Any]:
        if self.ranks.size == 1:
            return references
        self._round += 1
        key, ranks = (self.seat.generation, self._round), self.ranks
        return ray.get(self.seat.board.gather.remote(key, ranks.rank, ranks.size, references))

    def _publish(self) -> Sequence[Any]:
        return self._everyones(list(map(ray.put, self._buckets())))

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        if not self.seat.brief.offload:
            yield
            return
        with self.backend.offloaded():
            self.ranks.gather(None)  # no worker starts before every rank has left
            yield

    def _opened(self) -> tuple[dict[str, Any], dict[str, str]]:
        return {}, self.facts.fingerprints

    def look_for(self, mark: Path) -> None:
        """Find out which ranks see the file that the driver has put in the run folder."""
        self._blind = [r for r, sees in enumerate(self.ranks.gather(mark.exists())) if not sees]
        if self.ranks.rank == 0 and 0 in self._blind:
            raise InputError(
                f"The node at {ray.util.get_node_ip_address()} does not see {mark.parent}, where "
                "it must write checkpoints. Put `out` on a file system that it shares with this "
                "machine, or place the actor's first process on this machine."
            )
        self._outbox = files.Outbox()

    @contextlib.contextmanager
    def _finding(self, folder: Path, identity: Any, fresh: bool) -> Iterator[Any]:
        ranks, train = self.ranks, self.job.recipe.train
        found = resume.find_start(folder, identity, train, fresh) if ranks.rank == 0 else None
        if (path := ranks.from_first(found and found[0].absolute())) is None:
            yield None
            return
        # `train.resume_from` may lie elsewhere than the run folder.
        lacking = ranks.rank > 0 and (ranks.rank in self._blind or not path.is_dir())
        blind = [rank for rank, lacks in enumerate(ranks.gather(lacking)) if lacks]
        mine = self._outbox.empty() if lacking else path
        if blind:
            files.carry(ranks, 0, blind, mine)
        yield path, found[1] if found else store.load_state(mine)
        self._outbox.empty()

    def _write_checkpoint(self, checkpoints: Checkpoints, state: dict[str, Any]) -> None:
        ranks, folder, known = self.ranks, None, dict[str, str]()
        with contextlib.ExitStack() as finishing:
            if ranks.rank == 0:
                writing = checkpoints.writing(state, self.job.recipe.train.keep, self._latest)
                folder, known = finishing.enter_context(writing)
            if self.sharded:
                folder = ranks.from_first(folder)
                mine = self._outbox.empty() if ranks.rank in self._blind else folder
                shard = store.save_shard(mine, state, ranks.rank)
                for written in ranks.to_first(shard and {shard.name: store.checksum(shard)}):
                    known.update(written or {})
                for rank in self._blind:
                    files.carry(ranks, rank, [0], mine)
                self._outbox.empty()

    def _written_by_rollout(self, folder: Path | None, method: str, *arguments: Any) -> list[str]:
        """Have the first rollout worker write files, and copy them into `folder` on rank 0."""
        assert self.feed is not None
        while True:
            sizes, copied = self._ask("write", method, *arguments), True
            if self.ranks.rank == 0:
                read = functools.partial(self.feed.channels[0].ask, "read")
                try:
                    files.copy(sizes, read, folder)
                except files.Gone:  # with the worker that had them
                    copied = False
            if self.ranks.from_first(copied):
                return list(sizes or ())

    def save_model(self, path: Path, card: dict[str, Any]) -> None:
        if self.sharded and self.ranks.rank == 0:
            save_model(path, lambda to: self._written_by_rollout(to, "save_policy"), card)
        elif self.sharded:
            self._written_by_rollout(None, "save_policy")
        elif self.ranks.rank == 0:
            super().save_model(path, card)

    def illustrate(self, folder: Path, before: list[Any], after: Scores) -> Path | None:
        names = self._written_by_rollout(folder, "illustrate", before, after)
        return folder / names[0] if names else None

    def begin(self, budget: Budget, position: Position) -> None:
        self._loop = self.train(budget, position)

    def advance(self) -> Metrics | None:
        return next(self._loop, None)

    def timelines(self) -> dict[str, timeline.Timeline]:
        assert self.feed is not None
        mine = {f"actor {self.ranks.rank}": timeline.stop()}
        for call in [channel.send("timelines") for channel in self.feed.channels]:
            mine |= call.result()
        # A shared helper gives its timeline to whoever asks first.
        found = (item for some in self.ranks.to_first(mine) for item in (some or {}).items())
        return dict(
            sorted(
                found,
                key=lambda item: (item[0].split()[0], int(item[0].split()[1]), len(item[1].spans)),
            )
        )
