"""Where the runs of a sweep go side by side: into processes here, or onto Ray's nodes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.cli.sweep.child import Child
from etude.core.errors import InputError, require


class OnRay:
    """A `Child` on whichever node has room. Its run has that room until it ends."""

    def __init__(self, ray: Any, threads: int) -> None:
        devices = int("GPU" in ray.cluster_resources())
        options = {"num_cpus": threads, "num_gpus": devices, "max_concurrency": 2}
        self._ray, self._actor = ray, ray.remote(**options)(Child).remote()

    def run(self, *arguments: Any) -> int:
        try:
            return int(self._ray.get(self._actor.run.remote(*arguments)))
        except FileNotFoundError as error:
            raise InputError(
                f"A node can't find {error.cause.filename}. With --ray, all nodes must share the "  # type: ignore[attr-defined]
                "working directory and `out`."
            ) from None
        except self._ray.exceptions.RayActorError:
            return 1
        finally:
            self._ray.kill(self._actor)

    def stop(self) -> None:
        self._actor.stop.remote()


@contextlib.contextmanager
def places(on_ray: bool, jobs: int | None, threads: int | None) -> Iterator[tuple[Any, int, int]]:
    """Yield what makes a `Child`, how many may run at once, and the threads of each."""
    if not on_ray:
        yield Child, jobs or 1, threads or max(1, (os.cpu_count() or 1) // (jobs or 1))
        return
    ray = require("ray", "cluster")
    from etude.cluster.connection import connected, running_address

    with connected(running_address()):
        each, nodes = threads or 1, [node["Resources"] for node in ray.nodes() if node["Alive"]]
        needs = {"CPU": each} | ({"GPU": 1} if "GPU" in ray.cluster_resources() else {})
        room = sum(min(int(node.get(kind, 0)) // n for kind, n in needs.items()) for node in nodes)
        if not room:
            raise InputError(f"No node of Ray has train.threads={each} CPUs. Lower it.")
        yield lambda: OnRay(ray, each), min(jobs or room, room), each


def log_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.log")
