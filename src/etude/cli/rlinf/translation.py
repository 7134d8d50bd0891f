"""Picks the tables that fit a config, and gives each of its keys a verdict."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.cli.rlinf import embodied, models, simulators
from etude.cli.rlinf.common import COMMON
from etude.cli.rlinf.hydra import compose
from etude.cli.rlinf.reasoning import REASONING
from etude.cli.rlinf.rules import Keys, Part, Verdict, judge
from etude.core.errors import InputError

# From task_type, adv_type and loss_type, to the recipe that is extended and its algorithm.
_KINDS = {
    ("embodied", "gae", "actor_critic"): ("vla-ppo", "ppo"),
    ("embodied", "gae", "decoupled_actor_critic"): ("vla-ppo", "ppo"),
    ("embodied", "grpo", "actor"): ("vla-grpo", "grpo"),
    ("reasoning", "grpo", "actor"): ("grpo", "grpo"),
    ("reasoning", "gae", "actor"): ("grpo", "ppo"),
    ("reasoning", "reinpp", "actor"): ("grpo", "reinforce++"),
}
# For the other kinds, from a word of those three to the shipped recipe that is nearest.
_NEAREST = {
    "sac": "sac",
    "dagger": "dagger",
    "iql": "iql",
    "nft": "nft",
    "rlt": "rlt",
    "opd": "opd-arithmetic",
    "video": "flow-grpo",
    "sft": "sft",
    "coding": "online-coder",
    "dynamic": "agent",
}
_SECTIONS = ["extends", "seed", "env", "data", "policy", "reward", "rollout", "algorithm"]
_SECTIONS += ["backend", "train", "eval", "cluster", "log"]


@dataclass(frozen=True)
class Translation:
    recipe: dict[str, Any]
    keys: Keys
    """What the config sets, and what RLinf assumes beside that."""
    assumed: set[str]
    verdicts: dict[str, Verdict]

    def having(self, fate: str) -> list[str]:
        return [key for key, verdict in self.verdicts.items() if verdict.fate == fate]

    def written(self, fate: str) -> list[str]:
        return [key for key in self.having(fate) if key not in self.assumed]


def translate(file: Path) -> Translation:
    written = compose(file)
    settings, parts = _plan(written, file)
    assumed = {k: v for part in parts for k, v in part.assumed.items() if k not in written}
    keys = written | assumed
    verdicts = {key: judge(key, keys, parts) for key in sorted(keys)}
    for verdict in verdicts.values():
        settings |= verdict.settings
    recipe: dict[str, Any] = {}
    for key in sorted(settings, key=lambda key: (_SECTIONS.index(key.split(".")[0]), key)):
        *sections, name = key.split(".")
        node = recipe
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = settings[key]
    return Translation(recipe, keys, set(assumed), verdicts)


def _plan(keys: Keys, file: Path) -> tuple[dict[str, Any], list[Part]]:
    """Return the recipe's first settings, and the tables from the most particular on."""
    named = ("runner.task_type", "algorithm.adv_type", "algorithm.loss_type")
    task, estimator, loss = kind = tuple(str(keys.get(key)) for key in named)
    if named[0] not in keys:
        raise InputError(
            f"{file} has no runner.task_type, so it is no whole config of RLinf's. Give the file "
            "that you pass as --config-name."
        )
    if kind not in _KINDS:
        found = ", ".join(f"{key}={keys[key]}" for key in named if key in keys)
        nearest = next((_NEAREST[word] for word in _NEAREST if word in " ".join(kind)), None)
        raise InputError(
            f"{file} has {found}. Only PPO and GRPO, and Reinforce++ for text, are converted. "
            + (f"Start from `etude recipes {nearest}`." if nearest else "See `etude recipes`.")
        )
    recipe, algorithm = _KINDS[task, estimator, loss]
    if task == "reasoning":
        return {"extends": recipe, "algorithm.name": algorithm}, [REASONING, COMMON]
    family = str(keys.get("actor.model.model_type"))
    model = models.MODELS.get(family, Part({}))
    if (family, algorithm, keys.get("env.train.auto_reset")) == ("mlp_policy", "ppo", True):
        recipe, model = "ppo", models.MLP
    simulator = simulators.SIMULATORS.get(str(keys.get("env.train.env_type")))
    learning = embodied.PPO if algorithm == "ppo" else embodied.GRPO
    parts = [model, models.ANY_MODEL, simulator or simulators.OTHER_SIMULATOR, learning]
    return {"extends": recipe}, [*parts, embodied.EMBODIED, COMMON]
