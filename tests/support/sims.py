"""What the tests of simulators share."""

import contextlib
import json
import subprocess
from pathlib import Path

import numpy as np

from etude.envs import homes
from etude.envs.embodied import conformance
from etude.envs.embodied.factory import SceneConfig
from etude.envs.embodied.simulated import Simulated
from etude.sims import catalog

UPSTREAM = Path(__file__).parents[1] / "sims/upstream"


def python_of(name):
    """Install a simulator as a user would, unless it is there."""
    return homes.install(catalog.adapter(name))


def scenes(env_id, count=1, python=None, keys=None, **kwargs):
    config = SceneConfig(id=env_id, python=python, kwargs=kwargs, **keys or {})
    return contextlib.closing(Simulated(config, count))


def assert_conforms(env_id, python=None, unchecked=(), **kwargs):
    config = SceneConfig(id=env_id, python=python, kwargs=kwargs)
    found = list(conformance.examine(lambda count: Simulated(config, count)))
    assert [(name, text) for name, status, text in found if status == "problem"] == []
    assert {name for name, status, _ in found if status == "note"} == set(unchecked)


def tinted(grey):
    """Fade RGB or RGBA images to the right and from red to blue, so that no mistake is hidden."""
    width, channels = grey.shape[-2:]
    fades = np.outer(np.linspace(1, 0.5, width), [1, 0.7, 0.4, 0.1][:channels])
    return (grey * fades).astype(np.uint8)


def played(opened, seed, actions, task=0):
    """Return each key with a row for the start and for every step, from slot 0."""
    row = np.zeros(1, np.int64)
    reports = [opened.start(row, row + seed, row + task)]
    reports += [opened.run(row, np.float32(action)[None, None]) for action in actions]
    found = {"state": [r["obs"]["state"][0] for r in reports]}
    found |= {c: [r["obs"]["images"][c][0] for r in reports] for c in opened.embodiment.cameras}
    found |= {"reward": [r["rewards"][0, 0] for r in reports[1:]]}
    found |= {key: [r[key][0] for r in reports[1:]] for key in ("success", "terminated")}
    return {key: np.array(values) for key, values in found.items()}


def upstream(python, script, **arguments):
    """Run tests/sims/upstream/SCRIPT, which uses the package alone and writes upstream.npz."""
    given = json.dumps(arguments, default=np.ndarray.tolist)
    subprocess.run([python, "-I", UPSTREAM / script, given], check=True, stdin=subprocess.DEVNULL)
    return dict(np.load("upstream.npz"))
