"""Evaluates a policy that `etude serve` runs, on a robot."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.core.config import Config, text_keys, validate
from etude.core.embodiment import require_match
from etude.core.errors import InputError
from etude.core.recipe import Draft
from etude.core.scores import Scores
from etude.envs.robot import Fleet, RobotEnvConfig, Stations
from etude.policies.served import ServedPolicy
from etude.robots.config import ROBOT
from etude.run.tasks.embodied.recipe import EpisodesConfig
from etude.run.tasks.robot.base import EPISODES, film, score, settled_units


class ServedRecipe(Config):
    env: RobotEnvConfig = RobotEnvConfig()
    eval: EpisodesConfig = EpisodesConfig()


def evaluate(url: str, overrides: Mapping[str, Any], video: str | Path | None) -> Scores:
    draft = Draft("")
    draft.update(overrides)
    if draft.lookup("env.id") != ROBOT:
        raise InputError(
            "A served policy is evaluated on a robot. Give --recipe a recipe that has one, such as "
            "mujoco-arm."
        )
    recipe = validate(ServedRecipe, draft.resolve(text_keys(ServedRecipe)), draft.origins)
    if not (count := EPISODES if recipe.eval.episodes == "auto" else recipe.eval.episodes):
        raise InputError("eval.episodes=0 leaves nothing to evaluate. Set it to 1 or more.")
    with (
        contextlib.closing(ServedPolicy(url)) as policy,
        contextlib.closing(Stations(recipe.env.robot)) as stations,
    ):
        name, body, env = f"the policy at {url}", policy.embodiment, recipe.env
        if body and not env.cameras:  # it can't say which it has dropped
            found = stations.describe()["embodiment"]["cameras"]
            env = env.model_copy(update={"cameras": dict.fromkeys(found.keys() - body.cameras)})
        fleet = Fleet(env, stations, settled_units(env.robot.units, {name: body}))
        if body:
            require_match(("the robot", fleet.world.embodiment), (name, body), "env")
        scores = score(fleet, policy, recipe.eval, "test", count)
    if video:
        film(scores, Path(video))
    return scores
