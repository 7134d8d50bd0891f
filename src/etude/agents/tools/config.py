"""The keys of a recipe's `agent` section that say which tools there are."""

import shlex
from pathlib import Path
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from etude.core.config import Config
from etude.core.errors import suggest
from etude.rewards.endpoint import is_url

BUILT_IN = ("calculator", "search", "access", "python")
MCP = "mcp:"


class _Served(Config):
    @field_validator("url", check_fields=False)
    @classmethod
    def _is_address(cls, url: str | None) -> str | None:
        if url is not None and not is_url(url):
            raise ValueError("give an address such as http://localhost:8000.")
        return url


class SearchConfig(_Served):
    free = ("url", "retries", "concurrency", "device")

    path: str | None = None
    """The documents: a data file with a column `text`, or a folder of .txt and .md files."""
    url: str | None = None
    """Or a retrieval server with Search-R1's protocol, such as http://localhost:8000."""
    top_k: PositiveInt = 3
    """Passages that one search returns."""
    passage_words: PositiveInt = 200
    """Longer documents are searched in passages of at most this many words."""
    model: str | None = None
    """An encoder's folder or hub name, for dense embeddings; null is BM25."""
    query_prefix: str = ""
    """What the encoder reads before a query, such as 'query: ' for E5."""
    passage_prefix: str = ""
    """What it reads before a passage, such as 'passage: ' for E5."""
    device: str = "cpu"
    """Where the encoder runs."""
    retries: NonNegativeInt = 4
    """How often a request is made again if the server fails or is busy."""
    concurrency: PositiveInt = 32
    """Requests to the server at once."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.url and (self.path or self.model):
            raise ValueError(
                "agent.search.url names a server, which has its own documents and model. Set "
                "either it, or agent.search.path and agent.search.model, to null."
            )
        return self


class PythonConfig(_Served):
    free = ("url", "retries", "concurrency", "sandbox")

    sandbox: Literal["bubblewrap", "unsafe-none"] = "bubblewrap"
    """unsafe-none runs what the model writes with your rights, your files and your network."""
    url: str | None = None
    """A code judge with rStar2's protocol, which then runs the code under its own limits."""
    timeout: PositiveFloat = Field(10, le=1e6)
    """Seconds that one program may run, not counting its wait for a turn."""
    memory_mb: int = Field(1024, ge=64)
    """Megabytes of address space for each of its processes."""
    processes: PositiveInt = 16
    """Processes and threads that it may have at once."""
    files_mb: PositiveInt = 64
    """Megabytes that its files may take."""
    output_kb: PositiveInt = 1024
    """Kilobytes that it may print before it is stopped."""
    concurrency: PositiveInt | None = None
    """Programs at once; null is one for each processor, or 32 on a judge."""
    retries: NonNegativeInt = 4
    """How often a request is made again if the judge fails or is busy."""


class ToolsConfig(Config):
    tools: list[str] = []  # noqa: RUF012 - pydantic copies it
    """Any of calculator, search, access, python, module:function, mcp:COMMAND ARGS, mcp:URL."""
    tool_timeout: PositiveFloat = Field(30, le=1e6)
    """Seconds that one call of a tool may take."""
    max_observation: int = Field(5000, ge=32)
    """Characters of a tool's result that the model sees. A longer one is cut in the middle."""
    search: SearchConfig = SearchConfig()
    python: PythonConfig = PythonConfig()

    @field_validator("tools")
    @classmethod
    def _are_tools(cls, entries: list[str]) -> list[str]:
        entries = [entry.strip() for entry in entries if entry.strip()]
        for entry in entries:
            if entry not in BUILT_IN and ":" not in entry:
                raise ValueError(
                    f"no tool is called '{entry}'. {suggest(entry, BUILT_IN)} Name one of your "
                    "own as module:function, or a server as mcp:COMMAND or mcp:URL."
                )
            if entry.startswith(MCP) and not shlex.split(entry.removeprefix(MCP)):
                raise ValueError("write a command or an address after mcp:.")
        return entries

    def absolute_paths(self) -> dict[str, str]:
        """Return the keys that name local files, spelt so that they hold in any folder."""
        named = {"agent.search.path": self.search.path, "agent.search.model": self.search.model}
        paths = {key: Path(name).expanduser() for key, name in named.items() if name}
        return {key: str(path.resolve()) for key, path in paths.items() if path.exists()}

    def needs_trust(self) -> dict[str, str]:
        """Return the keys that run code, read files or send text away."""
        keys = {
            "agent.tools": ", ".join(entry for entry in self.tools if ":" in entry),
            "agent.search.path": self.search.path,
            "agent.search.url": self.search.url,
            "agent.search.model": self.search.model,
            "agent.python.url": self.python.url,
            "agent.python.sandbox": self.python.sandbox.replace("bubblewrap", ""),
        }
        return {key: value for key, value in keys.items() if value}
