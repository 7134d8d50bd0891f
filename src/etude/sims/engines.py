"""What the adapters of engines that run on a GPU share."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .base import SimError, tasks_of
from .copies import Copies, Scene


def one_task(text: str, tasks: Iterable[str]) -> str:
    asked = tasks_of(text, tasks)
    if len(asked) > 1:
        raise SimError(f"env.id names {len(asked)} tasks, but this simulator loads one. Give one.")
    return asked[0]


def bounds(low: Any, high: Any) -> dict[str, list[float]]:
    """Return the body's limits of actions, unless there are none."""
    if not np.isfinite([low, high]).all():
        return {}
    return {"action_low": np.ravel(low).tolist(), "action_high": np.ravel(high).tolist()}


def nothing(*args: Any, **kwargs: Any) -> None:
    """Take the place of a method that must not run."""


@contextlib.contextmanager
def replaced(owner: Any, method: str, substitute: Any = nothing) -> Iterator[None]:
    own = vars(owner).get(method)
    setattr(owner, method, substitute)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, method)
        else:
            setattr(owner, method, own)


class GlobalRandom:
    """The generators that these engines draw from. A trainer may too, so they are put back."""

    def __init__(self, torch: Any) -> None:
        self._generators = [torch.default_generator, *torch.cuda.default_generators]

    def __enter__(self) -> GlobalRandom:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch = [generator.get_state() for generator in self._generators]
        return self

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for generator in self._generators:
            generator.manual_seed(seed)

    def __exit__(self, *error: Any) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in zip(self._generators, self._torch):
            generator.set_state(state)


class Single(Copies):
    """A benchmark whose scene fills the engine, so that each slot needs a process of its own."""

    alone, slots = True, 1

    def first(self, task: str) -> Any:
        """Open a scene to learn the facts from, and keep it for the first episode."""
        scene: Scene = self.open(task)
        self._spare.append((task, scene))
        return scene
