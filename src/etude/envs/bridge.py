"""A simulator in other interpreters, which are started again when they crash."""

import contextlib
import os
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from etude.core import partition
from etude.core.console import warn
from etude.core.errors import EtudeError, InputError, first_line
from etude.sims import guest
from etude.sims.base import Facts, Simulator
from etude.sims.wire import FORMAT, Wire

_CRASHES, _FORGIVEN_AFTER, _CONNECT_S = 3, 1000, 30
_OF_THIS_PYTHON = ("PYTHONHOME", "PYTHONPATH")


class _Crashed(Exception):
    pass


@dataclass(frozen=True)
class Place:
    """An interpreter to start, or the HOST:PORT of one that listens."""

    python: str | None = None
    url: str | None = None
    foreign: bool = True
    timeout: float | None = None

    def __str__(self) -> str:
        return f"env.url={self.url}" if self.url else f"env.python={self.python}"


class _Guest:
    """One process, with the slots `held`. Those in `lost` have had their episodes cut short."""

    def __init__(self, place: Place, env_id: str, held: range, options: dict[str, Any]) -> None:
        self.place, self.held, self.lost = place, held, set[int]()
        hello = {"format": FORMAT, "id": env_id, "count": len(held), "options": options}
        self._hello = hello | {"token": os.environ.get(guest.TOKEN_VARIABLE, "")}
        self._process: Any = None
        self._open = contextlib.ExitStack()
        self.crashes = self.calls = 0

    def start(self) -> None:
        try:
            self._wire = self._connect() if self.place.url else self._spawn()
        except (OSError, ValueError, OverflowError) as error:
            start = "Start `python etude/sims --listen HOST:PORT` there"
            fix = start if self.place.url else "Give the path of a Python"
            raise InputError(f"{self.place} does not work ({first_line(error)}). {fix}.") from None
        self._wire.connection.settimeout(self.place.timeout)
        self.send(self._hello)

    def _connect(self) -> Wire:
        host, _, port = str(self.place.url).rpartition(":")
        connection = socket.create_connection((host, int(port)), _CONNECT_S)
        self._open.enter_context(connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return Wire(connection)

    def _spawn(self) -> Wire:
        """It ends when its socket closes, and the memory has no name, so nothing is left behind."""
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        memory = self._open.enter_context(tempfile.TemporaryFile(dir=in_memory)).fileno()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self._open.enter_context(ours)
        dropped = _OF_THIS_PYTHON if self.place.foreign else ()
        variables = {name: value for name, value in os.environ.items() if name not in dropped}
        with theirs:
            self._process = guest.start(
                str(self.place.python),
                theirs,
                memory,
                env={"OMP_NUM_THREADS": "1", **variables},
                start_new_session=True,
            )
        return Wire(ours, memory)

    def opened(self) -> Facts:
        try:
            return Facts(**self.receive())
        except _Crashed as crash:
            raise EtudeError(
                f"{self._hello['id']} did not start under {self.place}. {crash}"
            ) from None

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # reading the reply will say that it died
            self._wire.send(message)

    def receive(self) -> Any:
        try:
            reply = self._wire.receive()
        except TimeoutError:
            if self._process:
                self._process.kill()
            raise _Crashed(f"It gave no answer in env.timeout={self.place.timeout:g} s.") from None
        except (EOFError, OSError, ValueError):
            self.close()
            how = f"status {self._process.returncode}" if self._process else "its connection"
            raise _Crashed(f"It ended with {how}.") from None
        if "refused" in reply:
            raise InputError(reply["refused"])
        if "failed" in reply:
            raise _Crashed(f"It raised an error:\n{reply['failed'].rstrip()}")
        self.calls += 1
        return reply["result"]

    def restart(self, crash: _Crashed) -> None:
        self.crashes = 1 + self.crashes * (self.calls < _FORGIVEN_AFTER)
        self.calls, self.lost = 0, set(self.held)
        if self.crashes > _CRASHES:
            raise EtudeError(f"{self._hello['id']} keeps crashing under {self.place}. {crash}")
        why = str(crash).rpartition("\n")[2]
        warn(f"{self._hello['id']} crashed, so its episodes are truncated and it restarts. {why}")
        self.close()
        self.start()
        self.opened()

    def close(self) -> None:
        self._open.close()
        if self._process is not None:
            try:
                self._process.wait(10)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()


class Bridge(Simulator):
    """Spreads its slots over `processes`, which work at the same time."""

    def __init__(
        self, place: Place, env_id: str, count: int, options: dict[str, Any], processes: int = 1
    ) -> None:
        shares = partition.evenly(range(count), min(count, processes))
        self._guests = [_Guest(place, env_id, held, options) for held in shares]
        self._seen: dict[int, tuple[dict[str, Any], int]] = {}
        self._starts: dict[int, list[int]] = {}
        try:
            for each in self._guests:
                each.start()
            self.facts, *_ = [each.opened() for each in self._guests]
        except BaseException:
            self.close()
            raise

    def _call(self, method: str, rows: np.ndarray, *columns: np.ndarray) -> list[tuple[Any, Any]]:
        """Return the places in `rows` that were answered for, each with its answer."""
        asked, answers = [], []
        for each in self._guests:
            mine = (rows >= each.held.start) & (rows < each.held.stop)
            if (mine := mine & ~np.isin(rows, list(each.lost)) if each.lost else mine).any():
                each.send([method, rows[mine] - each.held.start, *(c[mine] for c in columns)])
                asked.append((each, np.flatnonzero(mine)))
        for each, places in asked:
            try:
                answers.append((places, each.receive()))
            except _Crashed as crash:
                each.restart(crash)
        return answers

    def lost(self, rows: np.ndarray) -> np.ndarray:
        cut = set[int]().union(*(each.lost for each in self._guests))
        return np.array([row in cut for row in rows.tolist()], bool)

    def reset(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        for row, *start in zip(rows.tolist(), seeds.tolist(), tasks.tolist(), strict=True):
            self._starts[row] = start
            self._seen.pop(row, None)
        while len(rows):
            for each in self._guests:
                each.lost -= set(rows.tolist())
            self._call("reset", rows, seeds, tasks)
            again = self.lost(rows)
            rows, seeds, tasks = rows[again], seeds[again], tasks[again]

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Sequence[np.ndarray]:
        count = len(rows)
        columns = (
            np.zeros(count),
            np.zeros(count, bool),
            np.ones(count, bool),
            np.full(count, np.nan),
        )
        for places, answer in self._call("step", rows, actions):
            for column, values in zip(columns, answer, strict=True):
                column[places] = values
        return columns

    def observe(self, rows: np.ndarray) -> dict[str, Any]:
        """A slot that is lost shows what it showed last."""
        for places, seen in (answers := self._call("observe", rows)):
            self._seen |= {row: (seen, i) for i, row in enumerate(rows[places].tolist())}
        if unseen := [row for row in rows.tolist() if row not in self._seen]:
            self.reset(np.array(unseen), *np.array([self._starts[row] for row in unseen]).T)
            return self.observe(rows)
        if len(answers) == 1 and len(answers[0][0]) == len(rows):
            return answers[0][1]
        kept, cameras = [self._seen[row] for row in rows.tolist()], self.facts.body["cameras"]
        return {
            "images": {c: np.array([seen["images"][c][i] for seen, i in kept]) for c in cameras},
            "state": np.array([seen["state"][i] for seen, i in kept]),
            "instruction": [seen["instruction"][i] for seen, i in kept],
        }

    def advise(self, rows: np.ndarray) -> np.ndarray:
        actions = np.zeros((len(rows), self.facts.body["action_size"]), np.float32)
        for places, advice in self._call("advise", rows):
            actions[places] = advice
        return actions

    def draw(self, rows: np.ndarray) -> np.ndarray:
        answers = self._call("draw", rows)
        if self.lost(rows).any():
            raise EtudeError("the simulator crashed while it drew.")
        return np.concatenate([pictures for _, pictures in answers])

    def close(self) -> None:
        for each in self._guests:
            each.close()
