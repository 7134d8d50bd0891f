"""Time limits for a call that may wait or loop for ever."""

import ctypes
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from types import FrameType
from typing import Any, TypeVar

from etude.rewards.reward import NoAnswer, NoScore

T = TypeVar("T")
Job = tuple[Callable[[], Any], Future[Any]]
GRACE = 1.0  # seconds in which an interrupted call may clean up


class Overdue(BaseException):
    """Raised inside the call. It is no Exception, which the call might catch and ignore."""


def late(seconds: float) -> NoAnswer:
    return NoAnswer(f"It took over {seconds:g} s (reward.timeout).")


def stuck() -> NoScore:
    return NoScore(
        "An earlier call is past reward.timeout and still blocks. Give what it waits for a time "
        "limit, or make it a plain, thread-safe function and set reward.concurrency=2 or more."
    )


def settle(function: Callable[[], Any], future: Future[Any]) -> None:
    """Put a call's outcome into `future`, unless that was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


def interrupt(thread: threading.Thread) -> None:
    """Raise `Overdue` in another thread, as soon as that next runs Python."""
    if thread.is_alive():
        ident = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Overdue))


def _enter(function: Callable[[], T]) -> T:
    return function()


def _frames_of_call(frame: FrameType | None) -> list[FrameType]:
    """Return the stack down to `_enter`, or nothing if the call is over."""
    frames = []
    while frame is not None:
        frames.append(frame)
        if frame.f_code is _enter.__code__:
            return frames
        frame = frame.f_back
    return []


def _raise_on_next_line(frame: FrameType, event: str, _: Any) -> Any:
    if event == "line":
        raise Overdue
    return _raise_on_next_line


def within(seconds: float, function: Callable[[], T]) -> T:
    """Call it on the main thread, and interrupt it when its time is up.

    SIGALRM is left to the function. A thread sends another signal to end a wait, and the kernel
    sends that too, by processor time, as one huge computation lets no other thread run.
    """
    due, rings, over = time.monotonic() + seconds, 0, threading.Event()
    tracer, had_alarm = sys.gettrace(), signal.getitimer(signal.ITIMER_REAL)[0]

    def ring(_: int, frame: FrameType | None) -> None:
        nonlocal due, rings
        if time.monotonic() >= due and (frames := _frames_of_call(frame)):
            due, rings = time.monotonic() + min(seconds, GRACE), rings + 1
            if rings > 1:  # a bare `except` has swallowed it, so raise inside that handler too
                sys.settrace(lambda *_: None)
                for each in frames:
                    each.f_trace = _raise_on_next_line
            raise Overdue

    def watch(thread: int) -> None:
        while not over.wait(max(due - time.monotonic(), 0.02)):
            signal.pthread_kill(thread, signal.SIGVTALRM)

    signal.signal(signal.SIGVTALRM, ring)  # it stays, as a late signal would end the process
    threading.Thread(target=watch, args=[threading.get_ident()], daemon=True).start()
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.1)
    try:
        result = _enter(function)
    except (Overdue, Exception):
        if not rings:
            raise
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        over.set()
    if rings:  # whatever it has made of the interruption is no score
        sys.settrace(tracer)
        if not had_alarm:
            signal.setitimer(signal.ITIMER_REAL, 0)
        raise late(seconds)
    return result


class Guard:
    """Makes calls on a thread of its own, which it gives up when one takes too long.

    If `exclusive`, no call starts while one that was given up still blocks.
    """

    def __init__(self, seconds: float, *, exclusive: bool) -> None:
        self._seconds, self._exclusive = seconds, exclusive
        self._jobs: queue.SimpleQueue[Job | None] | None = None
        self._thread: threading.Thread | None = None

    def __call__(self, function: Callable[[], T]) -> T:
        if self._jobs is None or self._thread is None:
            if self._exclusive and self._thread and self._thread.is_alive():
                raise stuck()
            self._jobs = queue.SimpleQueue()
            self._thread = threading.Thread(None, _serve, "reward", [self._jobs], daemon=True)
            self._thread.start()
        future: Future[T] = Future()
        self._jobs.put((function, future))
        if wait([future], self._seconds).done:
            return future.result()
        self.close()
        interrupt(self._thread)
        if self._exclusive:
            self._thread.join(max(self._seconds, GRACE))
        raise late(self._seconds)

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


def _serve(jobs: queue.SimpleQueue[Job | None]) -> None:
    try:
        while job := jobs.get():
            settle(*job)
    except (Overdue, InvalidStateError):  # the interruption came just as the call ended
        pass
