"""The `env` component, and the stand-ins through which a rollout worker uses it."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from etude.cluster import line, robots
from etude.cluster.host import Seat
from etude.cluster.peer import Peer
from etude.cluster.scenes import SceneSession
from etude.core import partition, timeline
from etude.core.disk import write_bytes
from etude.core.errors import InputError
from etude.core.tree import tree_map
from etude.envs.base import Envs, EpisodeSeeds, StepResult
from etude.envs.embodied.factory import SceneConfig, SceneFactory
from etude.envs.factory import EnvConfig, EnvFactory, EnvFacts
from etude.envs.render import write_gif
from etude.run.fingerprint import code_fingerprints


class EnvWorker:
    """The only component that needs the simulator. It imports torch only for a world model."""

    def __init__(self, seat: Seat) -> None:
        keys, given = seat.brief.settings["env"], seat.brief.unpack(["env"]).get("env")
        self.seat = seat
        self._session: Any
        if "robot" in keys:
            self._session = functools.partial(robots.StationSession, robots.stations(keys))
        elif "kind" in seat.brief.settings:
            self._session = functools.partial(SceneSession, _scenes(SceneConfig(**keys), given))
        else:
            self._session = functools.partial(_Session, EnvFactory(EnvConfig(**keys), given))

    def serve(self) -> None:
        line.serve(self.seat, self._session)


def _scenes(config: SceneConfig, given: Any) -> SceneFactory:
    if not config.is_imagined(given):
        return SceneFactory(config, given)
    from etude.run.tasks.embodied.imagined import ImaginedFactory

    return ImaginedFactory(config)


class _Session:
    def __init__(self, factory: EnvFactory) -> None:
        self.factory = factory

    def describe(self) -> tuple[EnvFacts, dict[str, str]]:
        return self.factory.facts(), code_fingerprints([self.factory.maker])

    def open(self, count: int, seeds: EpisodeSeeds) -> None:
        self.envs = self.factory.vector(count, seeds)
        self.rebuild, self.step = self.envs.rebuild, timeline.timed("simulate", self.envs.step)

    def draw(self, seed: int, actions: np.ndarray) -> str | bytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "episode.gif")
            return write_gif(self.factory, seed, actions, path) or path.read_bytes()

    def close(self) -> None:
        if hasattr(self, "envs"):
            self.envs.close()


class RemoteFactory:
    """Stands in for an `EnvFactory`, and spreads what it builds over `peers`."""

    def __init__(self, peers: Sequence[Peer]) -> None:
        self.peers = peers
        self._facts, self.fingerprints = line.ask(peers[0], "describe")
        if self._facts.is_vector and len(peers) > 1:
            raise InputError(
                "A VectorEnv steps all its environments together. Place one env process, or pass "
                "a single environment."
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._facts, name)

    def facts(self) -> EnvFacts:
        return self._facts

    def vector(self, count: int, seeds: EpisodeSeeds) -> Envs:
        count = self._facts.num_envs if self._facts.is_vector else count
        # Stages start at different workers, so those with more environments take turns.
        shift = seeds.first % len(self.peers)
        peers = [*self.peers[shift:], *self.peers[:shift]][:count]
        return RemoteEnvs(self._facts, peers, count, seeds)

    def draw(self, seed: int, actions: np.ndarray, path: Path) -> str | None:
        if isinstance(drawn := line.ask(self.peers[0], "draw", seed, actions), str):
            return drawn
        write_bytes(path, drawn)
        return None


class RemoteEnvs(Envs):
    def __init__(
        self, facts: EnvFacts, peers: Sequence[Peer], count: int, seeds: EpisodeSeeds
    ) -> None:
        super().__init__(count, facts.observation_space, facts.action_space)
        self._rows = [slice(r.start, r.stop) for r in partition.evenly(range(count), len(peers))]
        self._finish = timeline.timed("wait for env", self._stepped)
        with contextlib.ExitStack() as lines:
            self._lines = [lines.enter_context(contextlib.closing(line.Line(p))) for p in peers]
            for each, rows in zip(self._lines, self._rows, strict=True):
                first = seeds.first + rows.start
                each.send("open", rows.stop - rows.start, replace(seeds, first=first))
            self._receive()
            self._closing = lines.pop_all()

    def _send(self, method: str, *arguments: Any) -> None:
        for each, rows in zip(self._lines, self._rows, strict=True):
            each.send(method, *(argument[rows] for argument in arguments))

    def _receive(self) -> list[Any]:
        return [each.receive() for each in self._lines]

    def rebuild(self, episodes: Sequence[int], actions: Sequence[Any]) -> Any:
        self._send("rebuild", episodes, actions)
        return _joined(self._receive())

    def begin(self, actions: np.ndarray) -> Callable[[], StepResult]:
        self._send("step", actions)
        return self._finish

    def step(self, actions: np.ndarray) -> StepResult:
        return self.begin(actions)()

    def _stepped(self) -> StepResult:
        results = self._receive()
        if len(results) == 1:
            return results[0]
        obs, reward, terminated, truncated = _joined([result[:4] for result in results])
        info: dict[str, Any] = {}
        for rows, result in zip(self._rows, results, strict=True):
            for name, values in result[4].items():
                info.setdefault(name, np.zeros(self.num_envs, values.dtype))[rows] = values
        return obs, reward, terminated, truncated, info

    def close_extras(self, **_: Any) -> None:
        if hasattr(self, "_closing"):
            self._closing.close()


def _joined(parts: Sequence[Any]) -> Any:
    return tree_map(lambda *leaves: np.concatenate(leaves), *parts)
