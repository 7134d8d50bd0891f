"""Stand-ins for the packages of arms that are not on PyPI. Each arm is at once where it is sent."""

import enum
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from support.fake_packages import provide


def gim(monkeypatch):
    """gim_arm_control, as RLinf a3816b596 calls it in gim_arm/gim_arm_controller.py."""
    reading = SimpleNamespace(
        position=np.array([0.1, -1, 1, 0, 0, 0]), gripper_position=-0.1, has_fault=False
    )
    arm = SimpleNamespace(reading=reading, starts=True, calls=[], target=np.zeros(6), mode=None)

    def config(can_interface, arm_variant, enable_gripper, gripper_type):
        return can_interface, arm_variant, enable_gripper, gripper_type

    class GimArmController:
        gripper_open_position, gripper_closed_position = -0.2, 0.0

        def __init__(self, config):
            arm.config = config

        def start(self, return_to_zero=True):
            arm.calls.append(("start", return_to_zero))
            return arm.starts

        def stop(self):
            arm.calls.append(("stop",))

        def get_reading(self):
            return arm.reading

        def set_mode(self, mode):
            arm.mode, reading.position = mode.name, arm.target

        def set_feedforward_target(self, q, dq, ddq):
            arm.target = q
            if arm.mode:
                reading.position = q

        def set_gripper(self, position):
            reading.gripper_position = position

    modes = enum.Enum("ControlMode", "IDLE MOMENTUM_OBSERVER")
    names = {"GimArmController": GimArmController, "ControllerConfig": config, "ControlMode": modes}
    provide(monkeypatch, {"gim_arm_control": names})
    return arm


def airbot(monkeypatch):
    """airbot_py 5.1, from its airbot_py/arm.py. Return the servers of a DOS-W1 by their ports."""
    servers = {
        port: SimpleNamespace(
            joints=[port % 10 / 10] * 6, eef=0.024, mode=None, silent=False, free=True, clients=0
        )
        for port in range(50050, 50054)
    }

    class AIRBOTPlay:
        def __init__(self, url="localhost", port=50051):
            self._server, self._feedback_jointstates = servers.get(port), None

        def connect(self):
            if self._server:
                self._server.clients += 1
            return self._server is not None

        def disconnect(self):
            self._server.clients -= 1
            return True

        def get_joint_pos(self):
            if not self._server.silent:
                self._feedback_jointstates = list(self._server.joints)
            return list(self._feedback_jointstates)

        def get_eef_pos(self):
            return [self._server.eef]

        def set_speed_profile(self, profile):
            self._server.profile = profile.name

        def switch_mode(self, mode):
            if self._server.free:
                self._server.mode = mode.name
            return self._server.free

        def servo_joint_pos(self, joint_pos):
            assert self._server.mode == "SERVO_JOINT_POS"
            assert {type(position) for position in joint_pos} == {float}
            self._server.joints = joint_pos

        def servo_eef_pos(self, pos):
            assert self._server.mode == "SERVO_JOINT_POS"
            (self._server.eef,) = pos

    names = {
        "AIRBOTPlay": AIRBOTPlay,
        "RobotMode": enum.Enum("RobotMode", {"PLANNING_POS": 10, "SERVO_JOINT_POS": 20}),
        "SpeedProfile": enum.Enum("SpeedProfile", "DEFAULT SLOW FAST", start=0),
    }
    provide(monkeypatch, {"airbot_py.arm": names})
    return servers


@contextmanager
def turtle2(monkeypatch):
    """ROS Noetic's rospy, and turtle2_controller's Turtle2Controller.py and controllers.py.

    The module's path is the one that RLinf a3816b596 imports in turtle2_smooth_controller.py.
    """
    poses = [[0.1, 0.2, 0.1, 0.3, 0.2, 0.1, 1.0], [0.2, -0.2, 0.1, 0.0, 0.5, 0.0, 2.5]]
    robot = SimpleNamespace(poses=poses, sent=[], silent=set(), master=True, controllers=0)
    subscribers, ended = [], threading.Event()

    class Turtle2Controller:
        def __init__(self, init_node=False):
            robot.controllers += 1

        def arms_data(self):
            return robot.poses

        def arms_control(self, cmd_l, cmd_r):
            robot.poses = [cmd_l, cmd_r]
            robot.sent.append(robot.poses)

    def init_node(name, argv=None, anonymous=False, log_level=None, disable_signals=False):
        assert robot.master and disable_signals

    def subscribe(name, data_class, callback=None, callback_args=None):
        side = ["/follow1_pos_back", "/follow2_pos_back"].index(name)
        subscribers.append((side, lambda: callback(data_class(), callback_args)))

    def publish():
        while not ended.wait(0.005):
            for side, deliver in subscribers:
                if side not in robot.silent:
                    deliver()

    modules = {
        "turtle2_basic.turtle2_controller.Turtle2Controller": {
            "Turtle2Controller": Turtle2Controller
        },
        "rospy": {"init_node": init_node, "Subscriber": subscribe, "AnyMsg": object},
        "rosgraph": {"is_master_online": lambda master_uri=None: robot.master},
    }
    provide(monkeypatch, modules)
    threading.Thread(target=publish, daemon=True).start()
    try:
        yield robot
    finally:
        ended.set()
