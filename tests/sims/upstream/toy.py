"""An adapter that needs only NumPy. Tests put it into a copy of `sims`, in PushT's place."""

import os
import time

import numpy as np

from .base import Facts, Package, cameras_of, tasks_of
from .copies import Copies, Scene


class Dot(Scene):
    """State: x, height, the gripper's opening, and the seed. It succeeds above the height 1."""

    def __init__(self, task, fault):
        self.task, self.fault = task, fault

    def reset(self, seed):
        if self.fault == "log":
            with open("starts.txt", "a") as file:
                print(self.task, seed, file=file)
        rng = np.random.default_rng(None if self.fault == "unseeded" else seed % 2**32)
        self.now = np.array([rng.uniform(), 0, 0, seed if seed < 0 else 0])

    def step(self, action):
        if action[0] == -1 and self.fault in ("dies", "raises"):
            os._exit(9) if self.fault == "dies" else [][0]
        if self.fault == "hangs" or (self.fault == "at_-2" and self.now[3] == -2):
            time.sleep(99) if self.fault == "hangs" else os._exit(9)
        self.now[1:3] += 0.1 * action * [1, -1 if self.fault == "gripper" else 1]
        won = self.now[1] > 1 or self.fault == "won"
        return float(action[0]), bool(self.now[1] > 1), False, float(won)

    def state(self):
        return self.now

    def image(self, camera):
        rows, columns = np.mgrid[:32, :32]
        near = np.hypot(rows - 24 + 10 * self.now[1], columns - 8 - 16 * self.now[0])
        image = np.uint8(255 * np.exp(-(near**2) / 20))[..., None].repeat(3, 2)
        return image[::-1] if self.fault == "flipped" else image

    def instruction(self):
        return "rise é" + self.task


class PushT(Copies):
    name, package = "pusht", Package("numpy")

    def __init__(self, task, count, cameras=(), fault=None):
        super().__init__()
        tasks, self.fault = tasks_of(task, "abc"), fault
        body = {"cameras": cameras_of(cameras, ["side"], 32), "state_size": 4, "action_size": 2}
        body.update(action_low=[-1, -1], action_high=[1, 1])
        limits, official = (
            [table["abc".index(t)] for t in tasks] for table in ([20, 4, 6], [3, 5, 2])
        )
        self.facts = Facts(tasks, limits, body, official)
        self.facts.rise, self.facts.grip = ("side", [1, 0]), ([0, 1], [0, -1], 2)

    def open(self, task):
        return Dot(task, self.fault)
