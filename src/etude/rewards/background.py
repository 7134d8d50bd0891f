"""Threads and an event loop that score while the caller generates. None holds up the exit."""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any, Protocol

from etude.rewards import limits
from etude.rewards.reward import NoScore

_TICKS = 10


class Worker(Protocol):
    def __call__(self, job: Any, /) -> Any: ...

    def close(self) -> None: ...


class Pool:
    """Up to `size` threads, each of which hands jobs to a worker of its own, oldest first."""

    def __init__(self, size: int, worker: Callable[[], Worker]) -> None:
        self._size, self._worker, self._started = size, worker, 0
        self._jobs: queue.SimpleQueue[tuple[Any, Future[Any]] | None] = queue.SimpleQueue()

    def submit(self, job: Any) -> Future[Any]:
        self._jobs.put((job, future := Future[Any]()))
        if self._started < self._size:
            self._started += 1
            threading.Thread(target=self._work, name="rewards", daemon=True).start()
        return future

    def _work(self) -> None:
        with contextlib.closing(self._worker()) as worker:
            while item := self._jobs.get():
                limits.settle(functools.partial(worker, item[0]), item[1])

    def close(self) -> None:
        for _ in range(self._started):
            self._jobs.put(None)
        self._started = 0


def threads(size: int, seconds: float, *, exclusive: bool = False) -> Pool:
    """Return a pool whose jobs are functions, each with a time limit."""
    return Pool(size, lambda: limits.Guard(seconds, exclusive=exclusive))


class _Executor(ThreadPoolExecutor):
    """For `asyncio.to_thread`, whose usual threads Python waits for when it exits."""

    def __init__(self, pool: Pool) -> None:
        super().__init__(1)
        self._pool = pool

    def submit(self, function: Any, /, *arguments: Any, **named: Any) -> Future[Any]:
        return self._pool.submit(functools.partial(function, *arguments, **named))


class Loop:
    """One event loop for a whole run, as clients bind to theirs. At most `size` calls are open."""

    def __init__(self, size: int | None, seconds: float) -> None:
        self._seconds, self._closed = seconds, threading.Event()
        self._slots = asyncio.Semaphore(size) if size else contextlib.nullcontext()
        self._open: dict[Future[Any], Any] = {}
        self._loop, self._pool = asyncio.new_event_loop(), threads(32, 2 * seconds)
        self._loop.set_default_executor(_Executor(self._pool))
        self._thread = threading.Thread(target=self._run, name="rewards", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, daemon=True).start()

    def submit(self, start: Callable[[], Awaitable[Any]]) -> Future[Any]:
        future: Future[Any] = Future()
        self._open[future] = asyncio.run_coroutine_threadsafe(self._call(start, future), self._loop)
        future.add_done_callback(lambda _: self._open.pop(future).cancel())
        return future

    async def _call(self, start: Callable[[], Awaitable[Any]], future: Future[Any]) -> None:
        async def attempt() -> None:
            try:
                _finish(future.set_result, await start())
            except limits.Overdue:
                _finish(future.set_exception, limits.late(self._seconds))
            except asyncio.CancelledError:
                _finish(future.set_exception, NoScore("It was cancelled."))
            except BaseException as error:
                _finish(future.set_exception, error)

        async with self._slots:
            task = asyncio.create_task(attempt())
            try:
                # In steps, so that a call loses only one of them when another blocks the loop.
                for _ in range(_TICKS):
                    if (await asyncio.wait([task], timeout=self._seconds / _TICKS))[0]:
                        return
                _finish(future.set_exception, limits.late(self._seconds))
            finally:
                task.cancel()

    def _watch(self) -> None:
        """Interrupt a call that never lets the loop go on."""
        last, since, interrupted = None, 0.0, False
        while not self._closed.wait(min(self._seconds / _TICKS, 0.5)):
            task = asyncio.current_task(self._loop)
            if task is None or task is not last:
                last, since, interrupted = task, time.monotonic(), False
            elif not interrupted and time.monotonic() - since > self._seconds:
                interrupted = True
                limits.interrupt(self._thread)
            elif time.monotonic() - since > self._seconds + max(self._seconds, limits.GRACE):
                for future in list(self._open):
                    _finish(future.set_exception, limits.stuck())

    def _run(self) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(limits.Overdue):
                self._loop.run_forever()
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=limits.GRACE))
        self._loop.close()
        self._pool.close()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(RuntimeError):  # it has closed already
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(limits.GRACE)


def _finish(setter: Callable[[Any], None], outcome: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # it was given up meanwhile
        setter(outcome)
