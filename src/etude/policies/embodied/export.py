"""Writes a policy in a format that other libraries open."""

import copy
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from etude.core import store
from etude.core.errors import InputError, require
from etude.policies.embodied import building
from etude.policies.embodied.families.base import Family
from etude.policies.embodied.pi0 import PiNetwork
from etude.policies.embodied.pi0_statistics import write_statistics
from etude.policies.embodied.policy import EmbodiedPolicy

FORMATS = ("hf", "adapter")
_PROJECTIONS = ["embed_action_time", "action_out_proj"]  # outside of what LoRA adapts


def export(policy: EmbodiedPolicy, format: str, folder: Path, base: str | None = None) -> None:
    """Fill an empty folder. The critic and Flow-Noise's layer have no place in either format.

    Args:
        base: The model in the format of transformers that adapters go on top of, if there is one.
    """
    network = policy.network
    if isinstance(network, Family):
        if format != network.format:
            raise InputError(
                f"policy.name={network.kind} is written in its makers' layout. Choose the format "
                f"{network.format}."
            )
        weights = building.plain_weights(store.weights(network), dict(policy.config))
        return network.export(weights, policy.normalization, folder)
    if format not in FORMATS:
        raise InputError(
            f"There is no format '{format}'. Choose hf, for a whole model of transformers, or "
            "adapter, for the LoRA weights in the format of peft."
        )
    if not isinstance(network, PiNetwork):
        raise InputError(
            f"policy.name={policy.config.name} has no format but Etude's own; only published "
            "families can be exported. Its run's model/ folder is complete, and etude.load() "
            "opens it."
        )
    if format == "hf":
        _whole(policy, network, folder)
    else:
        _adapter(policy, network, folder, base)
    network.inputs.save(folder, write_statistics(policy.normalization, quantiles=network.quantiles))


def _whole(policy: EmbodiedPolicy, network: PiNetwork, folder: Path) -> None:
    config = copy.deepcopy(network.model.config)
    config.num_inference_steps = policy.config.flow_steps
    config.architectures = [type(network.model).__name__]
    config.save_pretrained(folder)
    tensors = building.plain_weights(store.weights(network.model), dict(policy.config))
    _save(tensors, folder / "model.safetensors")


def _adapter(policy: EmbodiedPolicy, network: PiNetwork, folder: Path, base: str | None) -> None:
    config = policy.config
    if not config.lora:
        raise InputError("This policy has no adapters, as policy.lora was 0. Choose the format hf.")
    tensors = {
        name.replace(".default.", "."): tensor
        for name, tensor in store.weights(network.model).items()
        if ".lora_" in name or name.partition(".")[0] in _PROJECTIONS
    }
    layers = sorted({name.partition(".lora_")[0] for name in tensors if ".lora_" in name})
    require("peft", "vla").LoraConfig(
        r=config.lora,
        lora_alpha=config.lora_alpha or config.lora,
        target_modules=layers,
        modules_to_save=_PROJECTIONS,
        base_model_name_or_path=base,
        inference_mode=True,
    ).save_pretrained(str(folder))
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    _save(named, folder / "adapter_model.safetensors")


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: x.cpu().contiguous() for name, x in tensors.items()}, path, {"format": "pt"})
