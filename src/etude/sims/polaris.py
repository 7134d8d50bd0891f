"""PolaRiS: DROID's Franka in scanned scenes, drawn as Gaussian splats over Isaac Lab."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import Facts, Package, SimError, cameras_of, to_numpy
from .copies import Scene
from .engines import Single, one_task

_FOLDERS = {
    "DROID-BlockStackKitchen": "block_stack_kitchen",
    "DROID-FoodBussing": "food_bussing",
    "DROID-MoveLatteCup": "move_latte_cup",
    "DROID-OrganizeTools": "organize_tools",
    "DROID-PanClean": "pan_clean",
    "DROID-TapeIntoContainer": "tape_into_container",
}
_CAMERAS, _FULL_SIZE, _SHIFT_M = ("external_cam", "wrist_cam"), [720, 1280], 0.02
_JOINTS = [*(f"panda_joint{number}" for number in range(1, 8)), "gripper"]


class _Scene(Scene):
    def __init__(self, task: str, size: int | None) -> None:
        need = Polaris.need
        need("polaris.environments")  # registers the tasks
        config = need("isaaclab_tasks.utils").parse_env_cfg(
            task, device="cuda", num_envs=1, use_fabric=True
        )
        self.env, self.size = need("gymnasium").make(task, cfg=config).unwrapped, size
        self.text, self.starts = need("polaris.utils").load_eval_initial_conditions(
            self.env.usd_file
        )
        self.limit = int(self.env.max_episode_length)
        self.env.cfg.episode_length_s = 1e9  # at its limit it would reset inside the step

    def reset(self, seed: int) -> None:
        if seed < 0:
            poses = self.starts[~seed]
        else:  # the objects move as one, so that none is put inside another
            chance = np.random.default_rng(seed)
            shift = np.r_[chance.uniform(-_SHIFT_M, _SHIFT_M, 2), np.zeros(5)]
            start = self.starts[chance.integers(len(self.starts))]
            poses = {name: (shift + pose).tolist() for name, pose in start.items()}
        # Only an expensive reset places the splats that never move.
        self.obs = self.env.reset(object_positions=poses, expensive=True)[0]
        self.frames, self.progress = self.obs["splat"], 0.0

    def step(self, action: np.ndarray) -> tuple[float, bool, bool, float]:
        command = Polaris.need("torch").tensor(action)[None]
        self.obs, _, terminated, truncated, info = self.env.step(command, expensive=False)
        before, self.progress, self.frames = self.progress, info["rubric"]["progress"], None
        won = float(info["rubric"]["success"])
        return self.progress - before, bool(terminated[0]), bool(truncated[0]), won

    def state(self) -> np.ndarray:
        seen = self.obs["policy"]
        return np.concatenate([to_numpy(seen[key])[0] for key in ("arm_joint_pos", "gripper_pos")])

    def image(self, camera: str) -> np.ndarray:
        if self.frames is None:
            self.frames = self.env.custom_render(expensive=True)
        if self.size is None:
            return self.frames[camera]
        tools = Polaris.need("openpi_client.image_tools")
        return tools.resize_with_pad(self.frames[camera], self.size, self.size)

    def instruction(self) -> str:
        return self.text

    def close(self) -> None:
        self.env.close()


class Polaris(Single):
    """The benchmark has no reward, so a step pays its gain in the rubric's progress.

    A return is then the benchmark's score. The gripper closes above 0.5, and its state is 1 when
    it is closed. A random start is an official one, shifted by up to 2 cm each way.

    Args:
        size: Frames are shrunk and padded as the benchmark's client does; null keeps 720×1280.
    """

    name = "polaris"
    package = Package(
        "polaris",
        by_hand="On a machine with an NVIDIA RTX GPU, run `git clone --recursive "
        "https://github.com/arhanjain/polaris && cd polaris && uv sync`, and accept Isaac Sim's "
        "licence.",
    )

    def __init__(
        self, task: str, count: int, cameras: Sequence[str] = _CAMERAS, size: int | None = 224
    ) -> None:
        super().__init__()
        task, self.size = one_task(task, _FOLDERS), size
        seen = cameras_of(cameras, _CAMERAS, _FULL_SIZE[0] if size is None else size)
        launcher = self.need("isaaclab.app").AppLauncher
        hub = os.path.abspath(os.environ.get("POLARIS_DATA_PATH", "PolaRiS-Hub"))
        if not os.path.isdir(os.path.join(hub, _FOLDERS[task])):
            raise SimError(
                f"The scene of {task} is not in {hub}. Set POLARIS_DATA_PATH, or run `uvx hf "
                f"download owhan/PolaRiS-Hub --repo-type=dataset --local-dir {hub}`."
            )
        self._launcher = launcher(headless=True, enable_cameras=True)
        scene = self.first(task)
        body: dict[str, Any] = {
            "cameras": dict.fromkeys(seen, _FULL_SIZE) if size is None else seen,
            "state_size": 8,
            "action_size": 8,
            "fps": 1 / scene.env.step_dt,
            "state_names": _JOINTS,
            "action_names": _JOINTS,
            "action_units": ["rad"] * 7 + ["1"],
            "action_mode": "absolute",
        }
        self.facts = Facts([task], [scene.limit], body, official=[len(scene.starts)])

    def open(self, task: str) -> Scene:
        return _Scene(task, self.size)
