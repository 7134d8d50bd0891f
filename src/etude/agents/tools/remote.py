"""A server behind a tool. One bad request is the model's problem; a dead server ends the run."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from etude.agents.tools.base import ToolError, in_thread
from etude.core.errors import EtudeError
from etude.rewards.endpoint import Endpoint

T = TypeVar("T")


class Remote(Generic[T]):
    def __init__(
        self, endpoint: Endpoint, read: Callable[[Any], T], probe: Any, concurrency: int
    ) -> None:
        """`probe` is a request that a working server answers."""
        self._endpoint, self._read, self._probe = endpoint, read, probe
        self._slots = asyncio.Semaphore(concurrency)

    async def check(self) -> T:
        try:
            return await self._post(self._probe)
        except EtudeError as error:  # no longer of a kind that only costs one reward
            raise EtudeError(str(error)) from None

    async def ask(self, request: Any) -> T:
        async with self._slots:
            try:
                return await self._post(request)
            except EtudeError:
                await self.check()
                raise ToolError("the server could not answer this request.") from None

    async def _post(self, request: Any) -> T:
        body = json.dumps(request, ensure_ascii=False).encode(errors="replace")
        return await in_thread(lambda: self._endpoint.post(body, self._read))
