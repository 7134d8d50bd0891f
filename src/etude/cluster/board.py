"""Where a run's processes find each other, and the references to each other's weights."""

import asyncio
import math
import time
from collections.abc import Hashable
from typing import Any


class Board:
    """Keeps the newest value of each key. It sees addresses and references, never tensors."""

    def __init__(self) -> None:
        self._posted: dict[Hashable, tuple[int, Any]] = {}
        self._waiting: dict[Hashable, asyncio.Event] = {}
        self._rounds: dict[Hashable, tuple[dict[int, Any], asyncio.Event]] = {}
        self._lost_at: dict[str, float] = {}

    async def post(self, key: Hashable, generation: int, value: Any) -> None:
        if generation >= self._posted.get(key, (0,))[0]:
            self._posted[key] = generation, value
            if key in self._waiting:
                self._waiting.pop(key).set()

    async def read(self, key: Hashable, generation: int) -> tuple[int, Any]:
        """Wait for a value of at least this generation."""
        while self._posted.get(key, (-1,))[0] < generation:
            await self._waiting.setdefault(key, asyncio.Event()).wait()
        return self._posted[key]

    async def gather(self, key: Hashable, rank: int, size: int, values: list[Any]) -> list[Any]:
        """Wait for every rank's values, and return them all. References stay references."""
        given, complete = self._rounds.setdefault(key, ({}, asyncio.Event()))
        given[rank] = values
        if len(given) == size:
            del self._rounds[key]
            complete.set()
        await complete.wait()
        return [value for rank in range(size) for value in given[rank]]

    async def note_loss(self, component: str) -> None:
        """A caller has given up on one of the component's processes."""
        self._lost_at[component] = time.monotonic()

    async def seconds_since_loss(self, component: str) -> float:
        return time.monotonic() - self._lost_at.get(component, -math.inf)
