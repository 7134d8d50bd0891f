"""`env.id=robot`: one or several robots, and the first of them as a slot."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from pydantic import model_validator

from etude.core.config import validate
from etude.core.embodiment import Embodiment, Observation, as_batch, renamed
from etude.core.errors import InputError
from etude.envs.embodied.factory import SceneConfig
from etude.envs.embodied.scenes import Report, World
from etude.envs.factory import EnvFacts
from etude.robots.client import Address, Hosted, Lost, Robot
from etude.robots.config import ROBOT, RobotConfig
from etude.robots.layout import Layout
from etude.robots.takeover import Role
from etude.robots.units import Units

_USUAL_S = 30


class RobotEnvConfig(SceneConfig):
    robot: RobotConfig = RobotConfig()

    @model_validator(mode="after")
    def _fits_a_robot(self) -> "RobotEnvConfig":
        for name in ("kwargs", "workers", "python", "url", "states", "offload"):
            if getattr(self, name) != SceneConfig.model_fields[name].default:
                raise ValueError(f"env.{name} is for simulators. A robot's keys are in env.robot.")
        object.__setattr__(self, "num_envs", len(self.robot.fleet) or 1)
        return self

    @property
    def limit(self) -> int:
        return self.max_episode_steps or round(_USUAL_S * self.robot.rate)


class Stations:
    """Starts each robot's process on this machine when it is first needed, unless it has a url.

    Args:
        at: The address by which callers know this machine.
    """

    def __init__(self, config: RobotConfig, at: str = "127.0.0.1", terminal: bool = True) -> None:
        self.members = [_member(keys, config) for keys in config.members()]
        self._at, self._hosted = at, dict[int, Hosted]()
        self._terminal = terminal and sum(not each.url for each in self.members) == 1

    def address(self, robot: int) -> Address:
        if url := (member := self.members[robot]).url:
            return Address.parse(url, "env.robot.url")
        if robot in self._hosted and self._hosted[robot].process.poll() is not None:
            self._hosted.pop(robot).close()
        if robot not in self._hosted:
            name = f"Robot {robot}" if len(self.members) > 1 else "Robot"
            keys = member.model_dump(mode="json")
            self._hosted[robot] = Hosted(keys, name, self._at, self._terminal)
        return self._hosted[robot].address

    def describe(self) -> dict[str, Any]:
        """Return what the first robot that is known or answers says. It touches no hardware."""
        known = [Layout(member).describe() for member in self.members if not member.url]
        for robot in range(0 if known else len(self.members)):
            try:
                with contextlib.closing(Robot(self.address(robot), "")) as asked:
                    return asked.facts
            except Lost:
                if robot == len(self.members) - 1:
                    raise
        return known[0]

    def close(self) -> None:
        while self._hosted:
            self._hosted.popitem()[1].close()


def _member(keys: dict[str, Any], shared: RobotConfig) -> RobotConfig:
    try:
        member = validate(RobotConfig, keys)
    except InputError as error:
        raise InputError(f"In env.robot.fleet: {error}") from None
    if member.url and shared.dry_run:
        raise InputError(
            "A robot at a url takes no keys from here, so it would move despite env.robot.dry_run. "
            "Give that key to its `etude robot serve` instead."
        )
    return member


class Fleet:
    """Stands in for the factories of environments.

    Attributes:
        world: What a policy sees.
        sight: The same with the cameras that `env.cameras` drops, which a reward may still use.
    """

    maker = benchmark = None
    id, engine, is_vector = ROBOT, "auto", False

    def __init__(self, config: RobotEnvConfig, stations: Any, units: list[str]) -> None:
        self.config, self.stations, self.num_envs = config, stations, config.num_envs
        self.described = stations.describe()
        body = Embodiment(**self.described["embodiment"])
        body = Units(body, self.described["ranges"], units).embodiment
        kept = {old: new for old, new in config.cameras.items() if new}
        self.world, self.sight = _world(body, config.cameras), _world(body, kept)
        self.observation_space = observation_space(self.world.embodiment)
        self.action_space = spaces.Box(*np.array([body.action_low, body.action_high], np.float32))
        self.connect = functools.partial(
            _connected, self.described, run=secrets.token_hex(), units=units, cameras=kept
        )
        """Takes an address. It can be sent to another process."""

    def facts(self) -> EnvFacts:
        return EnvFacts(*(getattr(self, name) for name in EnvFacts.__dataclass_fields__))

    def first(self, heed: Callable[[], Any] = bool) -> Robot:
        """Return the first robot that answers."""
        for robot in range(self.num_envs - 1):
            with contextlib.suppress(Lost):
                return self.connect(self.stations.address(robot), heed=heed)
        return self.connect(self.stations.address(self.num_envs - 1), heed=heed)

    def require_motion(self) -> None:
        if self.described["dry_run"]:
            raise InputError(
                "In a dry run nothing moves, so there is nothing to record or to learn. Try the "
                "robot with `etude eval` or `etude check`, or set env.robot.dry_run=false."
            )


def _world(body: Embodiment, names: Mapping[str, str | None]) -> World:
    seen = replace(body, cameras=renamed(body.cameras, names, "env.cameras"))
    return World(ROBOT, seen, [ROBOT], has_expert=False, benchmark=None)


def _connected(expected: dict[str, Any], address: Address, **options: Any) -> Robot:
    robot = Robot(address, **options)
    ours, theirs = (f["embodiment"] | {"dry_run": f["dry_run"]} for f in (expected, robot.facts))
    for key in (k for k in ours if k not in ("action_low", "action_high") and ours[k] != theirs[k]):
        robot.close()
        raise InputError(
            f"The robot at {address.host}:{address.port} has {key} {theirs[key]}, and this run "
            f"has {ours[key]}. Give all its robots the same."
        )
    return robot


def observation_space(body: Embodiment) -> spaces.Space:
    """Return it for a control policy, as for a LeRobot data set."""
    state = spaces.Box(-np.inf, np.inf, (body.state_size,), np.float32)
    cameras: Any = {n: spaces.Box(0, 255, (*size, 3), np.uint8) for n, size in body.cameras.items()}
    parts = {"images": spaces.Dict(cameras)} | ({"state": state} if body.state_size else {})
    return spaces.Dict(parts) if cameras else state  # type: ignore[arg-type]


def for_control(obs: Observation, body: Embodiment) -> Any:
    parts = {"images": {name: obs["images"][name] for name in body.cameras}}
    if not body.cameras:
        return obs["state"]
    return parts | ({"state": obs["state"]} if body.state_size else {})


class RobotSlot:
    """It takes one action at a time, or a chunk of none, which leaves the step to the operator."""

    def __init__(self, fleet: Fleet, role: Role, heed: Callable[[], Any]) -> None:
        fleet.require_motion()
        self._fleet, self._role, self._cameras = fleet, role, fleet.world.embodiment.cameras
        self._heed = heed
        self._robot: Robot | None = None

    def begin(self, method: str, rows: np.ndarray, *columns: np.ndarray) -> Callable[[], Any]:
        return functools.partial(getattr(self, method), *columns)

    def start(self, seeds: np.ndarray, tasks: np.ndarray) -> Report:
        self._robot = self._robot or self._fleet.first(self._heed)
        obs = self._robot.reset(int(seeds[0]), self._fleet.config.limit, self._role)
        return {"obs": as_batch(obs, self._cameras)}

    def run(self, chunks: np.ndarray) -> Report:
        assert self._robot is not None
        step = self._robot.step(chunks[0, 0] if chunks.shape[1] else None)
        flags = ("terminated", "truncated", "intervened", "late", "spoilt")
        return {name: np.array([getattr(step, name)]) for name in flags} | {
            "obs": as_batch(step.obs, self._cameras),
            "executed": step.executed[None, None],
            "rewards": np.array([[step.reward]], np.float32),
            "success": np.array([step.success], np.float32),
            "mask": np.ones((1, 1), bool),
            "lost": np.array([bool(step.cut)]),
        }

    def close(self) -> None:
        if self._robot:
            self._robot.close()
