"""Writes a policy in a format that other libraries open."""

from pathlib import Path

from etude.core import store
from etude.core.errors import InputError
from etude.policies.embodied import building
from etude.policies.embodied.families.base import Family
from etude.policies.embodied.policy import EmbodiedPolicy


def export(policy: EmbodiedPolicy, format: str, folder: Path, base: str | None = None) -> None:
    """Fill an empty folder. The critic and Flow-Noise's layer have no place in any format.

    Args:
        base: The model in the format of transformers that adapters go on top of, if there is one.
    """
    network = policy.network
    if not isinstance(network, Family):
        raise InputError(
            f"policy.name={policy.config.name} has no format but Etude's own; only published "
            "families can be exported. Its run's model/ folder is complete, and etude.load() "
            "opens it."
        )
    if format not in network.formats:
        raise InputError(
            f"There is no format '{format}' for policy.name={network.kind}, which is written in "
            f"its makers' layout. Choose {' or '.join(network.formats)}."
        )
    if format != "adapter":
        weights = building.plain_weights(store.weights(network), dict(policy.config))
        network.export(weights, policy.normalization, folder)
    elif policy.config.lora:
        network.export_adapter(policy.normalization, folder, base)
    else:
        raise InputError("This policy has no adapters, as policy.lora was 0. Choose the format hf.")
