"""An embodied network between raw observations and the robot's own actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from etude.core.embodiment import Embodiment, Normalization, Observation, pack_texts
from etude.core.errors import InputError
from etude.core.interfaces import Outputs, Policy
from etude.core.rng import Rng
from etude.core.tree import tree_map
from etude.policies.embodied.condition import conditioned
from etude.policies.embodied.config import ChunkConfig
from etude.policies.embodied.flow import Flow
from etude.policies.embodied.layers import perceptron
from etude.policies.embodied.network import Network, Percept
from etude.policies.embodied.raters import Rater, Value
from etude.policies.embodied.success import Success
from etude.policies.normalize import RunningMoments

_CRITIC_WIDTH = 128


class EmbodiedPolicy(Policy):
    """Log-probabilities are [B, H, D], for the algorithm to mask and sum as it is told.

    Attributes:
        embodiment: Its cameras, and the order, units and kind of its actions.
        critic: Gives [B, H], the value before each action of a chunk.
    """

    traceable = False
    state_shift: Tensor
    state_scale: Tensor
    action_shift: Tensor
    action_scale: Tensor

    def __init__(
        self,
        network: Network,
        embodiment: Embodiment,
        normalization: Normalization,
        config: ChunkConfig,
    ) -> None:
        super().__init__()
        self.network, self.embodiment, self.normalization = network, embodiment, normalization
        self.config, self.chunk, self.horizon = config, config.chunk, network.horizon
        for name, values in vars(normalization).items():
            if name != "kind":
                self.register_buffer(name, torch.tensor(values).float(), persistent=False)
        widths = [network.width, _CRITIC_WIDTH, self.chunk]
        self.critic = perceptron(widths) if config.value_head is True else None
        self.returns = RunningMoments()

    @property
    def caches(self) -> bool:
        """Whether the backbone is frozen, so that what it makes of an observation can be kept."""
        trained = [p.requires_grad for p in self.network.backbone.parameters()]
        wanted = self.config.cache_features and self.config.guidance is None
        return wanted and bool(trained) and not any(trained)

    def _scaled(self, obs: Observation) -> Observation:
        return obs | {"state": (obs["state"] - self.state_shift) / self.state_scale}

    def digest(self, obs: Observation) -> Observation:
        """Put a frozen backbone's `features` in place of the images."""
        if not self.caches or "features" in obs:
            return obs
        with torch.no_grad():
            return obs | {"images": {}, "features": self.network.perceive(self._scaled(obs))}

    def _plain_percept(self, obs: Observation) -> Percept:
        obs = self._scaled(obs)
        features = obs["features"] if "features" in obs else self.network.perceive(obs)
        return self.network.think(features, obs)

    def _percept(self, obs: Observation) -> Percept:
        if not (weight := self.config.guidance):
            return self._plain_percept(obs)
        told, flow = self._plain_percept(conditioned(obs)), self.network.head
        assert isinstance(flow, Flow)
        return told if weight == 1 else flow.guided(self._plain_percept(obs), told, weight)

    def _value(self, percept: Percept) -> Outputs:
        """Where `value` trains the features, `detached_value` is the same and does not."""
        if self.critic is None:
            return {}
        value = self.critic(percept.summary.detach()).float()
        if self.config.value_gradient and torch.is_grad_enabled():
            return {"value": self.critic(percept.summary).float(), "detached_value": value}
        return {"value": value}

    def _offset(self, obs: Observation) -> Tensor:
        """Return the robot's action that a normalised action of 0 stands for."""
        if not (count := self.config.relative_actions):
            return self.action_shift
        rest = self.embodiment.action_size - count
        return self.action_shift + nn.functional.pad(obs["state"][:, None, :count], (0, rest))

    def act(self, obs: Observation, state: Any, rng: Rng | None) -> tuple[Outputs, Any]:
        """Return what the head drew as `action`, and the robot's actions [B, H, D] as `chunk`."""
        percept = self._percept(obs)
        drawn, chunk, logprob = self.network.head.sample(percept, rng)
        chunk = chunk * self.action_scale + self._offset(obs)
        return {"action": drawn, "chunk": chunk, "logprob": logprob} | self._value(percept), state

    def evaluate(self, obs: Observation, action: Tensor) -> Outputs:
        percept = self._percept(obs)
        if isinstance(self.network.head, Success):
            return {"logit": self.network.head(percept)}
        if isinstance(head := self.network.head, Rater):
            later = [self._percept(obs["later"])] if "later" in obs else []
            rated: Outputs = head(percept, *later)
            return rated
        logprob, entropy = self.network.head.score(percept, action)
        return {"logprob": logprob, "entropy": entropy} | self._value(percept)

    def imitate(self, obs: Observation, actions: Tensor, keys: Tensor) -> Tensor:
        """Return the head's loss [B, T] on the robot's actions [B, T, D]. `keys` seed its noise."""
        target = (actions - self._offset(obs)) / self.action_scale
        obs = conditioned(obs) if self.config.guidance or "positive" in obs else obs
        return self.network.head.imitate(self._plain_percept(obs), target, Rng(keys))

    def predict(self, obs: Any, *, deterministic: bool = True) -> Any:
        """Return a chunk [H, D] for one observation, or [B, H, D] for a batch of them.

        A success classifier returns its probability instead, and a value model its value.
        """
        arrays, single = batched(obs, self.embodiment)
        device, count = self.action_scale.device, len(arrays["state"])
        tensors = tree_map(lambda x: torch.from_numpy(x).to(device), arrays)
        rng = None if deterministic else Rng(torch.randint(2**62, (count,)).to(device))
        with torch.no_grad():
            if isinstance(self.network.head, Success):
                result = self.network.head(self._percept(tensors)).sigmoid().cpu().numpy()
            elif isinstance(self.network.head, Value):
                result = self.network.head(self._percept(tensors))["value"].cpu().numpy()
            else:
                result = self.embodiment.clip(
                    self.act(tensors, None, rng)[0]["chunk"].cpu().numpy()
                )
        return result[0] if single else result

    def blocks(self) -> list[nn.Module]:
        return self.network.blocks()


def batched(obs: Any, embodiment: Embodiment) -> tuple[Observation, bool]:
    """Check a user's observation. Return it as a batch, and whether it was only one."""
    if not isinstance(obs, Mapping):
        obs = (
            {"images": dict.fromkeys(embodiment.cameras, obs)}
            if embodiment.cameras
            else {"state": obs}
        )
    parts = {
        f"obs['images']['{name}']": (obs.get("images", {}).get(name), (*size, 3))
        for name, size in embodiment.cameras.items()
    }
    if embodiment.state_size:
        parts["obs['state']"] = obs.get("state"), (embodiment.state_size,)
    first, shape = next(iter(parts.values()))
    rows = np.shape(first)[: max(0, np.ndim(first) - len(shape))][:1]
    for name, (value, shape) in parts.items():
        if value is None or np.shape(value) != rows + shape:
            found = "is missing" if value is None else f"has shape {np.shape(value)}"
            raise InputError(f"{name} {found}, and this policy was trained on {shape}. Pass that.")
        if len(shape) == 3 and np.asarray(value).dtype != np.uint8:
            raise InputError(f"{name} is {np.asarray(value).dtype}. Pass uint8, from 0 to 255.")
    count, text = rows[0] if rows else 1, obs.get("instruction", "")
    texts = [text] * count if isinstance(text, str) else list(text)
    if len(texts) != count or not all(isinstance(each, str) for each in texts):
        raise InputError("obs['instruction'] must be text, or one text for each observation.")
    state = obs["state"] if embodiment.state_size else ()
    return {
        "images": {
            name: np.array(obs["images"][name]).reshape(count, *size, 3)
            for name, size in embodiment.cameras.items()
        },
        "state": np.array(state, np.float32).reshape(count, embodiment.state_size),
        "instruction": pack_texts(texts),
    }, not rows
