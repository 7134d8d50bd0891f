"""A language task whose prompts and rewards come from an editor. `etude.serve` runs it."""

from typing import Any

from pydantic import Field, PositiveInt

from etude.core.config import Config
from etude.core.errors import InputError
from etude.core.interfaces import GroupConfig
from etude.run.tasks.language.recipe import LanguageRecipe
from etude.run.tasks.language.task import LanguageTask
from etude.sources.language.feedback import FeedbackSource


class ServeConfig(Config):
    free = "all"

    host: str = "127.0.0.1"
    """Where it listens. Any address but loopback needs a token in ETUDE_SERVE_TOKEN."""
    port: int = Field(8081, ge=0, le=65535)
    """0 takes any that is free."""
    learn: bool = True
    """false keeps the weights as they are, and the feedback for a later start."""
    max_requests: PositiveInt = 64
    """Completions in flight or waiting. Further ones get status 429."""
    max_bytes: PositiveInt = 2**20
    """Larger requests get status 413."""
    remember: PositiveInt = 10_000
    """How many of the latest completions can still get feedback."""


class OnlineRecipe(LanguageRecipe):
    needs = (("algorithm.importance_cap", "serve.learn"),)  # feedback is always stale

    serve: ServeConfig = ServeConfig()


class OnlineTask(LanguageTask):
    """Data, if there is any, is only evaluated on."""

    Recipe, is_server = OnlineRecipe, True

    @property
    def _has_data(self) -> bool:
        return bool(self.recipe.data.path or self.recipe.data.task)

    def _refusals(self) -> dict[str, Any]:
        recipe, algorithm = self.recipe, self.recipe.algorithm
        name = f"algorithm.name={algorithm.name}"
        return {
            f"An editor judges one completion of a prompt, which does not fit {name} with these "
            "keys. Use reinforce++ or ppo, with algorithm.group_size=1.": (
                not (isinstance(algorithm, GroupConfig) and algorithm.group_size == 1)
            ),
            f"{name} compares the verdicts of a batch. Set algorithm.prompts to 2 or more.": (
                getattr(algorithm, "prompts", 0) == 1 and not hasattr(algorithm, "critic_lr")
            ),
            "rollout.temperature=0 tries nothing new, so there is nothing to learn from. Raise it, "
            "or set serve.learn=false.": recipe.serve.learn and not recipe.rollout.temperature,
            "Serving takes one process. Leave out the cluster block, and set backend.name=auto.": (
                recipe.cluster.enabled
                or recipe.backend.name not in ("auto", "single")
                or recipe.backend.ranks_per_copy > 1
            ),
            "Feedback is learned from however late it comes. Set train.max_staleness=0.": (
                recipe.train.max_staleness
            ),
            "The editor gives the reward, and reward.name and eval.loss only evaluate on data. Set "
            "data.path, or unset them.": not self._has_data and (self.rewarded or recipe.eval.loss),
        }

    def open(self) -> dict[str, Any]:
        return super().open() if self._has_data else {}

    def build_source(self, algorithm: Any, units: range | None = None) -> Any:
        if units is not None:
            raise InputError("A recipe with a `serve` section has no rollouts to place.")
        return FeedbackSource(algorithm.prompts, self.recipe.rollout.max_new_tokens)

    def prompt_room(self) -> int:
        return min(self._room(), self.recipe.data.max_prompt_tokens or self._room())

    def data_fingerprints(self) -> dict[str, str]:
        return {}
