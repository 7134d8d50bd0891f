"""The `backend` section of a recipe."""

from typing import Literal

from pydantic import Field

from etude.core.config import Config
from etude.core.devices import Precision


class BackendConfig(Config):
    free = "all"

    name: Literal["auto", "single", "ddp", "fsdp", "megatron"] = "auto"
    """auto is single for one actor rank, and ddp for more. fsdp and megatron shard the models."""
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
    tensor_parallel: int = Field(1, ge=1)
    """With megatron: over how many ranks each layer is split."""
    pipeline_parallel: int = Field(1, ge=1)
    """With megatron: into how many stages the layers are cut."""
    expert_parallel: int = Field(1, ge=1)
    """With megatron: over how many copies of the model its experts are shared out."""
    bridge: bool = True
    """With megatron: let Megatron-Bridge build the model, if it is installed."""

    @property
    def sharded(self) -> bool:
        """Whether a rank has no whole policy, so that another must act."""
        return self.name in ("fsdp", "megatron")

    @property
    def ranks_per_copy(self) -> int:
        """How many ranks hold a model between them, and so learn from the same rows."""
        return self.tensor_parallel * self.pipeline_parallel

    def copy_of(self, rank: int, ranks: int) -> int:
        """Return which copy of the model a rank belongs to, in Megatron's order of ranks."""
        return rank // self.tensor_parallel % (ranks // self.ranks_per_copy)

    def place_of(self, rank: int, ranks: int) -> tuple[int, int]:
        """Return a rank's stage in its copy, and its part of that stage's layers."""
        return rank * self.pipeline_parallel // ranks, rank % self.tensor_parallel
