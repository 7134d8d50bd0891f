"""Opens the tools that a recipe names, and turns whatever a call does into an observation."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from typing import Any

from etude.agents.tools.base import (
    Observation,
    SelfTimed,
    Tool,
    ToolError,
    cut,
    in_thread,
    tool_of,
)
from etude.agents.tools.calculator import calculator
from etude.agents.tools.config import MCP, ToolsConfig
from etude.agents.tools.execution import open_python
from etude.agents.tools.mcp_servers import McpServer
from etude.agents.tools.search import Library, open_library
from etude.core.errors import EtudeError, InputError, first_line
from etude.core.registry import import_object


class Toolbox:
    def __init__(self, config: ToolsConfig) -> None:
        self.tools: dict[str, Tool] = {}
        self._config = config
        self._functions: list[Callable[..., Any]] = []
        self._servers: list[McpServer] = []
        self._library: Library | None = None

    async def open(self) -> None:
        """Make every tool ready, or say what is wrong and leave nothing running."""
        entries: dict[str, str] = {}
        self.tools.clear()
        self._functions.clear()
        try:
            for entry in self._config.tools:
                for tool in await self._open(entry):
                    if tool.name in entries:
                        raise InputError(
                            f"agent.tools has two tools called '{tool.name}', from "
                            f"{entries[tool.name]} and from {entry}. Remove or rename one."
                        )
                    self.tools[tool.name], entries[tool.name] = tool, entry
        except BaseException:
            await self.close()
            raise

    async def _open(self, entry: str) -> list[Tool]:
        config = self._config
        if entry == "calculator":
            return [tool_of(calculator)]
        if entry == "python":
            return [await open_python(config.python, config.tool_timeout)]
        if entry in ("search", "access"):
            if self._library is None:
                self._library = await in_thread(lambda: open_library(config))
            return [await self._library.tool(entry)]
        if entry.startswith(MCP):
            self._servers.append(server := McpServer(entry.removeprefix(MCP).strip()))
            return await server.open()
        found = import_object(entry, "agent.tools")
        if isinstance(found, Tool):
            self._functions.append(found.call)
            return [found]
        self._functions.append(found)
        return [tool_of(found)]

    async def close(self) -> None:
        servers, self._servers = self._servers, []
        await asyncio.gather(*(server.close() for server in servers))

    def own_code(self) -> list[Any]:
        return list(self._functions)

    def fingerprints(self) -> dict[str, str]:
        """Return checksums of what the tools read, by what a message would call it."""
        return self._library.fingerprints() if self._library else {}

    async def call(
        self, name: str, arguments: str | dict[str, Any], tools: dict[str, Tool] | None = None
    ) -> Observation:
        """Return what the model is told. Only cancellation and a broken set-up are raised."""
        try:
            tool = _find(name, self.tools if tools is None else tools)
            text, failed = str(await self._in_time(tool, _parse(arguments))), False
        except (EtudeError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            text, failed = f"Error: {_reason(error)}", True
        text = cut(text, self._config.max_observation)
        return Observation(text.encode(errors="replace").decode(), failed)

    async def _in_time(self, tool: Tool, arguments: dict[str, Any]) -> str:
        seconds = self._config.tool_timeout
        try:
            async with asyncio.timeout(None if isinstance(tool, SelfTimed) else seconds) as limit:
                return await tool.call(arguments)
        except TimeoutError:
            if limit.expired():
                raise ToolError(f"{tool.name} took over {seconds:g} s.") from None
            raise


def _find(name: str, tools: dict[str, Tool]) -> Tool:
    if not isinstance(name, str) or name not in tools:
        known = f"The tools are: {', '.join(tools)}." if tools else "There are no tools."
        raise ToolError(f"no tool is called '{str(name)[:60]}'. {known}")
    return tools[name]


def _parse(arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, str):
        try:
            # Not strict: models write line breaks into strings as they are.
            arguments = json.loads(arguments.strip() or "{}", strict=False)
        except (ValueError, RecursionError) as error:
            raise ToolError(f"the arguments are not valid JSON ({first_line(error)}).") from None
    if not isinstance(arguments, dict):
        raise ToolError("the arguments must be a JSON object, with a value for each name.")
    return arguments


def _reason(error: BaseException) -> str:
    with contextlib.suppress(Exception):  # its own __str__ may fail
        if message := str(error).removeprefix("Error: "):
            return message if isinstance(error, ToolError) else f"{type(error).__name__}: {message}"
    return type(error).__name__
