"""The tasks whose environment is a robot."""

from etude.algorithms.imitation import HGDAgger
from etude.algorithms.off_policy import OffPolicy
from etude.core.errors import InputError
from etude.core.interfaces import Algorithm, ImitationConfig, LabellingConfig
from etude.run.tasks.base import Task
from etude.run.tasks.embodied.steered import SteeredTask
from etude.run.tasks.embodied.task import EmbodiedTask
from etude.run.tasks.robot.control import RobotReplayTask
from etude.run.tasks.robot.embodied import RobotEmbodiedTask, RobotSteeredTask


def on_a_robot(usual: type[Task], algorithm: type[Algorithm] | None) -> type[Task]:
    if algorithm and not issubclass(algorithm, OffPolicy | HGDAgger):
        config = algorithm.Config
        if issubclass(config, LabellingConfig) or not issubclass(config, ImitationConfig):
            raise InputError(
                "A robot's operator and its limits change actions, which this algorithm can't "
                "learn from. Use the recipe rlpd, sac, dsrl, rlt or hg-dagger."
            )
    if issubclass(usual, SteeredTask):
        return RobotSteeredTask
    return RobotEmbodiedTask if issubclass(usual, EmbodiedTask) else RobotReplayTask
