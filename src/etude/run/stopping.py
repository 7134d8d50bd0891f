"""Reasons to stop before the budget is spent: a signal, or the time limit."""

import contextlib
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from types import FrameType

from etude.core.console import say
from etude.core.graph import Graph

OUT_OF_TIME = 75


def _exit(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class Signals:
    """Holds a signal back while there is unsaved work, so that the run can save first."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferring = False
        self._raised: BaseException | None = None

    def _handle(self, number: int, _: FrameType | None) -> None:
        if not self._deferring or number == self.received == signal.SIGINT:
            self._raised = _exit(number)
            raise self._raised
        if self.received is None:
            self.received = number
            again = " Press Ctrl-C again to stop without saving." if number == signal.SIGINT else ""
            with contextlib.suppress(OSError, RuntimeError):  # mid-print, or the terminal is gone
                say(f"{signal.Signals(number).name}: saving after this iteration.{again}")

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        in_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) if in_main else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        except SystemExit as error:  # Ray catches one, and raises another with its own status
            raise self._raised or error from None
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Let the block finish, then end the process as the signal asked."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        if self.received is not None:
            raise _exit(self.received)


class Deadline:
    """Predicts from recent iterations whether another one, and a save, would still fit."""

    def __init__(self, seconds: float | None, started: float) -> None:
        self._end = None if seconds is None else started + seconds
        self._durations: deque[float] = deque(maxlen=50)
        self.save_seconds = 0.0
        self.restart()

    def restart(self) -> None:
        self._mark = time.monotonic() - Graph.seconds_compiling  # which happens only once

    def would_overrun(self) -> bool:
        """Call once after each iteration."""
        previous = self._mark
        self.restart()
        self._durations.append(self._mark - previous)
        return self.is_near()

    def is_over(self) -> bool:
        return self._end is not None and time.monotonic() + self.save_seconds > self._end

    def is_near(self) -> bool:
        needed = 1.1 * max(self._durations, default=0) + self.save_seconds
        return self._end is not None and time.monotonic() + needed > self._end
