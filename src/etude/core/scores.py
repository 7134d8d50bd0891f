"""Scores of evaluation episodes, with 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_SHARES = ("success", "recall", "specificity")
_MEASURES = ("reward", "success", "action_error", "recall", "specificity", "loss")
_Z = 1.959964
_STUDENT = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764, 5: 2.5706}


def _is_share(name: str) -> bool:
    return name in _SHARES or "@" in name  # as in pass@8


def measures(summary: dict[str, Any]) -> list[str]:
    """Return the names of the scores in a summary."""
    return [name for name in summary if f"{name}_ci" in summary]


def _known(values: Sequence[float]) -> list[float]:
    return [value for value in values if not math.isnan(value)]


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
    """One entry for each episode. It is NaN where the reward failed, and then left out."""

    rewards: list[float]
    successes: list[float] | None = None
    problems: list[int] | None = None
    """Which problem each episode posed. Repeats of one count once toward an interval."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    """A few prompts with their completions, to show."""
    first_actions: list[Any] = field(default_factory=list)
    """What the policy did in the first episodes, to draw them."""
    tasks: list[str] | None = None
    """Which task each episode was of, if there are several."""
    measures: dict[str, list[float]] = field(default_factory=dict)
    """What was measured on recorded episodes."""
    count: int = 0
    """How many of those there were, if none was played."""
    completions: list[dict[str, Any]] = field(default_factory=list)
    """Every prompt with its completion, to save."""
    traces: list[dict[str, Any]] = field(default_factory=list)
    """A few of an agent's episodes, for the trace viewer."""
    crashed: int = 0
    """How many episodes a simulator's crash cut short."""
    protocol: dict[str, Any] = field(default_factory=dict)
    """How a simulator's benchmark was played."""

    def _by_problem(self, values: list[float]) -> list[float]:
        if self.problems is None:
            return values
        counts = np.bincount(self.problems, ~np.isnan(values))
        totals = np.bincount(self.problems, np.nan_to_num(values))
        return list(np.where(counts, totals / counts.clip(min=1), math.nan))

    def series(self) -> dict[str, list[float]]:
        """Return the independent values of each score."""
        played = {"reward": self.rewards, "success": self.successes}
        found = {name: self._by_problem(values) for name, values in played.items() if values}
        return found | {name: values for name, values in self.measures.items() if values}

    def _of(self, task: str) -> "Scores":
        rows = [row for row, name in enumerate(self.tasks or ()) if name == task]
        successes = self.successes and [self.successes[row] for row in rows]
        return Scores([self.rewards[row] for row in rows], successes)

    def summary(self) -> dict[str, Any]:
        result: dict[str, Any] = {"episodes": len(self.rewards) or self.count}
        if failed := len(self.rewards) - len(_known(self.rewards)):
            result["failed"] = failed
        if self.crashed:
            result["crashed"] = self.crashed
        for name, series in self.series().items():
            if values := _known(series):
                result[name] = mean = float(np.mean(values))
                result[f"{name}_ci"] = (
                    share_interval(mean, len(values)) if _is_share(name) else mean_interval(values)
                )
        if self.tasks:
            result["tasks"] = {task: self._of(task).summary() for task in dict.fromkeys(self.tasks)}
        return result | ({"protocol": self.protocol} if self.protocol else {})


def difference(first: Scores, second: Scores) -> dict[str, Any]:
    """Return what `second` gains, with Student's interval over pairs of the same episodes."""
    one, other = first.series(), second.series()
    result: dict[str, Any] = {"episodes": first.summary()["episodes"]}
    for name in (name for name in one if len(one[name]) == len(other.get(name, ()))):
        if gains := _known(np.subtract(other[name], one[name]).tolist()):
            result |= {name: float(np.mean(gains)), f"{name}_ci": mean_interval(gains)}
    return result


def rank(summary: dict[str, Any]) -> tuple[float, ...]:
    """Order summaries from worst to best."""
    value = {name: summary.get(name, 0.0) for name in _MEASURES}
    classifies = value["recall"] + value["specificity"]
    return value["success"], value["reward"], classifies, -value["action_error"], -value["loss"]


def describe(summary: dict[str, Any]) -> str:
    """Put a `Scores.summary` into one line."""
    parts = [_measure(name, summary[name], summary[f"{name}_ci"]) for name in measures(summary)]
    failed = f", of which {summary['failed']} got no reward" if "failed" in summary else ""
    if "crashed" in summary:
        failed += f", of which {summary['crashed']} were cut short by a crash"
    episodes = f"{summary['episodes']} episode{'' if summary['episodes'] == 1 else 's'}"
    return f"{', '.join(parts)} over {episodes}{failed}{_how(summary)}"


def describe_seeds(summaries: Sequence[dict[str, Any]]) -> str:
    """Put the summaries of several runs into one line, with intervals across them."""
    if len(summaries) == 1:
        return describe(summaries[0])
    parts = []
    for name in measures(summaries[0]):
        values = [summary[name] for summary in summaries if name in summary]
        interval = mean_interval(values)
        if interval and _is_share(name):
            interval = [max(0.0, interval[0]), min(1.0, interval[1])]
        parts.append(_measure(name, float(np.mean(values)), interval))
    return f"{', '.join(parts)} over {len(summaries)} seeds"


def _measure(name: str, value: float, interval: Sequence[float] | None) -> str:
    form = ".1%" if _is_share(name) else ".4g"
    ends = f" [{interval[0]:{form}}, {interval[1]:{form}}]" if interval else ""
    return f"{name.replace('_', ' ')} {value:{form}}{ends}"


def _how(summary: dict[str, Any]) -> str:
    if not (protocol := summary.get("protocol")):
        return ""
    limit, states = protocol["step_limit"], protocol["states"].replace("_", "-")
    if isinstance(limit, dict):
        limit = f"{min(limit.values())} to {max(limit.values())}"
    some = "" if protocol.get("complete", True) else "some "
    early = " or the first success" if protocol.get("sparse") else ""
    return (
        f" ({some}{states} states, up to {limit} steps{early}, temperature "
        f"{protocol['temperature']:g}, overlap with training: {protocol['overlap']})"
    )


def describe_tasks(summary: dict[str, Any]) -> str:
    """The same, with a line for each task below it."""
    tasks = summary.get("tasks", {})
    width = max(map(len, tasks), default=0)
    lines = (f"  {task:<{width}}  {describe(scores)}" for task, scores in tasks.items())
    return "\n".join([describe(summary), *lines])
