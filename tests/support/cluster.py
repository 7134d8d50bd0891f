import contextlib
import os
import re
import signal
import time

import psutil
import pytest
from safetensors.torch import load_file

from support.runs import metrics

PLACED = "cluster.component_placement"


def placed(slots=None, **components):
    settings = {f"{PLACED}.{name}": spec for name, spec in components.items()}
    return settings | ({"cluster.cpu_slots": slots} if slots else {})


def assert_agree(run, expected, iterations=1):
    """To rounding, as the placement decides the order of sums."""
    mine, theirs = metrics(run), metrics(expected)
    assert [line["steps"] for line in mine] == [line["steps"] for line in theirs]
    assert {"reward", "loss", "grad_norm"} <= theirs[0].keys()
    for line, other in zip(mine[:iterations], theirs, strict=False):
        assert line | {"elapsed_s": 0} == pytest.approx(other | {"elapsed_s": 0}, 1e-4, 1e-6)


def model(run):
    return load_file(f"{run}/model/model.safetensors")


def workers():
    """Return this process's Ray workers by the names that they go by, such as 'env 1'."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            title = re.match(r"ray::etude_(\w+)_(\d+)", " ".join(process.cmdline()))
            if title and process.status() != psutil.STATUS_ZOMBIE:
                found[" ".join(title.groups())] = process
    return found


def strikes(plan):
    """Return a callback that signals workers after the given iterations, once each."""
    plan = dict(plan)

    def strike(line, policy):
        if line["iteration"] in plan:
            name, number = plan.pop(line["iteration"])
            os.kill(until(lambda: workers().get(name)).pid, number)

    return strike


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


KILL, FREEZE = signal.SIGKILL, signal.SIGSTOP
