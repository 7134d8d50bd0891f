"""An engine whose requests are answered by a server."""

import math
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress

from etude.core.devices import Runtime
from etude.core.errors import EtudeError, NonFiniteError
from etude.engines.interface import Completion, Engine, Pending, Request, SamplingConfig
from etude.engines.servers import pictures
from etude.engines.servers.client import Lost
from etude.engines.servers.dialect import Dialect, Question
from etude.engines.servers.server import Abandoned, Server
from etude.policies.language import LanguagePolicy

_ABORT_S = 10  # how long the end of a turn waits for requests that it has aborted


class ServerEngine(Engine):
    """Keeps `rollout.batch_size` requests open, each on a thread that waits for its answer."""

    def __init__(
        self, kind: type[Dialect], policy: LanguagePolicy, runtime: Runtime, config: SamplingConfig
    ) -> None:
        self.kind, self.policy, self.runtime, self.config = kind, policy, runtime, config
        self.server: Server | None = None
        self._threads = ThreadPoolExecutor(config.batch_size, "request")
        self._aborts: dict[Pending, threading.Event] = {}  # of the requests that are open
        self._turns, self._turning = 0, threading.Lock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._turning:
            server = self.server or Server(self.kind, self.policy, self.runtime, self.config)
            self.server = server
            if not self._turns:
                server.begin()
            self._turns += 1
        try:
            yield
        except BaseException:
            with suppress(EtudeError):  # it would hide the first failure
                self._leave(server)
            raise
        self._leave(server)

    def _leave(self, server: Server) -> None:
        with self._turning:
            self._turns -= 1
            if not self._turns:
                self._drain(server)
                server.end()

    def _drain(self, server: Server) -> None:
        self.abort(left := list(self._aborts))
        try:
            wait(left, _ABORT_S)
        finally:
            server.abandoned.set()
            wait(left)
            server.abandoned.clear()

    def submit(self, requests: Sequence[Request], config: SamplingConfig) -> list[Pending]:
        if not (self._turns and self.server):
            raise RuntimeError("A server answers only inside `with engine.turn():`.")
        pending = []
        for request in requests:
            aborted = threading.Event()
            each = self._threads.submit(self._answer, self.server, request, config, aborted)
            self._aborts[each] = aborted
            each.add_done_callback(self._aborts.pop)
            pending.append(each)
        return pending

    def abort(self, pending: Iterable[Pending]) -> None:
        for each in pending:
            if aborted := self._aborts.get(each):
                aborted.set()

    def _answer(
        self, server: Server, request: Request, config: SamplingConfig, aborted: threading.Event
    ) -> Completion:
        try:
            return server.persist(lambda: self._ask(server, request, config, aborted))
        except Abandoned:
            return Completion(aborted=True)

    def _ask(
        self, server: Server, request: Request, config: SamplingConfig, aborted: threading.Event
    ) -> Completion:
        if aborted.is_set():
            return Completion(aborted=True)
        tokens = pictures.collapse(request.prompt, self.policy.image_token, len(request.images))
        sight = self.policy.sight
        images = [pictures.data_url(sight, file) for file in request.images] if sight else []
        question = Question(uuid.uuid4().hex, tokens, images, request.key, config, request.stop)

        def meanwhile() -> None:
            if aborted.is_set():  # again and again, as an abort can overtake its request
                server.dialect.abort(question.name)

        try:
            answer = server.dialect.ask(question, meanwhile)
        except (LookupError, TypeError) as error:
            raise Lost(f"its answer is cut short, or of another version: {error!r}") from None
        if answer.ending == "abort":
            if not aborted.is_set():
                raise Lost("it dropped a request")
        elif answer.stamps != {server.weights.stamp}:
            raise Lost("it answered with other weights than it was sent")
        elif answer.prompt_length != len(request.prompt):
            raise EtudeError(
                f"{self.kind.name} read a prompt of {len(request.prompt)} tokens as "
                f"{answer.prompt_length}. Remove any of its arguments that cut prompts or resize "
                "images, or use rollout.engine=builtin."
            )
        # JSON has no NaN, so it comes as null, or from vLLM as -9999.
        if not all(x is not None and math.isfinite(x) and x > -9999 for x in answer.logprobs):
            raise NonFiniteError(
                f"The logits in {self.kind.name} are not finite. If training had begun, lower "
                "algorithm.lr; if not, the model's weights are damaged."
            )
        if request.ends:
            for count in range(1, len(answer.tokens) + 1):
                if request.ends(answer.tokens[:count]):
                    return Completion(answer.tokens[:count], answer.logprobs[:count], True)
        finished, cut = answer.ending == "stop", answer.ending == "abort"
        if answer.ending == "length":  # a stop token may be the last that there was room for
            finished = answer.tokens[-1] in self.policy.stop_tokens
        return Completion(answer.tokens, answer.logprobs, finished, cut)

    def close(self) -> None:
        server, self.server = self.server, None
        if server:
            try:
                self._drain(server)
            finally:
                server.close()
