"""Builds an embodied policy from its keys, and moves its weights to and from files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from etude.core import store
from etude.core.embodiment import Embodiment, Normalization
from etude.core.errors import InputError
from etude.policies import lora
from etude.policies.embodied.config import ChunkConfig
from etude.policies.embodied.network import Network, Origin
from etude.policies.embodied.policy import EmbodiedPolicy
from etude.policies.embodied.tokens import ParallelTokens
from etude.policies.trainable import freeze

WEIGHTS = "model.safetensors"
_OF_RL = ("critic.", "returns.", "network.head.noise.")  # an earlier stage may not have had them


def build(
    part: type[Network],
    config: ChunkConfig,
    embodiment: Embodiment,
    normalization: Normalization,
    origin: Origin,
    start: Mapping[str, Tensor] | None = None,
    kind: type[EmbodiedPolicy] = EmbodiedPolicy,
) -> EmbodiedPolicy:
    """Return a policy, with its adapters and frozen parts.

    Args:
        start: The weights, without adapters, of a policy that it starts from.
    """
    require_coherent(config, embodiment)
    network = part(embodiment, config, origin)
    if config.top_k:
        if not isinstance(network.head, ParallelTokens):
            raise InputError("policy.top_k is for a head of tokens, and this is none. Unset it.")
        network.head.top_k = config.top_k
    policy = kind(network, embodiment, normalization, config)
    if start is not None:
        mine = store.weights(policy)
        wanted = {
            name: tensor
            for name, tensor in mine.items()
            if not name.startswith(_OF_RL) or (name in start and start[name].shape == tensor.shape)
        }
        for name in start.keys() - mine.keys():
            if name.startswith("network.") and not name.startswith(_OF_RL):
                raise InputError(
                    f"policy.model={config.model} does not fit: its '{name}' has no place here. "
                    "Use the policy and the settings that it was trained with."
                )
        store.copy_weights(wanted, start, f"policy.model={config.model}")
    if config.lora:
        lora.add_adapters(network.adaptable(), config.lora, config.lora_alpha, config.lora_targets)
    if config.lora_from and (origin.weights or start is not None):
        lora.load_adapter(network.adaptable(), Path(config.lora_from).expanduser())
    freeze(network, config.freeze, backbone=network.backbone)
    return policy


def require_coherent(config: ChunkConfig, embodiment: Embodiment) -> None:
    if config.lora_from and not config.lora:
        raise InputError("policy.lora_from names adapters. Set policy.lora to their rank.")
    if config.relative_actions > (most := min(embodiment.state_size, embodiment.action_size)):
        raise InputError(
            f"policy.relative_actions={config.relative_actions}, and the state and an action have "
            f"only {most} dimensions in common. Lower it."
        )


def plain_weights(tensors: Mapping[str, Tensor], keys: Mapping[str, Any]) -> dict[str, Tensor]:
    """Merge the adapters of a policy whose `policy` section was `keys`."""
    return lora.merged(tensors, lora.scale_of(keys["lora"], keys["lora_alpha"]))


def save(policy: EmbodiedPolicy, folder: Path) -> None:
    policy.network.save_assets(folder)
    tensors = {name: x.cpu().contiguous() for name, x in store.weights(policy).items()}
    save_file(tensors, folder / WEIGHTS)


def read(folder: Path) -> dict[str, Tensor]:
    return load_file(folder / WEIGHTS)
