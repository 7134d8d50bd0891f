"""Runs the network on a thread of its own, on whatever requests are waiting when it is free."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable

import torch

from etude.serve.policy.model import Answer, Model
from etude.serve.policy.requests import Request

_Waiting = tuple[Request, asyncio.Future[Answer]]


class Batcher:
    """Never waits for a batch to fill. With 0 `threads`, torch keeps its own number."""

    def __init__(self, current: Callable[[], Model], size: int, threads: int) -> None:
        self._current, self._size, self._threads = current, size, threads
        self._waiting: deque[_Waiting] = deque()
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="policy", daemon=True)
        self._thread.start()

    async def answer(self, request: Request) -> Answer:
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        with self._changed:
            self._waiting.append((request, future))
            self._changed.notify()
        return await future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(5)

    def _work(self) -> None:
        self._current().runtime.select()
        if self._threads:
            torch.set_num_threads(self._threads)
        while batch := self._take():
            self._run(batch)

    def _take(self) -> list[_Waiting]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if self._closed:
                return []
            batch = [self._waiting.popleft()]
            rows, deterministic = batch[0][0].rows, batch[0][0].deterministic
            while self._waiting and (request := self._waiting[0][0]).deterministic == deterministic:
                if (rows := rows + request.rows) > self._size:
                    break
                batch.append(self._waiting.popleft())
            return batch

    def _run(self, batch: list[_Waiting]) -> None:
        results: list[Answer | Exception]
        try:
            results = list(self._current().answer([request for request, _ in batch]))
        except Exception as error:
            results = [error.with_traceback(None)]  # whose frames would hold the device's memory
        if len(results) < len(batch):
            for each in batch:  # alone, only the request at fault fails
                self._run([each])
            return
        for (_, future), result in zip(batch, results, strict=True):
            with contextlib.suppress(RuntimeError):  # the server has stopped
                future.get_loop().call_soon_threadsafe(_settle, future, result)


def _settle(future: asyncio.Future[Answer], result: Answer | Exception) -> None:
    if future.cancelled():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)
