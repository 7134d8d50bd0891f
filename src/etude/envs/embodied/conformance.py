"""What every embodied environment must do. Each check returns a problem, or nothing."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from etude.core.tree import leaves, tree_map
from etude.envs.embodied.scenes import Scenes

_STEPS, _MOVES = 4, 8
_BOTH, _FIRST, _SECOND = np.arange(2), np.array([0]), np.array([1])


class Unchecked(Exception):
    """The environment does not say enough for this check."""


def _start(scenes: Scenes, rows: np.ndarray, *seeds: int) -> Any:
    return scenes.start(rows, np.array(seeds), np.zeros_like(rows))["obs"]


def _wander(scenes: Scenes, rows: np.ndarray, steps: int = _STEPS) -> Any:
    """Take the same small actions in each slot."""
    body = scenes.embodiment
    low, high = (
        np.array(x or [y] * body.action_size)
        for x, y in ((body.action_low, -1), (body.action_high, 1))
    )
    unit = np.random.default_rng(0).uniform(0.35, 0.65, (steps, body.action_size))
    return scenes.run(rows, np.array([low + unit * (high - low)] * len(rows), np.float32))


def _row(tree: Any, row: int) -> list[np.ndarray]:
    return leaves(tree_map(lambda x: np.array(x[row]), tree))


def _differ(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    """Renderers and batched physics may round differently from slot to slot."""
    for a, b in zip(first, second, strict=True):
        if a.ndim == 1 and a.dtype == np.uint8:
            same = a.tobytes().rstrip(b"\0") == b.tobytes().rstrip(b"\0")
        elif a.dtype == np.uint8:
            same = np.abs(a.astype(int) - b).mean() < 0.1
        else:
            same = np.allclose(a, b, atol=1e-4, equal_nan=True)
        if not same:
            return True
    return False


def spaces(scenes: Scenes) -> str | None:
    """Observations have the stated shapes and types."""
    body = scenes.embodiment
    for obs in (_start(scenes, _BOTH, 1, 5), _wander(scenes, _BOTH)["obs"]):
        if obs["images"].keys() != body.cameras.keys():
            return f"It gives the cameras {list(obs['images'])}, not {list(body.cameras)}."
        stated: dict[str, Any] = {"state": (obs["state"], (2, body.state_size), np.float32)}
        stated |= {
            c: (obs["images"][c], (2, *size, 3), np.uint8) for c, size in body.cameras.items()
        }
        for name, (array, shape, kind) in stated.items():
            if (array.shape, array.dtype) != (shape, kind):
                return f"'{name}' is {array.dtype} {array.shape}, not {kind.__name__} {shape}."
            if min(array.strides) < 0 or not np.isfinite(array).all():
                return f"'{name}' is not finite, or is a flipped view. Return a finite copy."
    return None


def seeding(scenes: Scenes) -> str | None:
    """The same seed gives the same start."""
    first = _row(_start(scenes, _FIRST, 1), 0)
    _wander(scenes, _FIRST)
    _start(scenes, _FIRST, 5)
    if _differ(first, _row(_start(scenes, _FIRST, 1), 0)):
        return (
            "One seed gives two different starts, so groups don't share one and evaluations "
            "differ. Call super().reset(seed=seed), and draw from self.np_random."
        )
    return None


def groups(scenes: Scenes) -> str | None:
    """Two slots with one seed play the same episode, whatever they played before."""
    _start(scenes, _BOTH, 9, 13)
    _wander(scenes, _BOTH)
    obs, report = _start(scenes, _BOTH, 1, 1), _wander(scenes, _BOTH)
    if _differ(_row(obs, 0), _row(obs, 1)) or _differ(_row(report, 0), _row(report, 1)):
        return (
            "Two slots with one seed and the same actions differ, so a group's episodes can't be "
            "compared. Reset everything that an episode changes, and draw only from its seed."
        )
    return None


def endings(scenes: Scenes) -> str | None:
    """A slot keeps its last observation until it is reset, and a reset leaves the others alone."""
    _start(scenes, _BOTH, 1, 5)
    last = _row(_wander(scenes, _BOTH)["obs"], 0)
    going = _row(_wander(scenes, _SECOND)["obs"], 0)
    if _differ(last, _row(scenes.observe(_FIRST), 0)):
        return "A slot changes while another steps, so final observations are lost. Keep them."
    _start(scenes, _FIRST, 9)
    if _differ(going, _row(scenes.observe(_SECOND), 0)):
        return "Resetting one slot changes another. Give each a simulation of its own."
    return None


def success(scenes: Scenes) -> str | None:
    """The success flag is 0 or 1, and is not set from the start."""
    flags = []
    for seeds in ((1, 5), (9, 13)):
        _start(scenes, _BOTH, *seeds)
        flags += _wander(scenes, _BOTH, 1)["success"].tolist()
    if np.isnan(flags).all():
        raise Unchecked("It reports none. Put it in info['success'], to have it in the scores.")
    if all(flags) or not set(flags) <= {0, 1}:
        return f"Four episodes report the success {flags} at their first step. Give 0 until then."
    return None


def _hold(scenes: Scenes, action: list[float], steps: int = 1) -> Any:
    return scenes.run(_FIRST, np.tile(np.array(action, np.float32), (1, steps, 1)))["obs"]


def upward_flow(frames: np.ndarray) -> float:
    """Return how far [T, H, W, 3] frames move toward row 0, by Lucas and Kanade over all pixels."""
    gray, size = frames.mean(3), max(1, frames.shape[1] // 32)
    height, width = (side // size for side in gray.shape[1:])
    gray = gray[:, : height * size, : width * size]
    gray = gray.reshape(len(gray), height, size, width, size).mean((2, 4))
    slope = np.gradient(gray[1:] + gray[:-1], axis=1) / 2
    return float((np.diff(gray, axis=0) * slope).sum() / max((slope**2).sum(), 1e-9))


def images(scenes: Scenes) -> str | None:
    """The images show something, and are upright."""
    seen = _start(scenes, _FIRST, 1)["images"]
    for name in (name for name, image in seen.items() if image.min() == image.max()):
        return f"The camera '{name}' shows one colour. Check its rendering, and scale it to 255."
    if not (scenes.rise and scenes.rise[0] in seen):
        raise Unchecked("No fixed camera has an action that rises in it, so look at episode.gif.")
    camera, action = scenes.rise
    frames = [seen[camera], *(_hold(scenes, action)["images"][camera] for _ in range(_MOVES))]
    if upward_flow(np.concatenate(frames)) <= 0:
        return f"The robot does not rise in '{camera}' when it is told to. Flip that image."
    return None


def gripper(scenes: Scenes) -> str | None:
    """The gripper opens and closes by the actions that it should."""
    if not scenes.grip:
        raise Unchecked("It names no action that opens one.")
    *actions, place = scenes.grip
    _start(scenes, _FIRST, 1)
    sign, place = (1, place) if place >= 0 else (-1, ~place)
    opened, closed = (_hold(scenes, action, _MOVES)["state"][0, place] for action in actions)
    if sign * (opened - closed) <= 0:
        return f"state[{place}] is {opened:.3g} open and {closed:.3g} closed. Reverse its sign."
    return None


CHECKS = (spaces, seeding, groups, endings, success, images, gripper)


def examine(build: Callable[[int], Scenes]) -> Iterator[tuple[str, Any, str]]:
    """Yield each check's name, its status (ok, problem or note) and a message."""
    with contextlib.closing(build(2)) as scenes:
        for check in CHECKS:
            try:
                problem = check(scenes)
                yield check.__name__, "problem" if problem else "ok", problem or str(check.__doc__)
            except Unchecked as why:
                yield check.__name__, "note", f"Not checked. {why}"
