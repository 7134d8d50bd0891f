"""How a simulator's benchmark is evaluated, and what a score says of that."""

from collections.abc import Callable
from typing import Any, Literal

from etude.core.errors import InputError
from etude.core.seeds import Split
from etude.envs.base import Benchmark
from etude.run.settings import EvalConfig
from etude.run.stored import Stored


class StatesConfig(EvalConfig):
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
                raise InputError(
                    f"{recipe.env.id} has no official initial states here. Set eval.states="
                    "held_out, or for MetaWorld env.engine=package."
                )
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

    def described(self, count: int, overlap: str) -> dict[str, Any]:
        if self._benchmark is None:
            return {}
        limits, most = self._benchmark.limits, len(self._official)
        as_trained = getattr(self._recipe.policy, "temperature", 1.0)
        return {
            "states": "official" if most else "held_out",
            **({"complete": count == most} if most else {}),
            "step_limit": limits[0]
            if len(set(limits)) == 1
            else dict(zip(self.tasks, limits, strict=True)),
            "temperature": as_trained if self._recipe.eval.temperature else 0.0,
            "overlap": overlap if most else "none",
        }


def overlap(recipe: Any, model: Stored | None) -> str:
    """Say whether training has met the official states, in this run or in those of `model`."""
    earlier = model.card.get("overlap") if model else None if recipe.policy.model else "none"
    if earlier == "all" or recipe.env.states == "official":
        return "all"
    recorded = hasattr(recipe, "data") and recipe.data.path
    return "none" if earlier == "none" and not recorded else "unknown"
