"""Guards around makers' packages, which may be missing, raise anything, or never return."""

import importlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from etude.core.errors import EtudeError, InputError, first_line
from etude.robots.parts import DeviceError

T = TypeVar("T")
SILENCE = 0.5
"""Seconds without news after which a device that streams its state counts as gone."""


def import_sdk(module: str, how: str) -> Any:
    """Import a package that no extra brings, or say `how` to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"Can't import {module} ({first_line(error)}). {how}") from None


@contextmanager
def reporting(device: str, fix: str) -> Iterator[None]:
    """Turn whatever a maker's package raises into a `DeviceError`."""
    try:
        yield
    except EtudeError:
        raise
    except Exception as error:
        raise DeviceError(f"{device} failed ({first_line(error)}). {fix}") from None


def wait_until(ready: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


class Pulse:
    """Notices when something that should keep changing, such as a device's clock, has stopped."""

    def __init__(self) -> None:
        self._last: object = None
        self._changed = time.monotonic()

    def check(self, value: object) -> None:
        if value != self._last:
            self._last, self._changed = value, time.monotonic()
        elif time.monotonic() - self._changed > SILENCE:
            raise TimeoutError(f"it has sent nothing for {SILENCE:g} s")


class Caller:
    """Makes calls in order on a thread of its own, so that one that hangs can be left behind."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable, Future] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def call(self, function: Callable[[], T], seconds: float) -> T:
        result: Future[T] = Future()
        self._calls.put((function, result))
        try:
            return result.result(seconds)
        except TimeoutError:
            if result.done():
                raise
            result.cancel()
            raise TimeoutError(f"no answer within {seconds:g} s") from None

    def finish(self, last: Callable[[], object], seconds: float) -> None:
        """Make one more call however late its turn comes, and ignore how it ends."""
        result: Future = Future()
        self._calls.put((last, result))
        self._calls.put(None)
        with suppress(Exception):
            result.result(seconds)

    def _serve(self) -> None:
        for function, result in iter(self._calls.get, None):
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(function())
                except Exception as error:
                    result.set_exception(error)
