"""One stretch of training in a run folder: all that happens around the loop."""

import contextlib
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from etude.backends.single import SingleBackend
from etude.core import store
from etude.core.config import seconds
from etude.core.console import say, show
from etude.core.errors import InputError
from etude.core.interfaces import Policy
from etude.core.recipe import to_yaml
from etude.core.scores import describe
from etude.run import folder as run_folder
from etude.run import plots, resume, trackers
from etude.run.fingerprint import arguments_fingerprint, code_fingerprints
from etude.run.job import Job
from etude.run.loop import Budget, Metrics, Position, train_loop
from etude.run.progress import ProgressDisplay
from etude.run.stopping import Deadline, Signals
from etude.run.stored import Checkpoints, save_model

Callback = Callable[[Metrics, Policy], Any]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("etude", "torch", "numpy", "gymnasium", "mujoco", "envpool", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


class Session:
    """Building it checks everything and writes nothing. `cleanup` closes what it opens."""

    def __init__(
        self,
        job: Job,
        callbacks: Sequence[Callback],
        signals: Signals,
        started: float,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.job, self.task, self.callbacks = job, job.task, callbacks
        self.signals, self.cleanup = signals, cleanup
        recipe, train = job.recipe, job.recipe.train
        self.budget, self.position = Budget(train.steps, train.iterations), Position()
        if not (train.steps or train.iterations):
            raise InputError("The run has no budget. Set train.steps or train.iterations.")
        trackers.require_trackers(recipe.log.to)
        self.algorithm = job.algorithm_class(recipe.algorithm)
        self.backend = SingleBackend(
            recipe.backend, self.algorithm, job.policy, job.runtime, recipe.seed
        )
        self.source = cleanup.enter_context(
            contextlib.closing(self.task.build_source(recipe.algorithm))
        )
        job.settle({"eval.episodes": self.task.episodes("test")})
        if recipe.eval.every:
            job.settle({"eval.validation_episodes": self.task.episodes("validation")})

        shaping = resume.learning_settings(job.Recipe, job.settings())
        for kind, part in self.task.given.items():
            shaping[f"the arguments of {kind}="] = arguments_fingerprint(part)
        own = [*self.task.own_code(), self.task.policy_part, job.algorithm_class]
        own += filter(callable, vars(self.algorithm).values())  # a named advantage or loss
        fingerprints: dict[str, Any] = self.task.data_fingerprints() | code_fingerprints(own)
        for name, model in self.backend.declared.items():
            if model.role == "frozen":
                fingerprints[f"the {name} model"] = store.frozen_checksums(model.module)
        self.identity = {
            "settings": shaping,
            "fingerprints": fingerprints,
            "budget": asdict(self.budget),
        }
        default = resume.default_folder(job.name, shaping, train.resume_from)
        self.folder = Path(recipe.out or default).expanduser()
        job.settle({"out": str(self.folder)})
        self.checkpoints = Checkpoints(self.folder)
        self.deadline = Deadline(train.max_time and seconds(train.max_time), started)
        self.record: dict[str, Any] = {"id": trackers.new_run_id(), "before": None, "best": None}
        self.out_of_time = False
        self._frozen = store.frozen_checksums(job.policy)
        self._saved_iteration = 0

    def say(self, message: str) -> None:
        if self.job.recipe.log.progress:
            say(message)

    def start(self, fresh: bool) -> None:
        """Take the folder, and go on from its checkpoint or begin."""
        recipe, folder = self.job.recipe, self.folder
        self.cleanup.enter_context(run_folder.claim(folder))
        found = resume.find_start(folder, self.identity, recipe.train, fresh)
        compiled = ", compiled" if self.job.runtime.compile else ""
        self.say(f"Training {self.job.name} in {folder}, on device {recipe.device}{compiled}.")
        history = folder
        if found:
            history = self._restore(
                *found, branches=fresh or found[0].parent != self.checkpoints.folder
            )
        elif recipe.eval.episodes:
            scores = self.task.evaluate("test")
            self.record["before"] = {"eval": scores.summary(), "samples": scores.samples}
            self.say(f"Before: {describe(scores.summary())}")

        if fresh:
            run_folder.set_aside(folder)
        run_folder.mark(folder)
        self.checkpoints.set_aside_after(self.position.iteration)
        if self.budget.spent(self.position) < 1:
            (folder / "summary.json").unlink(missing_ok=True)
        if self.record["best"] is None:
            store.remove_folder(folder / "best")
        store.write_text(folder / "config.yaml", to_yaml(self.job.settings()))
        self.metrics = run_folder.MetricsFile(folder, history, self.position.iteration)
        self.cleanup.callback(self.metrics.close)

    def _restore(self, path: Path, state: dict[str, Any], *, branches: bool) -> Path:
        """Load a checkpoint, and return the run whose metrics lead up to it."""
        store.require_same_frozen(self.job.policy, state["card"]["frozen"], path)
        self.backend.load_state_dict(state["backend"])
        self.source.load_state_dict(state["source"])
        self.position = Position(**state["position"])
        if branches:
            self.record["before"] = state["record"]["before"]
        else:
            self.record, self._saved_iteration = state["record"], self.position.iteration
        self.say(f"Resuming from {path}, after iteration {self.position.iteration}.")
        return path.parent.parent

    def train(self) -> None:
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
            train_loop(
                self.source,
                self.algorithm,
                self.backend,
                budget=self.budget,
                position=self.position,
                seed=recipe.seed,
                device=self.job.runtime.device,
                between=self._between,
            )
            self._save()
            if self.out_of_time or self.signals.received:
                why = "Out of time" if self.out_of_time else "Stopped"
                saved = f"saved after iteration {self.position.iteration}"
                say(f"{why}, and {saved}. The same command resumes.")

    def _between(self, metrics: Metrics) -> bool:
        """Validate, call back, log and save. Return whether to stop."""
        recipe, finished = self.job.recipe, self.budget.spent(self.position) >= 1
        if recipe.eval.every and (finished or self.position.iteration % recipe.eval.every == 0):
            metrics |= self._validate()
        asked_to_stop = False
        for callback in self.callbacks:
            answer = run_folder.as_json(callback(metrics, self.job.policy))
            metrics |= answer if isinstance(answer, dict) else {}
            asked_to_stop |= answer is True
        line = {str(name): run_folder.as_json(value) for name, value in metrics.items()}
        for sink in self._sinks:
            sink.log(line | vars(self.position))

        every = recipe.train.checkpoint_every
        if isinstance(every, int):
            due = self.position.iteration % every == 0
        else:
            due = time.monotonic() - self._saved_at >= seconds(every)
        if due:
            self._save()
        self.out_of_time = self.deadline.would_overrun() and not (finished or asked_to_stop)
        return asked_to_stop or self.out_of_time or self.signals.received is not None

    def _validate(self) -> Metrics:
        summary, best = self.task.evaluate("validation").summary(), self.record["best"]

        def rank(scores: dict[str, Any]) -> tuple[float, float]:
            return scores.get("success", 0.0), scores["reward"]

        if best is None or rank(summary) > rank(best):
            self._save_model("best")
            self.record["best"] = {"iteration": self.position.iteration, **summary}
        return {
            f"validation/{name}": summary[name] for name in ("reward", "success") if name in summary
        }

    def _card(self) -> dict[str, Any]:
        return {
            "recipe": self.job.settings(),
            "iteration": self.position.iteration,
            **self.task.card(),
        }

    def _save_model(self, name: str) -> None:
        save_model(
            self.folder / name, lambda to: self.task.save_policy(self.job.policy, to), self._card()
        )

    def _save(self) -> None:
        if self._saved_iteration == self.position.iteration:
            return
        started = time.monotonic()
        state = {
            "card": self._card() | {"frozen": self._frozen},
            "identity": self.identity,
            "position": asdict(self.position),
            "record": self.record,
            "backend": self.backend.state_dict(),
            "source": self.source.state_dict(),
        }
        self.metrics.sync()  # so that no checkpoint is ahead of the metrics
        self.checkpoints.save(self.position.iteration, state, self.job.recipe.train.keep)
        self._saved_iteration, self._saved_at = self.position.iteration, time.monotonic()
        self.deadline.save_seconds = self._saved_at - started

    def summary(self) -> dict[str, Any]:
        position, before = self.position, self.record["before"]
        return {
            "format": run_folder.RUN_FORMAT,
            "steps": position.steps,
            "iterations": position.iteration,
            "elapsed_s": position.elapsed_s,
            "steps_per_s": position.steps / max(position.elapsed_s, 1e-9),
            "versions": versions(),
            **({"eval_before": before["eval"]} if before else {}),
            **({"best": self.record["best"]} if self.record["best"] else {}),
        }

    def finish(self) -> dict[str, Any]:
        """Write the model, its score and the things to look at. Return the summary."""
        self._save_model("model")
        summary, folder = self.summary(), self.folder
        scores = self.task.evaluate("test") if self.job.recipe.eval.episodes else None
        if scores:
            summary["eval"] = scores.summary()
        store.write_json(folder / "summary.json", summary)
        written: list[Path | None] = [
            folder / "model",
            folder / "best" if "best" in summary else None,
        ]
        with contextlib.suppress(InputError):  # a branch without history or iterations of its own
            plots.plot([folder], folder / "curves.png")
            written.append(folder / "curves.png")
        if scores:
            before = self.record["before"]
            written.append(
                self.task.illustrate(folder, before["samples"] if before else [], scores)
            )
        if self.job.recipe.log.progress:
            _report(summary, plots.sparkline(folder), [path for path in written if path])
        return summary


def _report(summary: dict[str, Any], curve: str, written: list[Path]) -> None:
    lines = [
        f"Trained {summary['steps']:,} steps in {summary['elapsed_s']:.0f} s "
        f"({summary['steps_per_s']:,.1f} steps/s)."
    ]
    if curve:
        lines.append(f"Reward: {curve}")
    for label, key in (("Before:", "eval_before"), ("After: ", "eval")):
        if key in summary:
            lines.append(f"{label} {describe(summary[key])}")
    show("\n".join([*lines, *(f"Wrote {path}" for path in written)]))
