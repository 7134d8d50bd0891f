"""The `env` component's side of an embodied run, and the stand-in for it."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from etude.cluster import line
from etude.cluster.peer import Peer
from etude.core import partition
from etude.envs.embodied.factory import SceneFactory
from etude.envs.embodied.scenes import Report, Slots, World
from etude.envs.embodied.spread import Spread
from etude.run.fingerprint import code_fingerprints


class SceneSession:
    def __init__(self, factory: SceneFactory) -> None:
        self.factory, self.film = factory, factory.film

    def describe(self) -> tuple[World, dict[str, str]]:
        return self.factory.world, code_fingerprints([self.factory.maker]) | {
            **self.factory.fingerprints
        }

    def open(self, count: int, advises: bool) -> None:
        self.slots = self.factory.slots(count, advises)

    def start(self, *columns: np.ndarray) -> Report:
        return self.slots.begin("start", *columns)()

    def run(self, *columns: np.ndarray) -> Report:
        return self.slots.begin("run", *columns)()

    def close(self) -> None:
        if hasattr(self, "slots"):
            self.slots.close()


class RemoteScenes:
    """Stands in for a `SceneFactory`, and spreads its slots over `peers`."""

    def __init__(self, peers: Sequence[Peer]) -> None:
        self.peers = peers
        self.world, self.fingerprints = line.ask(peers[0], "describe")

    def slots(self, count: int, advises: bool = False, *, tensors: bool = False) -> Slots:
        shares = partition.evenly(range(count), min(count, len(self.peers)))
        with contextlib.ExitStack() as on_failure:
            links: dict[range, Any] = {}
            for held, peer in zip(shares, self.peers, strict=False):
                links[held] = on_failure.enter_context(contextlib.closing(line.Line(peer)))
                links[held].send("open", len(held), advises)
            for link in links.values():
                link.receive()
            on_failure.pop_all()
        return Spread(links)

    def film(self, *arguments: Any) -> np.ndarray | str:
        return line.ask(self.peers[0], "film", *arguments)
