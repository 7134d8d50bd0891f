"""Batches of whole episodes: for PPO, for GRPO, and for an expert to label."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from etude.core import seeds
from etude.core.batch import Batch
from etude.data.recordings import windows
from etude.sources.embodied.drivers import Stepping
from etude.sources.embodied.frames import Examples
from etude.sources.embodied.player import Driver, Episode, Player, Start, Supply, queued
from etude.sources.embodied.units import UnitSource


@dataclass(frozen=True)
class Lanes:
    """A unit is an environment, which plays episodes until it has taken `size` steps."""

    units: range
    total: int
    size: int
    tasks: int
    key: int

    def supply(self, clock: int) -> Supply:
        def start(slot: int, played: list[Episode]) -> Start | None:
            if sum(episode.length for episode in played) >= self.size:
                return None
            unit, nth = self.units[slot], clock * self.size + len(played)
            seed = seeds.episode_seed(self.key, "train", unit, nth)
            task = (clock * self.total + unit + len(played)) % self.tasks
            return Start(nth * self.total + unit, seed, task, unit)

        return start

    def group(self, episode: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        return episode * 2**16 + time


@dataclass(frozen=True)
class Groups(Lanes):
    """A unit is a group of `size` episodes, in whichever slots are free."""

    shared_start: bool = True

    def supply(self, clock: int) -> Supply:
        starts = []
        for unit in self.units:
            group = clock * self.total + unit
            for number in range(group * self.size, (group + 1) * self.size):
                nth = group if self.shared_start else number
                seed = seeds.episode_seed(self.key, "train", 0, nth)
                starts.append(Start(number, seed, nth % self.tasks, unit))
        return queued(starts)

    def group(self, episode: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        return episode // self.size


class EpisodeSource(UnitSource):
    """A row is one turn of the driver. With `demos`, each comes with a demonstrated example.

    Args:
        judged: The rewards are a model's, so the environment's success is only for the metrics.
    """

    def __init__(
        self,
        player: Player,
        plan: Lanes,
        driver: Driver,
        demos: Examples | None = None,
        judged: bool = False,
    ) -> None:
        super().__init__()
        self.player, self.plan, self.driver = player, plan, driver
        self.demos, self.judged = demos, judged

    def _play(self) -> Batch:
        episodes, batch = self.player.play(self.plan.supply(self.clock), self.driver)
        records: dict[str, list[float]] = {
            "reward": [e.reward for e in episodes],
            "episode_length": [e.length for e in episodes],
            "success": [float(e.success > 0) for e in episodes],
            "reports_success": [not np.isnan(e.success) for e in episodes],
        }
        for name, values in records.items():
            self._records.setdefault(name, []).extend(values)
        turns = torch.tensor([len(episode.rows) for episode in episodes])

        def spread(values: Any) -> torch.Tensor:
            return torch.as_tensor(values).repeat_interleave(turns)

        number = spread([episode.start.number for episode in episodes])
        time = torch.arange(len(number)) - spread(turns.cumsum(0) - turns)
        won = [e.reward if self.judged or np.isnan(e.success) else e.success for e in episodes]
        if self.demos:
            batch["demo"] = self.demos.beside(self.clock, number * 2**16 + time)
        return batch | {
            "reward": batch["rewards"].sum(1),
            "length": batch["mask"].sum(1),
            "weight": torch.ones(len(number)),
            "last": batch["terminated"] | batch["truncated"],
            "success": spread(won) > 0,
            "unit": spread([episode.start.unit for episode in episodes]),
            "episode": number,
            "group": self.plan.group(number, time),
        }

    def collect(self, version: int) -> Batch:
        return self._finished(self._play(), version)

    def close(self) -> None:
        self.player.close()
        if self.demos:
            self.demos.close()


class LabelSource(EpisodeSource):
    """A row is a frame, with the chunk of labels that begins there. `mask` is false for none."""

    driver: Stepping

    def __init__(self, *arguments: Any, horizon: int, share: float, decay: float) -> None:
        super().__init__(*arguments)
        self.horizon, self.share, self.decay = horizon, share, decay

    def collect(self, version: int) -> Batch:
        self.driver.expert_share = self.share * self.decay**self.clock
        batch = self._play()
        labelled = batch["intervention"] | self.driver.relabels
        if not self.driver.relabels:
            self._records.setdefault("intervened", []).extend(labelled.tolist())
        # Once a label was not executed, later ones are for states that it would not have led to.
        ends = batch["last"] | (batch["action"] != batch["executed"][:, 0]).any(1)
        labels = windows(batch["action"].numpy(), labelled.numpy(), ends.numpy(), self.horizon)
        return self._finished(batch | labels, version)
