"""The sections of an embodied recipe."""

from typing import Literal

from pydantic import Field, PositiveInt

from etude.core.config import Config
from etude.data.recordings import RecordingsConfig
from etude.envs.embodied.factory import SceneConfig
from etude.envs.embodied.teleop import TeleopConfig
from etude.policies.embodied.config import ChunkConfig
from etude.rewards.embodied import SuccessRewardConfig
from etude.run.settings import EvalConfig, Recipe, StagesConfig


class ActingConfig(StagesConfig):
    batch_size: PositiveInt = 256
    """The most observations that the policy takes at once while it acts."""


class EpisodesConfig(EvalConfig):
    seed: int = Field(0, ge=0, lt=2**63)
    """Chooses the held-out initial states, which are the same for every run."""
    ablate: Literal["none", "instruction", "images"] = "none"
    """Shuffle the instructions or blank the images, to see whether the policy uses them."""


class CollectConfig(Config):
    free = "all"

    episodes: PositiveInt = 50
    """How many `etude collect` records."""
    by: Literal["auto", "expert", "policy", "teleop"] = "auto"
    """Who acts. auto: your own teleop.name, else policy.model, else the expert."""
    keep: Literal["all", "successes"] = "all"
    """Which episodes are written."""
    sample: bool = True
    """Whether a policy samples its actions, or takes the likeliest."""
    closing_frame: bool = False
    """Add the observation after the last action, which a success classifier needs."""
    video: bool | Literal["auto"] = "auto"
    """Store MP4 instead of lossless PNG. auto does for images of 128 pixels a side or more."""


class EmbodiedRecipe(Recipe):
    kind: Literal["embodied"] = "embodied"
    """Says that the policy emits chunks of actions, where the other keys don't."""
    env: SceneConfig = SceneConfig()
    data: RecordingsConfig = RecordingsConfig()
    policy: ChunkConfig = ChunkConfig()
    rollout: ActingConfig = ActingConfig()
    reward: SuccessRewardConfig = SuccessRewardConfig()
    teleop: TeleopConfig = TeleopConfig()
    collect: CollectConfig = CollectConfig()
    eval: EpisodesConfig = EpisodesConfig()
