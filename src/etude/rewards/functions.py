"""Calls a reward function, whichever of the allowed forms it has."""

import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from etude.core import errands
from etude.core.errors import InputError
from etude.data.prompts import Problem
from etude.rewards import background, limits, verifiers
from etude.rewards.config import PartConfig
from etude.rewards.grader import Case, Grader, now, require_answers

# Other libraries' rewards have these second. Given the row instead, they could quietly score 0.
_NOT_THE_ROW = {"answer", "answers", "ground_truth", "label", "reference", "solution", "target"}
_NOT_THE_ROW |= {"completion", "completions", "response", "responses", "solution_str"}


class Comparison(Grader):
    """A built-in function that is too quick to need a thread or a time limit."""

    def __init__(self, config: PartConfig, function: Any) -> None:
        super().__init__(config)
        self.function = function

    def require_usable(self, problems: Iterable[Problem], generated: bool) -> None:
        for problem in problems:
            require_answers(problem)

    def grade(self, case: Case) -> Any:
        return self.function(case.completion, case.problem.row, case.extracted)


class Function(Grader):
    """Unless the recipe asks for threads, a plain function is called in order, and waited for.

    So it may keep state, use signals and draw from a global generator.
    """

    def __init__(self, config: PartConfig, function: Any) -> None:
        super().__init__(config)
        try:
            signature = inspect.signature(function)
            self._extras = signature.parameters.keys() & {"messages", "extracted"}
            signature.bind("", {}, **dict.fromkeys(self._extras))
        except TypeError:
            raise InputError(
                f"reward.name={config.name} must be a function f(completion, row). It may also "
                "take messages= and extracted=."
            ) from None
        if misread := _NOT_THE_ROW.intersection(list(signature.parameters)[1:2]):
            raise InputError(
                f"reward.name={config.name} takes `{misread.pop()}` second, where it would get the "
                "whole row, as a dict. Write it as f(completion, row), and read row['answer'] or "
                "row['prompt']."
            )
        self.function, size = function, config.concurrency
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._pool = background.threads(size, self.timeout, exclusive=size == 1) if size else None
        self._guard = limits.Guard(self.timeout, exclusive=True)
        self._loop: background.Loop | None = None
        self._making_loop = threading.Lock()
        self._uses_signals = False
        self._for_main: list[limits.Job] = []

    def require_usable(self, problems: Iterable[Problem], generated: bool) -> None:
        if self.function is verifiers.task and not generated:  # some evaluate a row as Python
            raise InputError("reward.name=task goes with data.task. For a file, use exact or math.")

    def start(self, case: Case) -> Future[Any]:
        extras = {name: getattr(case, name) for name in self._extras}
        row, extras = copy.deepcopy((case.problem.row, extras))  # the function may change them
        call = functools.partial(self.function, case.completion, row, **extras)
        if self._is_async:
            return self._await(call)
        if self._pool:
            return self._pool.submit(lambda: self._on_a_thread(call))
        if threading.current_thread() is threading.main_thread():
            return now(lambda: self._on_main(call))
        if not self._uses_signals:
            future = now(lambda: self._guard(lambda: self._plain(call)))
            if not (_wants_signals(future.exception()) and errands.is_served()):
                return future
            self._uses_signals = True
        self._for_main.append((call, future := Future()))
        return future

    def flush(self) -> None:
        jobs, self._for_main = self._for_main, []

        def errand() -> None:
            for call, future in jobs:
                if future.set_running_or_notify_cancel():
                    future.set_result(now(functools.partial(self._on_main, call)))

        if jobs:
            errands.on_main(errand)

    def _plain(self, call: Callable[[], Any]) -> Any:
        result = call()
        return self._await(lambda: result) if inspect.isawaitable(result) else result

    def _on_main(self, call: Callable[[], Any]) -> Any:
        return limits.within(self.timeout, lambda: self._plain(call))

    def _on_a_thread(self, call: Callable[[], Any]) -> Any:
        try:
            return self._plain(call)
        except ValueError as error:
            if not (_wants_signals(error) and "thread" in str(error)):
                raise
            raise InputError(
                f"The reward {self.config.name} keeps time by a signal, which only the main thread "
                "can take. Set reward.concurrency=null."
            ) from None

    def _await(self, start: Callable[[], Any]) -> Future[Any]:
        with self._making_loop:
            self._loop = self._loop or background.Loop(self.config.concurrency, self.timeout)
        return self._loop.submit(start)

    def close(self) -> None:
        for part in (self._pool, self._guard, self._loop):
            if part:
                part.close()
        self._loop = None


def _wants_signals(error: BaseException | None) -> bool:
    return isinstance(error, ValueError) and "signal" in str(error)
