"""A thread that keeps a rate, and meanwhile runs the errands that other threads leave it."""

import contextlib
import functools
import queue
import time
from collections import deque
from collections.abc import Callable
from typing import Any


class Beat:
    def __init__(self, period: float) -> None:
        self.period, self._due = period, time.monotonic()
        self._inbox: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._delays: deque[float] = deque(maxlen=200)

    def post(self, errand: Callable[..., Any], *arguments: Any) -> None:
        """Any thread and any signal handler may."""
        self._inbox.put(functools.partial(errand, *arguments))

    def _until(self, moment: float, done: Callable[[], Any]) -> bool:
        """No errand is left over, as a stop may be."""
        while True:
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=max(0.0, moment - time.monotonic()))()
            if not self._inbox.empty():
                continue
            if done():
                return False
            if time.monotonic() >= moment:
                return True

    def wait(self, done: Callable[[], Any]) -> bool:
        """Run errands until the next period begins, and say whether it has before `done`.

        If not, the next call waits for the same moment.
        """
        due = self._due + self.period
        if due < (now := time.monotonic()):
            due = now + self.period
        if has_begun := self._until(due, done):
            self._due = due
        return has_begun

    def even_out(self, done: Callable[[], Any]) -> None:
        """Wait until as far into this period as nearly all recent calls came, or half of it."""
        self._delays.append(time.monotonic() - self._due)
        usual = sorted(self._delays)[len(self._delays) * 97 // 100]
        self._until(self._due + min(usual, self.period / 2), done)
