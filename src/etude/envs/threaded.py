"""Environments that step on another thread, so that this one can act in the meantime."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from etude.core import timeline
from etude.envs.base import Envs, StepResult


class ThreadedEnvs(Envs):
    """They are built, stepped and closed on `thread`, as an OpenGL context needs."""

    def __init__(self, build: Callable[[], Envs], thread: Executor) -> None:
        self._thread, self._inner = thread, thread.submit(build).result()
        inner = self._inner
        super().__init__(inner.num_envs, inner.single_observation_space, inner.single_action_space)

    def rebuild(self, episodes: Sequence[int], actions: Sequence[Any]) -> Any:
        return self._thread.submit(self._inner.rebuild, episodes, actions).result()

    def begin(self, actions: np.ndarray) -> Callable[[], StepResult]:
        stepping = self._thread.submit(timeline.timed("simulate", self._inner.step), actions)
        return timeline.timed("wait for env", stepping.result)

    def step(self, actions: np.ndarray) -> StepResult:
        return self.begin(actions)()

    def close_extras(self, **_: Any) -> None:
        self._thread.submit(self._inner.close).result()
