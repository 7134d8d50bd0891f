"""A control policy on a robot: SAC, RLPD and their kin."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.core import interfaces
from etude.core.embodiment import Embodiment, require_match
from etude.core.errors import InputError
from etude.core.ranks import Ranks
from etude.core.recipe import Draft
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.data.lerobot import Dataset
from etude.envs.factory import EnvFacts
from etude.envs.robot import RobotEnvConfig
from etude.run.stored import require_stored
from etude.run.tasks.embodied import sources
from etude.run.tasks.replay import ReplayRecipe, ReplayTask
from etude.run.tasks.robot.base import BOUNDS, OnRobot, RobotRewardConfig
from etude.sources.robot.pilot import Direct


class RobotReplayRecipe(ReplayRecipe):
    env: RobotEnvConfig = RobotEnvConfig()
    reward: RobotRewardConfig = RobotRewardConfig()


def body_of(card: dict[str, Any]) -> Embodiment | None:
    if "embodiment" in card:
        raise InputError("policy.model emits chunks. Use the recipe dsrl, rlt or hg-dagger for it.")
    return Embodiment(**card["robot"]) if "robot" in card else None


def require_same_motion(robot: Embodiment, name: str, other: Embodiment | None) -> None:
    """Cameras are left to whoever reads them."""
    if other:
        require_match(("the robot", robot), (name, replace(other, cameras=robot.cameras)), "env")


class RobotReplayTask(OnRobot, ReplayTask):
    Recipe = RobotReplayRecipe
    _body: Embodiment | None = None

    @classmethod
    def complete(cls, draft: Draft, given: dict[str, Any]) -> None:
        draft.values["env.sparse"] = True  # so a recorded episode ends at its first success too
        if draft.values.setdefault("algorithm.name", "sac") == "sac":
            draft.values.setdefault("policy.name", "squashed")

    def stated(self) -> dict[str, Embodiment | None]:
        recipe, found = self.recipe, {}
        if model := self.stored or (
            recipe.policy.model and require_stored(recipe.policy.model, "policy.model")
        ):
            found[f"the policy {model.folder}"] = body_of(model.card)
        if self.learns and (path := recipe.data.path):
            is_other = (
                Path(path).expanduser().is_file() or Path(path, "data/metadata.json").exists()
            )
            found[f"the data set {path}"] = None if is_other else Dataset(path).embodiment
        return found

    def _factory(self) -> Any:
        if self._body:
            return self.remote
        fleet = super()._factory()
        self._body = fleet.world.embodiment
        for name, body in self.stated().items():
            require_same_motion(fleet.world.embodiment, name, body)
        return fleet

    def facts(self) -> Any:
        return super().facts(), self._body

    def adopt(self, facts: Any) -> None:
        self.remote: EnvFacts
        self.remote, self._body = facts

    def absolute_paths(self) -> dict[str, Any]:
        reward = self.recipe.reward
        path = Path(reward.model or "").expanduser()
        found = {"reward.model": str(path.resolve())} if path.name and path.is_dir() else {}
        return super().absolute_paths() | found

    def card(self) -> dict[str, Any]:
        return super().card() | {"robot": self._body and self._body.to_json()}

    def build_source(self, algorithm: Any, units: range | None = None) -> Any:
        if not self.is_live:
            return super().build_source(algorithm, units)
        return self.live_source(Direct(self.policy, self.factory.world.embodiment), units)

    def layered(self, source: interfaces.Source, ranks: Ranks) -> interfaces.Source:
        if not self.is_live:
            return super().layered(source, ranks)
        room, data = self.recipe.algorithm.buffer_size, self.recordings
        sizes = room, room // 2 + (data.rows if data else 0)  # a person might take half the steps
        return self.live_replay(source, self._buffers(sizes, ranks), ranks)

    def _evaluate(self, split: Split, episodes: int, key: int) -> Scores:
        return self.play(split, episodes)

    def own_code(self) -> list[Any]:
        return [sources.reward_function(self)] if self.learns else []

    def data_fingerprints(self) -> dict[str, str]:
        bounds = (
            {BOUNDS: str([self._body.action_low, self._body.action_high])} if self._body else {}
        )
        return super().data_fingerprints() | sources.reward_fingerprint(self.recipe.reward) | bounds
