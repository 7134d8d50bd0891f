"""The search and access tools, over local documents or a retrieval server."""

import abc
import asyncio
import hashlib
from typing import Any

from etude.agents.tools.base import SelfTimed, Tool, ToolError, in_thread, tool_of
from etude.agents.tools.config import SearchConfig, ToolsConfig
from etude.agents.tools.documents import Document, document_of, read_documents
from etude.agents.tools.indexes import Bm25, Dense, best
from etude.agents.tools.remote import Remote
from etude.core.errors import EtudeError, InputError
from etude.rewards.endpoint import Endpoint


class Library(abc.ABC):
    @abc.abstractmethod
    async def _prepare(self, name: str) -> None: ...

    @abc.abstractmethod
    async def _find(self, query: str) -> list[Document]: ...

    @abc.abstractmethod
    async def _fetch(self, url: str) -> Document | None: ...

    def fingerprints(self) -> dict[str, str]:
        return {}

    async def tool(self, name: str) -> Tool:
        await self._prepare(name)
        return SelfTimed(**vars(tool_of(getattr(self, name))))

    async def search(self, query: str) -> str:
        """Search the documents, and return the best passages."""
        if not query.strip():
            raise ToolError("the query is empty.")
        lines = [
            f"Doc {number} ({found.label or 'untitled'}): {' '.join(found.text.split())}"
            for number, found in enumerate(await self._find(query), 1)
        ]
        return "\n".join(lines) or "No results."

    async def access(self, url: str) -> str:
        """Return the whole document with a url or title that a search has shown."""
        if (found := await self._fetch(url.strip())) is None:
            raise ToolError(f"there is no document '{url[:200]}'.")
        return found.text


class Local(Library):
    def __init__(self, config: SearchConfig, path: str) -> None:
        self._config, self._turn = config, asyncio.Lock()
        self._documents = read_documents(path)
        self._named: dict[str, Document] = {}
        for field in ("url", "title", "id"):
            sharing: dict[str, list[str]] = {}
            for document in self._documents:
                sharing.setdefault(getattr(document, field).casefold(), []).append(document.text)
            for name in filter(None, sharing):  # rows of one name are parts of one document
                self._named.setdefault(name, Document("\n".join(sharing[name])))

    def fingerprints(self) -> dict[str, str]:
        digest = hashlib.sha256()
        for each in self._documents:
            fields = f"{each.url}\0{each.title}\0{each.id}\0{each.text}\0"
            digest.update(fields.encode(errors="replace"))
        return {"the documents": digest.hexdigest()}

    async def _prepare(self, name: str) -> None:
        if name == "search":
            await in_thread(self._build)

    def _build(self) -> None:
        config = self._config
        self._passages = [
            part for document in self._documents for part in document.passages(config.passage_words)
        ]
        texts = [f"{part.title}\n{part.text}".strip() for part in self._passages]
        self._index = Dense(texts, config.model, config) if config.model else Bm25(texts)

    async def _find(self, query: str) -> list[Document]:
        async with self._turn:
            places = await in_thread(lambda: best(self._index.scores(query), self._config.top_k))
        return [self._passages[place] for place in places]

    async def _fetch(self, url: str) -> Document | None:
        return self._named.get(url.casefold())


class Served(Library):
    """Speaks Search-R1's /retrieve, and the /access that WideSeek-R1 adds."""

    def __init__(self, config: SearchConfig, url: str, timeout: float) -> None:
        def endpoint(route: str) -> Endpoint:
            address = url.rstrip("/").removesuffix("/retrieve") + route
            key, setting = "ETUDE_SEARCH_API_KEY", "agent.search.url"
            return Endpoint("retrieval server", address, key, timeout, config.retries, setting)

        self._options = {"topk": config.top_k, "return_scores": True}
        probe, slots = {"queries": ["test"], **self._options}, config.concurrency
        self._retrieve = Remote(endpoint("/retrieve"), _read_hits, probe, slots)
        self._access = Remote(endpoint("/access"), _read_page, {"urls": ["test"]}, slots)

    async def _prepare(self, name: str) -> None:
        try:
            await (self._retrieve if name == "search" else self._access).check()
        except EtudeError as error:
            raise InputError(str(error)) from None

    async def _find(self, query: str) -> list[Document]:
        return await self._retrieve.ask({"queries": [query], **self._options})

    async def _fetch(self, url: str) -> Document | None:
        return await self._access.ask({"urls": [url]})


def _read_hits(reply: Any) -> list[Document]:
    (hits,) = reply["result"]
    return [document_of(hit.get("document", hit)) for hit in map(dict, hits)]


def _read_page(reply: Any) -> Document | None:
    (page,) = reply["result"]
    return document_of(page) if page else None


def open_library(config: ToolsConfig) -> Library:
    if config.search.url:
        return Served(config.search, config.search.url, config.tool_timeout)
    if config.search.path:
        return Local(config.search, config.search.path)
    raise InputError(
        "The search and access tools have nothing to read. Set agent.search.path to your "
        "documents, or agent.search.url to a retrieval server."
    )
