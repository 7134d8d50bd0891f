"""Lets a thread have the main thread do what only that one can, such as keep time by a signal."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_errands: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
_thread = threading.local()


def _in_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def served_thread(name: str) -> ThreadPoolExecutor:
    """Return a thread that may use `on_main`. Wait for its work with `result` alone."""
    return ThreadPoolExecutor(1, name, setattr, (_thread, "served", _in_main()))


def is_served() -> bool:
    return getattr(_thread, "served", False)


def on_main(function: Callable[[], T]) -> T:
    """Run it when the main thread next waits for this one, or here if it never will."""
    if not is_served():
        return function()
    done: Future[T] = Future()
    _errands.put((function, done))
    return done.result()


def result(work: Future[T]) -> T:
    if _in_main() and not work.done():
        work.add_done_callback(lambda _: _errands.put(None))
        while not work.done():
            if errand := _errands.get():
                _run(*errand)
    return work.result()


def _run(function: Callable[[], T], done: Future[T]) -> None:
    try:
        done.set_result(function())
    except BaseException as error:
        done.set_exception(error)
        if not isinstance(error, Exception):
            raise
