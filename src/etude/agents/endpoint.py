"""OpenAI's chat and completion routes, on loopback. The API key says whose turn a call is."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, PositiveInt, ValidationError

from etude.agents.context import BadMessages
from etude.agents.episode import Episode, OutOfBudget, Sampled
from etude.core.errors import EtudeError
from etude.core.serving import Server, bearer, error_body

MODEL = "etude"
Json = dict[str, Any]


class _Body(BaseModel):
    """Other fields are ignored: training must know the distribution, so the recipe sets it."""

    stop: str | list[str] | None = None
    max_tokens: PositiveInt | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: Json | None = None


class _Chat(_Body):
    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    max_completion_tokens: PositiveInt | None = None


class _Text(_Body):
    prompt: str | tuple[str]


def _json(content: Json, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def _response(body: _Body, kind: str, sampled: Sampled, choice: Json) -> Response:
    """A stream has the whole reply in one chunk, as tool calls are known only at its end."""
    used = {"prompt_tokens": sampled.prompt_tokens, "completion_tokens": sampled.tokens}
    usage = {"usage": used | {"total_tokens": sum(used.values())}}
    head = {
        "id": secrets.token_hex(12),
        "object": kind,
        "created": int(time.time()),
        "model": MODEL,
    }
    choice = {"index": 0, "finish_reason": "length" if sampled.cut else "stop"} | choice
    if not body.stream:
        return _json(head | {"choices": [choice]} | usage)
    if message := choice.pop("message", None):
        calls = [call | {"index": i} for i, call in enumerate(message.get("tool_calls", ()))]
        choice["delta"] = message | ({"tool_calls": calls} if calls else {})
        head["object"] = f"{kind}.chunk"
    chunks = [head | {"choices": [choice]}]
    if (body.stream_options or {}).get("include_usage"):
        chunks.append(head | {"choices": []} | usage)
    events = "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))
    return Response(events, media_type="text/event-stream")


async def _chat(episode: Episode, sent: bytes) -> Response:
    body = _Chat.model_validate_json(sent)
    most = body.max_completion_tokens or body.max_tokens
    tools = [] if body.tool_choice == "none" else body.tools or []
    message, sampled = await episode.chatted(body.messages, tools, body.stop, most)
    called = {"finish_reason": "tool_calls"} if "tool_calls" in message and not sampled.cut else {}
    return _response(body, "chat.completion", sampled, {"message": message} | called)


async def _text(episode: Episode, sent: bytes) -> Response:
    body = _Text.model_validate_json(sent)
    sampled = await episode.completed("".join(body.prompt), body.stop, body.max_tokens)
    text = sampled.text.removesuffix(sampled.stop)
    return _response(body, "text_completion", sampled, {"text": text})


async def _models(episode: Episode, sent: bytes) -> Response:
    model = {"id": MODEL, "object": "model", "created": 0, "owned_by": MODEL}
    return _json({"object": "list", "data": [model]})


async def _while_wanted(request: Request, answering: Awaitable[Response]) -> Response:
    """A reply that the client has stopped waiting for must not be trained."""
    answer, gone = asyncio.ensure_future(answering), asyncio.ensure_future(request.receive())
    gone.add_done_callback(lambda _: answer.cancel())
    try:
        return await answer
    finally:
        gone.cancel()


class Endpoint:
    def __init__(self) -> None:
        self._episodes: dict[str, Episode] = {}
        self._keys: dict[Episode, str] = {}
        app = FastAPI(openapi_url=None)
        app.add_route("/v1/chat/completions", self._route(_chat), ["POST"])
        app.add_route("/v1/completions", self._route(_text), ["POST"])
        app.add_route("/v1/models", self._route(_models), ["GET"])
        self._server = Server(app)
        self.url = f"{self._server.url}/v1"

    def key_of(self, episode: Episode) -> str:
        key = self._keys.setdefault(episode, secrets.token_urlsafe(24))
        self._episodes[key] = episode
        return key

    def forget(self, episode: Episode) -> None:
        self._episodes.pop(self._keys.pop(episode, ""), None)

    def _route(self, answer: Callable[[Episode, bytes], Awaitable[Response]]) -> Any:
        async def route(request: Request) -> Response:
            if (episode := self._episodes.get(bearer(request.scope))) is None:
                return _json(error_body("Use the api_key of an episode that is running."), 401)
            try:
                return await _while_wanted(request, answer(episode, await request.body()))
            except ValidationError as error:
                first = error.errors()[0]
                where = ".".join(map(str, first["loc"])) or "The body"
                return _json(error_body(f"{where}: {first['msg']}."), 400)
            except (BadMessages, EtudeError) as error:
                return _json(error_body(str(error)), 400)
            except (OutOfBudget, asyncio.CancelledError) as error:
                return _json(error_body(str(error) or "The episode is over.", "out_of_budget"), 400)

        return route

    def close(self) -> None:
        self._server.close()
