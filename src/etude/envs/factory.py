"""Turns the `env` section of a recipe, or a Python object, into vector environments."""

import contextlib
import copy
import inspect
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import gymnasium as gym
from gymnasium.vector import VectorEnv
from pydantic import Field, field_validator

from etude.core import registry
from etude.core.config import Config
from etude.core.console import warn
from etude.core.errors import InputError, first_line, install_hint, suggest
from etude.core.spaces import require_supported
from etude.engines.interface import Program
from etude.envs import pool
from etude.envs.base import Benchmark, Envs, EpisodeSeeds
from etude.envs.foreign import ForeignEnvs
from etude.envs.gymnasium import GymnasiumEnvs
from etude.envs.simulated import SharedEnvs, SimulatedEnvs
from etude.envs.simulators import Rules, adopted, is_simulator, open_simulator, similar_simulator
from etude.envs.sparse import Sparse
from etude.sims.base import Simulator


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return isinstance(value, str | int | float | None)


class EnvConfig(Config):
    free: ClassVar[tuple[str, ...]] = ("workers", "python", "url", "timeout")
    added_keys: ClassVar[tuple[str, ...]] = ("sparse", "states", "python", "url", "timeout")

    id: str | None = None
    """A Gymnasium id, SIMULATOR/TASK[,TASK...], a registered name, or module:Class."""
    kwargs: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it
    """Arguments of the environment's constructor."""
    max_episode_steps: int | None = Field(None, ge=1)
    """A time limit in place of the environment's own."""
    sparse: bool = False
    """End an episode at its first success, and pay 1 for that and nothing else."""
    num_envs: int = Field(8, ge=1)
    """Copies that step together."""
    workers: int = Field(0, ge=0)
    """Processes that step them; 0 is this one. In EnvPool: threads, and 0 is one per core."""
    engine: Literal["auto", "gymnasium", "envpool", "package"] = "auto"
    """auto is EnvPool for one MetaWorld task and, if installed, Hopper, HalfCheetah, Walker2d."""

    states: Literal["random", "official"] = "random"
    """Where training episodes start: at random, or in the benchmark's states for evaluation."""
    python: Program = None
    """The Python that has the simulator; null is this one, or else that of `etude doctor`."""
    url: str | None = None
    """The HOST:PORT of another machine that serves the simulator."""
    timeout: float = Field(1800.0, gt=0, le=1e6)
    """Seconds without an answer, after which a simulator in another process counts as crashed."""

    def require_no_simulator_keys(self) -> None:
        for name in ("python", "url", "states"):
            if getattr(self, name) not in (None, "random"):
                raise InputError(
                    f"env.{name} is for the simulators that `etude doctor` lists, through their "
                    f"own packages. Leave it unset for {self.id}, or for MetaWorld set "
                    "env.engine=package."
                )

    @field_validator("kwargs")
    @classmethod
    def _can_be_stored(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        for name, value in kwargs.items():
            if not _is_json(value):
                raise ValueError(
                    f"env.kwargs.{name} would change on its way into the run's files. Use text, "
                    "numbers, lists and dicts with text keys, or pass a function as env=."
                )
        return kwargs


@dataclass(frozen=True)
class EnvFacts:
    """What a process knows of an environment that it does not have."""

    id: str
    engine: str
    num_envs: int
    is_vector: bool
    observation_space: gym.Space
    action_space: gym.Space
    benchmark: Benchmark | None = None


class EnvMaker:
    """Builds single environments. It can be sent to another process.

    Attributes:
        own: The user's class, function or object, if the environment is one.
    """

    pooled: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: EnvConfig, given: Any = None) -> None:
        if config.id is None:
            raise InputError("env.id is not set. Name an environment, such as env.id=CartPole-v1.")
        self.config, self.id = config, config.id
        self.own = given
        if isinstance(getattr(given, "unwrapped", None), gym.utils.EzPickle):
            warn(
                f"Copies of {self.id} are rebuilt from its constructor's arguments. If you changed "
                "it since, pass a function that builds and changes it."
            )
        self._spec: Any = None
        self.engine = self._choose_engine()
        if self.engine != "package":
            config.require_no_simulator_keys()

    def _choose_engine(self) -> str:
        if self.config.engine == "package":
            raise InputError(f"{self.id} is no simulator's task. Set env.engine=auto.")
        engine, (module, colon, name) = self.config.engine, self.id.rpartition(":")
        if self.own is None:
            is_class = colon and all(part.isidentifier() for part in name.split("."))
            if is_class or self.id in registry.names("env"):
                self.own = registry.find("env", self.id, "env.id")
            elif colon:  # Gymnasium's form: a module that registers the id
                registry.import_module(module, "env.id")
        if self.own is not None:
            if engine == "envpool":
                raise InputError("EnvPool runs only its own tasks. Set env.engine=auto.")
            return "gymnasium"
        if is_simulator(self.id):
            raise InputError(f"{self.id} does not run in {engine}. Set env.engine=auto.")
        faster = self.id in self.pooled and not self.config.kwargs and pool.is_installed()
        if engine == "envpool" or (engine == "auto" and faster):
            return "envpool"
        if name not in gym.registry:
            hint = similar_simulator(name) or suggest(name, [*gym.registry, *registry.names("env")])
            hint += " Name your own as module:Class, or as module:ID if that module registers it."
            raise InputError(f"env.id={self.id}: no environment has that id. {hint.lstrip()}")
        self._spec = gym.registry[name]  # a worker has not seen the user's registrations
        return "gymnasium"

    @property
    def maker(self) -> Any:
        """The class, function or object behind the environment; nothing for EnvPool's."""
        if self._spec is None:
            return self.own
        entry = self._spec.entry_point
        return gym.envs.registration.load_env_creator(entry) if isinstance(entry, str) else entry

    @property
    def options(self) -> dict[str, Any]:
        limit = self.config.max_episode_steps
        return self.config.kwargs | ({"max_episode_steps": limit} if limit else {})

    def single(self, *, render: bool = False) -> Any:
        """Return one new Gymnasium environment."""
        env = self._plain(render)
        return Sparse(env) if self.config.sparse and isinstance(env, gym.Env) else env

    def _plain(self, render: bool) -> Any:
        extra: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
        if self.own is None:
            return self._registered(self.options | (extra if render and self._takes(extra) else {}))
        env = self._copied() if isinstance(self.own, gym.Env | VectorEnv) else self._called(extra)
        if not isinstance(env, gym.Env | VectorEnv):
            raise InputError(f"{self.id} gave {type(env).__name__}. Subclass gymnasium.Env.")
        try:
            inspect.signature(env.reset).bind_partial(seed=0)
        except TypeError:
            raise InputError(
                f"The reset() of {self.id} takes no seed, as in the old Gym. Write it as "
                "reset(self, *, seed=None, options=None), and return (observation, info dict)."
            ) from None
        if (limit := self.config.max_episode_steps) and isinstance(env, gym.Env):
            layer = env
            while isinstance(layer, gym.Wrapper):
                if isinstance(layer, gym.wrappers.TimeLimit):
                    layer._max_episode_steps = limit
                layer = layer.env
            return gym.wrappers.TimeLimit(env, limit)
        return env

    def _takes(self, options: dict[str, Any]) -> bool:
        try:
            inspect.signature(self.maker).bind_partial(**options)
        except (TypeError, ValueError) as error:
            return isinstance(error, ValueError)  # it has no signature to tell by
        return True

    def _registered(self, options: dict[str, Any]) -> gym.Env:
        try:
            return gym.make(self._spec, disable_env_checker=True, **options)
        except gym.error.DependencyNotInstalled as error:
            reason = f"{first_line(error)}."
            if "mujoco" in reason.lower():
                reason = f"MuJoCo is missing. {install_hint('sim')}"
            raise InputError(f"env.id={self.id}: {reason}") from None
        except TypeError as error:
            if "keyword argument" not in str(error):
                raise
            reason = str(error).split(" was raised")[0]
            raise InputError(f"env.kwargs: {reason}. Check the environment's arguments.") from None

    def _copied(self) -> Any:
        if self.config.kwargs:
            raise InputError("env.kwargs can't apply to a finished object. Pass its class.")
        try:
            return copy.deepcopy(self.own)
        except Exception as error:
            raise InputError(
                f"Training and evaluation need copies of the environment, and {self.id} can't be "
                f"copied ({first_line(error)}). Pass its class, or a function that builds it."
            ) from None

    def _called(self, extra: dict[str, Any]) -> Any:
        if not callable(self.own):
            raise InputError(f"{self.id} is not an environment. Give a gymnasium.Env subclass.")
        signature = inspect.signature(self.own)
        options = self.config.kwargs | {k: v for k, v in extra.items() if k in signature.parameters}
        try:
            signature.bind(**options)
        except TypeError as error:
            raise InputError(
                f"env.kwargs does not fit {self.id}{signature}: {error}. Set each argument as "
                "env.kwargs.NAME=VALUE."
            ) from None
        return self.own(**options)


class EnvFactory(EnvMaker):
    """Builds vector environments too."""

    pooled = pool.PREFERRED

    def __init__(self, config: EnvConfig, given: Any = None) -> None:
        self._adopted, self._users = adopted(config, given), list[Envs]()
        super().__init__(config, None if self._adopted else given)
        plain = self.engine == "gymnasium"
        probe: Any = self.single() if plain else self.vector(1, EpisodeSeeds(0, "train"))
        self.is_vector = isinstance(probe, VectorEnv) if plain else self._adopted is not None
        self.num_envs = probe.num_envs if self.is_vector else config.num_envs
        self.benchmark = probe.rules.benchmark if self.engine == "package" else None
        if self.engine == "envpool":
            self.benchmark = pool.benchmark(self.id, self.options)
        changed = config.workers or config.max_episode_steps or config.sparse
        if plain and self.is_vector and changed:
            raise InputError(
                "A VectorEnv steps and limits its own environments. Leave env.workers, env.sparse "
                "and env.max_episode_steps unset, or pass a single environment."
            )
        prefix = "single_" if isinstance(probe, VectorEnv) else ""
        names = [f"{prefix}observation_space", f"{prefix}action_space"]
        for name in names:
            if not isinstance(getattr(probe, name, None), gym.Space):
                raise InputError(f"{self.id} has no {name}. Set it to a Gymnasium space.")
        self.observation_space, self.action_space = (getattr(probe, name) for name in names)
        probe.close()
        require_supported(self.observation_space, self.action_space)

    def _choose_engine(self) -> str:
        config, is_named = self.config, self.own is None and is_simulator(self.id)
        if not (is_named or self._adopted):
            return super()._choose_engine()
        if is_named and pool.replaces_package(config):
            return "envpool"
        if config.engine not in ("auto", "package"):
            raise InputError(f"{self.id} does not run in {config.engine}. Set env.engine=auto.")
        return "package"

    def simulator(self, count: int) -> Simulator:
        alike = pool.package_options(self.id)
        return self._adopted or open_simulator(self.config, count, self.config.workers, **alike)

    def _simulated(self, count: int, seeds: EpisodeSeeds) -> Envs:
        with contextlib.ExitStack() as on_failure:
            simulator: Any = on_failure.enter_context(contextlib.closing(self.simulator(count)))
            count = simulator.count if self._adopted else count
            parts = simulator, Rules(self.config, simulator.facts, count), count, seeds
            envs = SharedEnvs(*parts, users=self._users) if self._adopted else SimulatedEnvs(*parts)
            on_failure.pop_all()
        return envs

    def facts(self) -> EnvFacts:
        return EnvFacts(*(getattr(self, name) for name in EnvFacts.__dataclass_fields__))

    def vector(self, count: int, seeds: EpisodeSeeds) -> Envs:
        if self.engine == "package":
            return self._simulated(count, seeds)
        if self.engine == "envpool":
            config = self.config
            return pool.PoolEnvs(self.id, self.options, count, seeds, config.workers, config.sparse)
        if self.is_vector:
            return ForeignEnvs(self.single(), seeds)
        shape = (count, self.observation_space, self.action_space)
        return GymnasiumEnvs(self.single, shape, seeds, self.config.workers)
