"""LoRA (arXiv:2106.09685) through `peft`, for any part of any network."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from etude.core.errors import InputError, require, suggest
from etude.policies import checkpoints

_BASE, _DOWN, _UP = ".base_layer.", ".lora_A.default.", ".lora_B.default."


def scale_of(rank: int, alpha: float | None) -> float:
    return alpha / rank if alpha and rank else 1.0


def _is_linear(layer: nn.Module) -> bool:
    transposed = type(layer).__name__ == "Conv1D"  # GPT-2's
    plain = isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
    return plain or transposed


def add_adapters(
    module: nn.Module,
    rank: int,
    alpha: float | None,
    targets: Sequence[str],
    within: Sequence[nn.Module] = (),
) -> None:
    """Freeze `module`, and adapt the layers whose names end in one of `targets`, or all.

    Args:
        within: The parts to look in, if not the whole.
    """
    peft = require("peft", "llm")
    # Attention of torch's own reads its layers' weights, and would pass an adapter by.
    unread = {id(m.out_proj) for m in module.modules() if isinstance(m, nn.MultiheadAttention)}
    allowed = {id(layer) for part in within or [module] for layer in part.modules()} - unread
    layers = [name for name, m in module.named_modules() if id(m) in allowed and _is_linear(m)]
    if not layers:
        raise InputError(f"policy.lora={rank}: the backbone has no layer to adapt. Set it to 0.")
    chosen = [] if targets else layers
    for target in targets:
        if not (found := [name for name in layers if f".{name}".endswith(f".{target}")]):
            hint = suggest(target, {name.rpartition(".")[2] for name in layers})
            raise InputError(f"policy.lora_targets: no layer's name ends in '{target}'. {hint}")
        chosen += found
    # A pattern, because peft takes the names of a list as endings. It gets the module inside
    # another, because it would widen the pattern for an architecture that it knows.
    pattern = "|".join(f"0.{name}".replace(".", r"\.") for name in chosen)
    config = peft.LoraConfig(r=rank, lora_alpha=alpha or rank, target_modules=pattern)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft then sets it rightly
        peft.inject_adapter_in_model(config, nn.Sequential(module))


def adapted_layers(module: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in module.named_modules() if hasattr(layer, "lora_A")}


def switch_off(module: nn.Module) -> None:
    for layer in adapted_layers(module).values():
        layer.enable_adapters(False)


def fold_in(module: nn.Module) -> None:
    for name, layer in adapted_layers(module).items():
        layer.merge()
        module.set_submodule(name, layer.base_layer)
    module.requires_grad_(True)


@torch.no_grad()
def plain_weights(module: nn.Module, adapted: bool) -> dict[str, Tensor]:
    """Return the state of the same module without adapters, which are added in or left out."""
    plain = {n.replace(_BASE, "."): x for n, x in module.state_dict().items() if ".lora_" not in n}
    for name, layer in adapted_layers(module).items() if adapted else ():
        plain[f"{name}.weight"] = (layer.weight + layer.get_delta_weight("default")).cpu()
    return plain


def save_adapter(model: Any, folder: Path) -> None:
    """Write the adapter of a `transformers` model in the format of peft."""
    layers = adapted_layers(model)
    endings = {name.rpartition(".")[2] for name in layers}
    parts = (*model.named_modules(), *model.named_parameters())
    named = {name for name, _ in parts if name.rpartition(".")[2] in endings}
    first = next(iter(layers.values()))
    require("peft", "llm").LoraConfig(
        r=first.r["default"],
        lora_alpha=first.lora_alpha["default"],
        target_modules=sorted(endings if named == layers.keys() else layers),
        fan_in_fan_out=first.fan_in_fan_out,
        base_model_name_or_path=model.name_or_path or None,
        task_type="CAUSAL_LM",
        inference_mode=True,
    ).save_pretrained(str(folder))
    tensors = {
        f"base_model.model.{name.replace('.default.', '.')}": tensor.cpu().contiguous()
        for name, tensor in model.state_dict().items()
        if ".lora_" in name
    }
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


@torch.no_grad()
def load_adapter(module: nn.Module, folder: Path) -> None:
    """Have the adapters of `module` compute what those do that peft saved for it."""
    where = f"policy.lora_from={folder}"
    stated = checkpoints.read_json(folder / "adapter_config.json")
    if not {"r", "lora_alpha"} <= stated.keys() or stated.get("alpha_pattern"):
        raise InputError(f"{where} has no adapter_config.json of a plain LoRA. Give peft's folder.")
    layer = next(iter(adapted_layers(module).values()))
    if (rank := stated["r"]) != layer.r["default"]:
        raise InputError(f"{where} has the rank {rank}. Set policy.lora to that.")
    scale = stated["lora_alpha"] / (rank**0.5 if stated.get("use_rslora") else rank)
    file = min(folder.glob("adapter_model.bin"), default=folder / "adapter_model.safetensors")
    mine = dict(module.named_parameters())
    for saved, tensor in checkpoints.read_tensors(file).items():
        name = saved.removeprefix("base_model.model.")
        name = name.replace(".lora_A.", _DOWN).replace(".lora_B.", _UP)
        if name not in mine or mine[name].shape != tensor.shape:
            raise InputError(
                f"{where} does not fit: its '{saved}' has no place here. Give adapters of this "
                "model, and leave policy.lora_targets empty."
            )
        mine[name].copy_(tensor.float() * (scale / layer.scaling["default"] if _UP in name else 1))


def merged(tensors: Mapping[str, Tensor], scale: float) -> dict[str, Tensor]:
    """Return the weights of the same function without adapters, under their plain names."""
    plain = {}
    for name, tensor in tensors.items():
        if name.endswith(f"{_BASE}weight"):
            down, up = (tensors[name.replace(_BASE, part)] for part in (_DOWN, _UP))
            tensor = tensor + scale * (up.flatten(1) @ down.flatten(1)).view_as(tensor)
        if _DOWN not in name and _UP not in name:
            plain[name.replace(_BASE, ".")] = tensor
    return plain
