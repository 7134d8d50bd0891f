"""Lets a thread have the main thread do what only that one can, such as keep time by a signal."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")
_errands: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
_thread = threading.local()


def _in_main() -> bool:
    return threading.current_thread() is threading.main_thread()


class ServedThread(ThreadPoolExecutor):
    """A thread that may use `on_main`. Wait for its work with `result` alone."""

    def __init__(self, name: str) -> None:
        self._left = threading.Event()
        super().__init__(1, name, setattr, (_thread, "left", self._left if _in_main() else None))

    def leave(self) -> None:
        """Nobody will wait for it any more, so its errands fail."""
        self._left.set()
        self.shutdown(wait=False, cancel_futures=True)


def is_served() -> bool:
    return getattr(_thread, "left", None) is not None


def on_main(function: Callable[[], T]) -> T:
    """Run it when the main thread next waits for this one, or here if it never will."""
    if not is_served():
        return function()
    done: Future[T] = Future()
    _errands.put((function, done))
    while not wait([done], 0.2).done:
        if _thread.left.is_set() and done.cancel():
            break
    return done.result()


def result(work: Future[T]) -> T:
    if _in_main() and not work.done():
        work.add_done_callback(lambda _: _errands.put(None))
        while not work.done():
            if (errand := _errands.get()) and errand[1].set_running_or_notify_cancel():
                _run(*errand)
    return work.result()


def _run(function: Callable[[], T], done: Future[T]) -> None:
    try:
        done.set_result(function())
    except BaseException as error:
        done.set_exception(error)
        if not isinstance(error, Exception):
            raise
