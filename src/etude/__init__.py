"""Post-train robot policies and language models with reinforcement learning.

docs/api.md describes these names. They are imported on first use, so `import etude` is quick.
"""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from etude.core.errors import EtudeError, InputError, NonFiniteError

if TYPE_CHECKING:
    from etude.agents.episode import Episode as Episode
    from etude.agents.episode import OutOfBudget as OutOfBudget
    from etude.agents.tools.base import ToolError as ToolError
    from etude.agents.tools.base import delegating as delegating
    from etude.algorithms.advantages import gae as gae
    from etude.algorithms.advantages import group_relative as group_relative
    from etude.algorithms.advantages import with_values as with_values
    from etude.algorithms.chunked import ChunkGRPO as ChunkGRPO
    from etude.algorithms.chunked import ChunkPPO as ChunkPPO
    from etude.algorithms.grpo import GRPO as GRPO
    from etude.algorithms.imitation import SFT as SFT
    from etude.algorithms.off_policy import OffPolicy as OffPolicy
    from etude.algorithms.off_policy import ReplayConfig as ReplayConfig
    from etude.algorithms.ppo import PPO as PPO
    from etude.algorithms.sac import SAC as SAC
    from etude.algorithms.tokens import TokenAlgorithm as TokenAlgorithm
    from etude.core.interfaces import Algorithm as Algorithm
    from etude.core.interfaces import EagerAlgorithm as EagerAlgorithm
    from etude.core.interfaces import GroupConfig as GroupConfig
    from etude.core.interfaces import Model as Model
    from etude.core.interfaces import RolloutConfig as RolloutConfig
    from etude.core.interfaces import Update as Update
    from etude.core.rng import Rng as Rng
    from etude.envs.embodied.single import make_env as make_env
    from etude.launch import collect as collect
    from etude.launch import train as train
    from etude.policies.control import NetworkConfig as NetworkConfig
    from etude.policies.language import LanguagePolicy as LanguagePolicy
    from etude.run.checks.run import check as check
    from etude.run.load import compare as compare
    from etude.run.load import evaluate as evaluate
    from etude.run.load import export as export
    from etude.run.load import load as load
    from etude.run.summary import Result as Result

__version__ = "0.1.0"

_HOMES = {
    "train": "launch",
    "collect": "launch",
    "compare": "run.load",
    "export": "run.load",
    "Episode": "agents.episode",
    "OutOfBudget": "agents.episode",
    "ToolError": "agents.tools.base",
    "delegating": "agents.tools.base",
    "ChunkPPO": "algorithms.chunked",
    "ChunkGRPO": "algorithms.chunked",
    "SFT": "algorithms.imitation",
    "make_env": "envs.embodied.single",
    "Result": "run.summary",
    "load": "run.load",
    "evaluate": "run.load",
    "check": "run.checks.run",
    "Algorithm": "core.interfaces",
    "Model": "core.interfaces",
    "Update": "core.interfaces",
    "RolloutConfig": "core.interfaces",
    "GroupConfig": "core.interfaces",
    "EagerAlgorithm": "core.interfaces",
    "OffPolicy": "algorithms.off_policy",
    "ReplayConfig": "algorithms.off_policy",
    "SAC": "algorithms.sac",
    "PPO": "algorithms.ppo",
    "GRPO": "algorithms.grpo",
    "TokenAlgorithm": "algorithms.tokens",
    "gae": "algorithms.advantages",
    "group_relative": "algorithms.advantages",
    "with_values": "algorithms.advantages",
    "Rng": "core.rng",
    "NetworkConfig": "policies.control",
    "LanguagePolicy": "policies.language",
}


def _register(kind: str, name: str, part: Any = None) -> Any:
    from etude.core.registry import register

    return register(kind, name, part)


register_env = functools.partial(_register, "env")
register_model = functools.partial(_register, "model")
register_algorithm = functools.partial(_register, "algorithm")
register_advantage = functools.partial(_register, "advantage")
register_loss = functools.partial(_register, "loss")
register_reward = functools.partial(_register, "reward")
register_agent = functools.partial(_register, "agent")

__all__ = ["EtudeError", "InputError", "NonFiniteError"]
__all__ += [*_HOMES, *(name for name in dir() if name.startswith("register_"))]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'etude' has no attribute {name!r}")
    return getattr(importlib.import_module(f"etude.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
