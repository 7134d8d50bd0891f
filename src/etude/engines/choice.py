"""Builds the engine that `rollout.engine` names."""

from etude.core.devices import Runtime
from etude.engines.builtin import BuiltinEngine
from etude.engines.interface import Engine, SamplingConfig
from etude.policies.language import LanguagePolicy


def build_engine(policy: LanguagePolicy, runtime: Runtime, config: SamplingConfig) -> Engine:
    """Nothing starts before its first turn."""
    return BuiltinEngine(policy, runtime)
