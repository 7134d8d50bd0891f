"""What all the episodes of a run share: the agent, its event loop, its tools and the endpoint."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from etude.agents.config import AgentConfig
from etude.agents.tools.base import in_thread
from etude.agents.tools.box import Toolbox
from etude.core import registry
from etude.core.errors import InputError, require

if TYPE_CHECKING:
    from etude.agents.endpoint import Endpoint
    from etude.agents.episode import Episode

_CLOSING_S = 10


class Stage:
    """The loop has a thread of its own and lasts for the run, as clients bind to theirs."""

    def __init__(self, config: AgentConfig, given: Any = None) -> None:
        self.config, self.toolbox = config, Toolbox(config)
        self.agent = given or registry.find("agent", config.name, "agent.name")
        try:
            inspect.signature(self.agent).bind(None)
        except TypeError:
            raise InputError(
                f"agent.name={config.name} must be a function of one argument, as in "
                "`async def agent(episode)`."
            ) from None
        self._endpoint: Endpoint | None = None
        self._client: Any = None
        self._starting = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="agents", daemon=True)
        self._thread.start()
        try:
            self.start(self.toolbox.open()).result()
        except BaseException:
            self.close()
            raise

    def _run(self) -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # its task has it too
                return self._loop.run_forever()

    def start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def act(self, episode: "Episode") -> Any:
        """Call the agent. A plain function gets a thread, so that it may block."""
        if any(map(inspect.iscoroutinefunction, (self.agent, type(self.agent).__call__))):
            return await self.agent(episode)
        result = await in_thread(lambda: self.agent(episode), interrupt=True)
        return await result if inspect.isawaitable(result) else result

    def endpoint(self) -> "Endpoint":
        with self._starting:
            if self._endpoint is None:
                require("fastapi", "agents")
                from etude.agents.endpoint import Endpoint

                self._endpoint = Endpoint()
            return self._endpoint

    def client(self) -> Any:
        """Return the one that the loop's agents share, or a new one on any other thread."""
        if threading.current_thread() is not self._thread:
            return self._new_client()
        self._client = self._client or self._new_client()
        return self._client

    def _new_client(self) -> Any:
        openai = require("openai", "agents")
        return openai.AsyncOpenAI(
            base_url=self.endpoint().url,
            api_key="of no episode",
            timeout=None,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),  # past any proxy
        )

    def forget(self, episode: "Episode") -> None:
        if self._endpoint is not None:
            self._endpoint.forget(episode)

    async def _closing(self) -> None:
        await self.toolbox.close()
        if self._client is not None:
            await self._client.close()
        for task in (left := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)

    def close(self) -> None:
        if not self._thread.is_alive():
            return
        with contextlib.suppress(TimeoutError):  # an agent blocks the loop
            self.start(self._closing()).result(_CLOSING_S)
        self._loop.call_soon_threadsafe(self._loop.stop)
        if self._endpoint is not None:
            self._endpoint.close()
        self._thread.join(1)
        if not self._thread.is_alive():
            self._loop.close()
