"""One stretch of training in a run folder: all that happens around the loop."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from etude.core import store
from etude.core.config import added_defaults, seconds
from etude.core.console import say
from etude.core.errors import InputError, Interrupted
from etude.core.interfaces import Policy
from etude.core.recipe import to_yaml
from etude.core.scores import describe, measures, rank
from etude.run import folder as run_folder
from etude.run import plots, profile, resume, traces, trackers
from etude.run.fingerprint import arguments_fingerprints
from etude.run.job import Job
from etude.run.learner import Trainer
from etude.run.loop import Budget, Metrics, Position
from etude.run.progress import ProgressDisplay
from etude.run.samples import write_completions
from etude.run.stopping import Deadline, Signals
from etude.run.stored import Checkpoints
from etude.run.summary import Result, report, summarise

Callback = Callable[[Metrics, Policy], Any]


class Session:
    """Keeps the books. It never sees a batch or a weight, so on a cluster it is the driver's."""

    def __init__(
        self, job: Job, callbacks: Sequence[Callback], signals: Signals, started: float, fresh: bool
    ) -> None:
        self.job, self.callbacks, self.signals, self.fresh = job, callbacks, signals, fresh
        train = job.recipe.train
        job.require_budget()
        trackers.require_trackers(job.recipe.log.to)
        self.deadline = Deadline(train.max_time and seconds(train.max_time), started)
        self._id = trackers.new_run_id()
        self._stopped_after: int | None = None

    def say(self, message: str) -> None:
        if self.job.recipe.log.progress:
            say(message)

    def run(self, trainer: Trainer) -> Result:
        """Train, or resume. If the trainer is lost, call it again with another."""
        self.trainer, self.position = trainer, Position()
        self.record: dict[str, Any] = {"id": self._id, "before": None, "best": None}
        self.out_of_time, self._saved_iteration = False, 0
        self._identify()
        with run_folder.claim(self.folder), contextlib.closing(self._start()) as self.metrics:
            if self.position.iteration != self._stopped_after:
                self._train()
            if self.out_of_time:
                return Result(self.folder, summarise(self.position, self.record), finished=False)
            return Result(self.folder, self._finish(), finished=True)

    def _identify(self) -> None:
        job, described = self.job, self.trainer.describe()
        job.settle(described.settled)
        self.budget = Budget(job.recipe.train.steps, job.recipe.train.iterations)
        shaping = resume.learning_settings(job.Recipe, job.settings())
        shaping |= arguments_fingerprints(job.task.given)
        self.identity = {
            "settings": shaping,
            "added": added_defaults(job.Recipe),
            "fingerprints": described.fingerprints,
            "budget": asdict(self.budget),
        }
        default = resume.default_folder(job.name, self.identity, job.recipe.train.resume_from)
        self.folder = Path(job.recipe.out or default).expanduser()
        job.settle({"out": str(self.folder)})
        self.checkpoints, self._task_card = Checkpoints(self.folder), described.card

    def _start(self) -> run_folder.MetricsFile:
        """Go on from the folder's checkpoint, or begin."""
        recipe, folder, fresh = self.job.recipe, self.folder, self.fresh
        found = self.trainer.restore(folder, self.identity, fresh)
        compiled = ", compiled" if recipe.train.compile else ""
        self.say(f"Training {self.job.name} in {folder}, on device {recipe.device}{compiled}.")
        history, completions = folder, []
        if found:
            elsewhere = found[0].parent.absolute() != self.checkpoints.folder.absolute()
            history = self._restore(*found, branches=fresh or elsewhere)
        elif recipe.eval.episodes:
            self.say("Evaluating before training, which eval.episodes=0 skips.")
            scores = self.trainer.evaluate("test")
            self.record["before"] = {"eval": scores.summary(), "samples": scores.samples}
            completions = scores.completions
            self.say(f"Before: {describe(scores.summary())}")

        if fresh:
            run_folder.set_aside(folder)
            self.fresh = False
        run_folder.mark(folder)
        if completions:
            write_completions(folder / "completions-before.jsonl", completions)
        self.checkpoints.set_aside_after(self.position.iteration)
        if self.budget.spent(self.position) < 1:
            (folder / "summary.json").unlink(missing_ok=True)
        if self.record["best"] is None:
            store.remove_folder(folder / "best")
        store.write_text(folder / "config.yaml", to_yaml(self.job.settings()))
        return run_folder.MetricsFile(folder, history, self.position.iteration)

    def _restore(self, path: Path, state: dict[str, Any], *, branches: bool) -> Path:
        """Take up a checkpoint's books, and return the run whose metrics lead up to it."""
        self.position = Position(**state["position"])
        if branches:
            self.record["before"] = state["record"]["before"]
        else:
            self.record, self._saved_iteration = state["record"], self.position.iteration
        self.say(f"Resuming from {path}, after iteration {self.position.iteration}.")
        return path.parent.parent

    def _train(self) -> None:
        recipe, settings = self.job.recipe, self.job.settings()
        with contextlib.ExitStack() as stack, self.signals.deferred():
            self._sinks: list[Any] = [self.metrics]
            for name in recipe.log.to:
                tracker = trackers.Tracker(
                    name, self.folder, settings, self.record["id"], self.position.steps
                )
                self._sinks.append(stack.enter_context(contextlib.closing(tracker)))
            if recipe.log.progress:
                display = ProgressDisplay(self.budget, self.position)
                self._sinks.append(stack.enter_context(contextlib.closing(display)))
            self._saved_at = time.monotonic()
            self.deadline.restart()
            with self._interruptible():
                for metrics in self.trainer.train(self.budget, self.position):
                    if self._between(metrics) if metrics else self._waiting():
                        break
            self._save()
            if recipe.train.profile:
                timelines = self.trainer.timelines()
                profile.write_trace(self.folder / "profile.json", timelines)
                say(profile.where_time_went(timelines))
                say(f"Open {self.folder / 'profile.json'} in Perfetto to see the timeline.")
            if self.out_of_time or self.signals.received:
                why = "Out of time" if self.out_of_time else "Stopped"
                done = self.position.iteration
                saved = f", and saved after iteration {done}" if done else " before any iteration"
                say(f"{why}{saved}. The same command resumes.")

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        task = self.job.task
        task.is_stopping = lambda: self.signals.received is not None or self.deadline.is_over()
        try:
            yield
        except Interrupted:
            self.out_of_time = self.signals.received is None
        finally:
            task.is_stopping = bool

    def _waiting(self) -> bool:
        """Return whether to stop, while there is nothing to learn from."""
        self.save_if_due()
        self.deadline.restart()
        self.out_of_time = self.deadline.is_near()
        return self.out_of_time or self.signals.received is not None

    def _between(self, metrics: Metrics) -> bool:
        """Validate, call back, log and save. Return whether to stop."""
        recipe, finished = self.job.recipe, self.budget.spent(self.position) >= 1
        if shown := metrics.pop(traces.TRACES, None):
            traces.keep(self.record, self.position.iteration, shown)
        if recipe.eval.every and (finished or self.position.iteration % recipe.eval.every == 0):
            with contextlib.suppress(Interrupted):  # this iteration is still logged
                metrics |= self._validate()
        asked_to_stop = False
        policy: Any = self.trainer.policy_for_callbacks() if self.callbacks else None
        for callback in self.callbacks:
            answer = run_folder.as_json(callback(metrics, policy))
            metrics |= answer if isinstance(answer, dict) else {}
            asked_to_stop |= answer is True
        line = {str(name): run_folder.as_json(value) for name, value in metrics.items()}
        for sink in self._sinks:
            sink.log(line | vars(self.position))

        self.save_if_due()
        self._stopped_after = self.position.iteration if asked_to_stop else None
        self.out_of_time = self.deadline.would_overrun() and not (finished or asked_to_stop)
        return asked_to_stop or self.out_of_time or self.signals.received is not None

    def save_if_due(self) -> None:
        every = self.job.recipe.train.checkpoint_every
        if isinstance(every, int):
            due = self.position.iteration % every == 0
        else:
            due = time.monotonic() - self._saved_at >= seconds(every)
        if due:
            self._save()

    def _validate(self) -> Metrics:
        summary, best = self.trainer.evaluate("validation").summary(), self.record["best"]

        if best is None or rank(summary) > rank(best):
            self.trainer.save_model(self.folder / "best", self.card())
            self.record["best"] = {"iteration": self.position.iteration, **summary}
        return {f"validation/{name}": summary[name] for name in measures(summary)}

    def card(self) -> dict[str, Any]:
        return {
            "recipe": self.job.settings(),
            "iteration": self.position.iteration,
            **self._task_card,
        }

    def _save(self) -> None:
        if self._saved_iteration == self.position.iteration:
            return
        started = time.monotonic()
        state = {
            "card": self.card(),
            "identity": self.identity,
            "position": asdict(self.position),
            "record": self.record,
        }
        self.metrics.sync()  # so that no checkpoint is ahead of the metrics
        self.trainer.save_checkpoint(self.folder, state)
        traces.write(self.folder, self.record)
        self._saved_iteration, self._saved_at = self.position.iteration, time.monotonic()
        self.deadline.save_seconds = self._saved_at - started

    def _finish(self) -> dict[str, Any]:
        """Write the model, its score and the things to look at. Return the summary."""
        self.trainer.save_model(self.folder / "model", self.card())
        summary, folder = summarise(self.position, self.record), self.folder
        scores = None
        if self.job.recipe.eval.episodes:
            self.say("Evaluating the trained policy.")
            scores = self.trainer.evaluate("test")
            summary["eval"] = scores.summary()
        store.write_json(folder / "summary.json", summary)
        written: list[Path | None] = [
            folder / "model",
            folder / "best" if "best" in summary else None,
        ]
        with contextlib.suppress(InputError):  # a branch without history or iterations of its own
            plots.plot([folder], folder / "curves.png")
            written.append(folder / "curves.png")
        if scores and scores.completions:
            write_completions(folder / "completions.jsonl", scores.completions)
            written.append(folder / "completions.jsonl")
        written.append(traces.write(folder, self.record, scores.traces if scores else []))
        if scores:
            before = self.record["before"]
            written.append(
                self.trainer.illustrate(folder, before["samples"] if before else [], scores)
            )
        if self.job.recipe.log.progress:
            report(summary, plots.sparkline(folder), [path for path in written if path])
        return summary
