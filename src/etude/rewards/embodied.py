"""Rewards from looking at an observation, in place of the environment's own."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field

from etude.core.embodiment import Observation, single_observation
from etude.core.errors import InputError, NonFiniteError
from etude.core.tree import tree_map
from etude.rewards.judge import Judge, JudgeConfig, picture

Chances = Callable[[Observation], Sequence[Any] | np.ndarray]
"""Takes a batch of observations, and returns how likely each is to show success."""


class SuccessRewardConfig(JudgeConfig):
    name: str = "env"
    """env (its own), classifier, judge, or module:function from an observation to a chance."""
    model: str | None = None
    """The classifier's run, or the name under which the server knows the judge."""
    threshold: float = Field(0.5, gt=0, le=1)
    """The chance from which an observation counts as a success, which is worth 1."""
    when: Literal["end", "chunk"] = "end"
    """Look at an episode's last observation, or after each chunk, and end it on a success."""
    prompt: str = "A robot was told: {instruction}\nHas it done that? Answer yes or no."
    """What the judge is asked, after the images."""


def _each(obs: Observation) -> list[Observation]:
    return [single_observation(obs, row) for row in range(len(obs["state"]))]


def judged(config: SuccessRewardConfig) -> Chances:
    judge = Judge(config)

    def question(obs: Observation) -> list[dict[str, Any]]:
        text = config.prompt.replace("{instruction}", obs["instruction"])
        return [*map(picture, obs["images"].values()), {"type": "text", "text": text}]

    return lambda obs: judge.decide(map(question, _each(obs)))


def one_by_one(function: Callable[[Observation], Any]) -> Chances:
    return lambda obs: list(map(function, _each(obs)))


class SuccessReward:
    def __init__(self, config: SuccessRewardConfig, chances: Chances) -> None:
        self.config, self.chances = config, chances

    def rewrite(self, report: dict[str, Any]) -> None:
        """Replace the rewards of a chunk, and end the episodes that have succeeded."""
        asked = report["terminated"] | report["truncated"] | (self.config.when == "chunk")
        won, name = np.zeros_like(asked), f"reward.name={self.config.name}"
        if asked.any():
            found = self.chances(tree_map(lambda x: x[asked], report["obs"]))
            try:
                chances = np.array([float(chance) for chance in found])
            except (TypeError, ValueError):
                raise InputError(f"{name} gave {found[0]!r}. Return one number.") from None
            if not np.isfinite(chances).all():
                raise NonFiniteError(f"{name} gave {chances[~np.isfinite(chances)][0]}.")
            won[asked] = chances >= self.config.threshold
        report["rewards"] = np.zeros_like(report["rewards"])
        report["rewards"][won, report["mask"][won].sum(1) - 1] = 1
        report["terminated"], report["truncated"] = (
            report["terminated"] | won,
            report["truncated"] & ~won,
        )
