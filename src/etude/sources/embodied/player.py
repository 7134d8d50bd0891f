"""Plays whole episodes in slots. Rollouts, labelling, recording and evaluation all use it.

An episode depends on its `Start` and on the driver, and never on its slot or its neighbours.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from etude.core import seeds, timeline
from etude.core.batch import Batch
from etude.core.embodiment import Observation, join_rows
from etude.core.tree import fill, leaves, tree_map
from etude.envs.embodied.scenes import Report, Slots
from etude.sources.acting import require_finite


@dataclass(frozen=True)
class Start:
    number: int
    """Tells the episode from all others, and seeds its actions."""
    seed: int
    task: int
    unit: int = 0


@dataclass
class Episode:
    start: Start
    reward: float = 0.0
    length: int = 0
    success: float = np.nan
    """The environment's own word, if it has one."""
    lost: bool = False
    """Whether a simulator's crash cut it short."""
    rows: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Turn:
    """The episodes that wait for an action."""

    obs: Observation
    advice: np.ndarray | None
    slots: np.ndarray
    episodes: list[Episode]
    keys: np.ndarray


class Driver:
    """Chooses actions, and what is kept of each turn."""

    def decide(self, turn: Turn) -> Batch:
        """Return tensors with a row for each episode, `executed` [N, H, D] among them."""
        raise NotImplementedError

    def review(self, report: Report) -> Batch:
        """See what came of a turn, perhaps change it, and return more to keep."""
        return {}


Supply = Callable[[int, list[Episode]], Start | None]
"""Gives a slot its next episode, in view of those that it has played."""


def queued(starts: Sequence[Start]) -> Supply:
    remaining = iter(starts)
    return lambda slot, played: next(remaining, None)


def take(tree: Any, rows: Any) -> Any:
    return tree_map(lambda x: x[rows], tree)


class Player:
    """Its stages hold slots by their numbers. One steps while the driver decides for another.

    Args:
        offload: Close them after each call, and open them for the next.
    """

    def __init__(
        self, open_stages: Callable[[], dict[range, Slots]], key: int, offload: bool = False
    ) -> None:
        self._open, self.key, self._offload = open_stages, key, offload
        self._stages = {} if offload else open_stages()

    @property
    def stages(self) -> dict[range, Slots]:
        self._stages = self._stages or self._open()
        return self._stages

    def play(self, supply: Supply, driver: Driver) -> tuple[list[Episode], Batch]:
        """Return the episodes by unit and number, and their turns in that order as rows."""
        self._episodes: list[Episode] = []
        self._turns: list[Batch] = []
        self._rows = 0
        running = [self._stage(held, slots, supply, driver) for held, slots in self.stages.items()]
        while running:
            running = [stage for stage in running if next(stage, False)]
        if self._offload:
            self.close()
        episodes = sorted(self._episodes, key=lambda e: (e.start.unit, e.start.number))
        order = np.array([row for episode in episodes for row in episode.rows])
        return episodes, assembled(self._turns, torch.from_numpy(order.argsort()))

    def _stage(self, held: range, slots: Slots, supply: Supply, driver: Driver) -> Iterator[bool]:
        played: list[list[Episode]] = [[] for _ in held]
        rows, free, seen = np.zeros(0, np.int64), np.arange(len(held)), list[Report]()
        decide = timeline.timed("act", driver.decide)
        while True:
            starts = {r: s for r in free.tolist() if (s := supply(held[r], played[r])) is not None}
            if starts:
                for row, start in starts.items():
                    played[row].append(Episode(start))
                    self._episodes.append(played[row][-1])
                given = np.array([(row, s.seed, s.task) for row, s in starts.items()]).T
                finish = slots.begin("start", *given)
                yield True
                rows, seen = np.append(rows, given[0]), [*seen, finish()]
            if not len(rows):
                return
            order = rows.argsort()
            rows, view = rows[order], take(join_rows(seen), order)
            episodes, numbers = [played[row][-1] for row in rows.tolist()], rows + held.start
            ids = np.array([(e.start.number * 2**20 + e.length) % 2**63 for e in episodes])
            require_finite("during an episode", numbers, observation=view["obs"]["state"])
            turn = Turn(
                view["obs"], view.get("advice"), numbers, episodes, seeds.keys(self.key, ids)
            )
            kept = decide(turn)
            require_finite("during an episode", numbers, action=kept["executed"].numpy())
            finish = slots.begin("run", rows, kept["executed"].numpy())
            yield True
            report = finish()
            require_finite("during an episode", numbers, reward=report["rewards"])
            self._record(episodes, report, kept | driver.review(report))
            done = report["terminated"] | report["truncated"]
            free, rows = rows[done], rows[~done]
            seen = [take({key: report[key] for key in view}, ~done)]

    def _record(self, episodes: list[Episode], report: Report, kept: Batch) -> None:
        totals = report["rewards"].sum(1), report["mask"].sum(1), report["success"]
        for episode, reward, length, success in zip(
            episodes, *(x.tolist() for x in totals), strict=True
        ):
            episode.reward += reward
            episode.length += length
            if success == success and episode.success != 1:  # NaN says nothing
                episode.success = success
            episode.rows.append(self._rows)
            self._rows += 1
        for row in np.flatnonzero(report.get("lost", False) & report["truncated"]):
            episodes[row].lost = True
        shared = ("rewards", "mask", "terminated", "truncated")
        self._turns.append(kept | {key: torch.from_numpy(report[key]) for key in shared})

    def close(self) -> None:
        while self._stages:
            self._stages.popitem()[1].close()


def assembled(turns: list[Batch], places: torch.Tensor) -> Batch:
    """Write each turn's rows to their places, and let go of it."""
    whole = []
    for parts in zip(*map(leaves, turns), strict=True):
        shape = np.max([part.shape[1:] for part in parts], 0)  # instructions differ in length
        whole.append(parts[0].new_zeros(len(places), *map(int, shape)))
    batch, stop = fill(turns[0], whole), len(places)
    while turns:
        turn = leaves(turns.pop())
        rows, stop = places[stop - len(turn[0]) : stop], stop - len(turn[0])
        for into, part in zip(whole, turn, strict=True):
            (into[:, : part.shape[1]] if part.ndim == 2 else into)[rows] = part
    return batch
