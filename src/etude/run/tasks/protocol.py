"""How a simulator's benchmark is evaluated, and what a score says of that."""

from collections.abc import Callable
from typing import Any, Literal

from etude.core.errors import InputError
from etude.core.interfaces import AlgorithmConfig
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.envs.base import Benchmark
from etude.envs.pool import is_metaworld
from etude.run.settings import EvalConfig
from etude.run.stored import Stored


class StatesConfig(EvalConfig):
    added_keys = ("states",)

    states: Literal["held_out", "official"] = "held_out"
    """Where test episodes start: from seeds that training never gets, or as the benchmark says."""


class Protocol:
    """Tasks take turns. Validation never uses the official states, as it chooses the model."""

    def __init__(self, recipe: Any, benchmark: Benchmark | None, split: Split) -> None:
        self._recipe, self._benchmark, self._split = recipe, benchmark, split
        self.tasks = benchmark.tasks if benchmark else []
        self._official: list[tuple[int, int]] = []
        if recipe.eval.states == "official" and split == "test":
            if not (benchmark and benchmark.official):
                name = str(recipe.env.id)
                fix = "env.engine=package" if is_metaworld(name) else "eval.states=held_out"
                raise InputError(f"{name} has no official initial states here. Set {fix}.")
            counts = benchmark.official
            turns = ((k, task) for k in range(max(counts)) for task in range(len(counts)))
            self._official = [(~k, task) for k, task in turns if k < counts[task]]

    def episodes(self, tasks: int) -> int:
        config, most = self._recipe.eval, len(self._official)
        is_test = self._split == "test"
        asked, usual = (config.episodes, 100) if is_test else (config.validation_episodes, 20)
        if asked == "auto":
            return most or -(-usual // tasks) * tasks
        if most and asked > most:
            raise InputError(
                f"eval.episodes={asked} would repeat some of the {most} official initial states. "
                "Set it to auto, which uses each once."
            )
        return int(asked)

    def starts(self, count: int, tasks: int, seed: Callable[[int], int]) -> list[tuple[int, int]]:
        """Return the seed and the task of each episode."""
        return self._official[:count] or [(seed(n), n % tasks) for n in range(count)]

    def described(self, scores: Scores, overlap: str, cut_at: int = 2**62) -> dict[str, Any]:
        if self._benchmark is None:
            return {}
        limits, most = [min(limit, cut_at) for limit in self._benchmark.limits], len(self._official)
        as_trained = getattr(self._recipe.policy, "temperature", 1.0)
        return {
            "states": "official" if most else "held_out",
            **({"complete": len(scores.rewards) - scores.crashed == most} if most else {}),
            "step_limit": limits[0]
            if len(set(limits)) == 1
            else dict(zip(self.tasks, limits, strict=True)),
            **({"sparse": True} if self._recipe.env.sparse else {}),
            "temperature": as_trained if self._recipe.eval.temperature else 0.0,
            "overlap": overlap if most else "none",
        }


def overlap(recipe: Any, model: Stored | None) -> str:
    """Say whether training has met the official states, in this run or in those of `model`."""
    earlier = model.card.get("overlap") if model else None if recipe.policy.model else "none"
    if type(recipe.algorithm) is AlgorithmConfig:  # it is only evaluated
        return earlier or "unknown"
    if earlier == "all" or recipe.env.states == "official":
        return "all"
    untold = recipe.train.resume_from or (hasattr(recipe, "data") and recipe.data.path)
    return "none" if earlier == "none" and not untold else "unknown"
