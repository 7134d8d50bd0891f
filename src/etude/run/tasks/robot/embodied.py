"""An embodied policy on a robot: recording, HG-DAgger, DSRL and RLT."""

import functools
from typing import Any, ClassVar

from etude.core import interfaces
from etude.core.embodiment import Embodiment
from etude.core.errors import InputError
from etude.core.ranks import Ranks
from etude.core.seeds import Split
from etude.data.recordings import Recordings
from etude.envs.embodied.teleop import teleoperator
from etude.envs.robot import RobotEnvConfig, RobotSlot
from etude.robots.takeover import Role
from etude.run.stored import open_stored
from etude.run.tasks.embodied import evaluation, lineage
from etude.run.tasks.embodied.recipe import EmbodiedRecipe
from etude.run.tasks.embodied.steered import SteeredRecipe, SteeredTask
from etude.run.tasks.embodied.task import EmbodiedTask
from etude.run.tasks.robot.base import OnRobot, RobotRewardConfig
from etude.sources.embodied.drivers import Acting, Stepping
from etude.sources.embodied.player import Player
from etude.sources.robot.pilot import Steered
from etude.sources.robot.stepped import SpooledPlayer, Supervised


class RobotEmbodiedRecipe(EmbodiedRecipe):
    env: RobotEnvConfig = RobotEnvConfig()
    reward: RobotRewardConfig = RobotRewardConfig()


class RobotSteeredRecipe(RobotEmbodiedRecipe, SteeredRecipe):
    pass


class RobotEmbodiedTask(OnRobot, EmbodiedTask):
    Recipe: ClassVar[Any] = RobotEmbodiedRecipe
    _role: Role = "watches"

    def stated(self) -> dict[str, Embodiment | None]:
        recipe, found = self.recipe, {}
        if name := self.stored.folder if self.stored else recipe.policy.model:
            model = self.stored or open_stored(name) or lineage.exported(name)
            if model or not self.has_epochs:  # fine-tuning gives a published one the data's units
                found[f"the policy {name}"] = lineage.describe(model)[0] if model else None
        if self.learns and recipe.data.path:
            found[f"the data set {recipe.data.path}"] = Recordings(recipe.data).embodiment
        return found

    def units(self) -> int:
        return 1 if self.labels else super().units()

    def episodes(self, split: Split) -> int:
        acts = not (self.classifies or self.rates)
        return super().episodes(split) if acts else evaluation.episodes(self, split)

    def stepping(self, acting: Acting | None, *, operated: bool, **options: bool) -> Stepping:
        world, config = self.factory.world, self.recipe.teleop
        person = teleoperator(config, world) if operated and config.name != "scripted" else None
        if operated and not person:
            self._role = "assists" if acting else "alone"
            if not (self.factory.described["has_teleop"] or (acting and not self.learns)):
                raise InputError(
                    "Nobody could move the robot. Give an arm a teleoperator, as in "
                    "env.robot.arms.NAME.teleop.driver=keyboard."
                )
        return Supervised(world.embodiment, acting, person, **options)

    def player(self, count: int, key: int, **options: bool) -> Player:
        stages: Any = {range(1): RobotSlot(self.factory, self._role, self.heed)}
        if not self.learns:
            return Player(stages.copy, key)
        player = SpooledPlayer(stages.copy, key)
        player.spool = functools.partial(self.spool, 0)
        return player


class RobotSteeredTask(RobotEmbodiedTask, SteeredTask):
    Recipe = RobotSteeredRecipe

    def build_source(self, algorithm: Any, units: range | None = None) -> Any:
        if not self.is_live:
            return super().build_source(algorithm, units)
        return self.live_source(Steered(self.policy, self.factory.world.embodiment), units)

    def layered(self, source: interfaces.Source, ranks: Ranks) -> interfaces.Source:
        if not self.is_live:
            return source
        room, corrects = self.recipe.algorithm.buffer_size, self.recipe.steering.name == "rlt"
        return self.live_replay(source, self._buffers([room, room // 2 * corrects], ranks), ranks)
