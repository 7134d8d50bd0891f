"""Plays episodes side by side. Agents run on the stage's loop, and the caller drives the engine."""

import asyncio
import contextlib
import copy
import functools
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import dataclass
from typing import Any

from etude.agents.context import Wording
from etude.agents.episode import Episode, OutOfBudget
from etude.agents.stage import Stage
from etude.agents.trace import Trace
from etude.core import timeline
from etude.core.errors import EtudeError
from etude.engines.interface import Completion, Engine, Pending, Request, SamplingConfig
from etude.policies.language import LanguagePolicy, Messages

_POLL_S, _HOPS = 0.05, 20


@dataclass(frozen=True)
class Cue:
    """A problem, as an agent is given it."""

    messages: Messages
    text: str
    row: dict[str, Any]


class Play:
    """One episode in flight. `lock` is the runner's, and guards all that threads share."""

    def __init__(self, runner: "Runner", cue: Cue, key: int, sampling: SamplingConfig) -> None:
        self.stage, self.wording, self.lock = runner.stage, runner.wording, runner.changed
        self.cue, self.key, self.sampling = cue, key, sampling
        self.row = copy.deepcopy(cue.row)
        self.notes: dict[str, float] = {}
        self.bonus: dict[str, float] = {}
        self.calls: list[bool] = []
        self.agents = [Episode(self, 0)]
        self.asked: list[tuple[Any, Request, int, Future[Completion]]] = []
        self.pending: dict[Pending, Future[Completion]] = {}
        self.task: Future[None] | None = None
        self.began, self.version, self.turns, self._working = 0.0, 0, 0, 0
        self.ending: str | None = None
        self.result: Any = None
        self.error: BaseException | None = None

    def ask(self, order: Any, request: Request, most: int) -> Future[Completion]:
        answer = Future[Completion]()
        with self.lock:
            if self.ending:
                answer.cancel()
            else:
                self.asked.append((order, request, most, answer))
                self.lock.notify_all()
        return answer

    @contextlib.contextmanager
    def working(self, does: bool) -> Iterator[None]:
        """Mark a tool's call, after which the episode will have more to ask."""
        with self.lock:
            self._working += does
        try:
            yield
        finally:
            with self.lock:
                self._working -= does
                self.lock.notify_all()

    @property
    def rests(self) -> bool:
        return bool(self.ending or ((self.asked or self.pending) and not self._working))

    async def run(self) -> None:
        lead, result, error = self.agents[0], None, None
        try:
            result = await self.stage.act(lead)
        except BaseException as raised:
            lead.spent = self._budget_behind(raised)
            error = None if lead.spent else raised
        cut = (lead.last and lead.last.cut) or "done"
        self.end("error" if error else lead.spent or cut, result, error)

    def _budget_behind(self, error: BaseException) -> str | None:
        if isinstance(error, BaseExceptionGroup):
            return self._budget_behind(error.exceptions[0])
        if isinstance(error, OutOfBudget):
            return error.budget
        # Through the endpoint, it arrives as a client's or a framework's own exception.
        spent = (agent.spent for agent in self.agents if OutOfBudget.WORDS in str(error))
        return next(filter(None, spent), None)

    def end(self, ending: str, result: Any = None, error: BaseException | None = None) -> None:
        with self.lock:
            if self.ending is None:
                self.ending, self.result, self.error = ending, result, error
                self.lock.notify_all()

    def trace(self) -> Trace:
        assert self.ending is not None
        threads = [thread for agent in self.agents for thread in agent.threads]
        notes = dict(self.notes)
        return Trace(threads, self.ending, self.turns, self.version, list(self.calls), notes)


class Runner:
    """Requests reach the engine in an order that does not depend on timing, while that is cheap.

    So after each step, the built-in engine waits `agent.patience` for the episodes that it has
    answered. Once one is late, it waits no more in that batch.
    """

    def __init__(self, stage: Stage, policy: LanguagePolicy, engine: Engine) -> None:
        self.stage, self.wording, self.engine = stage, Wording(policy), engine
        self.changed = threading.Condition()
        self.version = 0
        self._running: list[Play] = []
        self._clock, self._patience = 0.0, 0.0
        self._stirred = False

    def play(self, wanted: Sequence[Play], ahead: Sequence[Play] = ()) -> Iterator[Play]:
        """Yield each wanted episode as it ends. Call it inside a turn of the engine.

        Those `ahead` take up spare places, and rest between two turns until a later call.
        """
        yield from (play for play in wanted if play.task and play not in self._running)
        left = {play for play in wanted if not play.task or play in self._running}
        waiting = deque(play for play in (*wanted, *ahead) if not play.task)
        builtin = all(play.sampling.engine == "builtin" for play in wanted)
        self._patience = self.stage.config.patience if builtin else 0.0
        origin = time.monotonic() - self._clock
        try:
            while left:
                with timeline.span("generate"):
                    self._clock = time.monotonic() - origin
                    ended = self._step(waiting)
                yield from (play for play in ended if play in left)
                left -= set(ended)
            while any(play.pending for play in self._running):
                self._advance(idle=lambda: True)
        except BaseException:
            self.abandon()
            raise

    def _step(self, waiting: deque[Play]) -> list[Play]:
        while waiting and len(self._running) < self.stage.config.concurrency:
            self._running.append(play := waiting.popleft())
            play.began, play.version, self._stirred = self._clock, self.version, True
            play.task = self.stage.start(play.run())
        self._settle()
        limit = self.stage.config.max_time
        for play in self._running:
            if limit and self._clock - play.began > limit:
                play.end("time")
        if ended := [play for play in self._running if play.ending]:
            for play in ended:
                self._retire(play)
            return ended
        for play in self._running:
            self._submit(play)
        self._advance(idle=lambda: not any(p.asked or p.ending for p in self._running))
        return []

    def _advance(self, idle: Any) -> None:
        if not self.engine.advance():
            with self.changed:
                if idle():
                    self.changed.wait(_POLL_S)

    def _settle(self) -> None:
        """Wait until every episode has asked all that it is going to."""

        def state() -> list[Any]:
            return [(play.rests, len(play.asked), play.ending) for play in self._running]

        stirred, self._stirred = self._stirred, False
        while stirred and self._patience:
            with self.changed:
                before = state()
                if not all(rests for rests, *_ in before):
                    if not self.changed.wait(self._patience) and state() == before:
                        self._patience = 0.0
                    continue
            # An episode that rests may have further tasks which are about to ask.
            if not wait([self.stage.start(_hop())], self._patience).done:
                self._patience = 0.0
            stirred = state() != before

    def _submit(self, play: Play) -> None:
        with self.changed:
            asked, play.asked = sorted(play.asked, key=lambda each: each[0]), []
            for _, request, most, answer in asked:
                config = play.sampling.model_copy(update={"max_new_tokens": most})
                (pending,) = self.engine.submit([request], config)
                play.pending[pending] = answer
                pending.add_done_callback(functools.partial(self._answered, play, answer))
            unwanted = [pending for pending, answer in play.pending.items() if answer.cancelled()]
        self.engine.abort(unwanted)

    def _answered(self, play: Play, answer: Future[Completion], pending: Pending) -> None:
        with self.changed:
            del play.pending[pending]
            self._stirred = True
            if error := pending.exception():  # the engine's failure is not the agent's to catch
                play.end("error", error=error if isinstance(error, EtudeError) else _lost(error))
            with contextlib.suppress(InvalidStateError):  # the agent has stopped waiting
                answer.cancel() if error or play.ending else answer.set_result(pending.result())
            self.changed.notify_all()

    def _retire(self, play: Play) -> None:
        self._running.remove(play)
        with self.changed:
            asked, play.asked, pending = play.asked, [], list(play.pending)
        for future in (play.task, *(answer for *_, answer in asked)):
            if future:
                future.cancel()
        self.engine.abort(pending)
        for agent in play.agents:
            agent.release()

    def abandon(self) -> None:
        """End every episode in flight."""
        for play in list(self._running):
            play.end("error")
            self._retire(play)


async def _hop() -> None:
    for _ in range(_HOPS):
        await asyncio.sleep(0)


def _lost(error: BaseException) -> EtudeError:
    return EtudeError(f"The engine failed during an episode: {error!r}")
