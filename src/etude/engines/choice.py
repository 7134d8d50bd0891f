"""Builds the engine that `rollout.engine` names."""

from etude.core.devices import Runtime
from etude.engines.builtin import BuiltinEngine
from etude.engines.interface import Engine, SamplingConfig
from etude.engines.servers.dialect import Dialect
from etude.engines.servers.engine import ServerEngine
from etude.engines.servers.sglang import SGLang
from etude.engines.servers.vllm import VLLM
from etude.policies.language import LanguagePolicy

_DIALECTS: dict[str, type[Dialect]] = {"vllm": VLLM, "sglang": SGLang}


def build_engine(policy: LanguagePolicy, runtime: Runtime, config: SamplingConfig) -> Engine:
    """Nothing starts before its first turn."""
    if config.engine == "builtin":
        return BuiltinEngine(policy, runtime)
    return ServerEngine(_DIALECTS[config.engine], policy, runtime, config)
