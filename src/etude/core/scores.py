"""Scores of evaluation episodes, with 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_Z = 1.959964
_STUDENT = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764, 5: 2.5706}


def _student_quantile(freedom: int) -> float:
    """Return the 97.5% point of Student's t, by its expansion in 1/freedom beyond the table."""
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _STUDENT.get(freedom) or sum(term / freedom**power for power, term in enumerate(terms))


def mean_interval(values: Sequence[float]) -> list[float] | None:
    """Return Student's interval for the mean. One value gives none."""
    count = len(values)
    if count < 2:
        return None
    mean = float(np.mean(values))
    half = _student_quantile(count - 1) * float(np.std(values, ddof=1)) / math.sqrt(count)
    return [mean - half, mean + half]


def share_interval(share: float, count: int) -> list[float]:
    """Return Wilson's interval, which stays honest at 0% and 100%."""
    pull = _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    half = _Z * math.sqrt(share * (1 - share) / count + pull / (4 * count)) / (1 + pull)
    return [max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))]


@dataclass
class Scores:
    """One entry for each episode."""

    rewards: list[float]
    successes: list[float] | None = None
    problems: list[int] | None = None
    """Which problem each episode posed. Repeats of one count once toward an interval."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    """A few prompts with their completions, to show."""
    first_actions: list[Any] = field(default_factory=list)
    """What the policy did in the first episode of an environment, to draw it."""

    def _by_problem(self, values: list[float]) -> list[float]:
        if self.problems is None:
            return values
        return list(np.bincount(self.problems, values) / np.bincount(self.problems))

    def summary(self) -> dict[str, Any]:
        rewards = self._by_problem(self.rewards)
        result: dict[str, Any] = {
            "episodes": len(self.rewards),
            "reward": float(np.mean(rewards)),
            "reward_ci": mean_interval(rewards),
        }
        if self.successes is not None:
            share = float(np.mean(self._by_problem(self.successes)))
            result |= {"success": share, "success_ci": share_interval(share, len(rewards))}
        return result


def describe(summary: dict[str, Any]) -> str:
    """Put a `Scores.summary` into one line."""
    text = f"reward {summary['reward']:.4g}"
    if summary["reward_ci"]:
        text += " [{:.4g}, {:.4g}]".format(*summary["reward_ci"])
    if "success" in summary:
        text += ", success {:.1%} [{:.1%}, {:.1%}]".format(
            summary["success"], *summary["success_ci"]
        )
    return f"{text} over {summary['episodes']} episodes"
