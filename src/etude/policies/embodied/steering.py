"""A frozen embodied policy, and a small actor that steers it: by its noise, or after its chunk."""

from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from etude.core.batch import Batch, to_device
from etude.core.config import Config
from etude.core.embodiment import Observation, pack_texts
from etude.core.errors import InputError
from etude.core.interfaces import Context, Outputs
from etude.core.rng import Rng
from etude.policies.actors import Deterministic, Squashed
from etude.policies.control import ControlPolicy
from etude.policies.embodied.flow import Flow
from etude.policies.embodied.network import Percept
from etude.policies.embodied.policy import EmbodiedPolicy
from etude.policies.embodied.rl_token import RlToken, embeddings

_UNBOUNDED = 4.0  # in units of the normalisation, for a robot that states no bounds
TOKEN_KEYS = ("token_width", "token_layers", "token_inputs")


class SteeringConfig(Config):
    needs = (
        ("noise_bound", "name", "dsrl"),
        ("noise_per_action", "name", "dsrl"),
        ("log_std", "name", "rl-token", "rlt"),
    )

    name: Literal["dsrl", "rl-token", "rlt"] = "dsrl"
    """What is added to the frozen policy. It follows algorithm.name."""
    hidden: list[PositiveInt] = [256, 256]  # noqa: RUF012 - pydantic copies it
    """Widths of the small actor's layers."""
    noise_bound: PositiveFloat = 1.5
    """DSRL: how far the chosen noise may be from 0."""
    noise_per_action: bool = False
    """DSRL: choose noise for each action of a chunk, instead of repeating one action's."""
    log_std: float = Field(-2.3, ge=-20, le=5)
    """RLT: log of the exploration noise, in half-ranges."""
    token_width: PositiveInt = Field(256, multiple_of=4)
    """RLT: the size of the token."""
    token_layers: PositiveInt = 2
    """RLT: layers of its encoder, and of its decoder."""
    token_inputs: PositiveInt = 64
    """RLT: the most embeddings that it reads of a camera or a prompt; more are pooled."""


def _vectors(**sizes: int) -> spaces.Dict:
    return spaces.Dict({k: spaces.Box(-np.inf, np.inf, (n,)) for k, n in sizes.items() if n})


class SteeredPolicy(EmbodiedPolicy):
    """`act` also returns what the actor saw, as `seen`. Its `action` is the actor's own."""

    actor: ControlPolicy

    def __init__(self, base: EmbodiedPolicy, steering: SteeringConfig) -> None:
        network = base.network.requires_grad_(False)
        super().__init__(network, base.embodiment, base.normalization, base.config)
        self.steering = steering

    def _state(self, obs: Observation) -> Outputs:
        return {"state": self._scaled(obs)["state"]} if self.embodiment.state_size else {}

    def _in_order(self, seen: Outputs) -> Any:
        """Networks and buffers take the parts of an observation in the order of its space."""
        return {name: seen[name] for name in self.actor.encoder.layout}

    def _in_robot_units(self, chunk: Tensor, obs: Observation) -> Tensor:
        return chunk * self.action_scale + self._offset(obs)

    def update_statistics(self, batch: Batch, ctx: Context) -> None:
        if hasattr(self, "actor"):
            self.actor.update_statistics(batch, ctx)


class NoiseSteered(SteeredPolicy):
    """DSRL (arXiv:2506.15799): the actor's action is the noise from which the flow starts."""

    traceable = True

    def __init__(self, base: EmbodiedPolicy, steering: SteeringConfig) -> None:
        super().__init__(base, steering)
        if not isinstance(flow := self.network.head, Flow):
            raise InputError(
                f"DSRL steers a flow by its noise, and {self.config.model} has another head. Use "
                "the recipe rlt, which takes any."
            )
        shape = flow.padded[0] if steering.noise_per_action else 1, flow.padded[1]
        noise = spaces.Box(-steering.noise_bound, steering.noise_bound, shape)
        seen = _vectors(summary=self.network.width, state=self.embodiment.state_size)
        network = Squashed(seen, noise, Squashed.Config(hidden=steering.hidden))
        self.actor = ControlPolicy(network, seen, noise)

    def act(self, obs: Observation, state: Any, rng: Rng | None) -> tuple[Outputs, Any]:
        percept = self._percept(obs)
        seen = self._in_order({"summary": percept.summary} | self._state(obs))
        outputs = self.actor.act(seen, None, rng)[0]
        chunk = self.network.head.decode(percept, outputs["action"])  # type: ignore[operator]
        return outputs | {"chunk": self._in_robot_units(chunk, obs), "seen": seen}, state


class WithToken(SteeredPolicy):
    """RLT's first stage. It acts as its base does."""

    def __init__(self, base: EmbodiedPolicy, steering: SteeringConfig) -> None:
        super().__init__(base, steering)
        cameras = self.embodiment.cameras.items()
        blank = {
            "images": {name: torch.zeros(1, *size, 3, dtype=torch.uint8) for name, size in cameras},
            "state": self.state_shift[None],
            "instruction": torch.from_numpy(pack_texts(["blank"])),
        }
        runs = self._embedded(to_device(blank, self.action_scale.device))[0]
        self.token = RlToken(runs, steering.token_width, steering.token_layers)

    @torch.no_grad()
    def _embedded(self, obs: Observation) -> tuple[list[Tensor], Percept]:
        features = (
            obs["features"] if "features" in obs else self.network.perceive(self._scaled(obs))
        )
        percept = self._percept(obs | {"features": features})
        return embeddings(features, percept, self.steering.token_inputs), percept

    def reconstruction_error(self, obs: Observation) -> Tensor:
        return self.token.error(self._embedded(obs)[0])


class Refined(WithToken):
    """RLT's second stage: the actor sees the token and the base's chunk, and emits its own.

    Attributes:
        refines: Until it is true, the base's chunk is executed, with the actor's noise.
    """

    traceable = True
    refines: Tensor

    def __init__(self, base: EmbodiedPolicy, steering: SteeringConfig) -> None:
        super().__init__(base, steering)
        self.token.requires_grad_(False)
        body, reach = self.embodiment, _UNBOUNDED * np.array(self.normalization.action_scale)
        centre, count = np.array(self.normalization.action_shift), self.config.relative_actions
        centre[:count] += self.normalization.state_shift[:count]
        reach[:count] += _UNBOUNDED * np.array(self.normalization.state_scale[:count])
        low, high = body.action_low or centre - reach, body.action_high or centre + reach
        ends = np.array([low, high], np.float32)[:, None].repeat(self.chunk, 1)
        chunks = spaces.Box(ends[0], ends[1])
        size = self.chunk * body.action_size
        seen = _vectors(token=steering.token_width, state=body.state_size, reference=size)
        config = Deterministic.Config(hidden=steering.hidden, log_std=steering.log_std)
        self.actor = ControlPolicy(
            Deterministic(seen, chunks, config), seen, chunks, normalize=False
        )
        self.register_buffer("refines", torch.tensor(False))

    def act(self, obs: Observation, state: Any, rng: Rng | None) -> tuple[Outputs, Any]:
        (runs, percept), bounds = self._embedded(obs), self.actor.network.bounds
        proposed = self._in_robot_units(self.network.head.sample(percept, None)[1], obs)
        seen: Any = {"token": self.token(runs), "reference": bounds.to_unit(proposed).clamp(-1, 1)}
        seen = self._in_order(seen | {n: x.clamp(-10, 10) for n, x in self._state(obs).items()})
        outputs = self.actor.act(seen, None, rng)[0]
        chunk = outputs["action"]
        if not self.refines:
            chunk = proposed + (chunk - self.actor.act(seen, None, None)[0]["action"])
        unit = bounds.to_unit(chunk).clamp(-1, 1)
        return outputs | {"action": bounds.from_unit(unit), "chunk": chunk, "seen": seen}, state


KINDS: dict[str, type[SteeredPolicy]] = {
    "dsrl": NoiseSteered,
    "rl-token": WithToken,
    "rlt": Refined,
}
