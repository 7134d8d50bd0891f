"""What the tests of server engines share."""

import contextlib
import os
import time

import psutil
import torch

from etude.core.devices import Runtime
from etude.engines.choice import build_engine
from etude.engines.interface import SamplingConfig


def open_engine(policy, name, **keys):
    config = SamplingConfig(engine=name, **{"max_new_tokens": 8} | keys)
    return contextlib.closing(build_engine(policy, Runtime(), config))


def answers(engine, requests, **changes):
    with engine.turn():
        return engine.generate(requests, engine.config.model_copy(update=changes))


@torch.no_grad()
def nudge(policy, size=0.02):
    for parameter in policy.parameters():
        if parameter.requires_grad:
            parameter += size * torch.randn_like(parameter)


def group(leader):
    """Return the live processes of a server's group."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def gone(processes):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(lives, processes))


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def listens(pid):
    """Return the addresses at which a process listens."""
    return {s.laddr.ip for s in psutil.Process(pid).net_connections() if s.status == "LISTEN"}
