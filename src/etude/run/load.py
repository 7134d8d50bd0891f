"""Using a policy that is on disk: to load, evaluate, compare or export it."""

import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from etude.core import store
from etude.core.errors import InputError, suggest
from etude.core.recipe import Draft, escape, read_recipe, section_of
from etude.core.rng import borrowed_globals
from etude.core.scores import Scores, difference
from etude.policies.served import ServedPolicy, is_url
from etude.rewards.config import RewardConfig
from etude.robots.config import reaches_outside
from etude.run.job import NAMED_BY, Job
from etude.run.samples import write_completions
from etude.run.stored import Stored, open_stored
from etude.run.tasks.embodied import lineage
from etude.run.tasks.generation import is_pipeline

_POSING = ("seed", "env", "data", "reward", "eval")
_PROMPTING = ("system_prompt", "template", "chat")
_VIEWING = ("data.cameras", "data.image_size", "env.cameras")
_SERVING = ("rollout.engine", "rollout.url", "rollout.server", "serve")
_FORMATS = ("hf", "adapter", "lerobot", "onnx")


def _reopen(
    model: str | Path, overrides: Mapping[str, Any], given: dict[str, Any], trust: bool
) -> tuple[Job, Stored | None]:
    """Rebuild a model's job. `given` has an entry for each part that is going to be built."""
    if is_pipeline(model):
        draft = read_recipe("flow-grpo", {"policy.model": escape(str(model)), "policy.lora": 0})
        draft.update(overrides)
        return Job(draft, given, learns=False), None
    stored, asked = open_stored(model), _keys(overrides)
    if stored is None:
        path = Path(model).expanduser()
        is_path = isinstance(model, Path) or str(model).startswith(("/", ".", "~", "runs/"))
        needs_data = "reward" in given and not asked.keys() & {"data.path", "data.task", "env.id"}
        if not path.exists() and (is_path or needs_data):
            hint = suggest(str(path), map(str, path.parent.glob("*/"))) or "Check the path."
            hub = "" if is_path else " To score a model from the hub, give data.path or data.task."
            raise InputError(f"There is no run or model at {path}. {hint}{hub}")
        acts = asked.get("env.id") or asked.get("policy.name") in lineage.networks()
        acts = acts or lineage.published_keys(model)
        draft = read_recipe("vla-ppo" if acts else "grpo", {"policy.model": escape(str(model))})
        if acts:
            draft.update({"data.held_out": "all", "policy.value_head": False})
        draft.update(overrides)
        return Job(draft, given, learns=False), None

    draft = Draft("model")
    # What the model says is data: no reference in it is followed, and it ran on another machine.
    draft.update(escape(stored.card["recipe"]) | {"device": "auto"})
    if "rollout.max_new_tokens" in draft.values:
        draft.values.setdefault("data.layouts", False)  # or its held-out prompts would be others
    for key in [key for key in draft.values if key.startswith(_SERVING)]:
        del draft.values[key]  # nor does it name a program to start, or a server to overwrite
    for kind, part in given.items():
        key = NAMED_BY[kind]
        name = str(draft.values.get(key))
        # Some of reasoning-gym's scorers evaluate the completion as Python.
        runs_code = ":" in name or (key, name) == ("reward.name", "task")
        if not runs_code or part is not None or key in asked:
            continue
        if name.startswith("__main__:") or "<" in name:
            raise InputError(
                f"{model} was trained with {name.partition(':')[2]}, which can't be imported. "
                f"Pass it as {kind}= in Python, or put it in a module and name it as "
                f"{key}=MODULE:NAME."
            )
        if not trust:
            raise InputError(
                f"{model} names {key}={name}, and using that runs code. If you trust it, "
                f"add --trust (trust=True in Python), or pass it yourself as {kind}=."
            )
    if "policy.remote_code" in draft.values:
        draft.values["policy.remote_code"] = trust and draft.values["policy.remote_code"]
    embodied = "kind" in draft.values
    on_data = any(key.startswith("data.") for key in asked) and not draft.values.get("env.id")
    if on_data or (embodied and "env.id" in asked) or "eval.states" in asked:
        draft.update({"eval.episodes": "auto"})  # the stored count was of other episodes
    if asked.get("data.path") and not _same_file(asked["data.path"], draft.values.get("data.path")):
        draft.update({"data.held_out": "all"})  # none of it was trained on
        if embodied:
            draft.update({"data.episodes": []})
        elif "data.layouts" in draft.values:
            draft.update({"data.layouts": "auto", "data.test_path": None, "data.subset": None})
    draft.update(overrides)
    job = Job(draft, given, learns=False)
    reward = getattr(job.recipe, "reward", None)
    reward = reward.in_full() if reward and hasattr(reward, "in_full") else reward
    if "reward" in given and not trust and isinstance(reward, RewardConfig):
        _require_named(model, reward.needs_trust(), asked)
    if "env" in given and not trust:
        places = {key: draft.lookup(key) for key in ("env.python", "env.url")}
        _require_named(model, {key: place for key, place in places.items() if place}, asked)
    if "env" in given and not trust and hasattr(getattr(job.recipe, "env", None), "robot"):
        _require_own_robot(model, draft, asked)
    if "agent" in given and not trust and hasattr(job.recipe, "agent"):
        _require_named(model, job.recipe.agent.needs_trust(), asked)
    return job, stored


def _require_named(model: str | Path, risky: dict[str, str], asked: dict[str, Any]) -> None:
    """Refuse the risky keys of a stored recipe, unless the caller has written it too."""
    written = tuple(f"{key}." for key, value in asked.items() if value != {})
    for key, value in risky.items():
        if key != "reward.name" and not f"{key}.name.".startswith(written):
            raise InputError(
                f"{model} names {key}={value}, and using that runs code, reads files or sends "
                "text away. If you trust it, add --trust (trust=True in Python), or set that key "
                "yourself."
            )


def _require_own_robot(model: str | Path, draft: Draft, asked: dict[str, Any]) -> None:
    """A stored recipe chooses no hardware, no host and no code, nor the limits of a real arm."""
    stored = {k: v for k, v in draft.values.items() if k.startswith("env.robot") and k not in asked}
    for key, value in stored.items():
        if reaches_outside(key.rpartition(".")[2], value):
            raise InputError(
                f"{model} names {key}, and using that opens hardware, another machine or code. "
                "Give your own robot with --recipe. Or, if you trust it, add --trust."
            )


def _same_file(path: str, stored: str | None) -> bool:
    """Say whether `path` is the file that a model was trained on, or that file after a move."""
    if stored is None:
        return False
    if Path(stored).exists():
        return Path(path).expanduser().resolve() == Path(stored)
    return Path(path).name == Path(stored).name


def _keys(overrides: Mapping[str, Any]) -> dict[str, Any]:
    draft = Draft("")
    draft.update(overrides)
    return draft.values


def placed(
    model: str | Path, policy: Any = None, trust: bool = False, device: str = "auto"
) -> tuple[Job, dict[str, Any]]:
    """Return a model's job with its policy built, and its card if Etude wrote it."""
    job, stored = _reopen(model, {"device": device}, {"policy": policy}, trust)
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
    job, stored = _reopen(model, overrides, given, trust)
    if job.recipe.eval.episodes == 0:
        if "eval.episodes" in _keys(overrides):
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
        job, stored = _reopen(model, overrides, given, trust)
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
    asked = _keys(overrides)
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
