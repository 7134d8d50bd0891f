"""The actor ranks, as the driver's session sees them."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.cluster.workers import Workers
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.core.timeline import Timeline
from etude.run import named
from etude.run.fingerprint import code_fingerprints
from etude.run.learner import Description
from etude.run.load import load
from etude.run.loop import Budget, Metrics, Position
from etude.run.session import Session


class RemoteTrainer:
    """Every rank gets each call, and rank 0's answer counts. None holds a batch or a weight."""

    def __init__(self, workers: Workers, session: Session) -> None:
        self.workers, self.session = workers, session
        self._furthest = 0

    def _call(self, method: str, *arguments: Any) -> Any:
        ranks = self.workers.of("actor")
        return self.workers.wait([w.handle.call.remote(method, *arguments) for w in ranks])[0]

    def describe(self) -> Description:
        described: Description = self._call("describe")
        # A class of a script is rebuilt on its way to a worker, and hashes differently there.
        job = self.session.job
        here = code_fingerprints(named.objects(job.settings(), job.task.given))
        known = {label: here.get(label, theirs) for label, theirs in described.fingerprints.items()}
        return replace(described, fingerprints=known)

    def restore(self, folder: Path, identity: Any, fresh: bool) -> tuple[Path, Any] | None:
        with tempfile.NamedTemporaryFile(prefix=".seen-", dir=folder.absolute()) as mark:
            self._call("look_for", Path(mark.name))
        return self._call("restore", folder.absolute(), identity, fresh)

    def train(self, budget: Budget, position: Position) -> Iterator[Metrics]:
        self._call("begin", budget, position)
        while (metrics := self._call("advance")) is not None:
            vars(position).update({name: metrics[name] for name in vars(position).keys() & metrics})
            if position.iteration > self._furthest:
                self._furthest = position.iteration
                self.workers.progressed()
            yield metrics

    def evaluate(self, split: Split) -> Scores:
        return self._call("evaluate", split)

    def save_checkpoint(self, folder: Path, state: dict[str, Any]) -> None:
        self._call("save_checkpoint", folder.absolute(), state)

    def save_model(self, path: Path, card: dict[str, Any]) -> None:
        self._call("save_model", path.absolute(), card)

    def illustrate(self, folder: Path, before: list[Any], after: Scores) -> Path | None:
        path = self._call("illustrate", folder.absolute(), before, after)
        return path and folder / path.name

    def policy_for_callbacks(self) -> Any:
        return _PolicyOnDemand(self)

    def timelines(self) -> dict[str, Timeline]:
        return self._call("timelines")


class _PolicyOnDemand:
    """A copy of the policy, which comes to the driver only if a callback uses it."""

    def __init__(self, trainer: RemoteTrainer) -> None:
        self._trainer = trainer
        self._policy: Any = None

    def __getattr__(self, name: str) -> Any:
        if self._policy is None:
            session = self._trainer.session
            with tempfile.TemporaryDirectory(prefix=".policy-", dir=session.folder) as folder:
                self._trainer.save_model(path := Path(folder, "model"), session.card())
                given = session.job.task.given.get("policy")
                self._policy = load(path, policy=given, trust=True, device="cpu")
        return getattr(self._policy, name)
