"""LoRA (arXiv:2106.09685) through `peft`, for any part of any network."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from etude.core.errors import InputError, require, suggest

_BASE, _DOWN, _UP = ".base_layer.", ".lora_A.default.", ".lora_B.default."


def scale_of(rank: int, alpha: float | None) -> float:
    return alpha / rank if alpha and rank else 1.0


def add_adapters(module: nn.Module, rank: int, alpha: float | None, targets: Sequence[str]) -> None:
    """Freeze `module`, and adapt the layers whose names end in one of `targets`, or all."""
    peft = require("peft", "vla")
    # Attention of torch's own reads its layers' weights, and would pass an adapter by.
    unread = {id(m.out_proj) for m in module.modules() if isinstance(m, nn.MultiheadAttention)}
    layers = [
        name
        for name, layer in module.named_modules()
        if id(layer) not in unread
        and (isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1))
    ]
    if not layers:
        raise InputError(f"policy.lora={rank}: the backbone has no layer to adapt. Set it to 0.")
    chosen = [] if targets else layers
    for target in targets:
        if not (found := [name for name in layers if f".{name}".endswith(f".{target}")]):
            hint = suggest(target, {name.rpartition(".")[2] for name in layers})
            raise InputError(f"policy.lora_targets: no layer's name ends in '{target}'. {hint}")
        chosen += found
    # A pattern, because peft takes the names of a list as endings.
    pattern = "|".join(name.replace(".", r"\.") for name in chosen)
    config = peft.LoraConfig(r=rank, lora_alpha=alpha or rank, target_modules=pattern)
    peft.inject_adapter_in_model(config, module)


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
