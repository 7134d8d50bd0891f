"""Scores completions as they arrive, and adds up the rewards that a recipe names."""

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from etude.core import registry, timeline
from etude.core.errors import EtudeError, InputError, NonFiniteError, first_line
from etude.core.tracebacks import formatted
from etude.data.prompts import Problem
from etude.rewards import verifiers
from etude.rewards.config import PartConfig, RewardConfig, label_of
from etude.rewards.functions import Comparison, Function
from etude.rewards.grader import Case, Grader
from etude.rewards.maths import Math
from etude.rewards.reward import Failures, NoAnswer, NoScore, Reward

__all__ = ["Failures", "Reward", "RewardConfig", "Scorer"]

# After so many cases in a row without an answer, the rest of a batch is not waited for. They must
# span several problems, as one problem may be the cause.
_SILENT_CASES, _SILENT_PROBLEMS = 8, 3


def _grader(config: PartConfig, found: Any) -> Grader:
    if isinstance(found, type) and issubclass(found, Grader):
        return found(config)
    if found is verifiers.math:
        return Math(config)
    quick = found is verifiers.exact or found is verifiers.f1
    return Comparison(config, found) if quick else Function(config, found)


class Scorer:
    @classmethod
    def find(cls, config: RewardConfig, given: Any = None) -> "Scorer":
        return cls(config, given or registry.find("reward", config.name, "reward.name"))

    def __init__(self, config: RewardConfig, function: Any) -> None:
        self.config, self.function = config, function
        self.graders = {label_of(config.name): _grader(config, function)}
        for label, part in config.added().items():
            found = registry.find("reward", part.name, f"reward.plus.{label}.name")
            self.graders[label] = _grader(part, found)

    def require_usable(self, problems: Sequence[Problem], generated: bool) -> None:
        for grader in self.graders.values():
            grader.require_usable(problems, generated)

    def own_code(self) -> list[Any]:
        return [grader.function for grader in self.graders.values() if type(grader) is Function]

    def stream(self, cases: Iterable[tuple[str, Problem]]) -> list[Reward]:
        """Pull the cases on this thread, start on each at once, and return the rewards in order."""
        with contextlib.closing(Scoring(self)) as scoring:
            for completion, problem in cases:
                scoring.add(completion, problem)
            return scoring.finish()

    def __call__(self, completions: Sequence[str], problems: Sequence[Problem]) -> list[Reward]:
        return self.stream(zip(completions, problems, strict=True))

    def close(self) -> None:
        for grader in self.graders.values():
            grader.close()


class Scoring:
    """One batch that is being scored."""

    def __init__(self, scorer: Scorer) -> None:
        self._config = scorer.config
        self._columns = {label: _Column(grader) for label, grader in scorer.graders.items()}

    @timeline.span("score")
    def add(self, completion: str, problem: Problem) -> None:
        for column in self._columns.values():
            column.add(completion, problem)

    @timeline.span("score")
    def finish(self) -> list[Reward]:
        for column in self._columns.values():
            column.grader.flush()
        for column in self._columns.values():
            column.collect(wait=True)
        rows = zip(*(column.rewards for column in self._columns.values()), strict=True)
        return [self._sum(dict(zip(self._columns, row, strict=True))) for row in rows]

    def _sum(self, scored: dict[str, Reward]) -> Reward:
        first, *others = scored.values()
        if failed := next((r for r in scored.values() if r.failure is not None), None):
            return Reward.failed(str(failed.failure), first.extracted, failed.traceback)
        weights = {label: column.grader.config.weight for label, column in self._columns.items()}
        total = sum(weights[label] * reward.total for label, reward in scored.items())
        total = total * self._config.scale + self._config.shift
        if not others:
            return Reward(total, first.parts, first.extracted)
        parts = {}
        for label, reward in scored.items():
            parts[label] = reward.total
            parts |= {f"{label}/{k}": value for k, value in reward.parts.items() if k != "success"}
        heaviest = (scored[label] for label in sorted(scored, key=lambda label: -weights[label]))
        for reward in (first, *heaviest):
            if "success" in reward.parts:
                return Reward(total, parts | {"success": reward.parts["success"]}, reward.extracted)
        return Reward(total, parts, first.extracted)

    def close(self) -> None:
        for column in self._columns.values():
            column.cancel()


class _Column:
    """What one grader makes of a batch."""

    def __init__(self, grader: Grader) -> None:
        self.grader = grader
        self.rewards: list[Reward] = []
        self._pending: deque[tuple[Case, Future[Any]]] = deque()
        self._silent: list[str] = []
        self._given_up = False

    def add(self, completion: str, problem: Problem) -> None:
        case = Case(completion, problem, self.grader.extract(completion, problem))
        self._pending.append((case, Future() if self._given_up else self.grader.start(case)))
        self.collect(wait=False)

    def collect(self, *, wait: bool) -> None:
        while self._pending and (wait or self._given_up or self._pending[0][1].done()):
            case, future = self._pending[0]
            if self._given_up and (future.cancel() or not future.done()):
                why = f"It was left, as {_SILENT_CASES} or more calls in a row had no answer."
                self.rewards.append(self._failed(case, why))
            elif future.exception() is None and isinstance(future.result(), Future):
                self._pending[0] = case, future.result()  # a plain function gave an awaitable
                continue
            else:
                self.rewards.append(self._outcome(case, future))
            self._pending.popleft()

    def _outcome(self, case: Case, future: Future[Any]) -> Reward:
        error = future.exception()
        self._silent = [*self._silent, case.problem.where] if isinstance(error, NoAnswer) else []
        if len(self._silent) >= _SILENT_CASES and len(set(self._silent)) >= _SILENT_PROBLEMS:
            self._given_up = True
        if error is None:
            return self._read(case, future.result())
        if isinstance(error, NoScore):
            return self._failed(case, str(error))
        if isinstance(error, EtudeError) or not isinstance(error, Exception):
            raise error
        why = f"It raised {type(error).__name__}: {first_line(error)}."
        return self._failed(case, why, formatted(error))

    def _failed(self, case: Case, why: str, trace: str | None = None) -> Reward:
        what = f"The reward {self.grader.config.name} failed for {case.problem.where}"
        return Reward.failed(f"{what} and {case.completion!r:.80}. {why}", case.extracted, trace)

    def _read(self, case: Case, result: Any) -> Reward:
        def gave() -> str:
            return (
                f"The reward {self.grader.config.name} gave {result!r:.300} for "
                f"{case.problem.where} and {case.completion!r:.200}"
            )

        named = result if isinstance(result, dict) else {"reward": result}
        if not named or not all(hasattr(value, "__float__") for value in named.values()):
            raise InputError(f"{gave()}. Return a number, or a dict of numbers.")
        parts = {str(name): float(value) for name, value in named.items()}
        if not all(map(math.isfinite, parts.values())):
            raise NonFiniteError(f"{gave()}. Return a finite number for every completion.")
        summed = [value for name, value in parts.items() if name != "success"] or parts.values()
        return Reward(parts.pop("reward", sum(summed)), parts, case.extracted)

    def cancel(self) -> None:
        for _, future in self._pending:
            future.cancel()
