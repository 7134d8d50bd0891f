"""Rewards for the form of a completion, which say nothing about whether it is right."""

import re
from concurrent.futures import Future
from typing import Any

from etude.core.errors import InputError, suggest
from etude.rewards.config import PartConfig
from etude.rewards.extract import boxed
from etude.rewards.functions import Function
from etude.rewards.grader import Case, Grader, now


def _block(tag: str) -> str:
    return rf"<{tag}>\s*+(?!</{tag}>).+</{tag}>"


def _tagged(text: str, pattern: str, *tags: str) -> bool:
    once = all(text.count(f"<{tag}>") == text.count(f"</{tag}>") == 1 for tag in tags)
    return once and bool(re.fullmatch(pattern, text.strip(), re.DOTALL))


_THINK, _ANSWER = _block("think"), _block("answer")
_FORMS = {
    "think_answer": lambda text: _tagged(text, rf"{_THINK}\s*{_ANSWER}", "think", "answer"),
    "think": lambda text: _tagged(text, rf"{_THINK}.+", "think"),
    "answer": lambda text: _tagged(text, rf".*{_ANSWER}", "answer"),
    "boxed": lambda text: bool((boxed(text) or "").strip()),
}


class Format(Function):
    """The user's regular expression may backtrack without end, so it is timed as a function is."""

    def __init__(self, config: PartConfig) -> None:
        name = config.pattern
        if name not in _FORMS and re.fullmatch(r"[\w-]*", name):
            raise InputError(
                f"reward.pattern={name} is unknown. {suggest(name, _FORMS)} To look for that word, "
                "put it in brackets."
            )
        try:
            pattern = re.compile(name, re.DOTALL)
        except re.error as error:
            raise InputError(
                f"reward.pattern={name} is a broken regular expression: {error}."
            ) from None
        super().__init__(config, lambda completion, row: bool(pattern.search(completion)))

    def start(self, case: Case) -> Future[Any]:
        form = _FORMS.get(self.config.pattern)
        return now(lambda: form(case.completion)) if form else super().start(case)


class Length(Grader):
    """1 between the limits. It falls in a straight line to 0 at nothing, and at twice the upper."""

    def __init__(self, config: PartConfig) -> None:
        super().__init__(config)
        least, most = config.min_length, config.max_length
        if not (least or most) or least > (most or least):
            raise InputError(
                "The length reward needs reward.max_length, reward.min_length, or both with the "
                "minimum no higher than the maximum."
            )

    def grade(self, case: Case) -> float:
        least, most = self.config.min_length, self.config.max_length
        length = len(case.completion.split() if self.config.unit == "words" else case.completion)
        if length < least:
            return length / least
        return max(0.0, 2 - length / most) if most and length > most else 1.0
