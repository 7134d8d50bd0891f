"""A thread that keeps a rate, and meanwhile runs the errands that other threads leave it."""

import contextlib
import functools
import queue
import time
from collections.abc import Callable
from typing import Any


class Beat:
    def __init__(self, period: float) -> None:
        self.period, self._due = period, time.monotonic()
        self._inbox: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()

    def post(self, errand: Callable[..., Any], *arguments: Any) -> None:
        """Any thread and any signal handler may."""
        self._inbox.put(functools.partial(errand, *arguments))

    def wait(self, done: Callable[[], Any]) -> bool:
        """Run errands until the next period begins, and say whether it has before `done`.

        If not, the next call waits for the same moment. No errand is left over, as a stop may be.
        """
        due = self._due + self.period
        if due < (now := time.monotonic()):
            due = now + self.period
        while True:
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=max(0.0, due - time.monotonic()))()
            if not self._inbox.empty():
                continue
            if done():
                return False
            if time.monotonic() >= due:
                self._due = due
                return True
