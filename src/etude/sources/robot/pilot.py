"""The process in which a policy drives one robot. It never waits for the learner."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from safetensors.torch import load

from etude.core import seeds, store
from etude.core.embodiment import Embodiment, Observation, as_batch
from etude.core.errors import Interrupted
from etude.core.rng import Rng
from etude.core.tree import tree_map
from etude.data.spool import Spool
from etude.envs.robot import for_control
from etude.rewards.embodied import SuccessReward
from etude.robots.client import Address, Lost, Robot, Step
from etude.robots.host import hurry


class Direct:
    """A control policy, which takes one step a turn."""

    def __init__(self, policy: Any, body: Embodiment) -> None:
        self.policy, self.body = policy, body

    def _act(self, obs: Any, key: int) -> Any:
        device = next(self.policy.parameters()).device
        tensors = tree_map(lambda x: torch.from_numpy(x).to(device), obs)
        with torch.no_grad():
            outputs = self.policy.act(tensors, None, Rng(torch.tensor([key], device=device)))[0]
        return tree_map(lambda x: x[0].numpy(force=True), outputs)

    def think(self, obs: Observation, key: int) -> tuple[Any, np.ndarray, np.ndarray]:
        """Return what the learner sees, the action that it chose, and the robot's [H, D]."""
        seen = for_control(obs, self.body)
        action = self._act(tree_map(lambda x: x[None], seen), key)["action"]
        return seen, action, action[None]

    def taken(self, action: np.ndarray, steps: list[Step]) -> np.ndarray | None:
        """Return the learner's action that these steps amount to, if there is one."""
        return self.policy.to_env(steps[0].executed)


class Steered(Direct):
    """DSRL's action is noise, and none is known that would give a person's steps."""

    def think(self, obs: Observation, key: int) -> tuple[Any, np.ndarray, np.ndarray]:
        outputs = self._act(as_batch(obs, self.body.cameras), key)
        return outputs["seen"], outputs["action"], outputs["chunk"]

    def taken(self, action: np.ndarray, steps: list[Step]) -> np.ndarray | None:
        if self.policy.steering.name == "dsrl":
            return None if any(step.intervened or step.late for step in steps) else action
        executed = np.array([step.executed for step in steps])
        return self.policy.actor.to_env(np.concatenate([executed, action[len(steps) :]]))


@dataclass(frozen=True)
class Orders:
    brain: Direct
    reward: SuccessReward | None
    sight: Embodiment
    connect: Callable[..., Robot]
    limit: int
    gamma: float


class Pilot:
    """A thread drives, and the learner calls the methods."""

    def __init__(self, orders: Orders, spool: Spool, key: int) -> None:
        self.orders, self.spool, self._key = orders, spool, key
        self._next = max(spool.numbers(), default=-1) + 1
        self._weights = store.weights(orders.brain.policy, frozen=False)
        self._offered: tuple[int, dict[str, torch.Tensor]] | None = None
        self._version, self._pausing = -1, threading.Event()
        self._driver, self._writer = ThreadPoolExecutor(1, "drive"), ThreadPoolExecutor(1, "write")
        self._driving: Future[None] | None = None
        self._writing: list[Future[None]] = []
        torch.set_num_threads(1)
        blank = {n: np.zeros((*size, 3), np.uint8) for n, size in orders.sight.cameras.items()}
        state = np.zeros(orders.sight.state_size, np.float32)
        orders.brain.think({"images": blank, "state": state, "instruction": "warm up"}, 0)
        hurry()

    def offer(self, version: int, weights: bytes) -> None:
        self._offered = version, load(weights)

    def go(self, address: Address) -> None:
        self._pausing.clear()
        self._driving = self._driver.submit(self._drive, address)

    def trouble(self) -> str | None:
        """Return why it has lost its robot, if it has. Raise whatever else has gone wrong."""
        while self._writing and self._writing[0].done():
            self._writing.pop(0).result()
        try:
            return self._driving.result() if self._driving and self._driving.done() else None
        except Lost as error:
            return str(error)

    def pause(self) -> None:
        """End the episode, and return once it is on disk and the arms hold."""
        self._pausing.set()
        self._driver.submit(lambda: self._writer.submit(bool).result()).result()
        self.trouble()

    def close(self) -> None:
        self.pause()

    def _heed(self) -> None:
        if self._pausing.is_set():
            raise Interrupted

    def _drive(self, address: Address) -> None:
        with (
            contextlib.suppress(Interrupted),
            contextlib.closing(self.orders.connect(address, heed=self._heed)) as robot,
        ):
            while True:
                turns: list[dict[str, Any]] = []
                try:
                    self._play(robot, turns)
                finally:  # what was played before a failure is true all the same
                    if len(turns) > 1:
                        self._writing.append(self._writer.submit(self._write, self._next, turns))
                        self._next += 1

    def _think(self, obs: Observation, key: int) -> tuple[Any, np.ndarray, np.ndarray]:
        if (offered := self._offered) and offered[0] != self._version:
            store.copy_weights(self._weights, offered[1], "The learner's policy")
            self._version = offered[0]
        return self.orders.brain.think(obs, key)

    def _play(self, robot: Robot, turns: list[dict[str, Any]]) -> None:
        """Each turn but the first holds the steps that led to its observation."""
        orders, seed = self.orders, seeds.episode_seed(self._key, "train", 0, self._next)
        obs = robot.reset(seed, orders.limit, "assists", orders.reward is None)
        seen, action, chunk = self._think(obs, seeds.key(seed, 0))
        turns.append({"obs": seen})
        while True:
            *steps, last = self._execute(robot, chunk)
            if last.cut and (last.spoilt or not steps):
                spoilt = last.spoilt - len(steps)
                while spoilt > 0 and len(turns) > 1:
                    spoilt -= turns.pop()["length"]
                return
            steps += [] if last.cut else [last]
            turn = self._outcome(robot, steps, action)
            seen, action, chunk = self._think(steps[-1].obs, seeds.key(seed, len(turns)))
            turns.append(turn | {"obs": seen})
            if last.done or turn["terminated"]:
                return robot.finish()

    def _execute(self, robot: Robot, chunk: np.ndarray) -> list[Step]:
        """Once the operator has taken over, the rest of the chunk is theirs until they let go."""
        steps: list[Step] = []
        for planned in chunk:
            was_taken = bool(steps) and steps[-1].intervened
            steps.append(step := robot.step(None if was_taken else planned))
            if step.done or step.late or (was_taken and not step.intervened):
                break
        return steps

    def _outcome(self, robot: Robot, steps: list[Step], action: np.ndarray) -> dict[str, Any]:
        orders, last = self.orders, steps[-1]
        report = {
            "rewards": np.array([[step.reward for step in steps]], np.float32),
            "terminated": np.array([last.terminated]),
        }
        if orders.reward and not last.terminated:  # a key of the operator's has the last word
            report["obs"] = as_batch(last.obs, orders.sight.cameras)  # type: ignore[assignment]
            report |= {
                "truncated": np.array([last.truncated]),
                "mask": np.ones((1, len(steps)), bool),
            }
            orders.reward.rewrite(report)
        taken, rewards = orders.brain.taken(action, steps), report["rewards"][0]
        known = robot.facts["has_goal"]
        return {
            "action": (action if taken is None else taken).astype(np.float32),
            "usable": taken is not None,
            "reward": np.float32(rewards @ orders.gamma ** np.arange(len(steps))),
            "terminated": report["terminated"][0],
            "length": len(steps),
            "version": self._version,
            "steps": {
                "executed": np.array([step.executed for step in steps]),
                "intervened": np.array([step.intervened for step in steps]),
                "late": np.array([step.late for step in steps]),
                "reward": rewards,
                "success": np.array([step.success for step in steps])
                | ((rewards > 0) & (not known)),
            },
        }

    def _write(self, number: int, turns: list[dict[str, Any]]) -> None:
        def stacked(parts: list[Any]) -> Any:
            return tree_map(lambda *rows: np.array(rows), *parts)

        obs = stacked([turn.pop("obs") for turn in turns])
        steps = tree_map(lambda *rows: np.concatenate(rows), *(t.pop("steps") for t in turns[1:]))
        self.spool.write(number, {"obs": obs, "turns": stacked(turns[1:]), "steps": steps})
