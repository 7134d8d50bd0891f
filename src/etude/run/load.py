"""Using a policy that is on disk: to load, evaluate, compare or export it."""

import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from etude.core import store
from etude.core.errors import InputError, suggest
from etude.core.recipe import escape, section_of
from etude.core.rng import borrowed_globals
from etude.core.scores import Scores, difference
from etude.policies.served import ServedPolicy, is_url
from etude.run.job import Job
from etude.run.reopen import dotted, reopen
from etude.run.samples import write_completions
from etude.run.tasks.embodied import lineage

_POSING = ("seed", "env", "data", "reward", "eval")
_PROMPTING = ("system_prompt", "template", "chat")
_VIEWING = ("data.cameras", "data.image_size", "env.cameras")
_FORMATS = ("hf", "adapter", "lerobot", "onnx")


def placed(
    model: str | Path, policy: Any = None, trust: bool = False, device: str = "auto"
) -> tuple[Job, dict[str, Any]]:
    """Return a model's job with its policy built, and its card if Etude wrote it."""
    job, stored = reopen(model, {"device": device}, {"policy": policy}, trust)
    with borrowed_globals():
        job.place(stored)
    return job, stored.card if stored else {}


def load(
    model: str | Path, *, policy: Any = None, trust: bool = False, device: str = "auto"
) -> Any:
    """Return a trained policy, whose `predict` takes raw observations, text or messages.

    Args:
        model: A run, a checkpoint, a model folder, a hub name, or a server's ws:// address.
        policy: The network's class, if it was your own.
        trust: Import the class that the model names instead.
    """
    if is_url(model):
        return ServedPolicy(str(model))
    return placed(model, policy, trust, device)[0].policy


def _in_the_env_of(recipe: str | Path | None, overrides: Mapping[str, Any] | None) -> Any:
    if recipe is None:
        return overrides or {}
    env = {f"env.{key}": value for key, value in section_of(recipe, "env").items()}
    blank = {"env.engine": "auto", "env.workers": 0, "env.max_episode_steps": None}
    # The first two clear what is stored, which the recipe's own would be merged with.
    return {"env": {"kwargs": {}, "robot": {}}} | blank | env | dict(overrides or {})


def _scored(
    model: str | Path,
    overrides: Mapping[str, Any],
    given: dict[str, Any],
    trust: bool,
    video: str | Path | None = None,
    off_limits: Collection[str] = (),
) -> tuple[Job, Scores]:
    job, stored = reopen(model, overrides, given, trust)
    if job.recipe.eval.episodes == 0:
        if "eval.episodes" in dotted(overrides):
            raise InputError("eval.episodes=0 leaves nothing to evaluate. Set it to 1 or more.")
        job.settle({"eval.episodes": "auto"})
    job.task.off_limits = set(off_limits)
    with job.running(stored):
        scores = job.task.evaluate("test")
        if video and scores.first_actions:
            with tempfile.TemporaryDirectory() as folder:
                if drawn := job.task.illustrate(Path(folder), [], scores):
                    shutil.move(drawn, video)
        return job, scores


def evaluate(
    model: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Any = None,
    policy: Any = None,
    reward: Any = None,
    agent: Any = None,
    trust: bool = False,
    video: str | Path | None = None,
    completions: str | Path | None = None,
    recipe: str | Path | None = None,
) -> dict[str, Any]:
    """Score a model on held-out episodes, and return what summary.json has under `eval`.

    A `recipe` gives the environment, in place of the one that the model was trained in.
    """
    overrides = _in_the_env_of(recipe, overrides)
    if video and not (Path(video).suffix == ".gif" and Path(video).parent.is_dir()):
        raise InputError(f"Can't write a video to {video}. Give a .gif in a folder that exists.")
    if is_url(model):
        from etude.run.tasks.robot import served

        return served.evaluate(str(model), overrides, video).summary()
    if completions and (Path(completions).exists() or not Path(completions).parent.is_dir()):
        raise InputError(f"Can't write {completions}. Give a new file in a folder that exists.")
    given = {"env": env, "policy": policy, "reward": reward, "agent": agent}
    scores = _scored(model, overrides, given, trust, video)[1]
    if completions:
        write_completions(Path(completions), scores.completions)
    return scores.summary()


def compare(
    first: str | Path,
    second: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Any = None,
    policy: Any = None,
    reward: Any = None,
    agent: Any = None,
    trust: bool = False,
    recipe: str | Path | None = None,
) -> dict[str, Any]:
    """Score two models on the episodes that the first is evaluated on.

    Return their scores as `first` and `second`, and as `difference` what the second gains.
    """
    given = {"env": env, "policy": policy, "reward": reward, "agent": agent}
    tasks, trained, overrides = [], set[str](), _in_the_env_of(recipe, overrides)
    for model in (first, second):
        job, stored = reopen(model, overrides, given, trust)
        tasks.append(job.task)
        trained |= lineage.trained_episodes(stored or lineage.exported(model))
        has_agent = stored is not None and "agent" in stored.card["recipe"]
        del stored  # a checkpoint comes with its weights
    lends_agent = hasattr(tasks[0].recipe, "agent") and not has_agent
    if not (
        isinstance(tasks[0], type(tasks[1])) if lends_agent else type(tasks[0]) is type(tasks[1])
    ):
        raise InputError(
            f"{first} and {second} are different kinds of model. Evaluate them apart, or name "
            "the one with an agent first."
        )
    job, one = _scored(first, overrides, given, trust, off_limits=trained)
    posed = {key: value for key, value in job.settings().items() if key in _POSING}
    for key in _PROMPTING:  # how a model is spoken to is its own
        posed.get("data", {}).pop(key, None)
    asked = dotted(overrides)
    for key in (key for key in _VIEWING if not any(name.startswith(key) for name in asked)):
        section, _, name = key.partition(".")  # and so is how it names and scales its cameras
        posed.get(section, {}).pop(name, None)
    if "env" in posed:  # or else arguments that only the second has would stay
        posed = {"env.kwargs": {}} | posed
    if lends_agent:  # such as the model that the first started from
        posed["agent"] = job.settings()["agent"]
    about_agent = {key: value for key, value in asked.items() if key.startswith("agent.")}
    other = _scored(second, escape(posed) | about_agent, given, trust, off_limits=trained)[1]
    return {"first": one.summary(), "second": other.summary(), "difference": difference(one, other)}


def export(
    model: str | Path, format: str, to: str | Path, *, policy: Any = None, trust: bool = False
) -> Path:
    """Write a model as `hf`, `adapter`, `lerobot` or `onnx` into a new folder."""
    to = Path(to).expanduser()
    if format not in _FORMATS:
        raise InputError(f"--format {format} is unknown. {suggest(format, _FORMATS)}")
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(f"{to} is there already. Give a new or an empty folder.")
    job, card = placed(model, policy, trust, "cpu")
    try:
        with store.atomic_folder(to.resolve()) as folder:
            if format == "onnx":
                from etude.policies.onnx import export as onnx

                onnx.export(job.policy, card, folder)
            else:
                job.task.export(format, folder)
    except OSError as error:
        raise InputError(f"Can't write {to}: {error.strerror}. Choose another --to.") from None
    return to
