"""Generates on a thread of its own, and takes new weights between two completions."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from etude.engines.interface import Completion, Engine, Pending, Request, SamplingConfig


@dataclass(eq=False)
class Order:
    request: Request
    config: SamplingConfig
    done: Future[Completion] = field(default_factory=Future)
    version: int = 0
    """That of the weights which made all of it."""
    withdrawn: bool = False


class Completer:
    """While weights wait to be swapped in, open orders end and new ones wait."""

    def __init__(self, engine: Engine, version: int) -> None:
        self.engine, self.version = engine, version
        self.error: BaseException | None = None
        self._changed = threading.Condition()
        self._waiting: list[Order] = []
        self._open: dict[Pending, Order] = {}
        self._swapping = self._closing = False
        self._turn = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="completer", daemon=True)
        self._thread.start()

    def submit(self, order: Order) -> None:
        order.done.set_running_or_notify_cancel()  # so that only `withdraw` ends it early
        with self._changed:
            if self.error is None:
                self._waiting.append(order)
                self._changed.notify_all()
            else:
                order.done.set_exception(self.error)

    def withdraw(self, order: Order) -> None:
        """It then ends with whatever it has."""
        order.withdrawn = True
        self._wake()

    def swap(self, version: int, load: Callable[[], None]) -> None:
        """Call `load` once nothing reads the weights."""
        self._swapping = True
        self._wake()
        try:
            with self._turn:
                load()
                self.version = version
        finally:
            self._swapping = False
            self._wake()

    def _wake(self, *_: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            while not self._closing:
                with self._turn, self.engine.turn():
                    while self._step():
                        pass
                with self._changed:
                    self._changed.wait_for(lambda: not self._swapping)
            raise ConnectionAbortedError("The server is stopping.")
        except BaseException as error:
            with self._changed:
                self.error = error
            for order in (*self._open.values(), *self._waiting):
                order.done.set_exception(error)

    def _step(self) -> bool:
        """Say whether these weights are still needed."""
        with self._changed:
            leaving = self._swapping or self._closing
            new, self._waiting = ([], self._waiting) if leaving else (self._waiting, [])
            for order in new:
                (pending,) = self.engine.submit([order.request], order.config)
                self._open[pending], order.version = order, self.version
                pending.add_done_callback(self._wake)
        self.engine.abort([p for p, o in self._open.items() if o.withdrawn or self._closing])
        worked = self.engine.advance()
        for pending in [pending for pending in self._open if pending.done()]:
            completion = pending.result()
            self._open.pop(pending).done.set_result(completion)
        if leaving and not self._open:
            return False
        with self._changed:
            asked = not leaving and (self._waiting or self._swapping or self._closing)
            if not (worked or asked or any(pending.done() for pending in self._open)):
                self._changed.wait(1)
        return True

    def close(self) -> None:
        self._closing = True
        self._wake()
        self._thread.join()
        self.engine.close()
