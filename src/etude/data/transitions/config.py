"""The `data` section of a recipe that learns from recorded transitions."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from etude.core.config import Config


class TransitionsConfig(Config):
    path: str | None = None
    """A LeRobot folder, a Minari folder or id, or an HDF5 file as D4RL or robomimic write it."""
    episodes: list[NonNegativeInt | str] = []  # noqa: RUF012 - pydantic copies it
    """Those to use, such as [0-9, 15]; none uses all."""
    keep: Literal["all", "successes"] = "all"
    """Which of those episodes are used."""
    limit: PositiveInt | None = None
    """Use only the first so many of the episodes that are left."""
    reward_key: str | None = None
    """Where the rewards are, if not in the format's usual place."""
    success_key: str | None = None
    """What is above 0 at a success, if it is not in the format's usual place."""
    reward_scale: float = 1.0
    """Each recorded reward is multiplied by this."""
    reward_shift: float = 0.0
    """And then this is added."""
    time_limit: PositiveInt | None = None
    """The steps after which episodes were cut, for data that does not mark time limits."""
    cameras: dict[str, str | None] = {}  # noqa: RUF012
    """New names of a LeRobot data set's cameras, as {old: new}; null drops one."""
    image_size: tuple[PositiveInt, PositiveInt] | None = None
    """The height and width to which a LeRobot data set's images are scaled as they are read."""
