"""Batches that rollout workers collect, up to a set number of weight versions ahead of learning."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from etude.core import errands, partition, timeline
from etude.core.batch import Batch
from etude.core.interfaces import Source
from etude.core.ranks import Ranks
from etude.sources.divisible import Divisible, Records, State, merged


@dataclass(frozen=True)
class Weights:
    version: int
    buckets: Any
    """The buckets themselves, or references to them in shared memory."""


class Worker(Protocol):
    """A `etude.run.rollouts.Rollouts`, in this process or another."""

    def call(self, method: str, weights: Weights | None, *arguments: Any) -> Any: ...


class Channel:
    """One worker's parts of the batches to come, in order. Only what was asked for is made.

    A thread of its own waits for the worker. Each request takes the weights that are newest when
    its turn comes, not when it was made.
    """

    def __init__(self, worker: Worker, units: range, newest: Callable[[], Weights | None]) -> None:
        self.worker, self.units, self._newest = worker, units, newest
        self._thread = errands.ServedThread(f"rollout-{units.start}")
        self._asked: deque[Future[Any]] = deque()
        self._failed = False
        self.state: State = {}
        """The source's state after the last part that was taken."""

    def _collect(self) -> Any:
        if self._failed:
            return None
        try:
            return self.worker.call("collect", self._newest())
        except BaseException:
            self._failed = True
            raise

    def fill(self, count: int) -> None:
        while len(self._asked) < count:
            self._asked.append(self._thread.submit(self._collect))

    def take(self) -> tuple[Batch, Records]:
        batch, records, self.state = errands.result(self._asked.popleft())
        return batch, records

    def send(self, method: str, *arguments: Any) -> Future[Any]:
        """Call the worker with the newest weights, ahead of any part that it has not begun."""
        while self._asked and self._asked[-1].cancel():
            self._asked.pop()
        return self._thread.submit(lambda: self.worker.call(method, self._newest(), *arguments))

    def ask(self, method: str, *arguments: Any) -> Any:
        return errands.result(self.send(method, *arguments))

    def close(self) -> None:
        try:
            with suppress(Exception):  # it would hide the error that ended the run
                self.ask("close")
        finally:
            self._thread.leave()


class Feed(Source):
    """Gives each rank its share of every batch.

    Batch v is the next part from every worker, so nothing is dropped or taken twice, however
    their speeds differ. It is asked for once version v - `staleness` is published.

    Args:
        workers: Those that this rank pulls from, by their units, in the order of the ranks.
        publish: Makes the present weights available to all workers. Every rank calls it.
        waiting: What to do with the device while the workers have their turn.
    """

    def __init__(
        self,
        workers: dict[range, Worker],
        kind: type[Divisible],
        units: int,
        ranks: Ranks,
        staleness: int,
        publish: Callable[[], Sequence[Any]],
        waiting: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.kind, self.units, self.ranks, self.staleness = kind, units, ranks, staleness
        self._publish, self._waiting = publish, waiting
        self._weights: Weights | None = None
        self.channels = [Channel(w, part, lambda: self._weights) for part, w in workers.items()]
        self._records: list[Records] = []
        self._ages: list[int] = []
        self._ahead = 0  # nothing runs beside the first update, which may compile

    def open(self) -> None:
        self._call_all("open", lambda channel: ())

    def _call_all(self, method: str, arguments: Callable[[Channel], tuple[Any, ...]]) -> None:
        calls = [channel.send(method, *arguments(channel)) for channel in self.channels]
        for channel, call in zip(self.channels, calls, strict=True):
            channel.state = errands.result(call)

    def publish(self, version: int) -> None:
        with timeline.span("publish weights"):
            self._weights = Weights(version, self._publish())

    def collect(self, version: int) -> Batch:
        self.publish(version)
        with self._waiting(), timeline.span("wait for rollout"):
            for channel in self.channels:
                channel.fill(1 + self._ahead)
            parts = [channel.take() for channel in self.channels]
            self._records += [records for _, records in parts]
            batch = self._share([batch for batch, _ in parts])
        self._ahead = self.staleness
        if self.staleness:
            batch["staleness"] = version - batch["version"]
            self._ages += batch["staleness"].tolist()
        self.steps += int(self.ranks.sum(torch.tensor(self.kind.steps_in(batch))))
        return batch

    def collect_alone(self, version: int) -> Batch:
        self._ahead = 0
        return self.collect(version)

    def _share(self, parts: list[Batch]) -> Batch:
        """Pass whole units between the ranks, until each has about the same cost to learn from."""
        if self.ranks.size == 1:
            return self.kind.join(parts)
        costs = self.ranks.gather([cost for part in parts for cost in self.kind.costs(part)])
        shares = partition.balanced([cost for some in costs for cost in some], self.ranks.size)
        if list(map(len, shares)) == list(map(len, costs)):
            return self.kind.join(parts)
        first = sum(map(len, costs[: self.ranks.rank]))
        held, batch = range(len(costs[self.ranks.rank])), self.kind.join(parts) if parts else {}
        wanted = (partition.overlap(held, range(s.start - first, s.stop - first)) for s in shares)
        outgoing = [self.kind.cut(batch, units) if units else None for units in wanted]
        return self.kind.join([part for part in self.ranks.exchange(outgoing) if part])

    def metrics(self) -> dict[str, float]:
        ages, self._ages = self._ages, []
        mine = merged(self._records), (sum(ages), len(ages), max(ages, default=0))
        self._records = []
        records, counts = zip(*self.ranks.gather(mine), strict=True)
        metrics = self.kind.summarise(merged(records))
        if any(count for _, count, _ in counts):
            total, count, oldest = zip(*counts, strict=True)
            metrics |= {"staleness": sum(total) / sum(count), "max_staleness": max(oldest)}
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """On rank 0, the state after the batches that were taken. Those to come are redone."""
        by_rank = self.ranks.to_first([channel.state for channel in self.channels])
        if self.ranks.rank:
            return {}
        return self.kind.join_states([s for some in by_rank for s in some]) | {"steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self._call_all("seek", lambda c: (self.kind.cut_state(state, c.units, self.units),))

    def close(self) -> None:
        for channel in self.channels:
            channel.close()
