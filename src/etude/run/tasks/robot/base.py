"""What every task on a robot has: its stations, its units, its spools and its evaluation."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any, Literal

from etude.algorithms.off_policy import ReplayConfig
from etude.core import interfaces, seeds
from etude.core.embodiment import Embodiment
from etude.core.errors import InputError, Interrupted
from etude.core.ranks import Ranks
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.data.spool import Spool
from etude.envs.render import save_gif
from etude.envs.robot import Fleet, Stations, for_control
from etude.rewards.embodied import SuccessRewardConfig
from etude.run.tasks.base import Task
from etude.run.tasks.embodied import sources
from etude.sources.replayed import rollout_stretches
from etude.sources.robot.live import LiveReplay, RobotSource
from etude.sources.robot.performing import perform
from etude.sources.robot.pilot import Direct, Orders

EPISODES, BOUNDS = 10, "the range of the robot's actions"


class RobotRewardConfig(SuccessRewardConfig):
    when: Literal["end", "chunk"] = "chunk"


def settled_units(asked: list[str], stated: dict[str, Embodiment | None]) -> list[str]:
    """Return the units that the recipe gives, or else those of a model or data set, by its name."""
    if asked != ["auto"]:
        return asked
    for name, body in stated.items():
        if body is None or not body.action_units:
            raise InputError(
                f"The robot does not move, as {name} does not say in which units it acts. If you "
                "know them, give them as env.robot.units: si, or one for each joint, such as "
                "[deg,deg,deg,deg,deg,0..100] for LeRobot's SO101."
            )
    return next((body.action_units for body in stated.values() if body), None) or ["si"]


def score(
    fleet: Fleet, policy: Any, config: Any, split: Split, count: int, heed: Any = bool
) -> Scores:
    """Evaluate a policy here or a served one, on starts that are the same for every run."""
    body, key = fleet.world.embodiment, seeds.key(getattr(config, "seed", 0), "evaluation")
    is_control = getattr(policy, "observation_space", None) is not None
    options = {"deterministic": False} if config.temperature else {}

    def predict(obs: Any) -> Any:
        shown = obs | {"images": {name: obs["images"][name] for name in body.cameras}}
        return policy.predict(for_control(obs, body) if is_control else shown, **options)

    if getattr(config, "ablate", "none") != "none" or config.states != "held_out":
        raise InputError("eval.ablate and eval.states are for simulators. Remove them.")
    starts = (seeds.episode_seed(key, split, 0, number) for number in range(count))
    with contextlib.closing(fleet.first(heed)) as robot:
        return perform(robot, predict, getattr(policy, "reset", bool), starts, fleet.config.limit)


def film(scores: Scores, path: Path) -> Path | None:
    """Write what the first camera saw. Nothing is played again for it."""
    if scores.first_actions:
        save_gif(path, scores.first_actions, milliseconds=130)
    return path if scores.first_actions else None


class OnRobot(Task):
    is_on_robot = True
    factory: Any
    _live: RobotSource | None = None
    _stations: Stations | None = None

    def __init__(self, recipe: Any, policy_part: Any, given: dict[str, Any]) -> None:
        super().__init__(recipe, policy_part, given)
        if self.is_live:
            self.Source = RobotSource  # type: ignore[misc]

    def heed(self) -> None:
        if self.is_stopping():
            raise Interrupted

    def stated(self) -> dict[str, Embodiment | None]:
        """Return what the model and the data say of the body, by their names."""
        raise NotImplementedError

    @property
    def is_live(self) -> bool:
        config = self.recipe.algorithm
        return isinstance(config, ReplayConfig) and config.offline_steps != "all"

    def require_coherent(self) -> None:
        super().require_coherent()
        recipe = self.recipe
        if recipe.train.max_staleness or recipe.backend.name == "fsdp":
            raise InputError(
                "A robot takes the newest whole weights by itself. Set train.max_staleness=0 and "
                "backend.name=auto."
            )
        if self.is_live:
            sources.require_coherent_reward(recipe.reward)
        if recipe.cluster.enabled and not recipe.out:
            raise InputError(
                "On a cluster, a robot's episodes need a folder from the start. Set `out`."
            )
        if recipe.cluster.enabled and recipe.cluster.component_placement == "auto":
            raise InputError("A robot can't be profiled. Write out cluster.component_placement.")

    def require_units_for(self, processes: dict[str, int]) -> None:
        super().require_units_for(processes)
        if processes.get("env", robots := self.recipe.env.num_envs) != robots:
            raise InputError(
                f"env has {processes['env']} processes for {robots} robots. Place one for each, "
                "on the node that it is plugged into."
            )
        if processes["actor"] > 1:
            raise InputError("Robots feed one learner. Place one actor process.")

    def seconds_saved_by_compiling(self) -> float:
        """None while a robot plays, as it would do so untrained while the compiler works."""
        return 0.0 if self.is_live else super().seconds_saved_by_compiling()

    def absolute_paths(self) -> dict[str, Any]:
        found = super().absolute_paths()
        if self.recipe.cluster.enabled and self.recipe.out:  # as workers write episodes there
            found["out"] = str(Path(self.recipe.out).expanduser().absolute())
        return found

    def _factory(self) -> Any:
        config = self.recipe.env
        units = settled_units(config.robot.units, self.stated())
        self._stations = None if self.remote else Stations(config.robot)
        return Fleet(config, self.remote or self._stations, units)

    def spool(self, robot: int) -> Spool:
        if not hasattr(self, "_kind"):
            body, known = self.factory.world.embodiment, self.data_fingerprints()
            known = {name: known[name] for name in known.keys() - {"the data", BOUNDS}}
            config = self.recipe.algorithm
            said = [body.cameras, body.state_names, body.action_names, body.action_units, body.fps]
            said += [getattr(config, "name", None), self.recipe.reward.name, known]
            self._kind = hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()
        return Spool(Path(self.recipe.out), robot, self._kind)

    def live_source(self, brain: Direct, robots: range | None) -> RobotSource:
        fleet, recipe = self.factory, self.recipe
        fleet.require_motion()
        reward, sight = sources.success_reward(self, fleet.sight), fleet.sight.embodiment
        orders = Orders(
            brain, reward, sight, fleet.connect, recipe.env.limit, recipe.algorithm.gamma
        )
        where = robots or range(fleet.num_envs), self.spool, fleet.stations.address
        self._live = RobotSource(orders, *where, recipe.seed, self._is_enough)
        return self._live

    def live_replay(self, source: interfaces.Source, buffers: Any, ranks: Ranks) -> LiveReplay:
        recipe, (replay, demos) = self.recipe, buffers
        sizes = recipe.algorithm, recipe.env.num_envs
        live = LiveReplay(source, rollout_stretches, *sizes, replay, demos, recipe.seed, ranks)
        live.budget = recipe.train.steps or live.budget
        return live

    def _is_enough(self, steps: int) -> bool:
        budget, offline = self.recipe.train.steps, self.recipe.algorithm.offline_steps
        return self.is_stopping() or bool(budget and steps + offline >= budget)

    def episodes(self, split: Split) -> int:
        config = self.recipe.eval
        asked = config.episodes if split == "test" else config.validation_episodes
        return EPISODES if asked == "auto" else int(asked)

    def play(self, split: Split, episodes: int) -> Scores:
        if self._live:
            self._live.pause()
        return score(self.factory, self.policy, self.recipe.eval, split, episodes, self.heed)

    def illustrate(self, folder: Path, before: list[Any], after: Scores) -> Path | None:
        return film(after, folder / "episode.gif") if self.recipe.eval.video else None

    def close(self) -> None:
        if self._stations:
            self._stations.close()
