"""What a world model has to do, and one between raw frames and the robot's own actions.

A clip is an observation whose images [B, T, H, W, 3] and states [B, T, S] have an axis of time.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NoReturn

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from etude.core.embodiment import Observation
from etude.core.errors import InputError
from etude.core.rng import Rng
from etude.core.tree import tree_map
from etude.policies.embodied.config import ChunkConfig
from etude.policies.embodied.network import Network
from etude.policies.embodied.policy import EmbodiedPolicy, batched

CANNOT_ACT = (
    "This is a world model, and can't act. Use it as env.id=world env.world.model=RUN, and give a "
    "policy here."
)


class DynamicsConfig(ChunkConfig):
    name: str = "world"
    """world (small, and trained from nothing), wan-world or opensora."""
    chunk: PositiveInt = 4
    """Frames that are imagined at once, one for each action."""
    context: PositiveInt = 1
    """Frames that it is given. At an episode's start the first is repeated."""
    relative_actions: Literal[0] = 0
    """A world model takes actions as they are."""


def timed(clip: Observation) -> Observation:
    """Return the parts that have an axis of time."""
    return {key: clip[key] for key in ("images", "state")}


def frames(clip: Observation, times: Any) -> Observation:
    """Return a slice of a clip, or one frame as a plain observation."""
    return clip | tree_map(lambda x: x[:, times], timed(clip))


class Dynamics(Network):
    """It sees normalised states and actions.

    Attributes:
        judges: Whether it says of each frame that the episode has `ended`, and with `success`.
    """

    Config: ClassVar[type[ChunkConfig]] = DynamicsConfig
    judges = False

    @abstractmethod
    def imagine(self, past: Observation, actions: Tensor, rng: Rng) -> Observation:
        """Return the clip after `past`, with a frame for each of the actions [B, chunk, D]."""

    @abstractmethod
    def error(self, past: Observation, actions: Tensor, future: Observation, rng: Rng) -> Tensor:
        """Return the loss [B, chunk] on what did follow."""

    def perceive(self, obs: Observation) -> NoReturn:
        raise InputError(CANNOT_ACT)

    def think(self, features: Any, obs: Observation) -> NoReturn:
        raise InputError(CANNOT_ACT)


class WorldModel(EmbodiedPolicy):
    network: Dynamics
    config: DynamicsConfig
    caches = False

    def _actions(self, actions: Tensor) -> Tensor:
        return (actions - self.action_shift) / self.action_scale

    def imitate(self, obs: Observation, actions: Tensor, keys: Tensor) -> Tensor:
        """`obs` is a clip of `context` and then `chunk` frames."""
        clip, context = self._scaled(obs), self.config.context
        past, future = frames(clip, slice(context)), frames(clip, slice(context, None))
        return self.network.error(past, self._actions(actions), future, Rng(keys))

    def imagine(self, past: Observation, actions: Tensor, keys: Tensor) -> Observation:
        """Follow any number of actions [B, T, D], chunk by chunk, from its own frames."""
        past, rng, parts = self._scaled(past), Rng(keys), []
        for some in self._actions(actions).split(self.chunk, 1):
            padded = some[:, torch.arange(self.chunk).clamp(max=some.shape[1] - 1)]
            parts.append(new := self.network.imagine(past, padded, rng))
            past = frames(
                past | _joined(timed(past), timed(new)), slice(-self.config.context, None)
            )
        clip = tree_map(lambda x: x[:, : actions.shape[1]], _joined(*parts))
        return clip | {"state": clip["state"].float() * self.state_scale + self.state_shift}

    def predict(self, obs: Any, *, deterministic: bool = True) -> Any:
        """Return the frames that follow one observation, whose `actions` are [T, D]."""
        size = self.embodiment.action_size
        if not isinstance(obs, Mapping) or np.shape(obs.get("actions", ()))[1:] != (size,):
            raise InputError(f"A world model needs obs['actions'], of shape [steps, {size}].")
        arrays, single = batched(obs, self.embodiment)
        if not single:
            raise InputError("A world model predicts for one observation at a time. Pass one.")
        device, again = self.action_scale.device, [0] * self.config.context
        now = tree_map(lambda x: torch.from_numpy(x).to(device), arrays)
        actions = torch.tensor(np.array(obs["actions"], np.float32), device=device)[None]
        keys = torch.randint(1 if deterministic else 2**62, (1,)).to(device)
        with torch.no_grad():
            clip = self.imagine(frames(frames(now, None), again), actions, keys)
        return tree_map(lambda x: x[0].cpu().numpy(), clip)


def _joined(*clips: Observation) -> Observation:
    return tree_map(lambda *parts: torch.cat(parts, 1), *clips)
