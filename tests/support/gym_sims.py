"""What the tests of simulators that are Gymnasium environments share."""

import importlib.machinery
import sys
import types

import gymnasium as gym
import numpy as np


def stand_in(monkeypatch, module, specs):
    """Make `module` importable, with {id: (entry point, step limit)} registered."""
    package = types.ModuleType(module)
    package.__spec__ = importlib.machinery.ModuleSpec(module, None)
    monkeypatch.setitem(sys.modules, module, package)
    monkeypatch.setenv("MUJOCO_GL", "disable")
    for name, (entry, limit) in specs.items():
        if not isinstance(entry, str):
            setattr(package, entry.__name__, entry)
            entry = f"{module}:{entry.__name__}"
        spec = gym.envs.registration.EnvSpec(name, entry, max_episode_steps=limit)
        monkeypatch.setitem(gym.registry, name, spec)


def assert_same(ours, theirs):
    assert theirs.keys() >= {"state", "reward", "success", "terminated"}
    for key, values in theirs.items():
        np.testing.assert_array_equal(ours[key], values.astype(ours[key].dtype), err_msg=key)


def followed(opened, seed, policy):
    """Play slot 0 to its end, and return the report of each step."""
    row = np.zeros(1, np.int64)
    reports = [opened.start(row, row + seed, row)]
    while len(reports) == 1 or not (reports[-1]["terminated"] | reports[-1]["truncated"])[0]:
        reports.append(opened.run(row, np.float32(policy(reports[-1]))[None, None]))
    return reports[1:]
