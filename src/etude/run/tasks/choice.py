"""Tells from a draft recipe which kind of task it is."""

from pathlib import Path

from etude.algorithms.cfg import Cfg
from etude.algorithms.classifier import Classifier
from etude.algorithms.generation import GenerationAlgorithm
from etude.algorithms.off_policy import OffPolicy
from etude.algorithms.recap import Recap
from etude.algorithms.rlt import RlToken
from etude.algorithms.steam import Steam
from etude.core import registry
from etude.core.errors import InputError, require
from etude.core.interfaces import Algorithm
from etude.core.recipe import Draft
from etude.run.stored import open_stored
from etude.run.tasks.base import Task
from etude.run.tasks.embodied import lineage
from etude.run.tasks.generation import generates

_EMBODIED = {
    "algorithm.name": (
        "algorithm",
        ("sft", "dagger", "hg-dagger", "classifier", "recap", "steam", "cfg"),
    ),
    "env.id": ("env", ("tabletop", "world")),
}
# These train what acts in an environment, or what rates that.
_NEED_A_BODY = (OffPolicy, RlToken, Recap, Steam, Cfg, Classifier)


def _fine_tunes_text(draft: Draft) -> bool:
    """The recipe `sft` serves both kinds of task, so its data or its model decides."""
    name, path, model = map(draft.lookup, ("policy.name", "data.path", "policy.model"))
    if draft.values.get("algorithm.name") != "sft" or draft.lookup("env.id"):
        return False
    if name in ("lm", *lineage.networks()):
        return name == "lm"
    if "rollout.max_new_tokens" in draft.values or draft.lookup("data.task"):
        return True
    if path and (local := Path(path).expanduser()).exists():
        return local.is_file() or (not (local / "meta").is_dir() and bool(model))
    return bool(model) and not _acts(str(model)) and not lineage.published_keys(str(model))


def _acts(model: str) -> bool:
    try:
        return "embodiment" in getattr(open_stored(model), "card", ())
    except InputError:  # the task will say so, in its own words
        return False


def _replays(draft: Draft, algorithm: type[Algorithm] | None) -> bool:
    if algorithm is None:  # a stored model's is not imported, but its keys are all there
        return {"algorithm.cycle_steps", "data.path", "env.id"} <= draft.values.keys()
    return issubclass(algorithm, OffPolicy)


def _is_embodied(draft: Draft, section: str) -> bool:
    values = draft.values
    if "kind" not in values and _fine_tunes_text(draft):
        return False
    if values.get("policy.name") in lineage.networks():
        return True
    if "kind" in values or any(
        values.get(key) in names and not registry.is_registered(kind, values[key])
        for key, (kind, names) in _EMBODIED.items()
    ):
        return True
    if values.get("env.id") and values.get("algorithm.name") == "grpo":
        of_other_tasks = ("data.path", "data.task", "algorithm.rollout_steps")
        return not any(map(values.get, of_other_tasks))
    if section == "env" and "policy.name" not in values and (model := draft.lookup("policy.model")):
        return _acts(model)
    return False


def _require_one_task(draft: Draft, algorithm: type[Algorithm]) -> None:
    """Refuse an algorithm and a built-in policy that each call for another kind of task."""
    policy = draft.lookup("policy.name")
    bodiless = ("lm", "diffusion", *registry.built_in("model", "etude.policies.worlds"))
    if policy in registry.built_in("model", "etude") and (
        (issubclass(algorithm, _NEED_A_BODY) and policy in bodiless)
        or (issubclass(algorithm, GenerationAlgorithm) and policy != "diffusion")
    ):
        raise InputError(
            f"algorithm.name={draft.lookup('algorithm.name')} can't train policy.name={policy}. "
            "Choose another of either; `etude recipes` lists what goes together."
        )


def task_class(draft: Draft, algorithm: type[Algorithm] | None = None) -> type[Task]:
    if algorithm is not None:
        _require_one_task(draft, algorithm)
    name = draft.lookup("env.id")
    if name == "robot" and not registry.is_registered("env", name):
        from etude.run.tasks.robot import on_a_robot

        return on_a_robot(_usual_class(draft, algorithm), algorithm)
    for key in [key for key in draft.values if f"{key}.".startswith("env.robot.")]:
        del draft.values[key]  # such as in a stage that needs no robot
    return _usual_class(draft, algorithm)


def _usual_class(draft: Draft, algorithm: type[Algorithm] | None) -> type[Task]:
    """Otherwise the section that was set first decides, so a stray key is reported as unknown."""
    if any(key.split(".")[0] == "serve" for key in draft.values):
        require("transformers", "llm")
        from etude.run.tasks.language.online import OnlineTask

        return OnlineTask
    if draft.lookup("policy.name") in registry.built_in("model", "etude.policies.worlds"):
        from etude.run.tasks.embodied.worlds import WorldTask

        return WorldTask
    if generates(draft, algorithm):
        require("diffusers", "diffusion")
        from etude.run.tasks.generation.task import GenerationTask

        return GenerationTask
    steering = getattr(algorithm, "steering", None)
    if steers := steering in ("dsrl", "rl-token", "rlt"):
        draft.values["steering.name"] = steering
    if steers or (algorithm is None and "steering.name" in draft.values):
        from etude.run.tasks.embodied.steered import SteeredTask

        return SteeredTask
    if _replays(draft, algorithm):
        from etude.run.tasks.replay import ReplayTask

        return ReplayTask
    sections = (key.split(".")[0] for key in draft.values)
    section = next((name for name in sections if name in ("env", "data")), "env")
    if not draft.lookup("env.id") and any(map(draft.lookup, ("data.path", "data.task"))):
        section = "data"  # the recipe `ppo` takes prompts too
    if _is_embodied(draft, section):
        from etude.run.tasks.embodied.task import EmbodiedTask

        return EmbodiedTask
    if section == "env":
        from etude.run.tasks.control import ControlTask

        return ControlTask
    require("transformers", "llm")
    if any(key.split(".")[0] == "agent" for key in draft.values):
        from etude.run.tasks.language.agent import AgentTask

        return AgentTask
    from etude.run.tasks.language.task import LanguageTask

    return LanguageTask
