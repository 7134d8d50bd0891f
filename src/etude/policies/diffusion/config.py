"""The `policy` and `rollout` sections of a recipe for images or videos."""

from pydantic import Field, PositiveInt

from etude.core.config import Config
from etude.policies.trainable import LoraConfig


class _Start(Config):
    name: str = "diffusion"
    """diffusion, or a subclass of DiffusionPolicy by its registered name or module:Class."""
    model: str | None = None
    """A pipeline of SD3 or Wan: a hub name, a folder or a run. tiny-sd3 is an untrained one."""
    freeze: list[str] = []  # noqa: RUF012 - pydantic copies it
    """Parts that are not trained, by name, such as [transformer_2]."""


class PipelineConfig(LoraConfig, _Start):
    """The `policy` section."""


class SamplerConfig(Config):
    free = ("batch_size",)

    flow_steps: int = Field(10, ge=2)
    """Denoising steps, on the time grid of the pipeline's scheduler."""
    guidance: float = Field(1.0, ge=1)
    """The scale of classifier-free guidance; 1 has none, and takes half the passes."""
    guidance_2: float | None = Field(None, ge=1)
    """The same for Wan2.2's second transformer, if it is to differ."""
    negative_prompt: str = ""
    """What guidance steers away from."""
    noise_level: float = Field(0.7, gt=0)
    """How much the steps of Flow-GRPO explore."""
    height: PositiveInt | None = None
    """In pixels; null is the pipeline's own."""
    width: PositiveInt | None = None
    """In pixels; null is the pipeline's own."""
    frames: PositiveInt | None = None
    """Of a video; null is the pipeline's own."""
    text_length: PositiveInt | None = None
    """Tokens of T5 that a prompt is padded or cut to; null is the pipeline's own."""
    batch_size: PositiveInt = 8
    """Samples that are denoised at once."""
