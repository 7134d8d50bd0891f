"""Processes that each step a slice of the environments, over shared memory.

A worker is a fresh interpreter that runs this module. Its environment arrives by cloudpickle,
so a class from a notebook works and a script needs no `__main__` guard. It ends when its pipe
closes, and the memory is a file without a name, so `kill -9` leaves nothing behind.
"""

import contextlib
import functools
import mmap
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from etude.core import partition
from etude.core.errors import EtudeError, InputError, first_line
from etude.core.tracebacks import formatted
from etude.envs.base import EpisodeSeeds
from etude.envs.stepper import Stepper, make_arrays
from etude.sims.graphics import opengl_kind


class WorkerError(RuntimeError):
    """An exception in a worker. The message holds its traceback."""


def pack(payload: Any) -> bytes:
    """Serialise for another process of ours, which needs this one's import path first."""
    return cloudpickle.dumps((sys.path, cloudpickle.dumps(payload)))


def unpack(packed: bytes) -> Any:
    sys.path[:], payload = cloudpickle.loads(packed)
    return cloudpickle.loads(payload)


def _shared_arrays(descriptor: int, *shape: Any) -> dict[str, Any]:
    end = 0

    def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        nonlocal end
        start, page = end, mmap.ALLOCATIONGRANULARITY
        end += (int(np.prod(shape)) * np.dtype(dtype).itemsize // page + 1) * page
        if os.fstat(descriptor).st_size < end:
            os.ftruncate(descriptor, end)
        return np.ndarray(shape, dtype, mmap.mmap(descriptor, end - start, offset=start))

    count, observation, action = shape
    return make_arrays(count, observation, action, allocate)


def without_a_screen() -> dict[str, str]:
    """Return the variables with which simulators draw into memory."""
    kind = opengl_kind()
    return {"SDL_VIDEODRIVER": "dummy"} | ({} if kind == "" else {"MUJOCO_GL": kind or "egl"})


class Died(EtudeError):
    """A worker's process has ended, where a reply was due."""


class Worker:
    """A process that calls the methods of what `build` returns. Its first reply is that it has."""

    def __init__(
        self, build: Callable[[], Any], files: tuple[int, ...] = (), *, draws: bool = False
    ) -> None:
        try:
            packed = pack(build)
        except Exception as error:
            raise InputError(
                f"The environment can't be sent to a worker ({first_line(error)}). Pass its class "
                "instead of an object, or set env.workers=0."
            ) from None
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=(theirs.fileno(), *files),
                stdin=subprocess.DEVNULL,
                env={"OMP_NUM_THREADS": "1", **(without_a_screen() if draws else {}), **os.environ},
                start_new_session=True,
            )
        self._pipe.send_bytes(packed)

    def send(self, method: str, *arguments: Any, size: int = 0) -> None:
        with contextlib.suppress(OSError):  # reading the reply will say that it died
            self._pipe.send((method, *arguments))

    def receive(self, index: int | None = None) -> Any:
        try:
            reply = self._pipe.recv()
        except (EOFError, OSError):
            who = "An environment worker" if index is None else f"Environment worker {index}"
            raise Died(
                f"{who} died with status {self._process.wait()}. Run with env.workers=0 to see "
                "why; the same command resumes."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def hang_up(self) -> None:
        self._pipe.close()

    def close(self) -> None:
        self.hang_up()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _stepper(make: Any, rows: range, seeds: EpisodeSeeds, memory: int, shape: Any) -> Stepper:
    return Stepper(make, rows, seeds, _shared_arrays(memory, *shape))


class Workers:
    """Offers the methods of one `Stepper` over all the environments."""

    def __init__(
        self,
        make: Callable[[], gym.Env],
        shape: tuple[int, gym.Space, gym.Space],
        seeds: EpisodeSeeds,
        workers: int,
    ) -> None:
        self._workers: list[Worker] = []
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        with tempfile.TemporaryFile(dir=in_memory) as memory:
            self.arrays = _shared_arrays(file := memory.fileno(), *shape)
            try:
                for rows in partition.evenly(range(shape[0]), min(workers, shape[0])):
                    build = functools.partial(_stepper, make, rows, seeds, file, shape)
                    self._workers.append(Worker(build, (file,)))
                self._replies()
            except BaseException:
                self.close()
                raise

    def rebuild(self, *arguments: Any) -> None:
        self._call("rebuild", *arguments)

    def step(self) -> tuple[bool, bool]:
        ended, reports_success = zip(*self._call("step"), strict=True)
        return any(ended), any(reports_success)

    def _call(self, *message: Any) -> list[Any]:
        for worker in self._workers:
            worker.send(*message)
        return self._replies()

    def _replies(self) -> list[Any]:
        return [worker.receive(index) for index, worker in enumerate(self._workers)]

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        for worker in self._workers:
            worker.close()


def _serve(pipe: Connection) -> None:
    # A scheduler signals every process of a job, and the trainer needs its workers while it saves.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    try:
        served, reply = unpack(pipe.recv_bytes())(), None
        while True:
            try:
                pipe.send(reply)
                method, *arguments = pipe.recv()
            except (EOFError, OSError):
                return served.close()
            reply = getattr(served, method)(*arguments)
    except Exception as error:
        trace = WorkerError(f"in an environment worker:\n{formatted(error)}")
        with contextlib.suppress(OSError):
            pipe.send(error if isinstance(error, EtudeError) else trace)


if __name__ == "__main__":
    from etude.envs import workers  # under its own name, which the trainer can unpickle

    workers._serve(Connection(int(sys.argv[1])))
