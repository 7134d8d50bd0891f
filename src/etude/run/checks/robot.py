"""Checks of a robot. They read its sensors, and move nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any

from etude.core.errors import EtudeError, InputError
from etude.envs.robot import Fleet
from etude.run.checks.finding import Finding, verdict


def examine(fleet: Fleet) -> Iterator[Finding]:
    body = fleet.world.embodiment
    actions = zip(body.action_names or (), body.action_units or (), strict=True)
    listed = ", ".join(f"{name} ({unit})" for name, unit in actions)
    yield Finding("actions", "ok", f"{body.fps:g} a second, {body.action_mode}: {listed}.")
    for number in range(fleet.num_envs):
        try:
            with contextlib.closing(fleet.connect(fleet.stations.address(number))) as robot:
                yield from _read(f"robot {number}", robot.look())
        except InputError:
            raise
        except EtudeError as error:
            yield Finding(f"robot {number}", "problem", str(error))
    yield Finding("learning", "note", "Not checked, as that would move the robot.")


def _read(name: str, seen: dict[str, Any]) -> Iterator[Finding]:
    for arm, found in seen["arms"].items():
        joints, tip = (" ".join(f"{x:.3f}" for x in found[k]) for k in ("joints", "tip"))
        where = f"Its joints are at {joints}" + (f", and its tip at {tip}." if tip else ".")
        beyond = None if found["inside"] else f"{where} That is beyond its limits or its workspace."
        yield verdict(f"{name}, {arm}", found["problem"] or beyond, where)
    for camera, image in seen["images"].items():
        is_blank = image is None or image.min() == image.max()
        problem = "It shows nothing. Check its cap and its cable." if is_blank else None
        yield verdict(f"{name}, {camera}", problem, "It gives frames.")
