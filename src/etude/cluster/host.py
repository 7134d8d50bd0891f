"""The Ray actor in which a worker lives, and how its failures reach the driver."""

import gc
import os
import signal
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cloudpickle
import ray

from etude.core import registry, timeline
from etude.core.disk import is_full
from etude.core.errors import EtudeError
from etude.core.tracebacks import formatted

if TYPE_CHECKING:
    from etude.cluster.brief import Brief


class WorkerFailed(EtudeError):
    """Code in a worker raised. The message says where, and holds the traceback."""


class Lost(Exception):
    """A process that the work needed has died or hung. The work can be done again."""


class RankLost(Lost):
    """It was an actor rank, so the work goes back to the last checkpoint."""


@dataclass(frozen=True)
class Failure:
    """An exception as a value, so that Ray neither wraps it nor logs it a second time."""

    error: BaseException


def outcome(result: Any) -> Any:
    if isinstance(result, Failure):
        raise result.error
    return result


@dataclass(frozen=True)
class Seat:
    """Who a worker is, and how it reaches the others."""

    component: str
    rank: int
    generation: int
    """How many processes had this rank before."""
    board: Any
    brief: "Brief"

    def __str__(self) -> str:
        return f"{self.component} rank {self.rank}"

    def post(self, key: Hashable, value: Any) -> None:
        """It goes as bytes, so that the board need not import what it is made of."""
        ray.get(self.board.post.remote(key, self.generation, cloudpickle.dumps(value)))

    def read(self, key: Hashable, generation: int = 0) -> Any:
        return cloudpickle.loads(ray.get(self.board.read.remote(key, generation))[1])

    def failure(self, error: BaseException) -> Failure:
        """Say where an error arose, unless it came from another worker, which has said so."""
        if isinstance(error, Lost) or hasattr(error, "worker"):
            return Failure(error)
        if isinstance(error, ray.exceptions.RayError) or _is_broken_collective(error):
            return Failure(RankLost(f"{self} lost touch with another process ({error})"))
        if "etude.core.devices" in sys.modules:
            error = sys.modules["etude.core.devices"].explain_out_of_memory(error) or error
        if is_full(error):
            return Failure(error)
        if isinstance(error, EtudeError) and type(error).__module__.startswith("etude."):
            located = type(error)(f"{str(error).rstrip()} (In {self}.)")
        else:
            located = WorkerFailed(f"{self} raised:\n{formatted(error)}")
        located.worker = str(self)  # type: ignore[attr-defined]
        return Failure(located)


def _is_broken_collective(error: BaseException) -> bool:
    kind = type(error)
    return kind.__module__ == "torch.distributed" or "gloo/transport" in str(error)


class Host:
    """Calls run one at a time on the main thread, where signals and OpenGL work as usual."""

    def __init__(self, variables: dict[str, str]) -> None:
        if "ETUDE_REAL_HOME" in os.environ:  # Ray was given a home of its own
            os.environ["HOME"] = os.environ["ETUDE_REAL_HOME"]
        os.environ.update(variables)  # before torch is imported
        # A scheduler signals every process of a job, and the run needs its workers while it saves.
        for number in (signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)

    def start(self, role: str, seat: tuple[Any, ...], brief: "Brief", *arguments: Any) -> Any:
        self._seat = Seat(*seat, brief)  # type: ignore[call-arg]
        gc.disable()  # imports make no garbage, and looking for it takes a fifth of their time
        try:
            brief.code.install()
            os.environ.update(brief.extensions)
            if brief.settings["train"]["profile"]:
                timeline.start()
            self._worker = registry.import_object(role, "role")(self._seat, *arguments)
        except BaseException as error:
            self._worker = self._seat.failure(error)
            return self._worker
        finally:
            gc.enable()

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(outcome(self._worker), method)(*arguments)
        except BaseException as error:
            return self._seat.failure(error)

    def ping(self) -> None:
        pass
