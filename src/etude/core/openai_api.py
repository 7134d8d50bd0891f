"""The shapes of OpenAI's HTTP API, for the servers that speak it. It needs FastAPI."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel, PositiveInt, ValidationError

from etude.core.errors import EtudeError
from etude.core.serving import error_body

MODEL, DONE, EVENTS = "etude", "data: [DONE]\n\n", "text/event-stream"
Json = dict[str, Any]
Route = Callable[[Request], Awaitable[Response]]
T = TypeVar("T")


class Body(BaseModel):
    """Other fields are ignored: training must know the distribution, so the recipe sets it."""

    stop: str | list[str] | None = None
    max_tokens: PositiveInt | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: Json | None = None

    @property
    def streams_usage(self) -> bool:
        return bool((self.stream_options or {}).get("include_usage"))


class TextBody(Body):
    prompt: str | tuple[str]


def reply(content: Json, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


def head(kind: str) -> Json:
    return {
        "id": secrets.token_hex(12),
        "object": kind,
        "created": int(time.time()),
        "model": MODEL,
    }


def usage(prompt: int, completion: int) -> Json:
    used = {"prompt_tokens": prompt, "completion_tokens": completion}
    return {"usage": used | {"total_tokens": prompt + completion}}


async def models(_: Request | None = None) -> Response:
    model = {"id": MODEL, "object": "model", "created": 0, "owned_by": MODEL}
    return reply({"object": "list", "data": [model]})


def refusing(route: Route) -> Route:
    """Answer a request that is wrong with status 400 and the cause."""

    async def answer(request: Request) -> Response:
        try:
            return await route(request)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "The body"
            return reply(error_body(f"{where}: {first['msg']}."), 400)
        except EtudeError as error:
            return reply(error_body(str(error)), 400)

    return answer


async def while_wanted(request: Request, answering: Awaitable[T]) -> T:
    """Cancel the work once its client has gone."""
    answer, gone = asyncio.ensure_future(answering), asyncio.ensure_future(request.receive())
    gone.add_done_callback(lambda _: answer.cancel())
    try:
        return await answer
    finally:
        gone.cancel()
