"""Draws a recorded episode as a GIF, in a process of its own.

Without a working OpenGL, simulators end the process instead of raising an exception.
"""

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from etude.core.disk import write_bytes
from etude.core.errors import install_hint
from etude.envs import pool
from etude.envs.factory import EnvFactory
from etude.envs.workers import pack, unpack, without_a_screen
from etude.sims.graphics import OPENGL_HINT

_FRAMES = 50
_TIME_LIMIT = 120


def write_gif(factory: EnvFactory, seed: int, actions: np.ndarray, path: Path) -> str | None:
    """Replay `actions` from the start that `seed` gives. Return why that failed, if it did."""
    try:
        job = pack((factory, seed, actions, path))
    except Exception:
        return "the environment can't be sent to another process. Pass its class, not an object."
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=job,
            capture_output=True,
            env=without_a_screen() | dict(os.environ),
            timeout=_TIME_LIMIT,
        )
    except subprocess.TimeoutExpired:
        return f"rendering took over {_TIME_LIMIT} s. Set eval.video=false to skip it."
    if result.returncode == 0:
        return None
    errors = result.stderr.decode(errors="replace").strip()
    if "pygame" in errors and "not installed" in errors:
        return f"pygame is missing. {install_hint('render')}"
    if factory.engine == "envpool" or result.returncode < 0 or "GL" in errors:
        return f"OpenGL does not work here. {OPENGL_HINT}"
    return errors.splitlines()[-1] if errors else "the renderer failed."


def _open(factory: EnvFactory, seed: int) -> tuple[Callable[..., Any], Callable[[], Any], float]:
    """Start the episode. Return how to step it, how to draw it, and its steps per second."""
    if factory.engine == "gymnasium":
        env = factory.single(render=True)
        if (
            "rgb_array" not in env.metadata.get("render_modes", ())
            or env.render_mode != "rgb_array"
        ):
            sys.exit("the environment does not draw. Give it the render_mode 'rgb_array'.")
        env.reset(seed=seed)
        return env.step, env.render, env.metadata.get("render_fps") or 30
    if factory.engine == "package":
        simulator, row = factory.simulator(1), np.zeros(1, np.int64)
        simulator.reset(row, row + seed, row)
        rate = simulator.facts.body.get("fps") or 30
        return lambda a: simulator.step(row, a[None]), lambda: simulator.draw(row)[0], rate
    if sys.platform == "linux":
        ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)  # EnvPool looks for it but doesn't load it
    view = {"render_mode": "rgb_array", "render_width": 320, "render_height": 240}
    envs = pool.make_pool(factory.id, [seed], 1, **factory.options, **view)
    envs.reset()

    def draw() -> Any:
        if pool.is_metaworld(factory.id):  # this camera sees the table, but upside down
            return envs.render(camera_id=1)[0, ::-1, ::-1]
        return envs.render()[0]

    return lambda action: envs.step(action[None]), draw, 50


def _replay(factory: EnvFactory, seed: int, actions: np.ndarray, path: Path) -> None:
    step, draw, rate = _open(factory, seed)
    stride = -(-len(actions) // _FRAMES)
    frames = [np.array(draw())]
    for time, action in enumerate(actions, start=1):
        step(action)
        if time % stride == 0:
            frames.append(np.array(draw()))
    save_gif(path, frames, max(40, round(1000 * stride / rate)))


def save_gif(path: Path, frames: list[np.ndarray], milliseconds: int) -> None:
    import imageio.v3 as imageio

    drawn = imageio.imwrite("<bytes>", frames, extension=".gif", duration=milliseconds, loop=0)
    write_bytes(path, drawn)


if __name__ == "__main__":
    _replay(*unpack(sys.stdin.buffer.read()))
    os._exit(0)  # OpenGL contexts often fail while the interpreter shuts down
