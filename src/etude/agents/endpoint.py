"""OpenAI's chat and completion routes, on loopback. The API key says whose turn a call is."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import Literal

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, PositiveInt

from etude.agents.context import BadMessages
from etude.agents.episode import Episode, OutOfBudget, Sampled
from etude.core import openai_api as api
from etude.core.openai_api import Json
from etude.core.serving import Server, bearer, error_body, listen


class _Named(BaseModel):
    name: str


class _Choice(BaseModel):
    function: _Named


class _Chat(api.Body):
    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Choice | None = None
    max_completion_tokens: PositiveInt | None = None

    def forced(self) -> str | None:
        if self.tool_choice in (None, "auto", "none"):
            return None
        name = self.tool_choice.function.name if isinstance(self.tool_choice, _Choice) else ""
        functions = [tool.get("function") for tool in self.tools or ()]
        if not any(isinstance(f, dict) and name in ("", f.get("name")) for f in functions):
            raise BadMessages("tool_choice asks for a tool that `tools` does not list.")
        return name


def _response(body: api.Body, kind: str, sampled: Sampled, choice: Json) -> Response:
    """A stream has the whole reply in one chunk, as tool calls are known only at its end."""
    head, usage = api.head(kind), api.usage(sampled.prompt_tokens, sampled.tokens)
    choice = {"index": 0, "finish_reason": "length" if sampled.cut else "stop"} | choice
    if not body.stream:
        return api.reply(head | {"choices": [choice]} | usage)
    if message := choice.pop("message", None):
        calls = [call | {"index": i} for i, call in enumerate(message.get("tool_calls", ()))]
        choice["delta"] = message | ({"tool_calls": calls} if calls else {})
        head["object"] = f"{kind}.chunk"
    chunks = [head | {"choices": [choice]}]
    if body.streams_usage:
        chunks.append(head | {"choices": []} | usage)
    return Response("".join(map(api.event, chunks)) + api.DONE, media_type=api.EVENTS)


async def _chat(episode: Episode, sent: bytes) -> Response:
    body = _Chat.model_validate_json(sent)
    most = body.max_completion_tokens or body.max_tokens
    tools = [] if body.tool_choice == "none" else body.tools or []
    message, sampled = await episode.chatted(body.messages, tools, body.stop, most, body.forced())
    called = {"finish_reason": "tool_calls"} if "tool_calls" in message and not sampled.cut else {}
    return _response(body, "chat.completion", sampled, {"message": message} | called)


async def _text(episode: Episode, sent: bytes) -> Response:
    body = api.TextBody.model_validate_json(sent)
    sampled = await episode.completed("".join(body.prompt), body.stop, body.max_tokens)
    text = sampled.text.removesuffix(sampled.stop)
    return _response(body, "text_completion", sampled, {"text": text})


class Endpoint:
    def __init__(self) -> None:
        self._episodes: dict[str, Episode] = {}
        self._keys: dict[Episode, str] = {}
        app = FastAPI(openapi_url=None)
        app.add_route("/v1/chat/completions", self._route(_chat), ["POST"])
        app.add_route("/v1/completions", self._route(_text), ["POST"])
        app.add_route("/v1/models", self._route(lambda *_: api.models()), ["GET"])
        self._server = Server(app, listen())
        self.url = f"{self._server.url}/v1"

    def key_of(self, episode: Episode) -> str:
        key = self._keys.setdefault(episode, secrets.token_urlsafe(24))
        self._episodes[key] = episode
        return key

    def forget(self, episode: Episode) -> None:
        self._episodes.pop(self._keys.pop(episode, ""), None)

    def _route(self, answer: Callable[[Episode, bytes], Awaitable[Response]]) -> api.Route:
        async def route(request: Request) -> Response:
            if (episode := self._episodes.get(bearer(request.scope))) is None:
                return api.reply(error_body("Use the api_key of an episode that is running."), 401)
            try:  # a reply that the client has stopped waiting for must not be trained
                return await api.while_wanted(request, answer(episode, await request.body()))
            except BadMessages as error:
                return api.reply(error_body(str(error)), 400)
            except (OutOfBudget, asyncio.CancelledError) as error:
                why = str(error) or "The episode is over."
                return api.reply(error_body(why, "out_of_budget"), 400)

        return api.refusing(route)

    def close(self) -> None:
        self._server.close()
