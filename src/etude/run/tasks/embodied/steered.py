"""Improving a frozen embodied policy through something small that is added to it."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from etude.algorithms.off_policy import ReplayConfig
from etude.core import interfaces, seeds, store
from etude.core.errors import InputError
from etude.core.ranks import Ranks
from etude.core.recipe import Draft
from etude.core.refusals import refuse_first
from etude.data.replay import Replay
from etude.policies.embodied.network import Origin
from etude.policies.embodied.steering import KINDS, TOKEN_KEYS, SteeredPolicy, SteeringConfig
from etude.run.buffers import make_buffers
from etude.run.stored import open_stored
from etude.run.tasks.embodied import sources
from etude.run.tasks.embodied.recipe import EmbodiedRecipe
from etude.run.tasks.embodied.task import EmbodiedTask
from etude.sources.embodied.episodes import EpisodeSource, Lanes
from etude.sources.embodied.steering import Steering, chunk_stretches
from etude.sources.embodied.units import UnitSource
from etude.sources.replayed import Replayed


class SteeredRecipe(EmbodiedRecipe):
    steering: SteeringConfig = SteeringConfig()


class SteeredTask(EmbodiedTask):
    Recipe = SteeredRecipe

    @classmethod
    def complete(cls, draft: Draft, given: dict[str, Any]) -> None:
        is_new = not all(f"steering.{key}" in draft.values for key in TOKEN_KEYS)
        if is_new and (model := draft.lookup("policy.model")) and (start := open_stored(model)):
            for key, value in start.card["recipe"].get("steering", {}).items():
                if key != "name":
                    draft.values.setdefault(f"steering.{key}", value)
        draft.values.setdefault("policy.value_head", False)
        super().complete(draft, given)

    def require_coherent(self) -> None:
        recipe, config = self.recipe, self.recipe.algorithm
        name, replays = f"algorithm.name={config.name}", isinstance(config, ReplayConfig)
        refusals = {
            f"{name} leaves the policy frozen, so it takes no policy.lora. Remove that.": (
                recipe.policy.lora
            ),
            f"{name} trains too little to shard. Set backend.name to ddp or auto.": (
                recipe.backend.name == "fsdp"
            ),
            f"{name} needs an environment. Set env.id.": replays and not recipe.env.id,
            f"{name} learns from its own episodes only. Set algorithm.offline_steps=0.": (
                replays and config.offline_steps
            ),
        }
        if self.learns:
            refuse_first(refusals)
        if not replays:
            super().require_coherent()
        else:
            sources.require_coherent_reward(recipe.reward)
            config.updates_per_cycle(recipe.env.num_envs)

    def open(self) -> dict[str, Any]:
        if self.learns and not self.recipe.policy.model:
            raise InputError(
                f"algorithm.name={self.recipe.algorithm.name} improves a trained policy. Set "
                "policy.model to a run of `sft` or the like."
            )
        return super().open()

    def _build(self, origin: Origin, start: Any = None) -> SteeredPolicy:
        config, model = self.recipe.steering, f"policy.model={self.recipe.policy.model}"
        policy = KINDS[config.name](super()._build(origin, start).eval(), config)
        if start is None and self._start is not None:  # a skeleton
            return policy
        earlier = self._start and self._start.card["recipe"].get("steering", {}).get("name")
        if self.learns and config.name == "rlt" and earlier not in ("rl-token", "rlt"):
            raise InputError(
                f"{model} has no RL token. Use the recipe rlt, whose first stage trains one."
            )
        if earlier not in (None, config.name) and (earlier, config.name) != ("rl-token", "rlt"):
            raise InputError(
                f"{model} holds what {earlier} added to its base, which {config.name} would drop. "
                "Give the base policy, or go on with the same algorithm."
            )
        if earlier:
            added = {n: x for n, x in store.weights(policy).items() if not n.startswith("network.")}
            store.copy_weights({n: x for n, x in added.items() if n in start}, start, model)
        return policy

    def export(self, form: str, folder: Path) -> None:
        raise InputError(
            f"--format {form} has no place for the actor that steers this policy. Open its model/ "
            "folder with etude.load, or export the base policy."
        )

    def seconds_saved_by_compiling(self) -> float:
        config, train = self.recipe.algorithm, self.recipe.train
        if not isinstance(config, ReplayConfig):
            return 0.0
        return config.seconds_of_dispatch(train.steps, train.iterations, self.units())

    def build_source(self, algorithm: Any, units: range | None = None) -> UnitSource:
        if not isinstance(algorithm, ReplayConfig):
            return super().build_source(algorithm, units)
        world, seed, units = self.factory.world, self.recipe.seed, units or range(self.units())
        where = len(world.tasks), seeds.key(seed, "env")
        plan = Lanes(units, self.units(), algorithm.cycle_steps, *where)
        driver = Steering(self.acting, world.embodiment, reward := sources.success_reward(self))
        player = sources.player(self, len(units), seeds.key(seed, "act"))
        return EpisodeSource(player, plan, driver, None, reward is not None)

    def layered(self, source: interfaces.Source, ranks: Ranks) -> interfaces.Source:
        if not isinstance(config := self.recipe.algorithm, ReplayConfig):
            return source
        stretches = functools.partial(chunk_stretches, gamma=config.gamma)
        (replay,) = self._buffers([config.buffer_size], ranks)
        return Replayed(
            source, stretches, config, self.units(), replay, None, self.recipe.seed, ranks
        )

    def _buffers(self, sizes: list[int], ranks: Ranks) -> list[Replay | None]:
        actor = self.policy.actor
        obs = {
            name: np.zeros(part.shape, np.float32) for name, part in actor.encoder.layout.items()
        }
        action = np.zeros(actor.action_space.shape, np.float32)
        return make_buffers(self.recipe.algorithm, self.units(), obs, action, sizes, ranks)
