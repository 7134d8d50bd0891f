"""PushT through gym-pusht: a disc pushes a T onto its outline."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from .base import Facts, Package, SimError, cameras_of, known
from .copies import Copies, Scene
from .gym_scene import GymScene

_TASK, _CAMERA = "PushT-v0", "image"
_INSTRUCTION = "Push the T-shaped block onto the T-shaped target."
_PROTOCOLS = {"lerobot": range(1000, 1500), "diffusion-policy": range(100_000, 100_050)}


def _original_start(seed: int) -> list[float]:
    """Diffusion Policy's own environment has an older generator, and another law of angles."""
    rng = np.random.RandomState(seed)
    places = [*rng.randint(50, 450, 2), *rng.randint(100, 400, 2)]
    return [*places, rng.randn() * 2 * np.pi - np.pi]


class _Scene(GymScene):
    def __init__(self, world: PushT) -> None:
        kind = "environment_state_agent_pos" if world.keypoints else "state"
        sizes = {"observation_width": world.size, "observation_height": world.size}
        super().__init__(world, f"gym_pusht/{_TASK}", _INSTRUCTION, obs_type=kind, **sizes)
        self.world = world

    def reset(self, seed: int) -> None:
        official = _PROTOCOLS[self.world.protocol]
        if seed >= 0:
            super().reset(seed + 2**32 if seed in official else seed)
        elif self.world.protocol == "lerobot":
            super().reset(official[~seed])
        else:
            start = _original_start(official[~seed])
            self.obs = self.env.reset(options={"reset_to_state": start})[0]

    def state(self) -> np.ndarray:
        return super().state()[: self.world.facts.body["state_size"]]

    def image(self, camera: str) -> np.ndarray:
        return self.core._render()  # render() is larger, and marks the last action


class PushT(Copies):
    """An episode succeeds, and ends, when the T covers more than 95% of its outline.

    Args:
        cameras: With `image`, the state is the disc's place. With none, the T's pose follows.
        keypoints: Give the T's eight corners in place of its pose.
        protocol: Whose initial states are the official ones: `lerobot` or `diffusion-policy`.
    """

    name = "pusht"
    package = Package(
        "gym_pusht",
        [
            "gymnasium==1.2.3",
            "pymunk==6.11.1",
            "pygame==2.6.1",
            "shapely==2.1.2",
            "opencv-python-headless==4.12.0.88",
        ],
        (10, 13),
        without_dependencies=["gym-pusht==0.1.8"],  # it asks for the OpenCV that needs a screen
    )

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] = (_CAMERA,),
        size: int = 96,
        keypoints: bool = False,
        protocol: str = "lerobot",
    ) -> None:
        super().__init__()
        known("env.id", task or _TASK, [_TASK])
        seen = cameras_of(cameras, [_CAMERA], size)
        self.size, self.keypoints = size, keypoints
        self.protocol = known("env.kwargs.protocol", protocol, _PROTOCOLS)
        if seen and keypoints:
            raise SimError(
                "env.kwargs.keypoints take the image's place. Set env.kwargs.cameras=[]."
            )
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self.need()
        corners = [f"corner{number}_{axis}" for number in range(8) for axis in "xy"]
        block = [] if seen else corners if keypoints else ["block_x", "block_y", "block_angle"]
        body = {
            "cameras": seen,
            "state_size": 2 + len(block),
            "state_names": ["x", "y", *block],
            "action_size": 2,
            "fps": 10,
            "action_names": ["x", "y"],
            "action_units": ["px", "px"],
            "action_mode": "absolute",
            "action_low": [0.0] * 2,
            "action_high": [512.0] * 2,
        }
        official = [len(_PROTOCOLS[protocol])]
        self.facts = Facts([_TASK], [300], body, official, rise=(_CAMERA, [256, 20]))

    def open(self, task: str) -> Scene:
        return _Scene(self)

    def draw(self, rows: np.ndarray) -> np.ndarray:
        return np.array([scene.image(_CAMERA) for scene in self.scenes(rows)])
