"""Agents: plain modules with `get_action`, and what makes one a policy of Etude's."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Normal

from etude.core.errors import InputError
from etude.core.interfaces import Outputs, Policy
from etude.core.rng import Rng

OWN = "agent/"
"""What the batch's keys start with for the outputs of `get_action`, which may have any name."""


def eval_action(dist: Distribution, action: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probability and the entropy, summed over an action's dimensions."""
    logprob, entropy = dist.log_prob(action), dist.entropy()
    return (logprob.sum(-1), entropy.sum(-1)) if logprob.ndim > 1 else (logprob, entropy)


def get_buffer_params_model(model: nn.Module) -> tuple[dict[str, Any], dict[str, Tensor]]:
    return dict(model.named_parameters()), dict(model.named_buffers())


class BaseAgent(nn.Module):
    """Define `get_action`; for `ppo_func` also `forward` and `build_distribution`."""

    @property
    def device(self) -> torch.device:
        return next((p.device for p in self.parameters()), torch.device("cpu"))


def _layer(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class _Actor(BaseAgent):
    """Two tanh layers and a head. The parts have zeroRL's names, so that its weights load."""

    def __init__(
        self, input_dim: int, output_dim: int, is_discrete: bool, hidden_dim: int = 64
    ) -> None:
        super().__init__()
        self.input_dim, self.output_dim = int(input_dim), int(output_dim)
        self.is_discrete, self.hidden_dim = is_discrete, hidden_dim
        self.extract_layer = nn.Sequential()
        for width in (self.input_dim, hidden_dim):
            self.extract_layer.extend([_layer(width, hidden_dim, math.sqrt(2)), nn.Tanh()])
        self.actor = _layer(hidden_dim, self.output_dim, 0.01)
        if not is_discrete:
            self.log_std = nn.Parameter(torch.zeros(self.output_dim))

    def build_distribution(self, logits: Tensor) -> Any:
        if self.is_discrete:
            return Categorical(logits=logits)
        return Normal(logits, self.log_std.clamp(-3, 1).exp().expand_as(logits))

    def _scored(self, logits: Tensor, action: Tensor | Rng | None) -> Outputs:
        """Score an action, or one drawn with an `Rng` or from torch's generator."""
        dist = self.build_distribution(logits)
        if isinstance(action, Rng) and self.is_discrete:
            action = action.categorical(logits)
        elif isinstance(action, Rng):
            action = dist.loc + dist.scale * action.normal(self.output_dim)
        taken = dist.sample() if action is None else action
        logprob, entropy = eval_action(dist, taken)
        return {"action": taken, "log_prob": logprob, "entropy": entropy}


class PolicyAgent(_Actor):
    def forward(self, state: Tensor) -> Tensor:
        return self.actor(self.extract_layer(state))

    def get_action(self, state: Tensor, action: Tensor | Rng | None = None) -> Outputs:
        scored = self._scored(self(state), action)
        return {name: scored[name] for name in ("action", "log_prob")}


class ActorCriticAgent(_Actor):
    def __init__(
        self, input_dim: int, output_dim: int, is_discrete: bool, hidden_dim: int = 64
    ) -> None:
        super().__init__(input_dim, output_dim, is_discrete, hidden_dim)
        self.critic = _layer(hidden_dim, 1, 1.0)

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        features = self.extract_layer(state)
        return self.actor(features), self.critic(features)

    def get_action(self, state: Tensor, action: Tensor | Rng | None = None) -> Outputs:
        logits, value = self(state)
        return self._scored(logits, action) | {"value": value.squeeze(-1)}


def is_built_in(agent: nn.Module) -> bool:
    """Only these are compiled: a graph would miss changes to whatever else a user's agent reads."""
    patched = vars(agent).keys() & {"forward", "build_distribution", "get_action"}
    return type(agent) in (ActorCriticAgent, PolicyAgent) and not patched


def require_methods(agent: Any, *names: str) -> None:
    if not isinstance(agent, nn.Module):
        raise InputError(f"The agent is {agent!r}. Pass an object of a subclass of BaseAgent.")
    for name in names:
        if not hasattr(agent, name):
            raise InputError(f"{type(agent).__name__} has no method {name}(). Define it.")


class AgentPolicy(Policy):
    """An agent as the network of a `ControlPolicy`, or as the policy of a backend."""

    def __init__(self, agent: Any, action_shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.agent, self.action_shape, self.built_in = agent, action_shape, is_built_in(agent)

    def train(self, mode: bool = True) -> Self:
        """Leave the agent in the mode that its script chose, as zeroRL does."""
        return self

    def outputs(self, state: Tensor, *action: Tensor | Rng) -> Outputs:
        """Return the tensors that `get_action` gives, with a row for each state."""
        given, rows = self.agent.get_action(state, *action), state.shape[0]
        if not (isinstance(given, dict) and isinstance(given.get("action"), Tensor)):
            raise InputError("get_action() must return a dict with a tensor under 'action'.")
        outputs = {
            n: x if x.ndim else x.expand(rows) for n, x in given.items() if torch.is_tensor(x)
        }
        shapes = {"action": self.action_shape, "log_prob": (), "entropy": (), "value": ()}
        for name in outputs.keys() & shapes.keys():
            if (found := outputs[name].shape) != (shape := (rows, *shapes[name])):
                if math.prod(found) != math.prod(shape):
                    raise InputError(
                        f"get_action() gave '{name}' the shape {list(found)}, and {list(shape)} is "
                        "needed. eval_action() sums over an action's dimensions."
                    )
                outputs[name] = outputs[name].reshape(shape)
        return outputs

    def act(self, obs: Tensor, state: Any, rng: Rng | None) -> tuple[Outputs, Any]:
        outputs = self.outputs(obs, rng) if self.built_in and rng else self.outputs(obs)
        action, logprob = outputs.pop("action"), outputs.pop("log_prob", None)
        logprob = obs.new_zeros(len(obs)) if logprob is None else logprob
        own = {OWN + name: value for name, value in outputs.items()}
        return {"action": action, "logprob": logprob} | own, state

    def evaluate(self, obs: Tensor, action: Tensor) -> Outputs:
        outputs = self.outputs(obs, action)
        return outputs | {"logprob": outputs["log_prob"]}

    def predict(self, obs: Tensor, *, deterministic: bool = True) -> Tensor:
        return self.outputs(obs[None])["action"][0]

    def blocks(self) -> list[nn.Module]:
        return []
