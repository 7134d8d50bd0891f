"""Scores any policy on a robot, which does not wait for the next chunk if that can be helped."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from etude.core.embodiment import Observation
from etude.core.scores import Scores
from etude.robots.client import Robot, Step

Predict = Callable[[Observation], np.ndarray]
"""Returns an action, or a chunk of them."""
_FILMED = 150


class Lookahead:
    """Asks for the next chunk while the last actions of this one execute.

    As many of its first actions as were taken meanwhile are dropped, as their time has passed.
    """

    def __init__(self, predict: Predict, period: float) -> None:
        self._predict, self._period = predict, period
        self._thread, self._lead = ThreadPoolExecutor(1, "predict"), 0
        self._plan: list[np.ndarray] = []
        self._asked: Future[np.ndarray] | None = None

    def _chunk(self, obs: Observation) -> np.ndarray:
        started = time.monotonic()
        chunk = np.atleast_2d(self._predict(obs))
        periods = (time.monotonic() - started) / self._period
        self._lead = min(len(chunk) // 2, math.ceil(1.25 * periods))
        return chunk

    def __call__(self, obs: Observation) -> np.ndarray:
        if self._asked is None and len(self._plan) <= self._lead:
            self._asked, self._left = self._thread.submit(self._chunk, obs), len(self._plan)
        if self._asked and (self._asked.done() or not self._plan):
            passed = self._left - len(self._plan)
            self._plan, self._asked = list(self._asked.result()[passed:]), None
        return self._plan.pop(0) if self._plan else self(obs)

    def forget(self) -> None:
        self._plan, self._asked = [], None

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def perform(
    robot: Robot, predict: Predict, begin: Callable[[], Any], seeds: Iterable[int], limit: int
) -> Scores:
    """An episode in which the operator takes over is a failure. `begin` is called before each."""
    rewards, successes, helped, cut, frames = [], [], [], 0, list[np.ndarray]()
    period = 1 / robot.units.embodiment.fps  # type: ignore[operator]
    with contextlib.closing(Lookahead(predict, period)) as policy:
        for seed in seeds:
            obs, steps = robot.reset(seed, limit, "watches"), list[Step]()
            begin()
            policy.forget()
            while not (steps and steps[-1].done):
                step = robot.step(None if steps and steps[-1].intervened else policy(obs))
                if step.late or step.intervened:
                    policy.forget()
                if (obs := step.obs)["images"] and len(frames) < _FILMED and len(steps) % 4 == 0:
                    frames.append(next(iter(obs["images"].values())))
                steps.append(replace(step, obs={}))
            helped.append(any(step.intervened for step in steps))
            rewards.append(0.0 if helped[-1] else sum(step.reward for step in steps))
            successes.append(float(any(step.success for step in steps) and not helped[-1]))
            cut += bool(steps[-1].cut)
    measures = {"intervened": list(map(float, helped))} if any(helped) else {}
    return Scores(rewards, successes, first_actions=frames, measures=measures, crashed=cut)
