"""Learning to act from kept experience: an environment's, a recorded data set's, or both."""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from etude.algorithms.off_policy import ReplayConfig
from etude.core import interfaces
from etude.core.errors import InputError
from etude.core.ranks import Ranks
from etude.core.seeds import Split
from etude.core.spaces import network_dtype, space_tree
from etude.core.tree import tree_map
from etude.data.replay import Replay
from etude.data.transitions import Transitions, TransitionsConfig, open_transitions
from etude.envs.factory import EnvFacts
from etude.run.buffers import make_buffers
from etude.run.tasks.control import ControlRecipe, ControlTask
from etude.sources.replayed import Replayed, rollout_stretches
from etude.sources.rollout import EnvSource, NoEnvs


class ReplayRecipe(ControlRecipe):
    data: TransitionsConfig = TransitionsConfig()


class ReplayTask(ControlTask):
    Recipe = ReplayRecipe
    AlgorithmConfig = ReplayConfig

    def __init__(self, recipe: Any, policy_part: Any, given: dict[str, Any]) -> None:
        super().__init__(recipe, policy_part, given)
        self.learns = isinstance(recipe.algorithm, ReplayConfig)
        self.is_offline = self.learns and recipe.algorithm.offline_steps == "all"
        self.helper = "env" if recipe.env.id else ""

    def require_coherent(self) -> None:
        config, recipe = self.recipe.algorithm, self.recipe
        if not self.learns:
            return
        if not recipe.data.path and (config.needs_recordings or config.offline_steps):
            raise InputError(
                f"algorithm.name={config.name} learns from recorded episodes"
                f"{'' if config.needs_recordings else ' during algorithm.offline_steps'}. Set "
                "data.path to a LeRobot or Minari data set or an HDF5 file, or use the recipe sac."
            )
        if not recipe.env.id and self.is_offline and recipe.eval.every:
            raise InputError("eval.every validates in an environment. Set env.id, or eval.every=0.")

    def absolute_paths(self) -> dict[str, Any]:
        path = Path(self.recipe.data.path or "").expanduser()
        found = {"data.path": str(path.resolve())} if path.name and path.exists() else {}
        return super().absolute_paths() | found

    @functools.cached_property
    def recordings(self) -> Transitions | None:
        recipe, factory = self.recipe, getattr(self, "factory", None)
        if not (self.learns and recipe.data.path):
            return None
        known = (
            (factory.observation_space, factory.action_space) if recipe.env.id and factory else None
        )
        return open_transitions(recipe.data, known, recipe.env.sparse)

    def open(self) -> dict[str, Any]:
        config, settled = self.recipe.algorithm, {}
        if self.is_offline and not self.recipe.env.id and (data := self.recordings):
            count, stated = self.recipe.env.num_envs, (data.observation_space, data.action_space)
            self.factory = EnvFacts(self.recipe.data.path, "auto", count, False, *stated)
        else:
            settled = super().open()
        if self.learns:
            config.require_actions(self.factory.action_space)
            config.updates_per_cycle(self.factory.num_envs)
        return settled

    def facts(self) -> EnvFacts:
        return self.factory if isinstance(self.factory, EnvFacts) else self.factory.facts()

    def is_small(self, policy: Any) -> bool:
        config = self.recipe.algorithm
        widths = itertools.pairwise(getattr(config, "critic_hidden", ()))
        critics = getattr(config, "critics", 0) * sum(a * b for a, b in widths)
        return super().is_small(policy) and critics < 500_000

    def seconds_saved_by_compiling(self) -> float:
        config, train = self.recipe.algorithm, self.recipe.train
        return float(
            config.seconds_of_dispatch(train.steps, train.iterations, self.factory.num_envs)
        )

    def build_source(self, algorithm: Any, units: range | None = None) -> EnvSource:
        if self.is_offline:
            return NoEnvs()
        random = algorithm.start_steps if algorithm.random_start else 0
        return self._rollouts(algorithm.cycle_steps, units, random)

    def layered(self, source: interfaces.Source, ranks: Ranks) -> interfaces.Source:
        config, envs, data = self.recipe.algorithm, self.factory.num_envs, self.recordings
        sizes = 0 if self.is_offline else config.buffer_size, data.rows if data else 0
        buffers = self._buffers(sizes, ranks)
        return Replayed(source, rollout_stretches, config, envs, *buffers, self.recipe.seed, ranks)

    def _buffers(self, sizes: tuple[int, int], ranks: Ranks) -> tuple[Replay | None, Replay | None]:
        """Return one for what is played, and one that holds the recordings."""
        config, data, acts = self.recipe.algorithm, self.recordings, self.factory.action_space
        layout = space_tree(self.factory.observation_space)
        obs = tree_map(lambda leaf: np.zeros(leaf.shape, network_dtype(leaf)), layout)
        action = np.zeros(acts.shape, np.float32 if isinstance(acts, spaces.Box) else np.int64)
        replay, demos = make_buffers(config, self.factory.num_envs, obs, action, sizes, ranks)
        if data and demos is not None:
            self._fill(demos, data)
        return replay, demos

    def _fill(self, demos: Replay, data: Transitions) -> None:
        start = getattr(self.factory.action_space, "start", 0)
        for episode in (each for each in data.episodes() if len(each.reward)):
            last = np.arange(len(episode.reward)) == len(episode.reward) - 1
            steps = {
                "obs": tree_map(lambda x: x[:-1], episode.obs),
                "action": episode.action - start,
                "reward": episode.reward,
                "terminated": last & episode.terminated,
            }
            demos.add(steps, last, tree_map(lambda x: x[-1:], episode.obs), np.array([-1]))
        if not demos:
            raise InputError(f"{self.recipe.data.path} holds no whole transition. Record more.")

    def episodes(self, split: Split) -> int:
        if self.recipe.env.id:
            return super().episodes(split)
        if self.recipe.eval.episodes not in (0, "auto"):
            raise InputError("eval.episodes are played in an environment. Set env.id.")
        return 0

    def own_code(self) -> list[Any]:
        return super().own_code() if self.recipe.env.id else []

    def data_fingerprints(self) -> dict[str, str]:
        return {"the data": self.recordings.fingerprint()} if self.recordings else {}
