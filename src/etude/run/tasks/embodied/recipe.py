"""The sections of an embodied recipe."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from etude.core.config import Config
from etude.data.recordings import RecordingsConfig
from etude.envs.embodied.factory import SceneConfig
from etude.envs.embodied.teleop import TeleopConfig
from etude.policies.embodied.config import ChunkConfig
from etude.rewards.embodied import SuccessRewardConfig
from etude.run.settings import Recipe, StagesConfig
from etude.run.tasks.protocol import StatesConfig


class ActingConfig(StagesConfig):
    batch_size: PositiveInt = 256
    """The most observations that the policy takes at once while it acts."""


class EpisodesConfig(StatesConfig):
    seed: int = Field(0, ge=0, lt=2**63)
    """Chooses the held-out initial states, which are the same for every run."""
    ablate: Literal["none", "instruction", "images"] = "none"
    """Shuffle the instructions or blank the images, to see whether the policy uses them."""


class CollectConfig(Config):
    free = "all"
    added_keys = ("expert_share",)

    episodes: PositiveInt = 50
    """How many `etude collect` records."""
    by: Literal["auto", "expert", "policy", "teleop"] = "auto"
    """Who acts. auto: your own teleop.name, else policy.model, else the expert."""
    expert_share: float = Field(0.0, ge=0, le=1)
    """The chance that the expert plays an episode in the policy's place."""
    keep: Literal["all", "successes"] = "all"
    """Which episodes are written."""
    sample: bool = True
    """Whether a policy samples its actions, or takes the likeliest."""
    closing_frame: bool = False
    """Add the observation after the last action, which a success classifier needs."""
    video: bool | Literal["auto"] = "auto"
    """Store MP4 instead of lossless PNG. auto does for images of 128 pixels a side or more."""


class LabelConfig(Config):
    free = "all"
    added_keys = ("share", "demonstrations", "demonstration_share")

    share: float = Field(0.3, ge=0, le=1)
    """The share of frames that a stage with `job: label` marks as positive."""
    demonstrations: list[NonNegativeInt | str] = []  # noqa: RUF012 - pydantic copies it
    """Episodes that experts made, such as [0-9]. They are ranked apart, with corrections."""
    demonstration_share: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = "auto"
    """The share of those frames that is positive. auto: all for RECAP, and 0.8 for STEAM."""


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
    label: LabelConfig = LabelConfig()
    eval: EpisodesConfig = EpisodesConfig()
