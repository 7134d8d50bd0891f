"""The `backend` section of a recipe."""

from typing import Literal

from pydantic import Field

from etude.core.config import Config
from etude.core.devices import Precision


class BackendConfig(Config):
    free = "all"

    name: Literal["auto", "single", "ddp", "fsdp"] = "auto"
    """auto is single for one actor rank, and ddp for more. fsdp shards the models over them."""
    precision: Precision = "fp32"
    """fp32, or bf16 for mixed precision. Weights and the optimiser stay in fp32."""
    micro_batch_size: int | None = Field(None, ge=1)
    """Samples per forward pass; null takes a whole minibatch. The gradient is the same."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """Tokens per forward pass, in micro-batches of about equal length; null sets no limit."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass: less memory, about a third more time."""
    cpu_offload: bool = False
    """Keep the optimiser in host memory, and with fsdp the weights and gradients too."""
