"""What the tasks share whose data are prompts, be it for text or for pictures."""

from abc import abstractmethod
from collections.abc import Sized
from typing import Any

from etude.core import registry
from etude.core.errors import InputError
from etude.core.interfaces import AlgorithmConfig, ImitationConfig
from etude.core.refusals import refuse_first
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.data.prompts import Splits
from etude.run.tasks.base import Task


class PromptedTask(Task):
    """It learns from a reward for its own answers, or from the answers in the data."""

    AlgorithmConfig = AlgorithmConfig
    splits: Splits
    scorer: Any = None

    def __init__(self, recipe: Any, policy_part: Any, given: dict[str, Any]) -> None:
        super().__init__(recipe, policy_part, given)
        self.has_epochs = isinstance(recipe.algorithm, ImitationConfig)
        self.rewarded = recipe.reward.name != "none" or registry.is_registered("reward", "none")
        self.units_key = "algorithm.examples" if self.has_epochs else "algorithm.prompts"

    def require_coherent(self) -> None:
        refuse_first(self._refusals())

    @abstractmethod
    def _refusals(self) -> dict[str, Any]:
        """Return each complaint about the keys, with whether it holds."""

    def units(self) -> int:
        algorithm = self.recipe.algorithm
        is_auto = self.has_epochs and algorithm.examples == "auto"
        return int(algorithm.minibatch_size) if is_auto else super().units()

    def problems(self, split: Split) -> Any:
        if not self.splits[split]:
            fix = (
                "Lower it" if split == "train" else "Raise it, or set eval.episodes=0 eval.every=0"
            )
            raise InputError(
                f"Of {self.splits.rows} rows, data.held_out={self.recipe.data.held_out} leaves no "
                f"{split} prompts. {fix}, or add prompts."
            )
        return self.splits[split]

    def _usable(self, split: Split, *, whole: bool) -> Sized:
        """Return the problems that the policy can take: with their answers, if `whole`."""
        return self.problems(split)

    def episodes(self, split: Split) -> int:
        config = self.recipe.eval
        asked = config.episodes if split == "test" else config.validation_episodes
        if not (asked and (self.rewarded or config.loss)):
            return 0
        available = len(self._usable(split, whole=not self.rewarded))
        return available if asked == "auto" else int(asked)

    def evaluation_sizes(self) -> dict[str, int]:
        """Also the budget in steps, which takes the data to find."""
        sizes, epochs = super().evaluation_sizes(), self.recipe.train.epochs
        if sizes.get("eval.validation_episodes") == 0:
            raise InputError("eval.every has nothing to measure. Name a reward, or set eval.loss.")
        if self.has_epochs and epochs:
            sizes["train.steps"] = epochs * len(self._usable("train", whole=True))
        return sizes

    def evaluate(self, split: Split) -> Scores:
        if not self.episodes(split):
            raise InputError("There is nothing to measure. Set reward.name, or eval.loss=true.")
        return super().evaluate(split)

    def data_fingerprints(self) -> dict[str, str]:
        return self.splits.fingerprints()

    def close(self) -> None:
        if self.scorer is not None:
            self.scorer.close()
