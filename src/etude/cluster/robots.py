"""Robots whose stations run in `env` workers, on the nodes that they are plugged into."""

from typing import Any

import ray

from etude.cluster import line
from etude.cluster.host import Seat
from etude.cluster.peer import Peer
from etude.envs.robot import RobotEnvConfig, Stations
from etude.robots.client import Address


class StationSession:
    """The stations outlast each connection, and end with the worker."""

    def __init__(self, stations: Stations) -> None:
        self.describe, self.address = stations.describe, stations.address

    def close(self) -> None:
        pass


def stations(keys: dict[str, Any]) -> Stations:
    return Stations(RobotEnvConfig(**keys).robot, ray.util.get_node_ip_address(), terminal=False)


class RemoteStations:
    """Stands in for `Stations`. Robot i is that of `env` process i."""

    def __init__(self, seat: Seat) -> None:
        self._peers = [Peer(seat, "env", rank) for rank in range(seat.brief.sizes["env"])]

    def describe(self) -> Any:
        return line.ask(self._peers[0], "describe")

    def address(self, robot: int) -> Address:
        return line.ask(self._peers[robot], "address", robot)
