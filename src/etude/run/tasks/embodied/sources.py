"""Builds the source that an algorithm's settings call for."""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from etude.algorithms.chunked import LevelSettings
from etude.algorithms.classifier import Classifier
from etude.algorithms.imitation import DAgger
from etude.core import partition, registry, seeds
from etude.core.embodiment import require_match
from etude.core.errors import InputError, suggest
from etude.core.interfaces import GroupConfig, RolloutConfig
from etude.core.refusals import refuse_first
from etude.envs.embodied.scenes import Slots, World
from etude.envs.embodied.teleop import require_expert
from etude.rewards.embodied import Chances, SuccessReward, SuccessRewardConfig, judged, one_by_one
from etude.run.stored import require_stored
from etude.run.tasks.embodied import lineage
from etude.sources.embodied.drivers import Acting, Exploring, as_tensors
from etude.sources.embodied.episodes import EpisodeSource, Groups, LabelSource, Lanes
from etude.sources.embodied.frames import Examples, FrameSource
from etude.sources.embodied.player import Player
from etude.sources.embodied.units import UnitSource

if TYPE_CHECKING:
    from etude.run.tasks.embodied.task import EmbodiedTask

_REWARDS = ("env", "classifier", "judge")


def require_coherent(task: "EmbodiedTask") -> None:
    """Refuse keys that contradict each other, before anything is opened."""
    recipe, algorithm = task.recipe, task.recipe.algorithm
    name, reinforces = f"algorithm.name={algorithm.name}", not (task.has_epochs or task.labels)
    mixes = bool(getattr(algorithm, "demo_coef", 0))
    stochastic = recipe.policy.noise_level or recipe.policy.flow_noise != "sde"
    refusals = {
        f"{name} does not know chunks. Choose ppo, grpo or sft, or subclass etude.ChunkPPO, "
        "etude.ChunkGRPO or etude.SFT.": reinforces and not isinstance(algorithm, LevelSettings),
        f"{name} learns from recordings. Set data.path to a LeRobot data set.": (
            task.has_epochs and not recipe.data.path
        ),
        f"{name} needs an environment. Set env.id, such as env.id=tabletop.": (
            not task.has_epochs and not recipe.env.id
        ),
        f"env.world.model is not asked, as env.id is {recipe.env.id}. Set env.id=world.": (
            reinforces and recipe.env.world.model and recipe.env.id != "world"
        ),
        "algorithm.demo_coef weighs demonstrations. Set data.path to a LeRobot data set.": (
            mixes and not recipe.data.path
        ),
        "policy.head=success and algorithm.name=classifier go together. Use that recipe.": (
            task.classifies != isinstance(algorithm, Classifier.Config)
        ),
        f"{name} needs a critic. Set policy.value_head=auto.": (
            isinstance(algorithm, RolloutConfig) and recipe.policy.value_head is False
        ),
        f"With policy.noise_level=0 a flow has no likelihood for {name}. Raise it.": (
            reinforces and getattr(recipe.policy, "head", "flow") == "flow" and not stochastic
        ),
        f"{name} uses no reward, so reward.name={recipe.reward.name} does nothing. Remove it.": (
            not reinforces and recipe.reward.name != "env"
        ),
    }
    refuse_first(refusals)
    if reinforces:
        require_coherent_reward(recipe.reward)


def require_coherent_reward(config: SuccessRewardConfig) -> None:
    if config.model and config.name == "env":
        raise InputError(
            "reward.model is not asked unless you set reward.name=classifier or judge."
        )
    if config.name == "classifier" and not config.model:
        raise InputError(
            "reward.name=classifier needs reward.model, a run of the recipe `classifier`."
        )


def require_reward(task: Any) -> None:
    if not task.factory.world.has_reward and task.recipe.reward.name == "env":
        raise InputError(
            "This world model only draws, and gives no reward. Set reward.name=classifier with "
            "reward.model, or a judge or a function of your own."
        )


def reward_function(task: Any) -> Any:
    """Return the user's own, if the reward is one."""
    name = task.recipe.reward.name
    if "reward" in task.given or name in _REWARDS:
        return task.given.get("reward")
    if ":" not in name and not registry.is_registered("reward", name):
        raise InputError(f"reward.name={name} is unknown. {suggest(name, _REWARDS)}")
    return registry.find("reward", name, "reward.name")


def reward_fingerprint(config: SuccessRewardConfig) -> dict[str, str]:
    if config.name != "classifier" or not config.model:
        return {}
    return {"the classifier": lineage.fingerprint(require_stored(config.model, "reward.model"))}


def _classifier(task: Any, world: World) -> Chances:
    from etude.run.load import load

    model = task.recipe.reward.model
    classifier: Any = load(model, device=str(task.runtime.device))
    if getattr(getattr(classifier, "config", None), "head", None) != "success":
        raise InputError(f"reward.model={model} is no classifier. Give a run of that recipe.")
    seen = classifier.embodiment
    sight = replace(world.embodiment, cameras=seen.cameras, state_size=seen.state_size)
    require_match(
        (f"the environment {world.id}", world.embodiment), (f"the classifier {model}", sight), "env"
    )
    acting = Acting(classifier, task.runtime, getattr(task.recipe.rollout, "batch_size", None))
    return lambda obs: acting.classify(as_tensors(obs)).sigmoid().numpy()


def success_reward(task: Any, world: World | None = None) -> SuccessReward | None:
    config, world = task.recipe.reward, world or task.factory.world
    if function := reward_function(task):
        return SuccessReward(config, one_by_one(function))
    if config.name == "judge" and not world.embodiment.cameras:
        raise InputError(
            f"reward.name=judge looks at images, and {task.recipe.env.id} has no camera."
        )
    if config.name == "env":
        return None
    chances = judged(config) if config.name == "judge" else _classifier(task, world)
    return SuccessReward(config, chances)


def player(
    task: "EmbodiedTask", count: int, key: int, *, advises: bool = False, tensors: bool = False
) -> Player:
    def open_stages() -> dict[range, Slots]:
        stages = partition.evenly(range(count), min(count, task.recipe.rollout.pipeline_stages))
        with contextlib.ExitStack() as on_failure:
            slots = {}
            for held in stages:
                slots[held] = task.factory.slots(len(held), advises, tensors=tensors)
                on_failure.callback(slots[held].close)
            on_failure.pop_all()
        return slots

    return Player(open_stages, key, task.recipe.env.offload)


def build(task: "EmbodiedTask", algorithm: Any, units: range) -> UnitSource:
    recipe, total, examples = task.recipe, task.units(), None
    if task.recordings and task.imitates:
        examples = Examples(task.stream(), task.acting)
    if examples and task.has_epochs:
        return FrameSource(examples, algorithm.examples, units, total)

    world, count = task.factory.world, len(units)
    where, acts = (len(world.tasks), seeds.key(recipe.seed, "env")), seeds.key(recipe.seed, "act")
    plan: Lanes
    if isinstance(algorithm, GroupConfig):
        shared = getattr(algorithm, "shared_start", True)
        plan = Groups(units, total, algorithm.group_size, *where, shared)
        count = min(count * plan.size, -(-recipe.env.num_envs * count // total))
    else:
        plan = Lanes(units, total, algorithm.rollout_steps, *where)
    if not task.labels:
        reward, always = success_reward(task), getattr(algorithm, "bootstrap", None) == "always"
        driver = Exploring(task.acting, world.embodiment, reward, values_ends=always)
        playing = player(task, count, acts, tensors=reward is None)
        return EpisodeSource(playing, plan, driver, examples, reward is not None)

    relabels = isinstance(algorithm, DAgger.Config)
    if relabels:
        require_expert(world, f"algorithm.name={algorithm.name}")
    stepping = task.stepping(task.acting, operated=not relabels, relabels=relabels, digests=True)
    return LabelSource(
        *(task.player(count, acts, advises=world.has_expert), plan, stepping, examples),
        horizon=task.policy.horizon,
        share=algorithm.expert_share if relabels else 0.0,
        decay=algorithm.expert_decay if relabels else 0.0,
    )
