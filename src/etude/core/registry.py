"""Names for the parts of a run: built in, registered by the user, or `module:attribute`."""

import functools
import importlib
import os
import sys
import types
from importlib import metadata
from pathlib import Path
from typing import Any

from etude.core.errors import InputError, suggest

_FAMILIES = "etude.policies.embodied.families"
# Built-in parts are named by text, so that each is imported only when it is used.
_BUILT_IN: dict[str, dict[str, str]] = {
    "env": {"recall": "etude.envs.recall:Recall"},
    "model": {
        "mlp": "etude.policies.actor_critic:ActorCritic",
        "lstm": "etude.policies.recurrent:Lstm",
        "squashed": "etude.policies.actors:Squashed",
        "deterministic": "etude.policies.actors:Deterministic",
        "actor": "etude.policies.actors:Actor",
        "q": "etude.policies.actors:QNetwork",
        "gated-flow": "etude.policies.gated_flow:GatedFlow",
        "lm": "etude.policies.language:LanguagePolicy",
        "vla": "etude.policies.embodied.vla:Vla",
        "pi0": f"{_FAMILIES}.pi0.network:Pi0",
        "pi05": f"{_FAMILIES}.pi0.network:Pi05",
        "smolvla": f"{_FAMILIES}.lerobot.smolvla:SmolVla",
        "pi0-fast": f"{_FAMILIES}.lerobot.pi0_fast:Pi0Fast",
        "groot-n1.7": f"{_FAMILIES}.lerobot.groot:Groot",
        "evo1": f"{_FAMILIES}.lerobot.evo1:Evo1",
        "molmoact2": f"{_FAMILIES}.lerobot.molmoact2:MolmoAct2",
        "fastwam": f"{_FAMILIES}.lerobot.fastwam:FastWam",
        "cosmos3": f"{_FAMILIES}.lerobot.cosmos3:Cosmos3",
        "openvla": f"{_FAMILIES}.openvla.network:OpenVla",
        "openvla-oft": f"{_FAMILIES}.openvla.oft:OpenVlaOft",
        "starvla": f"{_FAMILIES}.starvla.network:StarVla",
        "groot-n1.5": f"{_FAMILIES}.groot.network:GrootN15",
        "groot-n1.6": f"{_FAMILIES}.groot.network:GrootN16",
        "dexbotic": f"{_FAMILIES}.dexbotic:Dexbotic",
        "dreamzero": f"{_FAMILIES}.dreamzero.network:DreamZero",
        "world": "etude.policies.worlds.small:Small",
        "wan-world": "etude.policies.worlds.wan:Wan",
        "opensora": "etude.policies.worlds.opensora:OpenSora",
        "diffusion": "etude.policies.diffusion.policy:DiffusionPolicy",
    },
    "algorithm": {
        "ppo": "etude.algorithms.ppo:PPO",
        "recurrent-ppo": "etude.algorithms.recurrent_ppo:RecurrentPPO",
        "reinforce": "etude.algorithms.reinforce:Reinforce",
        "sac": "etude.algorithms.sac:SAC",
        "sac-flow": "etude.algorithms.sac_flow:SACFlow",
        "crossq": "etude.algorithms.crossq:CrossQ",
        "rlpd": "etude.algorithms.rlpd:RLPD",
        "ddpg": "etude.algorithms.ddpg:DDPG",
        "td3": "etude.algorithms.td3:TD3",
        "dqn": "etude.algorithms.dqn:DQN",
        "iql": "etude.algorithms.iql:IQL",
        "dsrl": "etude.algorithms.dsrl:DSRL",
        "rl-token": "etude.algorithms.rlt:RlToken",
        "rlt": "etude.algorithms.rlt:RLT",
        "recap": "etude.algorithms.recap:Recap",
        "steam": "etude.algorithms.steam:Steam",
        "cfg": "etude.algorithms.cfg:Cfg",
        "grpo": "etude.algorithms.grpo:GRPO",
        "grpo-roc": "etude.algorithms.grpo_roc:ResampleOnCorrect",
        "dapo": "etude.algorithms.dapo:DAPO",
        "dr-grpo": "etude.algorithms.dr_grpo:DrGRPO",
        "gspo": "etude.algorithms.gspo:GSPO",
        "rloo": "etude.algorithms.rloo:RLOO",
        "reinforce++": "etude.algorithms.reinforce_plus:ReinforcePlus",
        "reinforce++-baseline": "etude.algorithms.reinforce_plus:ReinforcePlusBaseline",
        "opd": "etude.algorithms.opd:OPD",
        "flow-grpo": "etude.algorithms.flow_grpo:FlowGRPO",
        "nft": "etude.algorithms.nft:NFT",
        "sft": "etude.algorithms.imitation:SFT",
        "dagger": "etude.algorithms.imitation:DAgger",
        "hg-dagger": "etude.algorithms.imitation:HGDAgger",
        "classifier": "etude.algorithms.classifier:Classifier",
    },
    "advantage": {
        "gae": "etude.algorithms.advantages:gae",
        "group": "etude.algorithms.advantages:group_relative",
        "centred": "etude.algorithms.advantages:centred",
        "by_turn": "etude.algorithms.advantages:by_turn",
        "leave_one_out": "etude.algorithms.advantages:leave_one_out",
    },
    "loss": {
        "clipped": "etude.algorithms.losses:clipped_policy_loss",
        "sequence": "etude.algorithms.losses:sequence_policy_loss",
        "sequence_mean": "etude.algorithms.losses:sequence_mean_policy_loss",
        "distillation": "etude.algorithms.opd:distillation_loss",
    },
    "agent": {
        "tools": "etude.agents.shipped.tool_loop:tool_loop",
        "search-r1": "etude.agents.shipped.search_r1:search_r1",
        "rstar2": "etude.agents.shipped.rstar2:rstar2",
        "calc-x": "etude.agents.shipped.calc_x:calc_x",
        "wideseek": "etude.agents.shipped.wideseek:wideseek",
    },
    "reward": {
        "exact": "etude.rewards.verifiers:exact",
        "math": "etude.rewards.verifiers:math",
        "task": "etude.rewards.verifiers:task",
        "choice": "etude.rewards.choice:Choice",
        "f1": "etude.rewards.verifiers:f1",
        "table": "etude.rewards.table:TableScore",
        "format": "etude.rewards.form:Format",
        "length": "etude.rewards.form:Length",
        "model": "etude.rewards.model:RewardModel",
        "http": "etude.rewards.services:Service",
        "judge": "etude.rewards.services:Judged",
    },
}
# A user may have registered any later name before it was built in, so theirs comes first.
_RESERVED = ("mlp", "lm", "ppo", "grpo", "gae", "group", "clipped", "exact", "math", "task")
EXTENSIONS = ("ETUDE_EXT_MODULE", "RLINF_EXT_MODULE")
_registered: dict[str, dict[str, Any]] = {kind: {} for kind in _BUILT_IN}


def register(kind: str, name: str, part: Any = None) -> Any:
    """Give `part` a name for recipes. Without `part`, return a decorator that does so."""
    if not isinstance(name, str) or ":" in name or (name in _BUILT_IN[kind] and name in _RESERVED):
        raise InputError(
            f"Can't register a {kind} as {name!r}. Give a name first: text without ':' that no "
            f"built-in {kind} has."
        )
    if part is None:
        return functools.partial(register, kind, name)
    _registered[kind][name] = part
    return part


def registered() -> dict[str, dict[str, Any]]:
    return _registered


def names(kind: str) -> list[str]:
    _load_plugins()
    return [*_BUILT_IN[kind], *_registered[kind]]


def built_in(kind: str, package: str) -> list[str]:
    """Return the names of the built-in parts in a package, but for those that a user has taken."""
    found = [name for name, path in _BUILT_IN[kind].items() if path.startswith(f"{package}.")]
    return [name for name in found if not is_registered(kind, name)]


def is_registered(kind: str, name: Any) -> bool:
    _load_plugins()
    return isinstance(name, str) and name in _registered[kind]


def find(kind: str, name: str, key: str) -> Any:
    """Return the part that the recipe's `key` calls `name`."""
    if ":" in name:
        return import_object(name, key)
    if name not in names(kind):
        hint = f"{suggest(name, names(kind))} Name one of your own as module:name.".lstrip()
        raise InputError(f"{key}={name}: no {kind} has that name. {hint}")
    if name in _registered[kind]:
        return _registered[kind][name]
    return import_object(_BUILT_IN[kind][name], key)


def module_name(given: str) -> str:
    return given.removesuffix(".py").removeprefix("./").replace("/", ".")


def import_module(name: str, key: str) -> Any:
    """Import a module, looking in the working directory too. Its own errors pass through."""
    name = module_name(name)
    if not name or name.startswith("."):
        raise InputError(f"{key}: name a module in or below the working directory, as dir.module.")
    if name not in sys.modules:
        if os.getcwd() not in sys.path and not name.startswith("etude."):
            sys.path.append(os.getcwd())
        importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        hint = suggest(name, (path.stem for path in Path().glob("*.py")))
        raise InputError(
            f"{key}: there is no module '{name}' in {Path.cwd()} or among the installed packages. "
            + (hint or "Run the command in the folder that holds it.")
        ) from None


def _require_not_hidden(name: str, module: Any, key: str) -> None:
    """The working directory comes last on the path, so Python's `test` hides a test.py there."""
    here, found = Path(f"{name}.py"), getattr(module, "__file__", None)
    if here.is_file() and not (found and here.resolve() == Path(found).resolve()):
        raise InputError(
            f"{key}: Python has another module '{name}' ({found or 'built in'}), which hides your "
            f"{here}. Rename yours."
        )


def import_object(reference: str, key: str) -> Any:
    module, _, attributes = reference.partition(":")
    found = owner = import_module(module, key)
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            _require_not_hidden(module_name(module), owner, key)
            own = [n for n, v in vars(found).items() if getattr(v, "__module__", "") == module]
            raise InputError(
                f"{key}={reference}: {getattr(owner, '__file__', module)} has no '{attribute}'. "
                + (suggest(attribute, own) or "Define it at the top level of that module.")
            )
        found = getattr(found, attribute)
    return found


def name_of(part: Any) -> str:
    """Return `module:name` for a class or function.

    Any other object gets a name that can't be imported, as its class alone would not rebuild it.
    """
    if isinstance(part, type | types.FunctionType):
        return f"{part.__module__}:{part.__qualname__}"
    cls = type(getattr(part, "unwrapped", part))
    return f"{cls.__module__}:<{cls.__qualname__} object>"


@functools.cache
def _load_entry_points() -> None:
    for entry in metadata.entry_points(group="etude.plugins"):
        if callable(plugin := entry.load()):
            plugin()


def extension_modules() -> dict[str, str]:
    """Return the modules that the environment names, each with the variable that does."""
    listed = ((variable, os.environ.get(variable, "").split(",")) for variable in EXTENSIONS)
    return {name.strip(): variable for variable, names in listed for name in names if name.strip()}


@functools.cache
def _call_once(function: Any) -> None:
    function()


def _load_plugins() -> None:
    _load_entry_points()
    for name, variable in extension_modules().items():
        module = import_module(name, variable)
        if variable == "RLINF_EXT_MODULE" and hasattr(module, "register"):  # as RLinf does
            _call_once(module.register)
