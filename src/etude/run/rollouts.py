"""The `rollout` component: a copy of the policy that acts, apart from the one that learns."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etude.core import shards, store, timeline
from etude.core.batch import Batch
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.run.tasks.base import Task
from etude.sources.divisible import Divisible, Records, State
from etude.sources.feed import Weights


class Rollouts:
    """Collects some units of every batch. It also evaluates, as it holds the whole policy.

    Args:
        task: Connected to this component's own policy.
        offload: Leave the device between turns.
    """

    def __init__(self, task: Task, units: range, offload: bool = False) -> None:
        self.task, self.units, self.offload = task, units, offload
        self.source: Divisible | None = None
        self.version = 0
        self._loaded: Weights | None = None
        self._leave()

    def call(self, method: str, weights: Weights | None, *arguments: Any) -> Any:
        if weights is not None and weights is not self._loaded:
            with timeline.span("load weights"):
                shards.pour(weights.buckets, store.weights(self.task.policy).items())
            self.version, self._loaded = weights.version, weights
        return getattr(self, method)(*arguments)

    def _leave(self) -> None:
        if self.offload:
            with timeline.span("offload"):
                self.task.policy.to("cpu")
                self.task.runtime.release()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self.offload:
            with timeline.span("onload"):
                self.task.policy.to(self.task.runtime.device)
        yield
        self._leave()

    def open(self) -> State:
        """Start from the beginning."""
        self.close()
        self.source = self.task.build_source(self.task.recipe.algorithm, self.units)
        return self.source.state_dict()

    def seek(self, state: State) -> State:
        assert self.source is not None
        self.source.load_state_dict(state)
        return self.source.state_dict()

    def collect(self) -> tuple[Batch, Records, State]:
        assert self.source is not None
        with self._turn(), timeline.span("collect"):
            batch = self.source.collect(self.version)
        return batch, self.source.records(), self.source.state_dict()

    def ready(self) -> None:
        """Do nothing but take the weights that come with the call."""

    def evaluate(self, split: Split) -> Scores:
        with self._turn():
            return self.task.evaluate(split)

    def save_policy(self, folder: Path) -> None:
        self.task.save_policy(self.task.policy, folder)

    def illustrate(self, folder: Path, before: list[Any], after: Scores) -> None:
        self.task.illustrate(folder, before, after)

    def close(self) -> None:
        source, self.source = self.source, None
        if source is not None:
            source.close()
