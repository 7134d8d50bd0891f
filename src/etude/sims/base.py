"""What an adapter offers: copies of a benchmark's tasks, in numbered slots."""

from __future__ import annotations

import contextlib
import difflib
import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np


class SimError(Exception):
    """A name, a setting, a package or an asset is wrong or missing. The message gives the fix."""


@dataclass(frozen=True)
class Package:
    """How a simulator is had."""

    module: str
    """What is imported."""
    requirements: Sequence[str] = ()
    """Pinned, for `etude doctor --install`. Empty if pip can't install it."""
    pythons: tuple[int, int] = (8, 13)
    """The first and the last minor version of Python 3 that those fit."""
    without_dependencies: Sequence[str] = ()
    """Installed after them, with --no-deps."""
    by_hand: str = ""
    """What is left to do, with its exact commands."""


@dataclass
class Facts:
    """What is known of a simulator once it is open. All of it is JSON."""

    tasks: list[str]
    limits: list[int]
    """The benchmark's step limit for each task."""
    body: dict[str, Any]
    """The fields of `etude.core.embodiment.Embodiment`."""
    official: list[int] = field(default_factory=list)
    """How many initial states the benchmark's protocol has for each task, if it has any."""
    success_at_end: bool = False
    """Whether only the last step's success counts, and not that of any step."""
    has_expert: bool = False
    lockstep: bool = False
    """Whether all slots advance together, so that those left out of a step lose their episode."""
    rise: tuple[str, list[float]] | None = None
    """A fixed camera, and an action that moves the robot toward the top of its image."""
    grip: tuple[list[float], list[float], int] | None = None
    """An action that opens the gripper, one that closes it, and a state that grows as it opens.

    For a state that shrinks instead, give `~index`.
    """


class Simulator(ABC):
    """Nothing resets by itself, and nothing is drawn until it is asked for.

    A subclass takes `(task, count, **options)`, where `task` is what follows the slash in `env.id`
    and the options are `env.kwargs`. It sets `facts`. `rows` are slots, in ascending order.
    """

    name: ClassVar[str]
    package: ClassVar[Package]
    alone: ClassVar[bool] = False
    """Whether a process can hold only one, so that each gets a process of its own."""
    slots: ClassVar[int | None] = None
    """How many slots a process can hold, if that is limited."""
    facts: Facts

    @abstractmethod
    def reset(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        """Start episodes, and leave the other slots alone.

        The same seed and task give the same episode in any slot. A seed below 0 stands for the
        official initial state number `~seed`. Other seeds give states that are not among those.
        """

    @abstractmethod
    def step(self, rows: np.ndarray, actions: np.ndarray) -> Sequence[np.ndarray]:
        """Return reward, terminated, truncated and success, which is NaN if the task has none.

        The caller enforces the step limit, and may set another.
        """

    @abstractmethod
    def observe(self, rows: np.ndarray) -> dict[str, Any]:
        """Return `images` {camera: upright uint8 [N, H, W, 3]}, `state` and `instruction` texts.

        Images may be torch tensors, on any device.
        """

    def lost(self, rows: np.ndarray) -> np.ndarray:
        """Say whose episodes a crash has cut short."""
        return np.zeros(len(rows), bool)

    def advise(self, rows: np.ndarray) -> np.ndarray:
        """Return what the scripted expert would do next."""
        raise NotImplementedError

    def draw(self, rows: np.ndarray) -> np.ndarray:
        """Return uint8 [N, H, W, 3] pictures for people to look at."""
        if not self.facts.body["cameras"]:
            raise SimError(f"{self.name} draws only with a camera. Set env.kwargs.cameras.")
        return to_numpy(next(iter(self.observe(rows)["images"].values())))

    def close(self) -> None:  # noqa: B027 - not every simulator holds anything
        """Release the simulator."""

    @classmethod
    def need(cls, module: str | None = None) -> Any:
        """Import a part of the simulator, or say how to get it."""
        try:
            return importlib.import_module(module or cls.package.module)
        except ModuleNotFoundError as error:
            raise SimError(
                f"{cls.name} needs '{error.name}', which is missing. {cls.remedy()}"
            ) from None

    @classmethod
    def remedy(cls) -> str:
        if cls.package.requirements:
            return f"Run `etude doctor --install {cls.name}`."
        return f"{cls.package.by_hand} Then set env.python to the Python that has it."


@contextlib.contextmanager
def drawing_from(seed: int, *more: int) -> Iterator[None]:
    """Seed NumPy's global generator, which many simulators draw from, and put it back."""
    before = np.random.get_state()
    np.random.seed([seed % 2**32, seed >> 32, *more] if more or seed >> 32 else seed)
    try:
        yield
    finally:
        np.random.set_state(before)


def to_numpy(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def known(key: str, name: Any, names: Iterable[str]) -> str:
    """Return `name`, or refuse it with the nearest of `names`."""
    listed = list(names)
    if name in listed:
        return str(name)
    lower = {each.lower(): each for each in listed}
    near = difflib.get_close_matches(str(name).lower(), lower, 3, 0.6)
    shown = [lower[each] for each in near] or listed[:12]
    choices = ", ".join(f"'{each}'" for each in shown)
    if near:
        raise SimError(f"{key}: there is no '{name}'. Did you mean {choices}?")
    more = f", and {len(listed) - len(shown)} more" if len(listed) > len(shown) else ""
    raise SimError(f"{key}: there is no '{name}'. Choose from: {choices}{more}.")


def tasks_of(
    text: str, tasks: Iterable[str], suites: Mapping[str, Sequence[str]] = {}
) -> list[str]:
    """Read `TASK,TASK`, in which the name of a suite stands for its tasks."""
    names = [*suites, *tasks]
    asked = [known("env.id", part.strip(), names) for part in text.split(",")]
    found = [task for name in asked for task in suites.get(name, [name])]
    if len(set(found)) < len(found):
        twice = next(task for task in found if found.count(task) > 1)
        raise SimError(f"env.id names '{twice}' twice, which would count it double. Name it once.")
    return found


def cameras_of(given: str | Sequence[str], names: Iterable[str], size: Any) -> dict[str, list[int]]:
    """Read the options `cameras` and `size`, as each camera's [height, width]."""
    if isinstance(size, bool) or not isinstance(size, int) or size < 16:
        raise SimError(f"env.kwargs.size={size} shows nothing. Give 16 pixels or more.")
    several = given is None or isinstance(given, (list, tuple))
    listed, asked = list(names), given or () if several else [given]
    return {
        name: [size, size] for name in sorted(known("env.kwargs.cameras", c, listed) for c in asked)
    }
