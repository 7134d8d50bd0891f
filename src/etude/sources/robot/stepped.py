"""Demonstrations and corrections on a robot, which is played in turn with learning."""

from typing import Any

import numpy as np
import torch

from etude.core.batch import Batch, num_rows
from etude.core.tree import tree_map
from etude.data.spool import Spool
from etude.envs.embodied.scenes import Report
from etude.sources.embodied.drivers import Stepping, as_tensors
from etude.sources.embodied.player import (
    Driver,
    Episode,
    Player,
    Start,
    Supply,
    Turn,
    assembled,
    queued,
)


class Supervised(Stepping):
    """Keeps what the robot really did. While its operator is in control, no policy is asked."""

    _taken, spoilt = False, 0

    def decide(self, turn: Turn) -> Batch:
        if (self.acting or self.teleoperator) and not (self._taken and turn.episodes[0].length):
            kept = super().decide(turn)
            self._told = kept["intervention"]
            return kept
        obs, self._told = as_tensors(turn.obs), torch.zeros(1, dtype=torch.bool)
        nothing = torch.zeros(1, 0, self.embodiment.action_size)
        obs = self.acting.digest(obs) if self.acting and self.digests else obs
        return {"executed": nothing, "action": None, "intervention": None, "obs": obs}

    def review(self, report: Report) -> Batch:
        self._taken, executed = bool(report["intervened"][0]), torch.from_numpy(report["executed"])
        self.spoilt = int(report["spoilt"][0])
        if self._taken or report["late"][0]:
            self._plans[0] = []
        labelled = (self._told & ~torch.from_numpy(report["late"] | report["lost"])) | self._taken
        told = {"executed": executed, "action": executed[:, 0], "intervention": labelled}
        return super().review(report) | told


class SpooledPlayer(Player):
    """Writes each episode as it ends. One that is there already is read, and not played again."""

    spool: Any
    """Returns the `Spool`, once the run has a folder."""

    def play(self, supply: Supply, driver: Driver) -> tuple[list[Episode], Batch]:
        episodes, turns = list[Episode](), list[Batch]()
        while (start := supply(0, episodes)) is not None:
            stored = self._episode(self.spool(), start, driver)
            turns.append(tree_map(torch.from_numpy, stored["turns"]))
            length = num_rows(turns[-1])
            reward, success = stored["outcome"].tolist()
            episodes.append(Episode(start, reward, length, success, rows=list(range(length))))
        return episodes, assembled(turns, torch.arange(sum(e.length for e in episodes)))

    def _episode(self, spool: Spool, start: Start, driver: Driver) -> dict[str, Any]:
        if start.number not in spool:
            (episode,), turns = super().play(queued([start]), driver)
            turns["intervention"][episode.length - getattr(driver, "spoilt", 0) :] = False
            outcome = np.array([episode.reward, episode.success])
            spool.write(
                start.number, {"turns": tree_map(torch.Tensor.numpy, turns), "outcome": outcome}
            )
        return spool.read(start.number)
