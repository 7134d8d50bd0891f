"""The tools of an MCP server, through the official SDK."""

import asyncio
import functools
import json
import shlex
import sys
from typing import Any

from etude.agents.tools.base import Tool, ToolError
from etude.core.errors import EtudeError, InputError, first_line, require
from etude.rewards.endpoint import is_url

_START = 120  # seconds; a command such as `uvx` may first install the server


class McpServer:
    """The client lives in a task of its own, as the task that enters it has to leave it."""

    def __init__(self, address: str) -> None:
        self._address, self._mcp = address, require("mcp", "agents")
        self._client: Any = None
        self._task: asyncio.Task[None] | None = None
        self._closing, self._reason = asyncio.Event(), "it has ended"

    async def open(self) -> list[Tool]:
        ready: asyncio.Future[list[Tool]] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold(ready))
        waited: list[asyncio.Future[Any]] = [ready, self._task]
        await asyncio.wait(waited, timeout=_START, return_when=asyncio.FIRST_COMPLETED)
        if not ready.done() or not ready.result():
            reason = self._reason if self._task.done() else "it lists none"
            raise InputError(
                f"agent.tools: the MCP server `{self._address}` gave no tools ({reason}). Check "
                "that the command runs by itself, or that the server listens at that address."
            )
        return ready.result()

    def _transport(self) -> Any:
        if is_url(self._address):
            return self._address
        command, *arguments = shlex.split(self._address)
        parameters = self._mcp.StdioServerParameters(command=command, args=arguments)
        return self._mcp.stdio_client(parameters, sys.__stderr__)  # a notebook's is no file

    async def _hold(self, ready: asyncio.Future[list[Tool]]) -> None:
        try:
            async with self._mcp.Client(self._transport()) as client:
                page = await client.list_tools()
                listed = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    listed += page.tools
                self._client = client
                ready.set_result([self._tool(each) for each in listed])
                await self._closing.wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self._reason = first_line(error)
        finally:
            self._client = None

    def _tool(self, listed: Any) -> Tool:
        call = functools.partial(self._call, listed.name)
        return Tool(listed.name, (listed.description or "").strip(), listed.input_schema, call)

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        errors = require("mcp.shared.exceptions", "agents")
        # A lone surrogate can't be sent.
        arguments = json.loads(json.dumps(arguments, ensure_ascii=False).encode(errors="replace"))
        if self._client is None:
            raise self._gone()
        try:
            result = await self._client.call_tool(name, arguments)
        except (errors.ConnectionClosedError, errors.SessionNotFoundError):
            raise self._gone() from None
        except errors.MCPError as error:
            raise ToolError(str(error)) from None
        text = "\n".join(map(_text_of, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(text)
        return text

    def _gone(self) -> EtudeError:
        return EtudeError(
            f"The MCP server `{self._address}` no longer answers ({self._reason}). Mend or start "
            "it; the same command then resumes."
        )

    async def close(self) -> None:
        self._closing.set()
        if self._task is not None:
            if self._client is None:
                self._task.cancel()
            await asyncio.wait([self._task])


def _text_of(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"[{block.type}]" if text is None else text
