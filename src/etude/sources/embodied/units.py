"""What the embodied sources have in common: nothing is in flight between their batches."""

from collections.abc import Sequence

import numpy as np
import torch

from etude.core.batch import Batch, concat, select
from etude.sources.divisible import Divisible, Records, State


class UnitSource(Divisible):
    """Rows are in the order of their `unit`, and each stands for `length` steps."""

    def __init__(self) -> None:
        self._records: Records = {}

    def records(self) -> Records:
        records, self._records = self._records, {}
        return records

    @staticmethod
    def summarise(records: Records) -> dict[str, float]:
        if not records.get("reward"):
            return {}
        means = {k: v for k, v in Divisible.summarise(records).items() if k != "reports_success"}
        if not any(records["reports_success"]):
            del means["success"]
        return {"reward": means["reward"], "episodes": len(records["reward"])} | means

    def _finished(self, batch: Batch, version: int) -> Batch:
        self.clock += 1
        self.steps += self.steps_in(batch)
        unit = batch["unit"]
        return batch | {"version": torch.full_like(unit, version), "agent": torch.zeros_like(unit)}

    @staticmethod
    def steps_in(batch: Batch) -> int:
        return int(batch["length"].sum())

    @staticmethod
    def costs(batch: Batch) -> list[int]:
        return batch["unit"].unique_consecutive(return_counts=True)[1].tolist()

    @staticmethod
    def cut(batch: Batch, units: range) -> Batch:
        edges = np.cumsum([0, *UnitSource.costs(batch)]).tolist()
        return select(batch, slice(edges[units.start], edges[units.stop]))

    @staticmethod
    def join(batches: Sequence[Batch]) -> Batch:
        return batches[0] if len(batches) == 1 else concat(batches)

    def state_dict(self) -> State:
        return {"steps": self.steps, "clock": self.clock}

    def load_state_dict(self, state: State) -> None:
        self.steps, self.clock = state["steps"], state["clock"]

    @staticmethod
    def cut_state(state: State, units: range, total: int) -> State:
        return state

    @staticmethod
    def join_states(states: Sequence[State]) -> State:
        return states[0]
