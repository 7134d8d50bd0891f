"""What a completion is worth, or why that is unknown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from etude.core.console import warn
from etude.core.errors import EtudeError
from etude.rewards.config import RewardConfig


class NoScore(EtudeError):
    """One completion can't be scored. Others may well be."""


class NoAnswer(NoScore):
    """It ran out of time or reached no server, which is slow to find out again and again."""


@dataclass(frozen=True)
class Reward:
    total: float
    parts: dict[str, float]
    extracted: str | None
    failure: str | None = None
    """Why there is no score, in one line. Then `total` is NaN and `parts` is empty."""
    traceback: str | None = None
    """Of a failure in the user's own code. It is text, so that it can cross processes."""

    @classmethod
    def failed(cls, why: str, extracted: str | None, traceback: str | None = None) -> "Reward":
        return cls(math.nan, {}, extracted, why, traceback)


class Failures:
    """Lets a few rewards fail, and stops the run when too many do."""

    def __init__(self, config: RewardConfig) -> None:
        self.limit, self._warned = config.max_failures, False

    def check(self, rewards: Sequence[Reward]) -> None:
        """Call it once for each batch or evaluation."""
        if not (failed := [reward for reward in rewards if reward.failure is not None]):
            return
        count = f"{len(failed)} of {len(rewards)} rewards failed"
        if len(failed) / len(rewards) > self.limit:
            traceback = next((f"\n\n{r.traceback.rstrip()}" for r in failed if r.traceback), "")
            raise EtudeError(
                f"{count}, which is over reward.max_failures={self.limit:g}. Remove the cause, or "
                f"raise that share. The first: {failed[0].failure}{traceback}"
            )
        if not self._warned:
            self._warned = True
            warn(f"{count}. Such completions are counted and left out. {failed[0].failure}")
