"""Runs the training loop behind a server: an iteration begins once its feedback has come."""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.core import shards, store
from etude.core.console import say, warn
from etude.core.serving import TOKEN_VARIABLE, Listener, Server, listen, serve_token
from etude.data.feedback import Journal
from etude.engines.choice import build_engine
from etude.policies.language import LanguagePolicy
from etude.run.learner import Learner
from etude.run.loop import Budget, Metrics, Position
from etude.run.session import Session
from etude.run.summary import Result
from etude.run.tasks.language.online import OnlineTask
from etude.serve.completer import Completer
from etude.serve.completions import Completions
from etude.serve.infill import Infill
from etude.serve.routes import FEEDBACK, application
from etude.sources.language.feedback import FeedbackSource

_POLL_S, _OTHER_REQUESTS = 0.1, 1024


def serve(session: Session) -> Result:
    job, config = session.job, session.job.recipe.serve
    token = serve_token()
    job.choose_backend(1)
    with contextlib.ExitStack() as cleanup:
        listener = listen(config.host, config.port, token, f"Put a token in {TOKEN_VARIABLE}")
        cleanup.enter_context(listener.socket)
        cleanup.enter_context(session.signals.installed())
        cleanup.enter_context(job.running())
        return session.run(ServingLearner(session, cleanup, listener))


class ServingLearner(Learner):
    """A copy of the policy serves, and gets the weights after each iteration."""

    task: OnlineTask
    source: FeedbackSource

    def __init__(self, session: Session, cleanup: contextlib.ExitStack, listener: Listener) -> None:
        super().__init__(session.job, cleanup)
        self._session, self._listener = session, listener
        self._infill = Infill(self.task.policy.tokenizer, self.task.prompt_room())

    def train(self, budget: Budget, position: Position) -> Iterator[Metrics]:
        if budget.spent(position) >= 1:
            return
        serving, loop = self.task.policy.twin(), super().train(budget, position)
        with self._serving(serving) as completer:
            while budget.spent(position) < 1 and self._wait(completer):
                metrics = next(loop)
                completer.swap(
                    self.backend.version,
                    lambda: shards.pour(self._buckets(), store.weights(serving).items()),
                )
                yield metrics

    @contextlib.contextmanager
    def _serving(self, policy: LanguagePolicy) -> Iterator[Completer]:
        recipe, config = self.job.recipe, self.job.recipe.serve
        words = json.dumps(policy.tokenizer.get_vocab(), sort_keys=True).encode()
        with contextlib.ExitStack() as stack:

            def closed(part: Any) -> Any:
                return stack.enter_context(contextlib.closing(part))

            vocabulary = hashlib.sha256(words).hexdigest()
            journal = closed(Journal(Path(recipe.out), vocabulary, config.remember))
            self.source.read_from(journal)
            engine = build_engine(policy, self.job.runtime, recipe.rollout)
            completer = closed(Completer(engine, self.backend.version))
            completions = Completions(completer, journal, self._infill, policy, recipe)
            app, most = application(completions, self.source), config.max_requests + _OTHER_REQUESTS
            url = closed(Server(app, self._listener, config.max_bytes, most)).url
            if not self._infill.marks:
                warn("This model has no fill-in-the-middle tokens, so it continues the prefix.")
            say(f"Serving completions at {url}/v1, and taking feedback at {url}{FEEDBACK}")
            yield completer

    def _wait(self, completer: Completer) -> bool:
        """Say whether a batch has come, before any reason to stop."""
        session = self._session
        while not (session.signals.received or session.out_of_time):
            if completer.error:
                raise completer.error
            if self.job.recipe.serve.learn and self.source.is_ready():
                session.deadline.restart()
                return True
            session.save_if_due()
            time.sleep(_POLL_S)
            session.out_of_time = session.deadline.is_near()
        return False
