"""Which parts of a network are trained: the keys of adapters, and freezing by name."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveFloat
from torch import nn

from etude.core.config import Config
from etude.core.errors import InputError, suggest


class LoraConfig(Config):
    """As the first base of a class, its keys come after those of the other bases."""

    needs: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("lora_alpha", "lora"),
        ("lora_targets", "lora"),
    )

    lora: NonNegativeInt = 0
    """The rank of LoRA adapters, which are trained in place of the pretrained weights."""
    lora_alpha: PositiveFloat | None = None
    """The adapters are scaled by this over the rank; null makes that 1."""
    lora_targets: list[str] = []  # noqa: RUF012 - pydantic copies it
    """How adapted layers' names end. [] is all; for text or images, the blocks' linear layers."""


def freeze(network: nn.Module, names: list[str], **aliases: nn.Module) -> None:
    parts: dict[str, Any] = dict(network.named_modules()) | dict(network.named_parameters())
    parts |= aliases
    for name in names:
        if name not in parts:
            raise InputError(f"policy.freeze: the network has no '{name}'. {suggest(name, parts)}")
        parts[name].requires_grad_(False)
