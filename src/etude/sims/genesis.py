"""Genesis is an engine without tasks. This one follows RLinf's: a Franka arm grasps a cube."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import Facts, Package, SimError, cameras_of, known, to_numpy
from .batched import Batched
from .graphics import use_opengl

_HOME = [0.0, -0.4, 0.0, -2.2, 0.0, 2.0, 0.8, 0.04, 0.04]
_STIFFNESS = np.array([4500, 4500, 3500, 3500, 2000, 2000, 2000, 100, 100], float)
_FORCE = np.array([87, 87, 87, 87, 12, 12, 12, 100, 100], float)
_JOINTS = [*(f"joint{number}" for number in range(1, 8)), "finger_joint1", "finger_joint2"]
_POSE = ("x", "y", "z", "qw", "qx", "qy", "qz")
_CUBE_LOW, _CUBE_HIGH = (0.45, -0.25), (0.65, 0.25)
_OPEN, _HAND_TO_TIPS, _NEAR = 0.04, 0.11, 0.08
_SETTLE_STEPS, _HOLD_STEPS, _LIMIT = 5, 3, 200


def _to_cube(state: np.ndarray) -> np.ndarray:
    """Return [N, 3] from the point between the fingertips, which lies on the hand's z axis."""
    w, x, y, z = state[:, 3:7].T
    axis = np.stack([2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)], 1)
    return state[:, 9:12] - state[:, :3] - _HAND_TO_TIPS * axis


class Genesis(Batched):
    """It succeeds when both fingers touch something near the cube for three steps in a row.

    Args:
        reward: `dense` is exp(-6 distance), and 100 more for a grasp. `change` is its change.
        ignore_terminations: Whether an episode goes on after it has succeeded.
        backend: `cpu` or `gpu`.
    """

    name, alone = "genesis", True  # it starts once, and sets torch's default device
    package = Package(
        "genesis",
        ["genesis-world==0.4.5", "torch==2.13.0", "mujoco==3.3.0", "trimesh<5", "PyOpenGL==3.1.10"],
        (10, 13),
    )

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] = (),
        size: int = 256,
        reward: str = "change",
        ignore_terminations: bool = False,
        backend: str = "cpu",
    ) -> None:
        super().__init__(count)
        known("env.id", task, ["cube_pick"])
        seen = cameras_of(cameras, ["front"], size)
        self._change = known("env.kwargs.reward", reward, ("change", "dense")) == "change"
        self._ends = not ignore_terminations
        self._build(self._start(backend), size if seen else None)
        self._held, self._earned = np.zeros(count, np.int64), np.zeros(count)
        low, high = (to_numpy(bound).tolist() for bound in self._robot.get_dofs_limit())
        hand, cube = ([f"{thing}_{part}" for part in _POSE] for thing in ("hand", "cube"))
        body = {
            "cameras": seen,
            "state_size": 16,
            "action_size": 9,
            "fps": 100,
            "state_names": [*hand, *_JOINTS[7:], *cube],
            "action_names": _JOINTS,
            "action_units": ["rad"] * 7 + ["m"] * 2,
            "action_mode": "absolute",
            "action_low": low,
            "action_high": high,
        }
        self.facts = Facts(
            [task],
            [_LIMIT],
            body,
            has_expert=True,
            lockstep=True,
            rise=("front", [0.0, -0.9, *_HOME[2:]]),
            grip=(_HOME, [*_HOME[:7], 0.0, 0.0], 7),
        )

    def _start(self, backend: str) -> Any:
        known("env.kwargs.backend", backend, ("cpu", "gpu"))
        use_opengl()  # a scene opens a renderer even if it has no camera
        gs = self.need()
        if not gs._initialized:
            gs.init(backend=getattr(gs, backend), precision="32", logging_level="warning")
        if backend == "gpu" and gs.backend == gs.cpu:
            raise SimError("Genesis finds no GPU that torch can use. Set env.kwargs.backend=cpu.")
        return gs

    def _build(self, gs: Any, size: int | None) -> None:
        scene = self._scene = gs.Scene(
            sim_options=gs.options.SimOptions(dt=0.01, substeps=4),
            rigid_options=gs.options.RigidOptions(box_box_detection=True),
            vis_options=gs.options.VisOptions(
                env_separate_rigid=True, shadow=False, rendered_envs_idx=None if size else [0]
            ),
            show_viewer=False,
        )
        scene.add_entity(gs.morphs.Plane())
        robot = scene.add_entity(gs.morphs.MJCF(file="xml/franka_emika_panda/panda.xml"))
        self._cube = scene.add_entity(gs.morphs.Box(size=(0.04,) * 3, pos=(0.65, 0.0, 0.02)))
        self._robot, self._hand = robot, robot.get_link("hand")
        fingers = [robot.get_link(f"{side}_finger").idx_local for side in ("left", "right")]
        self._touches = [
            scene.add_sensor(gs.sensors.Contact(entity_idx=robot.idx, link_idx_local=finger))
            for finger in fingers
        ]
        view = {"pos": (3.5, 0.0, 2.5), "lookat": (0.0, 0.0, 0.5), "fov": 30}
        self._cameras = {"front": scene.add_camera(res=(size, size), **view)} if size else {}
        scene.build(n_envs=self.count)
        robot.set_dofs_kp(_STIFFNESS)
        robot.set_dofs_kv(_STIFFNESS / 10)
        robot.set_dofs_force_range(-_FORCE, _FORCE)
        # A step moves every slot, so the scene settles once, and all episodes start from there.
        home = np.tile(_HOME, (self.count, 1))
        robot.set_qpos(home)
        robot.control_dofs_position(home)
        for _ in range(_SETTLE_STEPS):
            scene.step()
        scene.reset(scene.get_state())
        self._height = float(self._state()[0, 11])

    def _state(self) -> np.ndarray:
        hand, cube, fingers = self._hand, self._cube, self._robot.get_dofs_position()[:, 7:]
        parts = (hand.get_pos(), hand.get_quat(), fingers, cube.get_pos(), cube.get_quat())
        return np.concatenate([to_numpy(part) for part in parts], 1)

    def begin(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        places = [np.random.default_rng(s).uniform(_CUBE_LOW, _CUBE_HIGH) for s in seeds.tolist()]
        self._scene.reset(envs_idx=rows.tolist())
        self._cube.set_pos(np.array([[*xy, self._height] for xy in places]), rows.tolist())
        self._held[rows] = self._earned[rows] = 0

    def advance(self, actions: np.ndarray) -> Sequence[np.ndarray]:
        self._robot.control_dofs_position(actions)
        self._scene.step()
        state = self._state()
        distance = np.linalg.norm(_to_cube(state), axis=1)
        left, right = (to_numpy(touch.read()).reshape(self.count) for touch in self._touches)
        grasped = left & right & (state[:, 7:9] < _OPEN).all(1) & (distance < _NEAR)
        before, self._earned = self._earned, np.exp(-6 * distance) + 100.0 * grasped
        self._held = (self._held + 1) * grasped
        won = self._held >= _HOLD_STEPS
        return self._earned - before * self._change, won & self._ends, np.zeros_like(won), won

    def look(self) -> dict[str, Any]:
        drawn = {name: c.render(force_render=True)[0] for name, c in self._cameras.items()}
        return {  # the image of a single slot comes without its first axis
            "images": {name: rgb.reshape(-1, *rgb.shape[-3:]) for name, rgb in drawn.items()},
            "state": self._state(),
            "instruction": ["Pick up the cube from the table."] * self.count,
        }

    def advise(self, rows: np.ndarray) -> np.ndarray:
        """Come down on the cube from above, and close."""
        state = self._state()
        gap, target = _to_cube(state), state[:, 9:12].astype(float)
        target[:, 2] += _HAND_TO_TIPS + np.minimum(2 * np.linalg.norm(gap[:, :2], axis=1), 0.15)
        down = np.tile([0.0, 1.0, 0.0, 0.0], (self.count, 1))
        joints = to_numpy(self._robot.inverse_kinematics(self._hand, target, down, max_samples=1))
        joints[:, 7:] = _OPEN * (np.linalg.norm(gap, axis=1, keepdims=True) > 0.02)
        return joints[rows].astype(np.float32)

    def close(self) -> None:
        self._scene.destroy()
