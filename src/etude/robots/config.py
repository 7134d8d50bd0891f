"""The keys under `env.robot`."""

from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from etude.core.config import Config
from etude.core.errors import InputError

ROBOT = "robot"
Point = tuple[float, float, float]
Entries = dict[str, dict[str, Any] | None]


class Entry(Config):
    """A part in a recipe. Its driver adds keys of its own."""

    driver: str


class Limits(Config):
    low: list[float] | None = None
    high: list[float] | None = None
    speed: PositiveFloat = 1.5
    step: PositiveFloat = 0.25
    workspace: tuple[Point, Point] | None = None


class ArmEntry(Entry):
    gripper: dict[str, Any] | bool | None = True
    teleop: dict[str, Any] | None = None
    limits: Limits = Limits()
    home: list[float] | None = None
    urdf: str | None = None
    tip: str | None = None
    tool: Point = (0.0, 0.0, 0.0)


class CameraEntry(Entry):
    size: tuple[PositiveInt, PositiveInt] = (224, 224)


class TaskConfig(Config):
    free = ("reset", "via")

    instruction: str = ""
    """What the policy is told."""
    goal: dict[str, list[float] | None] = {}  # noqa: RUF012 - pydantic copies it
    """For each arm, the tip's x, y, z and perhaps roll, pitch, yaw. Without it, a key decides."""
    tolerance: PositiveFloat = 0.02
    """How near that counts as a success, in metres."""
    turn_tolerance: PositiveFloat = 0.2
    """The same in radians."""
    linger: NonNegativeInt = 0
    """Steps for which an episode goes on after that, to show a classifier more successes."""
    reset: Literal["scripted", "manual", "both"] = "scripted"
    """Go home, wait for the operator, or do one and then the other."""
    via: dict[str, list[list[float]]] = {}  # noqa: RUF012
    """For each arm, joint positions to pass on the way home."""
    spread: NonNegativeFloat = 0.0
    """How far from home each joint may start, in radians."""


class RobotConfig(Config):
    free = ("arms", "cameras", "operator", "watchdog", "dry_run", "url", "fleet")

    arms: Entries = {}  # noqa: RUF012 - pydantic copies it
    """By name, each with a `driver` and its keys, and perhaps gripper, teleop, limits and home."""
    cameras: Entries = {}  # noqa: RUF012
    """By name, each with a `driver` and its keys, and the `size` that a policy sees."""
    rate: float = Field(30.0, ge=1, le=1000)
    """Actions a second."""
    control: Literal["joints", "joint_steps", "tip_steps", "pose_steps"] = "joints"
    """An action gives the joints' positions, or changes them, the tip's place, or its pose."""
    joint_speed: PositiveFloat = 1.0
    """Radians a second of the largest joint step, and of the way home."""
    tip_speed: PositiveFloat = 0.15
    """Metres a second of the largest step of the tip, also by a teleoperator."""
    turn_speed: PositiveFloat = 0.7
    """The same in radians."""
    state: list[Literal["joints", "velocities", "tip", "pose"]] = ["joints"]  # noqa: RUF012
    """What the state holds, in this order."""
    units: list[str] = ["auto"]  # noqa: RUF012
    """Those of the policy's joints. auto: what the model or the data say. si: radians, metres."""
    task: TaskConfig = TaskConfig()
    operator: Literal["person", "scripted"] = "person"
    """Who approves and takes over. scripted is only for the MuJoCo arm."""
    watchdog: float = Field(0.5, gt=0, le=60)
    """Seconds within which the arms hold, once the policy, a camera or the network stalls."""
    dry_run: bool = False
    """Read the sensors, and print the commands instead of sending them."""
    url: str | None = None
    """The HOST:PORT of `etude robot serve`, whose own keys then describe the robot."""
    fleet: list[dict[str, Any]] = []  # noqa: RUF012
    """Several robots for one learner, each as the keys in which it differs."""

    @model_validator(mode="after")
    def _leaves_time_to_act(self) -> Self:
        if self.watchdog * self.rate < 3:
            raise ValueError(
                f"env.robot.watchdog={self.watchdog:g} is under three periods at env.robot.rate="
                f"{self.rate:g}, so no action would be in time. Raise either."
            )
        return self

    @property
    def patience(self) -> float:
        """How old a frame or an action may be. The rest is for noticing that, and holding."""
        return 0.9 * self.watchdog - 1 / self.rate

    def members(self) -> list[dict[str, Any]]:
        """Return the keys of each robot."""
        shared: dict[str, Any] = self.model_dump(mode="json") | {"fleet": []}
        return [_merged(shared, own) for own in self.fleet or [{}]]


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)) or "driver" in changes:
        return changes
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        base = base | {name: _merged(base.get(name) or {}, {rest: value} if rest else value)}
    return base


def reaches_outside(name: str, value: Any) -> bool:
    """Say whether a key names a driver that is not simulated, a file or another machine."""
    if isinstance(value, dict):
        return any(reaches_outside(*item) for item in value.items())
    if name == "fleet":
        return reaches_outside("", dict(enumerate(value)))
    return value != "mujoco" if name == "driver" else name in ("url", "urdf") and bool(value)


def sized(key: str, values: Any, *sizes: int) -> Any:
    if values is not None and len(values) not in sizes:
        wanted = " or ".join(map(str, dict.fromkeys(sizes)))
        raise InputError(f"{key} has {len(values)} numbers. Give {wanted}.")
    return values
