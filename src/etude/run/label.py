"""A stage with `job: label`: marks the frames of a data set whose advantage is high."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from etude.core import store
from etude.core.console import say, warn
from etude.core.errors import InputError, NonFiniteError
from etude.core.recipe import Draft
from etude.data import labels
from etude.run import folder as run_folder
from etude.run import resume
from etude.run.collect import list_changes
from etude.run.job import Job
from etude.run.summary import Result
from etude.run.tasks.embodied import rating

_USUAL_EXPERT_SHARE = {"value": 1.0, "offsets": 0.8}
_SHAPING = ("episodes", "keep", "cameras", "image_size", "success_key")


def labelling_job(draft: Draft, given: dict[str, Any], *, ahead: bool, blank: bool) -> Job:
    """With `ahead`, the model is not written yet, and only the other keys are checked."""
    for key, what in (("policy.model", "the model that rates frames"), ("data.path", "a data set")):
        if not (draft.lookup(key) or blank):
            raise InputError(f"A stage that labels needs {key}. Set it to {what}.")
    draft.update({"kind": "embodied", "data.held_out": 0, "data.labels": None, "env.id": None})
    if ahead:
        draft.update({"policy.model": None})
    return Job(draft, given, learns=False)


def best(advantages: np.ndarray, share: float) -> np.ndarray:
    """Mark that share of the frames, and any that tie with the last of them."""
    if not (count := round(share * len(advantages))):
        return np.zeros(len(advantages), bool)
    return advantages >= np.sort(advantages)[-count]


def label(job: Job) -> Result:
    task: Any = job.task
    if not task.rates:
        raise InputError(
            f"policy.model={job.recipe.policy.model} rates no frames. Give a run of recap-value or "
            "steam-value."
        )
    folder = Path(job.recipe.out)
    with job.running():
        settings = job.settings()
        identity = {f"label.{key}": value for key, value in settings["label"].items()}
        identity |= {f"data.{key}": settings["data"][key] for key in _SHAPING}
        identity |= task.data_fingerprints()
        if (summary := _earlier(folder, identity, job.recipe.train.allow_changes)) is None:
            episodes, summary = _labelled(task)
            run_folder.set_aside(folder, [path.name for path in folder.glob("*")])
            labels.write_labels(
                folder, task.recordings, episodes, settings=identity, summary=summary
            )
    if job.recipe.log.progress:
        say("{positive:.0%} of {frames} frames are positive.".format(**summary))
    return Result(folder, summary, finished=True)


def _earlier(folder: Path, identity: dict[str, Any], may_change: bool) -> dict[str, Any] | None:
    """Return the summary of the labels that are there, if they are those that are asked for."""
    if not (folder / labels.MANIFEST).exists():
        return None
    manifest = store.read_manifest(folder / labels.MANIFEST, labels.FORMAT)
    if not (listed := list_changes(manifest["settings"], identity)):
        return dict(manifest["summary"])
    if not may_change:
        raise resume.ChangedError(
            f"The labels in {folder} were made differently:{listed}{resume.ChangedError.CHOICES}"
        )
    warn(f"Labelling again, because of these changes:{listed}")
    return None


def _labelled(task: Any) -> tuple[dict[int, labels.Columns], dict[str, Any]]:
    recordings, config, said = task.recordings, task.recipe.label, time.monotonic()
    chosen, found = recordings.splits["train"], list[np.ndarray]()
    if task.recipe.policy.head == "value":
        recordings.require_flags()
    demonstrations = recordings.numbers(config.demonstrations, "label.demonstrations")
    for episode in chosen:
        found.append(rating.advantages(task, episode))
        if not np.isfinite(found[-1]).all():
            raise NonFiniteError(
                f"policy.model={task.recipe.policy.model} rates a frame of episode {episode} as "
                "NaN or infinite. Train it again, with a lower algorithm.lr."
            )
        if task.recipe.log.progress and time.monotonic() - said > 10:
            said = time.monotonic()
            say(f"Rated {len(found)} of {len(chosen)} episodes.")

    advantage = np.concatenate(found)
    acted = np.concatenate([recordings.outcomes(e)["steps_left"] > 0 for e in chosen])
    expert = np.concatenate([recordings.corrections(e) | (e in demonstrations) for e in chosen])
    expert_share = config.demonstration_share
    if expert_share == "auto":
        expert_share = _USUAL_EXPERT_SHARE[task.recipe.policy.head]
    positive = np.zeros(len(advantage), bool)
    for pool, share in ((acted & ~expert, config.share), (acted & expert, expert_share)):
        positive[pool] = best(advantage[pool], share)

    flags = np.split(positive, np.cumsum(list(map(len, found)))[:-1])
    episodes = {
        episode: {"advantage": values, "positive": marks}
        for episode, values, marks in zip(chosen, found, flags, strict=True)
    }
    summary = {"episodes": len(chosen), "frames": int(acted.sum())}
    summary |= {"expert_frames": int((acted & expert).sum())}
    return episodes, summary | {"positive": float(positive[acted].mean())}
