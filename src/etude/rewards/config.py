"""The `reward` section of a language model's recipe."""

from pydantic import Field

from etude.core.config import Config


class RewardConfig(Config):
    free = ("max_failures",)

    name: str = "exact"
    """exact, math, task (reasoning-gym's own score), a registered name, or module:function."""
    extract: str = "auto"
    """auto, whole, last_number, last_line, boxed, answer_tag, hashes, or a regular expression."""
    max_failures: float = Field(0.25, ge=0, lt=1)
    """The share of a batch's rewards that may fail and be left out. More stop the run."""

    def absolute_paths(self) -> dict[str, str]:
        """Return the keys that name a local folder, each with its absolute path."""
        return {}
