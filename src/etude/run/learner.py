"""The `actor` component: the loop, with its models, its source and their checkpoints."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist

from etude.backends.eager import EagerBackend
from etude.backends.parallel import ParallelBackend
from etude.backends.single import SingleBackend
from etude.core import devices, seeds, shards, store, timeline
from etude.core.interfaces import Algorithm, EagerAlgorithm, Source
from etude.core.ranks import Ranks
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.run import resume
from etude.run.fingerprint import code_fingerprints
from etude.run.job import Job
from etude.run.loop import Budget, Metrics, Position, train_loop
from etude.run.relay import Relay
from etude.run.rollouts import Rollouts
from etude.run.stored import Checkpoints, save_model
from etude.run.traces import TRACES
from etude.sources.feed import Feed, Worker


@dataclass(frozen=True)
class Description:
    """What is known of a run only once its parts are built."""

    settled: dict[str, Any]
    fingerprints: dict[str, Any]
    card: dict[str, Any]


class Trainer(Protocol):
    """What a session asks of a `Learner`, whether that is here or on the ranks of a cluster."""

    def describe(self) -> Description: ...
    def restore(self, folder: Path, identity: Any, fresh: bool) -> tuple[Path, Any] | None: ...
    def train(self, budget: Budget, position: Position) -> Iterator[Metrics]: ...
    def evaluate(self, split: Split) -> Scores: ...
    def save_checkpoint(self, folder: Path, state: dict[str, Any]) -> None: ...
    def save_model(self, path: Path, card: dict[str, Any]) -> None: ...
    def illustrate(self, folder: Path, before: list[Any], after: Scores) -> Path | None: ...
    def policy_for_callbacks(self) -> Any: ...
    def timelines(self) -> dict[str, timeline.Timeline]: ...


def backend_class(name: str, algorithm: Algorithm) -> type[SingleBackend]:
    if isinstance(algorithm, EagerAlgorithm):
        return EagerBackend
    if name == "fsdp":
        from etude.backends.sharded import ShardedBackend

        return ShardedBackend
    if name == "megatron":
        from etude.backends.megatron.backend import MegatronBackend

        return MegatronBackend
    return ParallelBackend if name == "ddp" else SingleBackend


class Learner:
    """Acts with the very policy that it trains, unless that is sharded or learns meanwhile.

    Then a copy acts, on a thread. `etude.cluster.actor` puts it in other processes instead.

    Attributes:
        fellows: The ranks that hold a model together with this one, and learn from the same rows.
        peers: Those that hold the same part of a model, and learn from other rows.
    """

    def __init__(self, job: Job, cleanup: contextlib.ExitStack, ranks: Ranks | None = None) -> None:
        self.job, self.task, self.cleanup, self.ranks = job, job.task, cleanup, ranks or Ranks()
        recipe = job.recipe
        self.sharded = recipe.backend.sharded
        if self.sharded and not dist.is_initialized():
            backend = devices.collectives(job.runtime.device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            cleanup.callback(dist.destroy_process_group)
        size = self.ranks.size
        self.fellows = self.ranks.alike(lambda rank: recipe.backend.copy_of(rank, size))
        self.peers = self.ranks.alike(lambda rank: recipe.backend.place_of(rank, size))
        self._latest: Path | None = None
        workers = self._workers()
        self.algorithm = job.build_algorithm()
        self.backend = backend_class(recipe.backend.name, self.algorithm)(
            recipe.backend, self.algorithm, job.policy, job.runtime, recipe.seed, self.peers
        )
        self.feed = None if workers is None else self._feed(workers)
        collected: Source = self.feed or self.task.build_source(recipe.algorithm)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(collected.close)
            self.source = self.task.layered(collected, self.peers)
            on_failure.pop_all()
        cleanup.callback(self.source.close)
        if self.feed:
            self.feed.open()

    def _workers(self) -> dict[range, Worker] | None:
        if not (self.sharded or self.job.recipe.train.max_staleness):
            return None
        units = range(self.task.units())
        return {units: self._acting_copy(units)}

    def _acting_copy(self, units: range) -> Rollouts:
        task = copy.copy(self.task)
        task.connect(copy.deepcopy(self.job.policy), self.job.runtime)
        self.cleanup.callback(task.disconnect)
        self._acting = Rollouts(task, units)
        return self._acting

    def _feed(self, workers: dict[range, Worker]) -> Feed:
        task, staleness = self.task, self.job.recipe.train.max_staleness
        shared = workers, task.Source, task.units(), self.peers, staleness
        return Relay(self.fellows, *shared, self._publish, self._waiting)

    def _buckets(self) -> Iterator[shards.Bucket]:
        return shards.buckets(self.backend.published(), self.job.recipe.cluster.bucket_bytes)

    def _publish(self) -> Sequence[Any]:
        return list(self._buckets())

    def _waiting(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _ask(self, method: str, *arguments: Any) -> Any:
        """Have the first rollout worker do something with the present weights."""
        assert self.feed is not None
        self.feed.publish(self.backend.version)
        with self._waiting():
            first = self.ranks.rank == 0
            answer = self.feed.channels[0].ask(method, *arguments) if first else None
            self.ranks.gather(None)
        return answer

    def describe(self) -> Description:
        job, task = self.job, self.task
        own = [*task.own_code(), task.policy_part, job.algorithm_class]
        own += filter(callable, vars(self.algorithm).values())  # a named advantage or loss
        sizes, data = self._opened()
        fingerprints: dict[str, Any] = data | code_fingerprints(own)
        for name, model in self.backend.declared.items():
            if model.role == "frozen":
                fingerprints[f"the {name} model"] = store.frozen_checksums(model.module)
        self._frozen = store.frozen_checksums(job.policy)
        return Description(job.settled | sizes, fingerprints, task.card())

    def _opened(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the keys and the fingerprints that take the environment or the data to find."""
        return self.task.evaluation_sizes(), self.task.data_fingerprints()

    def restore(self, folder: Path, identity: Any, fresh: bool) -> tuple[Path, Any] | None:
        """Load the checkpoint to go on from, if any. Return it, with what the session put in it."""
        with self._finding(folder, identity, fresh) as found:
            if found is None:
                return None
            path, state = found
            store.require_same_frozen(self.job.policy, state["card"]["frozen"], path)
            self.backend.load_state_dict(state["backend"])
            self.source.load_state_dict(state["source"])
        self._latest = path
        return path, {name: state[name] for name in ("position", "record")}

    @contextlib.contextmanager
    def _finding(self, folder: Path, identity: Any, fresh: bool) -> Iterator[Any]:
        yield resume.find_start(folder, identity, self.job.recipe.train, fresh)

    def train(self, budget: Budget, position: Position) -> Iterator[Metrics]:
        seed, rank = self.job.recipe.seed, self.peers.rank
        shown: list[dict[str, Any]] = []
        if self.ranks.rank == 0:
            self.backend.on_prepared = lambda prepared: shown.extend(self.task.shown(prepared))
        loop = train_loop(
            self.source,
            self.algorithm,
            self.backend,
            budget=budget,
            position=position,
            seed=seeds.key(seed, "rank", rank) if rank else seed,  # or dropout would be alike
            device=self.job.runtime.device,
        )
        for metrics in loop:
            yield metrics | ({TRACES: shown.copy()} if shown else {})
            shown.clear()

    def evaluate(self, split: Split) -> Scores:
        return self._ask("evaluate", split) if self.feed else self.task.evaluate(split)

    @timeline.span("checkpoint")
    def save_checkpoint(self, folder: Path, state: dict[str, Any]) -> None:
        state = state | {
            "card": state["card"] | {"frozen": self._frozen},
            "backend": self.backend.state_dict(),
            "source": self.source.state_dict(),
        }
        self._write_checkpoint(checkpoints := Checkpoints(folder), state)
        self._latest = checkpoints.path(state)

    def _write_checkpoint(self, checkpoints: Checkpoints, state: dict[str, Any]) -> None:
        with checkpoints.writing(state, self.job.recipe.train.keep, self._latest) as (folder, _):
            store.save_shard(folder, state, 0)

    def save_model(self, path: Path, card: dict[str, Any]) -> None:
        policy = self.policy_for_callbacks()
        save_model(path, lambda folder: self.task.save_policy(policy, folder), card)

    def illustrate(self, folder: Path, before: list[Any], after: Scores) -> Path | None:
        return self.task.illustrate(folder, before, after)

    def policy_for_callbacks(self) -> Any:
        """Return a whole policy with the present weights."""
        if not self.sharded:
            return self.job.policy
        self._ask("ready")
        return self._acting.task.policy

    def timelines(self) -> dict[str, timeline.Timeline]:
        return {"etude": timeline.stop()}
