"""A station as a run sees it: started here or found elsewhere, and stepped like an environment."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from etude.core.embodiment import Embodiment, Observation
from etude.core.errors import EtudeError, InputError, NonFiniteError, first_line
from etude.robots import host
from etude.robots.parts import DeviceError
from etude.robots.takeover import Role
from etude.robots.units import Units
from etude.sims.wire import Wire

_SILENCE_S, _MOST_LATE = 3.0, 5


class Lost(EtudeError):
    """The station can't be reached. It holds the arms by itself."""


_ERRORS = {kind.__name__: kind for kind in (InputError, NonFiniteError, DeviceError, Lost)}


def _result(reply: dict[str, Any]) -> Any:
    if "error" in reply:
        raise _ERRORS.get(reply["kind"], EtudeError)(reply["error"])
    return reply["result"]


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    token: str | None

    @classmethod
    def parse(cls, url: str, key: str) -> "Address":
        name, _, port = url.rpartition(":")
        if not (name and "/" not in name and port.isdecimal() and int(port) < 2**16):
            raise InputError(f"{key} is '{url}'. Write it as HOST:PORT.")
        token = os.environ.get(host.TOKEN_VARIABLE, "").strip() or None
        return cls(name.strip("[]"), int(port), token)


class Hosted:
    """A station in a process of its own. It shares this one's signals, and perhaps its terminal."""

    def __init__(self, keys: dict[str, Any], name: str, at: str, terminal: bool) -> None:
        self._line, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", host.__name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=None if terminal else subprocess.DEVNULL,
                env=os.environ | {"OMP_NUM_THREADS": "1", "LP_NUM_THREADS": "0"},
            )
        wire, token = Wire(self._line), secrets.token_hex()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            wire.send({"keys": keys, "name": name, "host": at, "token": token, "path": sys.path})
            try:
                self.address = Address(at, _result(wire.receive()), token)
            except (EOFError, OSError):
                raise Lost(f"{name}'s process died with status {self.process.wait()}.") from None
            on_failure.pop_all()

    def close(self) -> None:
        self._line.close()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


@dataclass(frozen=True)
class Step:
    obs: Observation
    executed: np.ndarray
    """What was really sent to the arms, by whoever acted and after every limit."""
    reward: float = 0.0
    success: bool = False
    terminated: bool = False
    truncated: bool = False
    intervened: bool = False
    late: bool = False
    """The action was stale, so the arms held. What was planned with it is stale too."""
    cut: str = ""
    """Why the episode was cut short. `obs` is then the one before."""

    spoilt: int = 0
    """How many of the steps before a cut had ended on a frozen frame."""

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


class Robot:
    """It takes and gives joints in the policy's `units`.

    Args:
        run: Stands for the run, which the operator approves once.
        cameras: New names of cameras.
        heed: Is called before each step and all through a reset. If it raises, the arms hold.
    """

    def __init__(
        self,
        address: Address,
        run: str,
        units: list[str] | None = None,
        cameras: dict[str, str | None] | None = None,
        heed: Callable[[], Any] = bool,
    ) -> None:
        self._where, self._cameras = f"{address.host}:{address.port}", cameras or {}
        self._heed, self._late = heed, 0
        with self._watching():
            connection = socket.create_connection((address.host, address.port), _SILENCE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._wire = Wire(connection)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.facts = self._call({"format": host.FORMAT, "token": address.token, "run": run})
            body = Embodiment(**self.facts["embodiment"])
            self.units = Units(body, self.facts["ranges"], units or ["si"])
            on_failure.pop_all()

    @contextlib.contextmanager
    def _watching(self) -> Any:
        try:
            yield
        except (OSError, EOFError, ValueError) as error:
            raise Lost(
                f"The robot at {self._where} does not answer ({first_line(error)}). Check its "
                "process and the network; the same command goes on."
            ) from None

    def _call(self, message: Any) -> Any:
        with self._watching(), contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._heed()
            self._wire.send(message)
            while not (reply := self._wire.receive(2**30)):
                self._heed()
                self._wire.send({})
            on_failure.pop_all()
        return _result(reply)

    def _seen(self, obs: dict[str, Any]) -> Observation:
        images = {self._cameras.get(name) or name: x for name, x in obs["images"].items()}
        state, instruction = self.units.state(obs["state"]), self.facts["instruction"]
        return {"images": images, "state": state, "instruction": instruction}

    def look(self) -> dict[str, Any]:
        return self._call(["look"])

    def reset(self, seed: int, limit: int, role: Role, ends_at_goal: bool = True) -> Observation:
        return self._seen(self._call(["reset", seed, limit, role, ends_at_goal]))

    def step(self, action: Any) -> Step:
        """Without an action, the operator acts or the arms stay."""
        reply = self._call(["step", None if action is None else self.units.to_si(action)])
        executed = self.units.action(reply["executed"])
        step = Step(**reply | {"obs": self._seen(reply["obs"]), "executed": executed})
        self._late = self._late + 1 if step.late else 0
        if self._late >= _MOST_LATE:
            raise InputError(
                f"{_MOST_LATE} actions in a row came too late, so the arms have held. The policy "
                "or the network is slower than env.robot.watchdog allows. Raise that, or use a "
                "faster device."
            )
        return step

    def finish(self) -> None:
        """End the episode. The arms hold."""
        self._call(["finish"])

    def close(self) -> None:
        self._wire.connection.close()
