"""A source over a source of rollouts, which keeps them and draws minibatches from them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from etude.algorithms.off_policy import ReplayConfig
from etude.core import partition, seeds, timeline
from etude.core.batch import Batch, concat
from etude.core.interfaces import Source
from etude.core.ranks import Ranks
from etude.core.tree import tree_map
from etude.data.replay import Arrays, Replay

Stretches = tuple[Arrays, np.ndarray, Any, np.ndarray]
"""The `steps`, `last` and `final` of `Replay.add`, and the episode of each stretch."""


def rollout_stretches(batch: Batch) -> Stretches:
    """Read what a `RolloutSource` yields. A Box's action is kept as the environment got it."""
    taken = batch["executed" if batch["action"].is_floating_point() else "action"]
    steps = {name: batch[name] for name in ("obs", "reward", "terminated")} | {"action": taken}
    steps, final = tree_map(lambda x: x.numpy(force=True), (steps, batch["final"]["obs"]))
    last, episode, real = batch["last"].numpy(), batch["episode"].numpy(), batch["weight"].numpy()
    if not real.all():  # a step that only reset its environment is a stretch of its own
        real = real > 0
        final = tree_map(lambda x: x[real[last]], final)
        steps, last, episode = tree_map(lambda x: x[real], (steps, last, episode))
    return steps, last, final, episode[last]


class Replayed(Source):
    """Yields the minibatches of one cycle, in the order of `group`, or nothing before the start.

    Every rank keeps every transition, and draws its share of each minibatch.

    Args:
        envs: How many environments `inner` has.
        replay: Is empty, or absent if no environment is ever stepped.
        demos: Recorded transitions, which checkpoints leave out.
    """

    def __init__(
        self,
        inner: Source,
        stretches: Callable[[Batch], Stretches],
        config: ReplayConfig,
        envs: int,
        replay: Replay | None,
        demos: Replay | None,
        seed: int,
        ranks: Ranks,
    ) -> None:
        self.inner, self.stretches, self.config, self.ranks = inner, stretches, config, ranks
        self.replay, self.demos, self._key = replay, demos, seeds.key(seed, "replay")
        self._envs, self._cycle_steps, size = envs, config.cycle_steps * envs, config.minibatch_size
        mine = np.array(partition.evenly(range(size), ranks.size)[ranks.rank])
        self._places = (np.arange(config.updates_per_cycle(envs))[:, None] * size + mine).ravel()
        self._recorded = self._places % size < round(config.demo_share * size)
        self._counts = {"cycles": 0, "offline": 0, "due": 0}
        self._ends: dict[int, int] = {}
        """The row at which each episode in flight stands."""
        self._has_yielded = False

    def collect(self, version: int) -> Batch:
        counts, limit = self._counts, self.config.offline_steps
        offline = limit == "all" or counts["offline"] < limit
        counts["offline" if offline else "due"] += self._cycle_steps
        counts["cycles"] += 1
        self._gather(version)
        self.steps = counts["offline"] + self.inner.steps
        if not offline and counts["due"] < self.config.start_steps:
            return {}
        self._has_yielded = True
        return self._minibatches(self._recorded & bool(self.demos) | offline)

    def _gather(self, version: int) -> None:
        # Whole episodes overshoot, and then some cycles have nothing to collect.
        while self.inner.steps < self._counts["due"]:
            collect = self.inner.collect if self._has_yielded else self.inner.collect_alone
            self._keep(collect(version))

    def _keep(self, batch: Batch) -> None:
        assert self.replay is not None
        ends: dict[int, int] = {}
        for steps, last, final, episodes in self.ranks.gather(self.stretches(batch)):
            if len(last):
                after = np.array([self._ends.get(episode, -1) for episode in episodes.tolist()])
                rows = self.replay.add(steps, last, final, after)
                ends |= dict(zip(episodes.tolist(), rows.tolist(), strict=True))
        self._ends = ends

    @timeline.span("draw")
    def _minibatches(self, recorded: np.ndarray) -> Batch:
        config, key, parts = self.config, seeds.key(self._key, self._counts["cycles"]), []
        for buffer, chosen in ((self.demos, recorded), (self.replay, ~recorded)):
            if buffer is not None and len(places := self._places[chosen]):
                drawn = buffer.sample(keys := seeds.keys(key, places), config.gamma, config.n_step)
                drawn |= {
                    "key": keys,
                    "minibatch_key": key ^ (places // config.minibatch_size) << 32,
                    "group": places,
                    "recorded": recorded[chosen],
                    "weight": np.ones(len(places), np.float32),
                }
                parts.append(tree_map(torch.from_numpy, drawn))
        return parts[0] if len(parts) == 1 else concat(parts)

    def metrics(self) -> dict[str, float]:
        return self.inner.metrics() | ({"buffer": len(self.replay)} if self.replay else {})

    def state_dict(self) -> dict[str, Any]:
        kept: dict[str, Any] = {} if self.replay is None else {"replay": self.replay.ledger()}
        kept |= {"ends": list(self._ends.items()), "envs": self._envs}
        return {"inner": self.inner.state_dict(), "counts": self._counts} | kept

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state["inner"])
        self._counts = dict(state["counts"])
        self.steps = self._counts["offline"] + self.inner.steps
        if self.replay is not None and "replay" in state:
            self.replay.load(state["replay"])
            # With another number of environments, an episode's id stands for another episode.
            self._ends = dict(state["ends"] if state["envs"] == self._envs else ())

    def close(self) -> None:
        self.inner.close()
