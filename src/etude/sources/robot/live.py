"""Robots that play all the time, and a learner that takes whatever they have finished."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from safetensors.torch import save

from etude.core import seeds, store
from etude.core.batch import Batch
from etude.core.console import warn
from etude.core.errors import EtudeError, InputError
from etude.core.tree import tree_map
from etude.data.replay import Replay
from etude.data.spool import Spool
from etude.envs.workers import Died, Worker
from etude.robots.client import Address
from etude.sources.divisible import Divisible, Records, State
from etude.sources.replayed import Replayed
from etude.sources.robot.pilot import Orders, Pilot

_LOOK_S, _LIST_S, _RETRY_S, _MOST_RESTARTS = 0.1, 10.0, 2.0, 3


class _Crew:
    """Keeps one robot's pilot going, through the loss of the robot or of the pilot's process."""

    def __init__(self, name: str, build: Callable[[], Pilot], find: Callable[[], Address]) -> None:
        self.name, self._build, self._find = name, build, find
        self._worker: Worker | None = None
        self._version: int | None = None
        self._is_out, self._next_try, self._restarts = False, 0.0, 0
        self.driving = False

    def _call(self, method: str, *arguments: Any) -> Any:
        assert self._worker is not None
        self._worker.send(method, *arguments)
        return self._worker.receive()

    def tend(self, version: int, weights: Callable[[], bytes], alone: bool) -> None:
        if self._worker and not self._worker.is_alive():
            if (restarts := self._restarts + 1) > _MOST_RESTARTS:
                raise EtudeError(
                    f"The policy's process for {self.name} keeps dying. Is memory short?"
                )
            warn(f"The policy's process for {self.name} has died, and is started again.")
            self.close()
            self._restarts = restarts
        with contextlib.suppress(Died):  # since that look; the next one starts it again
            self._instruct(version, weights, alone)

    def _instruct(self, version: int, weights: Callable[[], bytes], alone: bool) -> None:
        if self._worker is None:
            self._worker, self._version, self.driving = Worker(self._build), None, False
            self._worker.receive()
        if version != self._version:
            self._call("offer", version, weights())
            self._version = version
        if self.driving and (trouble := self._call("trouble")):
            self._drop(trouble)
        if not self.driving and time.monotonic() >= self._next_try:
            try:
                self._call("go", self._find())
                self.driving = True
            except Died:
                raise
            except EtudeError as error:
                if not self._next_try and (alone or isinstance(error, InputError)):
                    raise
                self._drop(str(error))

    def _drop(self, reason: str) -> None:
        if not self._is_out:
            warn(f"{self.name} has dropped out, and is taken back when it answers. {reason}")
        self.driving, self._is_out, self._next_try = False, True, time.monotonic() + _RETRY_S

    def heard_from(self) -> None:
        self._is_out, self._restarts = self._is_out and not self.driving, 0

    def pause(self) -> None:
        if self.driving and self._worker:
            with contextlib.suppress(Died):
                self._call("pause")
        self.driving = False

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()


class RobotSource(Divisible):
    """A batch is the `episodes` that have reached the disk since the last one, and often none.

    Resuming reads those that came after the checkpoint again. No action is ever repeated.

    Args:
        spool: Gives a robot's spool. It is first called once the run has a folder.
        find: Gives a robot's address, and starts its station if need be.
        is_enough: Says whether the robots are to rest, after so many steps.
    """

    def __init__(
        self,
        orders: Orders,
        robots: range,
        spool: Callable[[int], Spool],
        find: Callable[[int], Address],
        seed: int,
        is_enough: Callable[[int], bool],
    ) -> None:
        self.orders, self.robots, self._seed = orders, robots, seed
        self._spool, self._find, self._is_enough = spool, find, is_enough
        self._crews: dict[int, _Crew] = {}
        self._taken: dict[str, int] = {}
        """The number of the next episode of each spool, by its folder's mark."""
        self._records: Records = {}
        self._next_look = 0.0
        self._next_listing: dict[int, float] = {}

    def _crew(self, robot: int) -> _Crew:
        if robot not in self._crews:
            key = seeds.key(self._seed, "robot", robot)
            build = functools.partial(Pilot, self.orders, self._spool(robot), key)
            self._crews[robot] = _Crew(
                f"Robot {robot}", build, functools.partial(self._find, robot)
            )
        return self._crews[robot]

    def collect(self, version: int) -> Batch:
        episodes: list[Any] = []
        if time.monotonic() >= self._next_look:
            tensors = store.weights(self.orders.brain.policy, frozen=False)
            weights = functools.cache(
                lambda: save({n: x.cpu().clone() for n, x in tensors.items()})
            )
            episodes = [episode for robot in self.robots for episode in self._arrivals(robot)]
            self.steps += self.steps_in({"episodes": episodes})
            for crew in map(self._crew, self.robots):
                if self._is_enough(self.steps):
                    crew.pause()
                else:
                    crew.tend(version, weights, alone=len(self.robots) == 1)
            self._next_look = time.monotonic() + _LOOK_S
        return {"episodes": episodes}

    def _arrivals(self, robot: int) -> Iterator[dict[str, Any]]:
        spool = self._spool(robot)
        if not spool.folder.is_dir():
            return
        first = self._taken.get(mark := spool.mark, 0)
        numbers: Iterable[int] = itertools.takewhile(spool.__contains__, itertools.count(first))
        # Only a listing gets past a missing episode, and it takes longer the more there are.
        if time.monotonic() >= self._next_listing.get(robot, 0):
            numbers = [number for number in spool.numbers() if number >= first]
            self._next_listing[robot] = time.monotonic() + _LIST_S
        for number in numbers:
            self._note((episode := spool.read(number))["steps"])
            self._taken[mark] = number + 1
            self._crew(robot).heard_from()
            yield episode

    def _note(self, steps: dict[str, np.ndarray]) -> None:
        success, helped = steps["success"].any(), steps["intervened"].any()
        found: dict[str, Any] = {
            "reward": [steps["reward"].sum()],
            "success": [success],
            "success_unaided": [success and not helped],
            "episode_length": [len(steps["reward"])],
            "intervened": steps["intervened"],
            "late": steps["late"],
        }
        for name, values in found.items():
            self._records.setdefault(name, []).extend(map(float, values))

    def pause(self) -> None:
        """Let go of the robots, until the next batch is asked for."""
        for crew in self._crews.values():
            crew.pause()

    def records(self) -> Records:
        records, self._records = self._records, {}
        return records

    @staticmethod
    def summarise(records: Records) -> dict[str, float]:
        count = {"episodes": len(records["reward"])} if records.get("reward") else {}
        return Divisible.summarise(records) | count

    @staticmethod
    def steps_in(batch: Batch) -> int:
        return sum(len(episode["steps"]["reward"]) for episode in batch["episodes"])

    @staticmethod
    def costs(batch: Batch) -> list[int]:
        return [1] * len(batch["episodes"])

    @staticmethod
    def cut(batch: Batch, units: range) -> Batch:
        return {"episodes": batch["episodes"][units.start : units.stop]}

    @staticmethod
    def join(batches: Sequence[Batch]) -> Batch:
        return {"episodes": [episode for batch in batches for episode in batch["episodes"]]}

    def state_dict(self) -> State:
        return {"steps": self.steps, "taken": dict(self._taken)}

    def load_state_dict(self, state: State) -> None:
        self.steps, self._taken = state["steps"], dict(state.get("taken", {}))

    @staticmethod
    def cut_state(state: State, units: range, total: int) -> State:
        return state

    @staticmethod
    def join_states(states: Sequence[State]) -> State:
        pairs = sorted(pair for state in states for pair in state["taken"].items())
        return states[0] | {"taken": dict(pairs)}

    def close(self) -> None:
        with contextlib.ExitStack() as each:
            for crew in self._crews.values():
                each.callback(crew.close)


class LiveReplay(Replayed):
    """The learner waits for robots between iterations, and falls behind if they are faster.

    What the operator did joins the demonstrations too, as in HIL-SERL (arXiv:2410.21845).
    """

    replay: Replay
    budget: float = math.inf
    """The steps after which the robots rest."""

    def poll(self, version: int) -> bool:
        counts = self._counts
        if counts["offline"] < int(self.config.offline_steps):
            return True
        self._take_in(version)
        steps = self.inner.steps
        if self.replay and (steps > counts["due"] or steps + counts["offline"] >= self.budget):
            return True
        time.sleep(_LOOK_S)
        return False

    def _gather(self, version: int) -> None:
        if self._counts["due"]:  # or else it still learns offline
            self._take_in(version)

    def _take_in(self, version: int) -> None:
        for episode in self.inner.collect(version)["episodes"]:
            turns = episode["turns"]
            taken = np.logical_or.reduceat(
                episode["steps"]["intervened"], turns["length"].cumsum() - turns["length"]
            )
            _add(self.replay, episode, turns["usable"])
            if self.demos is not None:
                _add(self.demos, episode, turns["usable"] & taken)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"demos": self.demos.ledger("demos")} if self.demos else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.demos is not None and "demos" in state:
            self.demos.load(state["demos"])


def _add(buffer: Replay, episode: dict[str, Any], chosen: np.ndarray) -> None:
    if chosen.any():
        rows = chosen.nonzero()[0]
        last = ~np.append(chosen, False)[rows + 1]
        steps = {n: episode["turns"][n][rows] for n in ("action", "reward", "terminated", "length")}
        steps["obs"] = tree_map(lambda x: x[rows], episode["obs"])
        final = tree_map(lambda x: x[rows[last] + 1], episode["obs"])
        buffer.add(steps, last, final, np.full(last.sum(), -1))
