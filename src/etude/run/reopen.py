"""Rebuilds the job of a model on disk, whose own recipe is data and has no say in what runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.core.errors import InputError, suggest
from etude.core.recipe import Draft, escape, read_recipe
from etude.core.rng import borrowed_globals
from etude.rewards.config import RewardConfig
from etude.robots.config import reaches_outside
from etude.run.job import NAMED_BY, Job
from etude.run.stored import Stored, open_stored
from etude.run.tasks.embodied import lineage
from etude.run.tasks.generation import is_pipeline

_SERVING = ("rollout.engine", "rollout.url", "rollout.server", "serve")


def reopen(
    model: str | Path, overrides: Mapping[str, Any], given: dict[str, Any], trust: bool
) -> tuple[Job, Stored | None]:
    """Rebuild a model's job. `given` has an entry for each part that is going to be built."""
    if is_pipeline(model):
        draft = read_recipe("flow-grpo", {"policy.model": escape(str(model)), "policy.lora": 0})
        draft.update(overrides)
        return Job(draft, given, learns=False), None
    if (stored := open_stored(model)) is None:
        return _of_a_published(model, overrides, given), None
    return _of_a_stored(model, stored, overrides, given, trust), stored


def policy_of(stored: Stored, device: str) -> Any:
    """Return the policy of a model that is open already, for a task that uses it."""
    job = _of_a_stored(stored.folder, stored, {"device": device}, {"policy": None}, trust=False)
    with borrowed_globals():
        job.place(stored)
    return job.policy


def _of_a_published(model: str | Path, overrides: Mapping[str, Any], given: dict[str, Any]) -> Job:
    asked = dotted(overrides)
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
    return Job(draft, given, learns=False)


def _of_a_stored(
    model: str | Path,
    stored: Stored,
    overrides: Mapping[str, Any],
    given: dict[str, Any],
    trust: bool,
) -> Job:
    asked = dotted(overrides)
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
    if "env" in given and not trust and job.task.is_on_robot:
        _require_own_robot(model, draft, asked)
    if "agent" in given and not trust and hasattr(job.recipe, "agent"):
        _require_named(model, job.recipe.agent.needs_trust(), asked)
    return job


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


def dotted(overrides: Mapping[str, Any]) -> dict[str, Any]:
    draft = Draft("")
    draft.update(overrides)
    return draft.values
