"""LIBERO-Pro and LIBERO-Plus, two forks that perturb LIBERO's tasks."""

from __future__ import annotations

import importlib.util
import re
from typing import Any

import numpy as np

from .base import Package, SimError, drawing_from
from .copies import Scene
from .libero import REQUIREMENTS, Libero, LiberoScene, Task, read_states

_SUITES = ("spatial", "object", "goal", "10")
_CHANGES = ("lan", "object", "swap", "task")
_INSTALL = "python -m pip install --no-deps --config-settings editable_mode=compat -e"
# The first that fits a task's name is its kind.
_KINDS = {
    "language": r"_language_\d",
    "noise": r"_noise_\d",
    "robot": r"_initstate_[1-9]",
    "camera": r"_view_\d",
    "layout": r"_add_\d|_level\d",
    "light": r"_light_\d",
    "background": r"_(table|tb)_\d",
}
_NOISES = ("motion_blur", "gaussian_blur", "zoom_blur", "fog", "glass_blur")
_SEVERITIES, _FOG_SIZE = 10, 256


class _Fork(Libero):
    """Its makers' code imports as `libero`, in place of LIBERO. RLinf's build has its own name."""

    def module(self) -> str:
        renamed = self.name.replace("-", "")
        return f"{renamed}.{renamed}" if importlib.util.find_spec(renamed) else super().module()

    @classmethod
    def remedy(cls) -> str:
        return f"{super().remedy()} {cls.package.by_hand}"


class LiberoPro(_Fork):
    """A suite is one of LIBERO's and one change, as in `goal-swap`."""

    name = "libero-pro"
    package = Package(
        "libero",
        [*REQUIREMENTS, "gym==0.26.2"],
        Libero.package.pythons,
        ["bddl==1.0.1"],
        "Then, with that Python: `git clone https://github.com/Zxy-MLlab/LIBERO-PRO && "
        f"{_INSTALL} LIBERO-PRO`, and for its tasks `hf download zhouxueyang/LIBERO-Pro "
        "--repo-type dataset --local-dir LIBERO-PRO/libero/libero`.",
    )

    def folders(self) -> dict[str, str]:
        return {f"{s}-{change}": f"libero_{s}_{change}" for s in _SUITES for change in _CHANGES}

    def is_reworded(self, task: Task) -> bool:
        """These keep the names of the tasks that they were made from."""
        return task.folder.endswith(("_lan", "_task"))

    def states(self, task: Task) -> np.ndarray:
        if not self.problem(task).exists():
            raise SimError(f"{self.problem(task)} is missing. {self.remedy()}")
        return super().states(task)


def _kind(name: str) -> str | None:
    return next((kind for kind, mark in _KINDS.items() if re.search(mark, name)), None)


class _NoisyScene(LiberoScene):
    """The fork spoils an image in every step. This spoils only those that are drawn."""

    def reset(self, seed: int) -> None:
        self.seed = max(seed, ~seed)
        super().reset(seed)

    def render(self, camera: str, size: int) -> np.ndarray:
        image = super().render(camera, size)
        if camera != "agentview" or not self.wrapper.noise:
            return image
        kind, severity = divmod(self.wrapper.noise - 1, _SEVERITIES)
        spoil = getattr(self.world.part("envs.env_wrapper"), _NOISES[kind])
        picture = self.world.need("PIL.Image").fromarray(image)
        with drawing_from(self.seed, self.env.timestep):
            return np.asarray(spoil(picture, severity=severity + 1), np.uint8)


class LiberoPlus(_Fork):
    """Each task is tried once. `camera` and `goal-camera` are the tasks with one kind of change."""

    name = "libero-plus"
    package = Package(
        "libero",
        [*REQUIREMENTS, "gym==0.26.2", "scikit-image", "wand"],
        Libero.package.pythons,
        ["bddl==1.0.1"],
        "Then `apt install libmagickwand-dev`, and with that Python: `git clone "
        f"https://github.com/sylvestf/LIBERO-plus && {_INSTALL} LIBERO-plus`. Get its assets with "
        "`hf download Sylvest/LIBERO-plus assets.zip --repo-type dataset --local-dir .`, and "
        "unzip them so that they are LIBERO-plus/libero/libero/assets.",
    )

    def folders(self) -> dict[str, str]:
        return {suite: f"libero_{suite}" for suite in _SUITES}

    def catalog(self) -> tuple[dict[str, Task], dict[str, list[str]]]:
        tasks, suites = super().catalog()
        for short, task in tasks.items():
            if not (kind := _kind(task.name)):
                raise SimError(f"The LIBERO in {self.root} is not LIBERO-Plus. {self.remedy()}")
            for group in (kind, f"{task.suite}-{kind}"):
                suites.setdefault(group, []).append(short)
        return tasks, suites

    def part(self, name: str) -> Any:
        try:
            return super().part(name)
        except ImportError as error:  # wand's, when ImageMagick is missing
            why = str(error).partition("\n")[0]
            raise SimError(f"{self.name} does not load ({why}) {self.remedy()}") from None

    def states(self, task: Task) -> np.ndarray:
        """Only a new layout has states of its own."""
        folder, name = self.root / "init_files", task.name
        if _kind(name) == "layout":
            folder /= "libero_newobj"
        else:
            name = re.split(r"_(?:language|view|light|table|tb)_\d", name)[0]
        return read_states(folder / task.folder / f"{name}.pruned_init")

    def trials(self, task: Task) -> int:
        return 1

    def is_reworded(self, task: Task) -> bool:
        return _kind(task.name) == "language"

    def open(self, task: str) -> Scene:
        if _kind(self.tasks[task].name) == "noise" and self.size > _FOG_SIZE:
            raise SimError(f"{task} adds noise made for {_FOG_SIZE} pixels. Lower env.kwargs.size.")
        return _NoisyScene(self.tasks[task], self)
