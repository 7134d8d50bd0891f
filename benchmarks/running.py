"""Short runs, for the benchmarks of the cluster."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import etude
from etude.cluster import driver
from etude.cluster.connection import connected

QUIET = {"log.progress": False, "eval.episodes": 0, "eval.every": 0, "eval.video": False}


@contextlib.contextmanager
def one_ray() -> Iterator[None]:
    """Let every run in the block join one private Ray, whose node is looked at once."""
    look = functools.cache(functools.partial(driver.survey, driver.ClusterConfig()))
    with connected(None), mock.patch.object(driver, "survey", lambda _: look()):
        yield


def placed(slots: int | None = None, **components: Any) -> dict[str, Any]:
    return {"cluster.component_placement": components, "cluster.cpu_slots": slots}


def run(recipe: str, settings: dict[str, Any], *callbacks: Any, **parts: Any) -> list[dict]:
    """Return the metrics of each iteration, with the seconds since the call under `wall`."""
    lines, began = {}, time.monotonic()

    def note(line: dict, policy: Any) -> None:
        lines[line["iteration"]] = line | {"wall": time.monotonic() - began}

    with tempfile.TemporaryDirectory() as out:
        etude.train(recipe, QUIET | settings | {"out": out}, callbacks=[note, *callbacks], **parts)
    return list(lines.values())


def speed(lines: list[dict], warm_up: int = 1) -> float:
    first, last = lines[warm_up - 1], lines[-1]
    return (last["steps"] - first["steps"]) / (last["wall"] - first["wall"])
