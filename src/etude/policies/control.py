"""A policy for an environment: any network, between normalisation and the action space."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from etude.core.batch import Batch
from etude.core.config import Config
from etude.core.errors import InputError
from etude.core.interfaces import Context, Outputs, Policy
from etude.core.rng import Rng
from etude.core.spaces import to_network
from etude.core.tree import leaves, spell, tree_map, walk
from etude.policies.normalize import ObservationEncoder, RunningMoments


class NetworkConfig(Config):
    name: str = "mlp"
    """mlp (with a CNN for images), a registered name, or module:Class."""
    model: str | None = None
    """A run or model folder whose weights to start from."""
    freeze: list[str] = []  # noqa: RUF012 - pydantic copies it
    """Parts of the network that are not trained, by name, such as [features]."""
    hidden: list[PositiveInt] = [64, 64]  # noqa: RUF012
    """Widths of the hidden layers."""
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    """What follows each hidden layer."""
    log_std: float = Field(0.0, ge=-20, le=5)
    """Log of the first exploration noise of Box actions, in half-ranges."""
    normalize_obs: bool = True
    """Standardise Box observations by running statistics, which are saved with the model."""


class ControlPolicy(Policy):
    """Takes raw observations, so that any network gets normalisation and saving for free.

    Attributes:
        network: The built-in network or the user's, with `act` and `evaluate`.
        returns: The spread of discounted returns, which is the unit of the critic's values.
    """

    remembers = False

    def __init__(
        self,
        network: Any,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        normalize: bool = True,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.network = network
        self.encoder = ObservationEncoder(observation_space, normalize)
        self.returns = RunningMoments()

    def act(self, obs: Any, state: Any, rng: Rng | None) -> tuple[Outputs, Any]:
        """Return `action` and its `logprob` for a batch. Without `rng`, take the likeliest."""
        result = self.network.act(self.encoder(obs), state, rng)
        outputs = result[0] if isinstance(result, tuple) and len(result) == 2 else None
        if not isinstance(outputs, dict) or not {"action", "logprob"} <= outputs.keys():
            raise InputError("act() must return ({'action': ..., 'logprob': ...}, state).")
        self._require_state(state, result[1])
        rows = leaves(obs)[0].shape[0]
        self._require_shape("act", outputs, "action", (rows, *(self.action_space.shape or ())))
        self._require_shape("act", outputs, "logprob", (rows,))
        return outputs, result[1]

    def _require_state(self, before: Any, after: Any) -> None:
        if after is not None:
            raise InputError(
                "Return act()'s state as given. For a recurrent state, give the network "
                "initial_state(), and set algorithm.name=recurrent-ppo."
            )

    def evaluate(self, obs: Any, action: Tensor) -> Outputs:
        return self._scored(self.network.evaluate(self.encoder(obs), action), action)

    def _scored(self, outputs: Any, action: Tensor) -> Outputs:
        if not isinstance(outputs, dict) or "logprob" not in outputs:
            raise InputError("evaluate() must return a dict with 'logprob', 'entropy' and 'value'.")
        for name in outputs.keys() & {"logprob", "entropy", "value"}:
            self._require_shape("evaluate", outputs, name, action.shape[:1])
        return outputs

    def _require_shape(self, method: str, outputs: Outputs, name: str, shape: Any) -> None:
        if outputs[name].shape != shape:
            raise InputError(
                f"{type(self.network).__name__}.{method}() gave '{name}' the shape "
                f"{list(outputs[name].shape)}, and {list(shape)} is needed. Sum log-probabilities "
                "over an action's dimensions, and squeeze a last axis of 1."
            )

    def to_env(self, action: np.ndarray) -> np.ndarray:
        """Return sampled actions as the environment takes them: in its type and bounds."""
        space: Any = self.action_space
        if isinstance(space, spaces.Box):
            action = action if space.dtype.kind == "f" else action.round()
            action = np.minimum(np.maximum(action, space.low), space.high)
        elif not isinstance(space, spaces.MultiBinary):
            action = action + space.start
        return action.astype(space.dtype, copy=False)

    def predict(self, obs: Any, *, deterministic: bool = True) -> Any:
        """Return the environment's action for one raw observation, or for a batch of them."""
        layout = self.encoder.layout
        try:
            arrays = to_network(layout, obs)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"Pass an observation of {self.observation_space} ({error!r})."
            ) from None
        extra = leaves(arrays)[0].shape[
            : max(0, leaves(arrays)[0].ndim - len(leaves(layout)[0].shape))
        ]
        for (path, space), array in zip(walk(layout), leaves(arrays), strict=True):
            if array.shape != extra[:1] + space.shape:
                raise InputError(
                    f"{spell('obs', path)} has shape {array.shape}, and this policy was trained on "
                    f"{space.shape}. Pass one observation, or a batch along the first axis."
                )
        device = self.returns.count.device
        tensors = tree_map(lambda x: torch.from_numpy(x if extra else x[None]).to(device), arrays)
        rng = None if deterministic else Rng(torch.randint(2**62, extra or (1,)).to(device))
        with torch.no_grad():
            action = self.to_env(self._decide(tensors, rng)["action"].cpu().numpy())
        if extra:
            return action
        return action[0] if isinstance(self.action_space, spaces.Discrete) else action[0, ...]

    def _decide(self, obs: Any, rng: Rng | None) -> Outputs:
        return self.act(obs, None, rng)[0]

    def reset(self) -> None:
        """Forget what `predict` has seen, at the start of an episode."""

    def blocks(self) -> list[nn.Module]:
        return [part for part in self.network.children() if any(True for _ in part.parameters())]

    def shards(self) -> list[nn.Module]:
        # A user's module may be entered by any method, but torch's own layers only by `forward`.
        def layers(module: nn.Module) -> Iterator[nn.Module]:
            home = type(module).__module__
            if home.startswith("torch.nn") and not home.endswith(".container"):
                yield module
            else:
                yield from (layer for child in module.children() for layer in layers(child))

        return list(layers(self.network))

    def update_statistics(self, batch: Batch, ctx: Context) -> None:
        self.encoder.update(batch["obs"], batch["weight"], ctx)
