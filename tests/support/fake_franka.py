"""Runs franky-sim, which serves Franka's protocol from a MuJoCo FR3, in a process of its own."""

import json
import select
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

HOME = (0.0, 0.0, 0.0, -1.57, 0.0, 1.57, 0.785)


class Frankas:
    def __init__(self, process):
        self.process = process
        self.addresses = self._answer()

    def _answer(self):
        assert select.select([self.process.stdout], [], [], 120)[0], "franky-sim does not answer"
        return json.loads(self.process.stdout.readline())

    def _ask(self, request, arm):
        print(request, arm, file=self.process.stdin, flush=True)
        return self._answer()

    def state(self, arm=0):
        """Return q, width, time, flange (4 x 4), connected, controlled, grasping and recoveries."""
        return self._ask("state", arm)

    def collide(self, arm=0):
        """Abort its motion with a reflex, which franky-sim itself never does."""
        self._ask("collide", arm)

    def mute(self, arm=0):
        """Stop the stream of states of an arm and its hand, until `unmute`."""
        self._ask("mute", arm)

    def unmute(self, arm=0):
        self._ask("unmute", arm)

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def frankas(count=1):
    """Yield `Frankas`, each with a hand. Connect to its `addresses` with realtime=false."""
    pytest.importorskip("franky", reason="Run: make test-robots")
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        pytest.skip("franky-sim listens on every interface. Run under tests/support/isolated.")
    command, pipe = [sys.executable, "-P", __file__, str(count)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield Frankas(process)
        finally:
            process.kill()


def _serve(count):
    import numpy as np
    from franky_sim import SimulationServer
    from franky_sim import franka_robot_protocol as protocol
    from franky_sim.mujoco_simulator import MujocoSimulator

    recoveries = {}
    recover = protocol.AutomaticErrorRecoveryCommand.handle

    def count_recovery(command, arm):
        recoveries[arm] = recoveries.get(arm, 0) + 1
        recover(command, arm)

    protocol.AutomaticErrorRecoveryCommand.handle = count_recovery

    def act(request, arm):
        if request == "collide":
            motion, status = arm.current_motion_id, protocol.MoveStatus.kReflexAborted
            arm.stop_motion(send_preemption_signal=False)
            arm.reset_current_motion_id()
            protocol.BaseCommand.send_response(
                arm._tcp_socket, protocol.RobotCommand.kMove, motion, status
            )
        elif request == "mute":
            arm.send_state = lambda: None
        elif request == "unmute":
            vars(arm).pop("send_state", None)
        state = arm.robot_state
        tip, tool = (np.reshape(pose, (4, 4)).T for pose in (state.O_T_EE, state.F_T_EE))
        return {
            "q": list(arm.robot.inner_state.q),
            "width": arm.robot.hand_width,
            "time": simulator.data.time,
            "flange": (tip @ np.linalg.inv(tool)).tolist(),
            "connected": arm.tcp_connected,
            "controlled": arm.current_motion_id > 0,
            "grasping": bool(arm.gripper_server._is_grasping),
            "recoveries": recoveries.get(arm, 0),
        }

    with MujocoSimulator() as simulator:
        for index in range(count):
            simulator.add_robot(HOME, position=(0, 2 * index, 0))
        with SimulationServer(simulator) as server:
            print(json.dumps([arm.hostname for arm in server.robot_servers]), flush=True)
            while True:
                server.run_once()
                if select.select([sys.stdin], [], [], 0)[0]:
                    if not (words := sys.stdin.readline().split()):
                        return
                    answer = act(words[0], server.robot_servers[int(words[1])])
                    print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
