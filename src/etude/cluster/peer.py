"""Another worker as its caller sees it: how long to wait for it, and what follows if it is lost."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import ray

from etude.cluster.host import Lost, Seat
from etude.core.config import seconds

_FIRST_CALL = 60  # times the timeout, as a first call may load and compile
_UNEVEN = ("evaluate", "write")  # how long one took says little about the next


class Peer:
    """The caller only ends a process that fails it. The driver starts the next one."""

    def __init__(self, seat: Seat, component: str, rank: int) -> None:
        self.seat, self.component, self.rank = seat, component, rank
        self.timeout = seconds(seat.brief.settings["cluster"]["timeout"])
        self.generation = 0
        self.handle: Any = None
        self._slowest: dict[Hashable, float] = {}
        self._heard = False

    def find(self) -> None:
        if self.handle is None:
            key = self.component, self.rank
            self.generation, self.handle = ray.get(
                self.seat.board.read.remote(key, self.generation)
            )
            self._heard = False

    @property
    def longest(self) -> float:
        return _FIRST_CALL * self.timeout

    def limit(self, method: Hashable) -> float:
        usual = max(self.timeout, 10 * self._slowest.get(method, 0.0))
        known = self._heard and method in self._slowest and method not in _UNEVEN
        return usual if known else max(usual, self.longest)

    def answered(self, method: Hashable, began: float) -> None:
        self._heard = True
        self._slowest[method] = max(self._slowest.get(method, 0.0), time.monotonic() - began)

    def give_up(self, generation: int, method: Hashable, *, hung: bool) -> Lost:
        if generation == self.generation and self.handle is not None:
            if hung:  # it may only have been slow, so the next gets twice as long
                self._slowest[method] = self.limit(method) / 5
            self.seat.board.note_loss.remote(self.component)
            ray.kill(self.handle)
            self.generation, self.handle = generation + 1, None
        return Lost(f"{self.component} rank {self.rank} {'hung' if hung else 'died'}")

    @contextmanager
    def watching(self, generation: int, method: Hashable) -> Iterator[None]:
        """Turn a broken or silent connection into `Lost`."""
        try:
            yield
        except (OSError, EOFError) as error:
            hung = isinstance(error, BlockingIOError | TimeoutError)
            raise self.give_up(generation, method, hung=hung) from None
