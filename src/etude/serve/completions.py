"""The route that completes code. What it gives out is in the journal, with its tokens."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from etude.core import openai_api as api
from etude.core import seeds
from etude.core.console import warn
from etude.core.errors import EtudeError
from etude.core.serving import BUSY, error_body, read_json
from etude.data.feedback import TAIL, Journal, Sample, Verdict
from etude.engines import interface as engines
from etude.engines.stops import Stops, spelt
from etude.serve.completer import Completer, Order
from etude.serve.infill import Infill, read_gap

_BROKEN = "\ufffd"
_CONTEXT = 4  # tokens before a completion, without which some tokenisers drop its first space


class _Body(api.TextBody):
    suffix: str | None = None
    stop: str | list[str] | None = Field(None, max_length=256)


class _Suggestion:
    """One completion. `pieces` gets its text as it grows, and then None."""

    def __init__(self, route: "Completions", body: _Body) -> None:
        self.body, self.head, self._route = body, api.head("text_completion"), route
        self.prompt, sampling = "".join(body.prompt), route.sampling
        self._gap = read_gap(self.prompt, body.suffix)
        self._read = route.infill.tokens(self._gap)
        self._stops = Stops(route.tokenizer, body.stop, sampling.stop)
        most = min(sampling.max_new_tokens, body.max_tokens or sampling.max_new_tokens)
        request = engines.Request(
            self._read, next(route.keys), ends=self._grown, stop=self._stops.texts
        )
        self.order = Order(request, sampling.model_copy(update={"max_new_tokens": most}))
        self.pieces: asyncio.Queue[str | None] = asyncio.Queue()
        self._loop, self._sent = asyncio.get_running_loop(), ""
        contexts = [self._read[-count:] for count in range(_CONTEXT, 2 * _CONTEXT)]
        whole = (some for some in contexts if _BROKEN not in spelt(route.tokenizer, some))
        self._context = next(whole, contexts[0])
        self._before = spelt(route.tokenizer, self._context)
        self._ends: list[int] = []

    def _spelt(self, tokens: list[int]) -> str:
        """Leave out half of a character, which some tokenisers let spoil those before it."""
        for count in range(len(tokens), max(-1, len(tokens) - _CONTEXT), -1):
            if not (text := spelt(self._route.tokenizer, self._context + tokens[:count])).endswith(
                _BROKEN
            ):
                break
        return text[len(self._before) :]

    def _text(self, tokens: list[int]) -> tuple[str, bool]:
        """Return what the tokens say before any stop string, and whether they have stopped."""
        code = list(itertools.takewhile(lambda t: t not in self._route.endings, tokens))
        text, met = self._stops.split(whole := self._spelt(code))
        if len(self._ends) < len(tokens):
            self._ends.append(max([len(whole), *self._ends[-1:]]))
        return text, bool(met) or len(code) < len(tokens)

    def _grown(self, tokens: list[int]) -> bool:
        text, stopped = self._text(tokens)
        if not stopped and len(text := self._stops.certain(text)) > len(self._sent):
            self._loop.call_soon_threadsafe(self.pieces.put_nowait, text[len(self._sent) :])
            self._sent = text
        return stopped

    async def finish(self) -> tuple[str, engines.Completion]:
        """Wait for its end, and record it, also if the client has left with a part of it."""
        try:
            done = await asyncio.wrap_future(self.order.done)
            text, version = self._text(done.tokens)[0], self.order.version
            was_seen = done.tokens and (self.body.stream or not done.aborted)
            if was_seen and self.order.config.temperature:  # the likeliest is no sample
                sample = Sample(
                    self._read, done.tokens, done.logprobs, self._ends, version, done.finished
                )
                about = self.head["id"], self.prompt, self._gap.prefix, text, sample
                await asyncio.to_thread(self._route.record, *about)
            self.pieces.put_nowait(text[len(self._sent) :])
            return text, done
        finally:
            self.pieces.put_nowait(None)

    def may_be(self, verdict: Verdict) -> bool:
        same = verdict.prompt == self.prompt or verdict.id == self.head["id"]
        typed_along = verdict.prefix and self._gap.prefix[-TAIL:] in verdict.prefix
        return same or bool(typed_along and (verdict.completion or "").strip()[:1] in self._sent)

    def chunk(self, text: str, done: engines.Completion | None = None) -> api.Json:
        reason = done and ("stop" if done.finished else "length")
        choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": reason}
        return self.head | {"choices": [choice], "system_fingerprint": f"v{self.order.version}"}

    def usage(self, done: engines.Completion) -> api.Json:
        return api.usage(len(self._read), len(done.tokens))


class Completions:
    def __init__(
        self, completer: Completer, journal: Journal, infill: Infill, policy: Any, recipe: Any
    ) -> None:
        self.completer, self.journal, self.infill = completer, journal, infill
        self.tokenizer, self.endings = policy.tokenizer, infill.endings | policy.stop_tokens
        self.sampling: engines.SamplingConfig = recipe.rollout
        self.keys = (seeds.key(recipe.seed, "serve", n) for n in itertools.count(journal.served()))
        self._most, self._warned = recipe.serve.max_requests, False
        self._open: dict[asyncio.Task[Any], _Suggestion] = {}

    def record(self, *about: Any) -> None:
        try:
            self.journal.add_served(*about)
        except EtudeError as error:
            if not self._warned:
                warn(f"{error} Completions go on, and those that can't be kept are not learned.")
            self._warned = True

    async def settled(self, verdict: Verdict) -> None:
        """Wait for completions that a verdict may be about, as it can overtake their record."""
        if meant := [task for task, each in self._open.items() if each.may_be(verdict)]:
            await asyncio.wait(meant)

    async def answer(self, request: Request) -> Response:
        body = _Body.model_validate(read_json(await request.body()))
        if len(self._open) >= self._most:
            return api.reply(error_body(BUSY, "rate_limit_exceeded"), 429)
        suggestion = _Suggestion(self, body)
        self._open[task := asyncio.create_task(suggestion.finish())] = suggestion
        task.add_done_callback(self._forget)
        self.completer.submit(suggestion.order)
        if body.stream:
            return _Stream(self._events(suggestion, task), self.completer, suggestion.order)
        try:
            text, done = await api.while_wanted(request, asyncio.shield(task))
        except (Exception, asyncio.CancelledError) as error:
            self.completer.withdraw(suggestion.order)
            return api.reply(_failure(error), 503)
        return api.reply(suggestion.chunk(text, done) | suggestion.usage(done))

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._open[task]
        if not task.cancelled():
            task.exception()  # the run reports the engine's, once

    async def _events(self, suggestion: _Suggestion, task: Any) -> AsyncIterator[str]:
        while (piece := await suggestion.pieces.get()) is not None:
            if piece:
                yield api.event(suggestion.chunk(piece))
        try:
            _, done = await task
        except Exception as error:
            yield api.event(_failure(error))
            return
        yield api.event(suggestion.chunk("", done))
        if suggestion.body.streams_usage:
            yield api.event(suggestion.head | {"choices": []} | suggestion.usage(done))
        yield api.DONE


def _failure(error: BaseException) -> api.Json:
    return error_body(str(error) or "The request was withdrawn.", "server_error")


class _Stream(StreamingResponse):
    """An editor hangs up once it has the line that it wants."""

    def __init__(self, events: AsyncIterator[str], completer: Completer, order: Order) -> None:
        super().__init__(events, media_type=api.EVENTS)
        self._withdraw = lambda: completer.withdraw(order)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._withdraw()
