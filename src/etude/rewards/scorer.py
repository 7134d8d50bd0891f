"""Calls a reward function, whichever of the allowed forms it has."""

import asyncio
import copy
import inspect
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from etude.core import errands, registry, timeline
from etude.core.errors import InputError, NonFiniteError
from etude.data.prompts import Problem, for_model
from etude.rewards import verifiers
from etude.rewards.config import RewardConfig
from etude.rewards.extract import find_extractor
from etude.rewards.reward import Failures, Reward

__all__ = ["Failures", "Reward", "RewardConfig", "Scorer"]


class Scorer:
    @classmethod
    def find(cls, config: RewardConfig, given: Any = None) -> "Scorer":
        return cls(config, given or registry.find("reward", config.name, "reward.name"))

    def __init__(self, config: RewardConfig, function: Any) -> None:
        self.name, self.function = config.name, function
        self.extract = find_extractor(config.extract)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._uses_signals = function is verifiers.math
        try:
            signature = inspect.signature(function)
            self._extras = signature.parameters.keys() & {"messages", "extracted"}
            signature.bind("", {}, **dict.fromkeys(self._extras))
        except TypeError:
            raise InputError(
                f"reward.name={self.name} must be a function f(completion, row). It may also take "
                "messages= and extracted=."
            ) from None

    def require_usable(self, problems: Sequence[Problem], generated: bool) -> None:
        verifiers.require_usable(self.function, [(p.where, p.row) for p in problems], generated)

    def own_code(self) -> list[Any]:
        return [self.function]

    def stream(self, cases: Iterable[tuple[str, Problem]]) -> list[Reward]:
        arrived = list(cases)
        return self([text for text, _ in arrived], [problem for _, problem in arrived])

    def __call__(self, completions: Sequence[str], problems: Sequence[Problem]) -> list[Reward]:
        """Score on this thread, unless the function turns out to keep time by a signal."""
        if not self._uses_signals:
            try:
                return self._score(completions, problems)
            except ValueError as error:
                if "signal" not in str(error) or not errands.is_served():
                    raise
                self._uses_signals = True
        return errands.on_main(lambda: self._score(completions, problems))

    @timeline.span("score")
    def _score(self, completions: Sequence[str], problems: Sequence[Problem]) -> list[Reward]:
        answers = [None if (a := self.extract(text)) is None else a.strip() for text in completions]
        results = [self._call(*case) for case in zip(completions, problems, answers, strict=True)]
        if any(map(inspect.isawaitable, results)):
            # One loop for the whole run, as clients bind to theirs; in a thread, as a notebook
            # already runs a loop in this one.
            self._loop = self._loop or asyncio.new_event_loop()
            with ThreadPoolExecutor(1) as thread:
                results = thread.submit(self._loop.run_until_complete, _gather(results)).result()
        return [
            self._read(*case) for case in zip(results, completions, problems, answers, strict=True)
        ]

    def _call(self, completion: str, problem: Problem, extracted: str | None) -> Any:
        reply = {"role": "assistant", "content": completion}
        extras = {
            "extracted": extracted,
            "messages": [*for_model(problem.prompt, None, True), reply],
        }
        row, extras = copy.deepcopy((problem.row, extras))  # the function may change them
        return self.function(completion, row, **{name: extras[name] for name in self._extras})

    def _read(self, result: Any, completion: str, problem: Problem, answer: str | None) -> Reward:
        case = f"The reward {self.name} gave {result!r} for {problem.where} and {completion!r:.200}"
        named = result if isinstance(result, dict) else {"reward": result}
        if not named or not all(hasattr(value, "__float__") for value in named.values()):
            raise InputError(f"{case}. Return a number, or a dict of numbers.")
        parts = {str(name): float(value) for name, value in named.items()}
        if not all(map(math.isfinite, parts.values())):
            raise NonFiniteError(f"{case}. Return a finite number for every completion.")
        summed = [value for name, value in parts.items() if name != "success"] or parts.values()
        return Reward(parts.pop("reward", sum(summed)), parts, answer)

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()


async def _gather(results: list[Any]) -> list[Any]:
    async def settle(result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    settled = await asyncio.gather(*map(settle, results), return_exceptions=True)
    for outcome in settled:
        if isinstance(outcome, BaseException):
            raise outcome
    return settled
