"""An adapter of `etude.sims` as scenes."""

from typing import Any

import numpy as np

from etude.core.embodiment import Embodiment, Observation, pack_texts
from etude.core.errors import InputError
from etude.core.tree import tree_map
from etude.envs.embodied.scenes import Report, Scenes, Stepped
from etude.envs.factory import EnvConfig
from etude.envs.simulators import Rules, open_simulator, refusals
from etude.sims.base import to_numpy


class Simulated(Scenes):
    limit = 2**62  # each task has its own

    def __init__(self, config: EnvConfig, count: int, own: Any = None) -> None:
        super().__init__(count)
        if own is not None and count > own.count:
            raise InputError(f"The environment has {own.count} copies. Set env.num_envs to that.")
        self.simulator = own or open_simulator(config, count)
        facts = self.simulator.facts
        self.embodiment, self.tasks = Embodiment(**facts.body), facts.tasks
        self.has_expert, self.rise, self.grip = facts.has_expert, facts.rise, facts.grip
        try:
            self._rules = Rules(config, facts, count)
        except BaseException:
            self.close()
            raise
        self.benchmark = self._rules.benchmark

    def reset(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        with refusals():
            self.simulator.reset(rows, self._rules.begin(rows, seeds, tasks), tasks)

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Stepped:
        stepped: Any = self._rules.apply(rows, self.simulator.step(rows, actions))
        return stepped

    def run(self, rows: np.ndarray, chunks: np.ndarray) -> Report:
        return super().run(rows, chunks) | {"lost": self.simulator.lost(rows)}

    def observe(self, rows: np.ndarray) -> Observation:
        with refusals():
            seen = self.simulator.observe(rows)
        if not self.gives_tensors:
            seen["images"] = tree_map(to_numpy, seen["images"])
        return seen | {"instruction": pack_texts(seen["instruction"])}

    def advise(self, rows: np.ndarray) -> np.ndarray:
        return self.simulator.advise(rows)

    def draw(self, rows: np.ndarray) -> np.ndarray:
        with refusals():
            return self.simulator.draw(rows)

    def close(self) -> None:
        self.simulator.close()
