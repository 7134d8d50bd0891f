"""What every kind of reward does for the scorer."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from etude.core.errors import InputError
from etude.data.prompts import Problem, answers_of, for_model
from etude.rewards.config import PartConfig
from etude.rewards.extract import find_extractor


@dataclass(frozen=True)
class Case:
    completion: str
    problem: Problem
    extracted: str | None

    @property
    def messages(self) -> list[Any]:
        """The conversation, with the completion as its last message."""
        reply = {"role": "assistant", "content": self.completion}
        return [*for_model(self.problem.prompt, None, True), *self.problem.turns, reply]


class Grader:
    """One reward. A cheap one defines `grade`; one that works in the background, `start`."""

    usual_timeout = 60.0

    def __init__(self, config: PartConfig) -> None:
        self.config, self.timeout = config, config.timeout or self.usual_timeout
        self._extract = find_extractor(config.extract)

    def require_usable(self, problems: Iterable[Problem], generated: bool) -> None:
        """Refuse, before training, the rows that it can't score."""

    def extract(self, completion: str, problem: Problem) -> str | None:
        return None if (answer := self._extract(completion)) is None else answer.strip()

    def grade(self, case: Case) -> Any:
        """Return a number, or a dict of numbers."""
        raise NotImplementedError

    def start(self, case: Case) -> Future[Any]:
        """Return the future of what `grade` would return."""
        return now(lambda: self.grade(case))

    def flush(self) -> None:
        """Start the cases that were held back, as they are about to be waited for."""

    def close(self) -> None:
        pass


def now(function: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
    return future


def text_of(message: dict[str, Any]) -> str:
    """Return what a message says, without its images."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def require_answers(problem: Problem) -> list[str]:
    if not (answers := answers_of(problem.row)):
        columns = {name.lower(): name for name in reversed(problem.row)}  # each has two spellings
        listed = ", ".join(sorted(columns.values()))
        raise InputError(
            f"{problem.where} has no answer to compare with. Fill it in, set data.answer_key (the "
            f"columns are {listed}), or use a reward function of your own."
        )
    return answers
