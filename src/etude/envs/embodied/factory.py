"""Turns the `env` section of an embodied recipe into slots."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from etude.core import partition, registry, timeline
from etude.core.config import Config
from etude.core.embodiment import renamed
from etude.core.errors import EtudeError, InputError, suggest
from etude.envs.embodied.gym_scenes import GymScenes
from etude.envs.embodied.scenes import Report, Scenes, Slots, World
from etude.envs.embodied.simulated import Simulated
from etude.envs.embodied.spread import Spread
from etude.envs.embodied.tabletop import Tabletop
from etude.envs.factory import EnvConfig, EnvMaker
from etude.envs.simulators import adopted, is_simulator
from etude.envs.workers import Worker

TABLETOP, IMAGINED = "tabletop", "world"
_FRAMES = 40


class WorldConfig(Config):
    free = ("device", "batch_size")
    added_keys = ("model", "data", "held_out", "keyframes", *free)

    model: str | None = None
    """For env.id=world: the run of a world model, which stands in for a simulator."""
    data: str | None = None
    """The LeRobot data set in whose frames its episodes start."""
    held_out: NonNegativeInt | float = 0.1
    """A share or a number of its episodes, in which only evaluations start."""
    keyframes: float = Field(0.0, ge=0, le=1)
    """The share of training episodes that start in any recorded frame, and not in a first one."""
    device: str = "auto"
    """Where the model runs."""
    batch_size: PositiveInt = 128
    """The most episodes that it imagines at once."""


class SceneConfig(EnvConfig):
    free = (*EnvConfig.free, "offload")
    added_keys = (*EnvConfig.added_keys, "offload")

    id: str | None = None
    """tabletop, world, SIMULATOR/TASK[,TASK...], a Gymnasium or registered id, or module:Class."""
    workers: int = Field(0, ge=0)
    """Processes that step them; 0 is this one."""
    engine: Literal["auto", "gymnasium"] = "auto"
    """EnvPool can't start a chosen episode, so it is not used here."""
    cameras: dict[str, str | None] = {}  # noqa: RUF012 - pydantic copies it
    """New names of cameras, as {old: new}; null drops one."""
    offload: bool = False
    """End the simulator's process while the policy learns, which frees all its device memory."""
    world: WorldConfig = WorldConfig()

    def is_imagined(self, given: Any = None) -> bool:
        return self.id == IMAGINED and given is None and not registry.is_registered("env", self.id)


class SceneFactory:
    """It can be sent to another process."""

    fingerprints: Mapping[str, str] = {}
    """Of the files that it is made of."""

    def __init__(self, config: SceneConfig, given: Any = None) -> None:
        self.config, self.id = config, config.id or ""
        built_in = given is None and (self.id == TABLETOP or is_simulator(self.id))
        if built_in and config.sparse and config.kwargs.get("reward") == "dense":
            raise InputError("env.sparse=true contradicts env.kwargs.reward=dense. Remove one.")
        self._own = adopted(config, given)
        self._gym = None if built_in or self._own else EnvMaker(config, given)
        with contextlib.closing(self.simulator(1)) as probe:
            cameras = renamed(probe.embodiment.cameras, config.cameras, "env.cameras")
            embodiment = replace(probe.embodiment, cameras=cameras)
            self.world = World(self.id, embodiment, probe.tasks, probe.has_expert, probe.benchmark)

    @property
    def maker(self) -> Any:
        return self._gym and self._gym.maker

    def simulator(self, count: int, *, render: bool = False) -> Scenes:
        scenes: Scenes
        if self._gym is not None:
            scenes = GymScenes(functools.partial(self._gym.single, render=render), self.id, count)
        elif self.id != TABLETOP:
            return Simulated(self.config, count, self._own)
        else:
            self.config.require_no_simulator_keys()
            known = list(inspect.signature(Tabletop).parameters)[1:]
            for name in self.config.kwargs.keys() - set(known):
                raise InputError(f"env.kwargs: {self.id} has no '{name}'. {suggest(name, known)}")
            scenes = Tabletop(count, **self.config.kwargs)
        scenes.limit = self.config.max_episode_steps or scenes.limit
        return scenes

    def scenes(self, count: int, advises: bool = False, render: bool = False) -> "Served":
        scenes = self.simulator(count, render=render)
        scenes.advises = advises
        return Served(scenes, self.config.cameras)

    def slots(self, count: int, advises: bool = False, *, tensors: bool = False) -> Slots:
        """`tensors` says that the caller takes images on a device, where this process has them."""
        if not self.config.workers:
            served = self.scenes(count, advises)
            served.scenes.gives_tensors = tensors
            return served
        with contextlib.ExitStack() as on_failure:
            links: dict[range, Any] = {}
            for held in partition.evenly(range(count), min(count, self.config.workers)):
                links[held] = Worker(functools.partial(self.scenes, len(held), advises))
                on_failure.callback(links[held].close)
            for link in links.values():
                link.receive()
            on_failure.pop_all()
        return Spread(links)

    def film(self, starts: list[tuple[int, int]], actions: list[np.ndarray]) -> np.ndarray | str:
        """Replay episodes from their seeds and tasks. Return [T, N, H, W, 3], or why not."""
        build = functools.partial(self.scenes, len(starts), render=True)
        try:
            if self.id == TABLETOP or self._own or self.config.is_imagined(self._gym):
                return build().film(starts, actions)
            # Without a working OpenGL, simulators end the process instead of raising an exception.
            with contextlib.closing(Worker(build, draws=True)) as worker:
                worker.receive()
                worker.send("film", starts, actions)
                return worker.receive()
        except EtudeError as error:
            return str(error)
        except RuntimeError as error:
            return str(error).strip().rpartition("\n")[2]  # the end of the worker's traceback


class Served:
    """What is called from outside: scenes, with their cameras under the recipe's names."""

    def __init__(self, scenes: Scenes, cameras: dict[str, str | None]) -> None:
        self.scenes, self._cameras, self.close = scenes, cameras, scenes.close

    def _named(self, report: Report) -> Report:
        report["obs"]["images"] = renamed(report["obs"]["images"], self._cameras, "env.cameras")
        return report

    def start(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> Report:
        return self._named(self.scenes.start(rows, seeds, tasks))

    def run(self, rows: np.ndarray, chunks: np.ndarray) -> Report:
        return self._named(self.scenes.run(rows, chunks))

    def begin(self, method: str, rows: np.ndarray, *columns: np.ndarray) -> Callable[[], Any]:
        return functools.partial(timeline.timed("simulate", getattr(self, method)), rows, *columns)

    def film(self, starts: list[tuple[int, int]], actions: list[np.ndarray]) -> np.ndarray:
        scenes, lengths = self.scenes, np.array(list(map(len, actions)))
        scenes.reset(everyone := np.arange(len(starts)), *np.array(starts).T)
        times = np.arange(lengths.max())
        scenes.foresee(
            everyone, np.stack([some[times.clip(max=len(some) - 1)] for some in actions])
        )
        frames, stride = [scenes.draw(everyone)], -(-lengths.max() // _FRAMES)
        for time in range(lengths.max()):
            rows = everyone[lengths > time]
            scenes.step(rows, np.array([actions[row][time] for row in rows]))
            if (time + 1) % stride == 0 or time + 1 == lengths.max():
                moved = everyone[lengths > time - time % stride]
                frames.append(frames[-1].copy())
                frames[-1][moved] = scenes.draw(moved)
        return np.stack(frames)
