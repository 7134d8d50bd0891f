"""Rollouts in stages: one part of the environments steps while the policy acts for another."""

from collections.abc import Sequence

from etude.core.batch import Batch
from etude.sources.divisible import Records, State, merged
from etude.sources.rollout import EnvSource, RolloutSource


class PipelinedSource(EnvSource):
    """Yields the very batch that one source over all the stages' environments would."""

    def __init__(self, stages: Sequence[RolloutSource]) -> None:
        self.stages = stages

    def collect(self, version: int) -> Batch:
        running = [stage.collecting(version) for stage in self.stages]
        batches: list[Batch] = []
        while not batches:  # they take equally many turns
            for stage in running:
                try:
                    next(stage)
                except StopIteration as finished:
                    batches.append(finished.value)
        batch = self.join(batches)
        self.steps += self.steps_in(batch)
        self.clock = self.stages[0].clock
        return batch

    def records(self) -> Records:
        return merged(stage.records() for stage in self.stages)

    def state_dict(self) -> State:
        return self.join_states([s.state_dict() for s in self.stages]) | {"steps": self.steps}

    def load_state_dict(self, state: State) -> None:
        self.steps = state["steps"]
        first, total = self.stages[0].units.start, sum(len(s.units) for s in self.stages)
        for stage in self.stages:
            units = range(stage.units.start - first, stage.units.stop - first)
            stage.load_state_dict(self.cut_state(state, units, total))
        self.clock = self.stages[0].clock

    def close(self) -> None:
        for stage in self.stages:
            stage.close()
