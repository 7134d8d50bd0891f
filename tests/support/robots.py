"""Parts of a robot that need no simulator, and an operator at an attached terminal."""

import contextlib
import socket
import threading
import time
from pathlib import Path

import numpy as np

from etude.robots import Arm, Camera, Gripper, Joint, console
from etude.robots.arms.mujoco import MujocoArm
from etude.robots.client import Hosted, Robot


class Jaw(Gripper):
    joint, opening = Joint("gripper", 0, 0.08, 1, "m"), 0.04

    def connect(self):
        pass

    close = enable = connect

    def read(self):
        return 0.04  # it holds something

    def command(self, opening):
        self.opening = opening


class Ideal(Arm):
    """The MuJoCo arm's joints, which go `follows` of the way to each command at once."""

    simulated, joints, chain, follows = True, MujocoArm.joints, MujocoArm.chain, 1.0

    def __init__(self, config):
        super().__init__(config)
        self.position, self.sent, self.gripper = np.zeros(5), [], Jaw(None)

    def connect(self):
        pass

    close = enable = connect

    def read(self):
        return self.position

    def command(self, target):
        self.sent.append(target)
        self.position = self.position + self.follows * (target - self.position)


class Chainless(Ideal):
    chain = None


class Flicker(Camera):
    """It freezes while there is a file named `frozen`."""

    def connect(self):
        pass

    close = connect

    def read(self):
        time.sleep(0.005)
        while Path("frozen").exists():
            time.sleep(0.005)
        return np.random.default_rng().integers(256, size=(24, 32, 3), dtype=np.uint8)


class Freezing:
    """A teleoperator who freezes the camera for a while, in their first episode."""

    episodes = 0

    def reset(self):
        self.episodes += 1
        if self.episodes == 1:
            Path("frozen").touch()
            threading.Timer(1, Path("frozen").absolute().unlink).start()

    def __call__(self, obs, proposed, expert):
        return obs["state"]


def turned_left(obs):
    return float(obs["images"]["top"].shape == (16, 16, 3) and obs["state"][0] > 0.05)


IDEAL = {"driver": "support.robots:Ideal"}
CAMERA = {"driver": "support.robots:Flicker", "size": [16, 16]}
GOAL = [0.24, 0.03, 0.16]
QUICK = {
    "rate": 200,
    "watchdog": 10,
    "joint_speed": 4,
    "tip_speed": 1.2,
    "operator": "scripted",
    "arms": {"arm": IDEAL | {"limits": {"speed": 4}}},
    "task": {"goal": {"arm": GOAL}, "spread": 0.1, "instruction": "reach"},
}


class Operator:
    def __init__(self, number=None):
        self.line, self.heard = console.connect(number), ""
        self.line.settimeout(60)

    def awaits(self, words):
        while words not in self.heard:
            more = self.line.recv(4096)
            assert more, self.heard
            self.heard += more.decode()
        said, _, self.heard = self.heard.partition(words)
        return said

    def presses(self, keys):
        self.line.sendall(keys.encode())

    def approves(self, words="Press y"):
        self.awaits(words)
        self.presses("y")


@contextlib.contextmanager
def station(keys):
    """Yield a robot in its own process, a client of it, and its operator."""
    with contextlib.closing(Hosted(keys, "Robot", "127.0.0.1", terminal=False)) as hosted:
        operator = Operator(hosted.process.pid)
        with contextlib.closing(Robot(hosted.address, "one")) as robot, operator.line:
            yield hosted, robot, operator


class Cable:
    """Carries one connection to a port on loopback, and can go silent without closing it."""

    def __init__(self, port):
        self.cut, self._listener = False, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._join, args=[port], daemon=True).start()

    def _join(self, port):
        with self._listener:
            self._ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for ends in (self._ends, self._ends[::-1]):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(2**16)) and not self.cut:
                sink.sendall(data)
