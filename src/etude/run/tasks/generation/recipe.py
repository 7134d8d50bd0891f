"""The sections of a recipe for images or videos."""

from pydantic import Field, PositiveInt

from etude.data.captions import CaptionsConfig
from etude.policies.diffusion.config import PipelineConfig, SamplerConfig
from etude.rewards.pictures import PictureRewardConfig
from etude.run.settings import EvalConfig, Recipe


class SamplesConfig(EvalConfig):
    temperature: float = Field(0.0, ge=0)
    """0 draws as the pipeline does. Above 0, the steps explore as those of Flow-GRPO."""
    samples: PositiveInt = 4
    """Samples of each held-out prompt."""
    flow_steps: int | None = Field(None, ge=2)
    """Denoising steps, also for predict; null is rollout.flow_steps."""
    guidance: float | None = Field(None, ge=1)
    """The scale of guidance, also for predict; null is rollout.guidance."""
    loss: bool = False
    """Measure the loss on the held-out rows' own pictures, as fine-tuning does."""


class GenerationRecipe(Recipe):
    policy: PipelineConfig = PipelineConfig()
    data: CaptionsConfig = CaptionsConfig()
    reward: PictureRewardConfig = PictureRewardConfig()
    rollout: SamplerConfig = SamplerConfig()
    eval: SamplesConfig = SamplesConfig()
