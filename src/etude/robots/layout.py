"""What follows from a robot's keys alone."""

from typing import Any

from etude.robots.config import RobotConfig
from etude.robots.rig import Rig
from etude.robots.spaces import Spaces
from etude.robots.task import Task


class Layout:
    def __init__(self, config: RobotConfig) -> None:
        self.config, self.rig = config, Rig(config)
        self.spaces, self.task = Spaces(config, self.rig), Task(config, self.rig.limbs)

    def describe(self) -> dict[str, Any]:
        return {
            "embodiment": self.spaces.embodiment.to_json(),
            "ranges": [[j.low, j.high] for limb in self.rig.limbs for j in limb.joints],
            "instruction": self.config.task.instruction,
            "has_goal": bool(self.task.goals),
            "has_teleop": bool(self.rig.teleop) or self.config.operator == "scripted",
            "dry_run": self.config.dry_run,
        }
