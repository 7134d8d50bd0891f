"""Runs a recipe's stages in turn, each in `RUN/stages/NAME`."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from etude.core import store
from etude.core.console import say, show
from etude.core.disk import atomic_file
from etude.core.errors import InputError
from etude.core.recipe import Draft, escape, to_yaml
from etude.core.scores import describe
from etude.policies.embodied.raters import HEADS
from etude.run import folder as run_folder
from etude.run import resume
from etude.run.job import Job
from etude.run.load import evaluate
from etude.run.stages import digests
from etude.run.stages.plan import Stage, plan
from etude.run.summary import Result

Train = Callable[[Job], Result]
_DONE = "stages.json"
_OF_THE_LAST_POLICY = ("metrics.jsonl", "curves.png", "episode.gif", "samples.md", "samples.png")


@contextlib.contextmanager
def _in(stage: Stage) -> Iterator[None]:
    try:
        yield
    except resume.ChangedError as error:
        raise type(error)(
            f"In the stage '{stage.name}': {str(error).rpartition(error.CHOICES)[0]}\n"
            "Undo that, or choose:\n"
            f"  move the run's stages/{stage.name} elsewhere, to do that stage again\n"
            f"  stages.{stage.name}.train.allow_changes=true, to go on with it\n"
            "  --fresh, to do all stages again; the old run is set aside",
        ) from None
    except InputError as error:
        keys = sorted(key for key in stage.shared if "." in key and key in str(error))
        hint = f"\nAll stages get {keys[0]}. For one, write stages.NAME.{keys[0]}." if keys else ""
        raise type(error)(f"In the stage '{stage.name}': {error}{hint}") from None


@contextlib.contextmanager
def _kept_if_refused(*paths: Path) -> Iterator[None]:
    texts = {path: path.read_text() for path in paths if path.is_file()}
    try:
        yield
    except resume.ChangedError:
        for path, text in texts.items():
            store.write_text(path, text)
        raise


def job_of(
    stage: Stage, run: Path, given: dict[str, Any], *, ahead: bool = False, blank: bool = False
) -> Job:
    """`ahead` only checks the keys, without the models that earlier stages will write."""
    draft = stage.draft(run)
    if stage.job == "label":
        from etude.run.label import labelling_job

        return labelling_job(draft, {"policy": given.get("policy")}, ahead=ahead, blank=blank)
    if ahead and "policy.model" in stage.references():
        draft.update({"policy.model": None})
    if stage.job == "train":
        return Job(draft, given, blank=blank)
    given = {kind: given.get(kind) for kind in ("env", "policy")}
    if ahead or stage.job == "eval":
        return Job(draft, given, learns=False)
    from etude.run.collect import collection_job

    return collection_job(draft, given)


class Stages:
    """Checks every stage's keys when it is built. With `blank`, inputs may be left to fill in."""

    def __init__(
        self, draft: Draft, given: dict[str, Any], started: float, *, blank: bool = False
    ) -> None:
        self.stages, self.given, self.started, self._blank = plan(draft), given, started, blank
        shaping: list[Any] = []
        self._settings: list[dict[str, Any]] = []
        self._code: dict[str, dict[str, str]] = {}
        for stage in self.stages:
            with _in(stage):
                job = self._checked(stage)
                if stage.job == "train":
                    job.require_budget()
            self._settings.append(digests.settings(job))
            self._code[stage.name] = digests.code(job)
            if stage.job != "eval":
                shaping += digests.naming(stage, job)
        self.talks = job.recipe.log.progress
        digest = hashlib.sha256(json.dumps(shaping, sort_keys=True).encode()).hexdigest()
        self.folder = Path(draft.lookup("out") or f"runs/{draft.name}-{digest[:8]}").expanduser()

    def _checked(self, stage: Stage) -> Job:
        """A stage takes its network's keys from the one that it starts from, so lend it those."""
        model = str(stage.references().get("policy.model"))
        earlier = [
            i for i, s in enumerate(self.stages) if model.startswith(f"${{stages.{s.name}}}")
        ]
        lent = self._settings[earlier[0]] if earlier else {}
        if stage.job == "eval" and lent and "kind" not in lent:
            stage.base = Draft(stage.name)  # any but an embodied one is evaluated as it was trained
            stage.base.update(escape({key: value for key, value in lent.items() if key != "serve"}))
        elif lent and self.given.get("policy") is None:
            keys = {"policy.name": lent["policy"]["name"]} | (
                {"kind": lent["kind"]} if "kind" in lent else {}
            )
            stage = Stage(stage.name, stage.job, stage.base, [(keys, ""), *stage.layers])
        return job_of(stage, Path("RUN"), self.given, ahead=True, blank=self._blank)

    def run(self, train: Train, fresh: bool, only: str | None = None) -> Result:
        """Skip what is done. With `only`, stop at the first stage that has another job."""
        folder = self.folder
        with run_folder.claim(folder, run_folder.STAGED):
            if fresh:
                run_folder.set_aside(folder, run_folder.STAGED)
            if (folder / "checkpoints").exists():
                raise InputError(
                    f"{folder} is a run without stages. Use --fresh, or another `out`."
                )
            run_folder.mark(folder)
            with _kept_if_refused(folder / "config.yaml", folder / "summary.json"):
                recipe = {"out": escape(str(folder)), "stages": self.listed()}
                store.write_text(folder / "config.yaml", to_yaml(recipe, escaped=True))
                return self._run_all(train, only)

    def _run_all(self, train: Train, only: str | None) -> Result:
        folder, summaries, digest = self.folder, dict[str, Any](), ""
        done = store.read_manifest(folder / _DONE, 1)["stages"] if (folder / _DONE).exists() else {}
        for stage, settings in zip(self.stages, self._settings, strict=True):
            if only and stage.job != only:
                return Result(folder, {"stages": summaries}, finished=True)
            asked = [digest, stage.references(), settings, digests.inputs(stage, settings)]
            asked += self._code[stage.name].items()
            digest = hashlib.sha256(json.dumps(asked).encode()).hexdigest()
            is_there = (folder / "stages" / stage.name).is_dir()
            if not is_there or done.get(stage.name, {}).get("digest") != digest:
                # What follows may rest on this stage, so each of those looks at its inputs again.
                done = {name: done[name] for name in summaries}
                store.write_manifest(folder / _DONE, 1, [], stages=done)
                (folder / "summary.json").unlink(missing_ok=True)
                if self.talks:
                    say(f"Stage {len(summaries) + 1} of {len(self.stages)}: {stage.name}")
                with _in(stage):
                    result = self._run(stage, train)
                if not result.finished:
                    return Result(folder, {"stages": summaries}, finished=False)
                done[stage.name] = {"digest": digest, "summary": result.summary}
                store.write_manifest(folder / _DONE, 1, [], stages=done)
            summaries[stage.name] = done[stage.name]["summary"]
        return Result(folder, self._finish(summaries), finished=True)

    def _run(self, stage: Stage, train: Train) -> Result:
        if stage.job == "train":
            return train(job_of(stage, self.folder, self.given))
        if stage.job == "collect":
            from etude.run.collect import collect

            return collect(job_of(stage, self.folder, self.given), self.started, fresh=False)
        if stage.job == "label":
            from etude.run.label import label

            return label(job_of(stage, self.folder, self.given))
        asked = Stage(stage.name, stage.job, Draft(""), stage.layers).draft(self.folder)
        if not (model := asked.lookup("policy.model")):
            raise InputError("There is nothing to evaluate. Set policy.model: ${stages.NAME}.")
        del asked.values["policy.model"]
        parts = {kind: self.given.get(kind) for kind in ("env", "policy", "reward", "agent")}
        (out := self.folder / "stages" / stage.name).mkdir(parents=True, exist_ok=True)
        own = Path(model).is_relative_to(self.folder)  # the recipe named whatever that names
        keys = {key: value for key, value in asked.values.items() if key in asked.origins}
        scores = evaluate(model, keys, trust=own, video=out / "episode.gif", **parts)
        store.write_json(
            out / "summary.json", summary := {"format": run_folder.RUN_FORMAT, "eval": scores}
        )
        return Result(out, summary, finished=True)

    def listed(self) -> list[dict[str, Any]]:
        """Return the stages for a recipe that extends nothing, with their text escaped."""
        listed = []
        for stage in self.stages:
            draft = stage.draft(Path("RUN"))
            keys = draft.resolve(self._checked(stage).text_keys)
            keys = {"name": stage.name, "job": stage.job} | {
                k: escape(v) for k, v in keys.items() if k != "out"
            }
            if stage.job == "eval":
                keys = {k: v for k, v in keys.items() if k not in ("algorithm", "train")}
            for key, value in stage.references().items():
                section, _, name = key.partition(".")
                keys[section][name] = str(value)
            listed.append(keys)
        return listed

    def _finish(self, summaries: dict[str, Any]) -> dict[str, Any]:
        folder, summary = self.folder, dict[str, Any](format=run_folder.RUN_FORMAT)
        trained = [
            stage.name
            for stage, settings in zip(self.stages, self._settings, strict=True)
            if stage.job == "train" and settings["policy"].get("head") not in ("success", *HEADS)
        ]
        if trained:
            last, summary = folder / "stages" / trained[-1], summaries[trained[-1]]
            with store.atomic_folder(folder / "model") as into:
                shutil.copytree(last / "model", into, copy_function=_link, dirs_exist_ok=True)
            for name in (name for name in _OF_THE_LAST_POLICY if (last / name).exists()):
                with atomic_file(folder / name) as draft:
                    shutil.copyfile(last / name, draft)
        store.write_json(folder / "summary.json", summary := summary | {"stages": summaries})
        if self.talks:
            scored = {name: s["eval"] for name, s in summaries.items() if "eval" in s}
            width = max(map(len, scored), default=0)
            lines = [f"{name:<{width}}  {describe(scores)}" for name, scores in scored.items()]
            show("\n".join([*lines, f"Wrote {folder / 'model' if trained else folder}"]))
        return summary


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
