"""Runs a control policy on NumPy observations, compiled where the runtime asks for it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from etude.core.console import say
from etude.core.devices import Runtime
from etude.core.errors import NonFiniteError
from etude.core.graph import Graph, NotCompilable
from etude.core.interfaces import Outputs
from etude.core.rng import Rng
from etude.core.tree import fill, leaves, spell, walk
from etude.policies.control import ControlPolicy


class Acting:
    """Call `refresh` whenever the policy may have changed, then call the object on each step."""

    def __init__(self, policy: ControlPolicy, runtime: Runtime) -> None:
        self.policy, self.runtime = policy, runtime
        self.fell_back = False
        self._on_host = runtime.device.type == "cpu"
        self._graph: Graph | None = None
        self.names: list[str] = []
        self.memory: Tensor | None = None
        """A recurrent policy's state in each environment, once `forget` has begun it."""

    def _act(self, _: Any, keys: Tensor | None, *obs: Tensor) -> Outputs:
        rng = None if keys is None else Rng(keys)
        with self.runtime.autocast():
            state = None if self.memory is None else obs[-1]
            outputs, after = self.policy.act(fill(self.policy.encoder.layout, obs), state, rng)
        if state is not None:
            outputs = outputs | {"state": state.clone(), "next_state": after}
        self.names = ["action", *(name for name in outputs if name != "action")]
        return {name: outputs[name] for name in self.names}

    def forget(self, begun: np.ndarray) -> None:
        """Start the memory afresh in the environments whose episodes begin."""
        if self.policy.remembers and (self.memory is None or begun.any()):
            fresh = self.policy.initial_states(len(begun))  # type: ignore[operator]
            fresh = fresh.to(self.runtime.device)
            kept = fresh if self.memory is None else self.memory
            self.memory = fresh.where(torch.from_numpy(begun).to(fresh.device)[:, None], kept)

    def refresh(self, keys: Tensor, obs: Sequence[Tensor]) -> None:
        obs = obs if self.memory is None else (*obs, self.memory)
        try:
            if self.runtime.compile and not self.fell_back and self._graph is None:
                examples = [x.to(self.runtime.device) for x in (keys, *obs)]
                self._graph = Graph(self._act, self.policy, {}, examples)
            elif self._graph is not None:
                self._graph.bind({})
        except NotCompilable as reason:
            say(f"Acting runs uncompiled, because {reason}.")
            self.fell_back, self._graph = True, None

    def __call__(self, keys: Tensor | None, *obs: Tensor) -> tuple[np.ndarray, Sequence[Tensor]]:
        """Return the environment's actions, and the policy's outputs in the order of `names`."""
        if not self._on_host:
            keys = None if keys is None else keys.to(self.runtime.device)
            obs = tuple(x.to(self.runtime.device) for x in obs)
        if self.memory is not None:
            obs = (*obs, self.memory)
        if self._graph is not None and keys is not None:
            outputs = self._graph(keys, *obs)
        else:
            with torch.no_grad():
                outputs = list(self._act(None, keys, *obs).values())
        if self.memory is not None:
            self.memory = outputs[-1].contiguous()
        return self.policy.to_env(outputs[0].numpy(force=True)), outputs

    def at_random(self, keys: Tensor, *_: Tensor) -> tuple[np.ndarray, Sequence[Tensor]]:
        """Draw from a Box or a Discrete space uniformly."""
        space: Any = self.policy.action_space
        unit = Rng(keys).uniform(*space.shape)
        if isinstance(space, spaces.Box):
            low, high = (torch.tensor(bound).float() for bound in (space.low, space.high))
            action = low.lerp(high, unit)
        else:
            action = (unit.double() * int(space.n)).long()
        return self.policy.to_env(action.numpy()), [action]


def is_finite(array: np.ndarray) -> bool:
    """A sum of squares is the quickest test, and one that overflows is only checked again."""
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())


def require_finite(where: str, envs: np.ndarray | None = None, **named: Any) -> None:
    """Name the first array that holds NaN or inf. Row i is from environment `envs[i]`, or i."""
    for name, tree in named.items():
        for path, array in walk(tree):
            if not (finite := np.isfinite(array)).all():
                place = np.argwhere(~finite)[0]
                entry = spell(name, path) + (str(place[1:].tolist()) if len(place) > 1 else "")
                env = place[0] if envs is None else envs[place[0]]
                culprit = "the policy" if name == "action" else "the environment"
                raise NonFiniteError(
                    f"{entry} is {np.asarray(array)[tuple(place)]} in environment {env} "
                    f"{where}. It came from {culprit}; `etude check` may find out why."
                )


def as_tensors(obs: Any) -> list[Tensor]:
    return [torch.from_numpy(leaf) for leaf in leaves(obs)]
