"""Networks with a memory: the policy around them, and the built-in one."""

from typing import Any

import torch
from gymnasium import spaces
from pydantic import PositiveInt
from torch import Tensor, nn

from etude.core.errors import InputError
from etude.core.interfaces import Outputs
from etude.core.rng import Rng
from etude.core.tree import leaves, tree_map
from etude.policies.backbones import Features, mlp
from etude.policies.control import ControlPolicy, NetworkConfig
from etude.policies.heads import make_head


class RecurrentPolicy(ControlPolicy):
    """Its network has `initial_state()`, and `evaluate` takes and returns a state as `act` does."""

    remembers = True
    _remembered: Tensor | None = None

    def initial_states(self, rows: int) -> Tensor:
        state = self.network.initial_state()
        if not isinstance(state, Tensor) or state.ndim != 1:
            raise InputError("initial_state() must return one flat tensor. Concatenate its parts.")
        return state.detach().to(self.returns.count.device).repeat(rows, 1)

    def reset(self) -> None:
        self._remembered = None

    def _decide(self, obs: Any, rng: Rng | None) -> Outputs:
        state, rows = self._remembered, len(leaves(obs)[0])
        if state is not None and len(state) != rows:
            raise InputError(
                f"This policy remembers {len(state)} episodes, and got {rows} observations. Call "
                "policy.reset() when episodes begin."
            )
        state = self.initial_states(rows) if state is None else state
        outputs, self._remembered = self.act(obs, state, rng)
        return outputs

    def _require_state(self, before: Any, after: Any) -> None:
        if getattr(after, "shape", None) != before.shape:
            raise InputError(f"The network must return a state of the shape {list(before.shape)}.")

    def _step(self, obs: Any, action: Tensor, state: Tensor) -> tuple[Outputs, Tensor]:
        result = self.network.evaluate(obs, action, state)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("With initial_state(), evaluate() must return (outputs, state).")
        self._require_state(state, result[1])
        return self._scored(result[0], action), result[1]

    def evaluate(self, obs: Any, action: Tensor) -> Outputs:
        """Score single steps, each `seen` in its `state`, or with `restart` [B, T], sequences.

        A sequence takes the given state only at its first step and where it restarts.
        """
        seen, given = self.encoder(obs["seen"]), obs["state"]
        if "restart" not in obs:
            return self._step(seen, action, given)[0]
        state, steps = given[:, 0], []
        for t in range(action.shape[1]):
            state = torch.where(obs["restart"][:, t, None], given[:, t], state)
            outputs, state = self._step(tree_map(lambda x, t=t: x[:, t], seen), action[:, t], state)
            steps.append(outputs)
        return {name: torch.stack([step[name] for step in steps], 1) for name in steps[0]}


class Lstm(nn.Module):
    """The actor and the critic see the observation beside one memory, which both train."""

    class Config(NetworkConfig):
        name: str = "lstm"
        memory: PositiveInt = 64
        """The width of the LSTM."""

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, config: Config
    ) -> None:
        super().__init__()
        self.features = Features(observation_space)
        self.head = make_head(action_space, config.log_std)
        self.cell = nn.LSTMCell(self.features.size, config.memory)
        with torch.no_grad():  # the forget gate starts open, or early cues fade before they count
            self.cell.bias_hh.chunk(4)[1].fill_(2.0)
        widths = [self.features.size + config.memory, *config.hidden]
        self.actor = mlp([*widths, self.head.size], config.activation, last_gain=0.01)
        self.critic = mlp([*widths, 1], config.activation, last_gain=1.0)

    def initial_state(self) -> Tensor:
        return torch.zeros(2 * self.cell.hidden_size)

    def _recall(self, obs: Any, state: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(obs)
        after = self.cell(features, state.chunk(2, 1))
        return torch.cat([features, after[0]], 1), torch.cat(after, 1).float()

    def act(self, obs: Any, state: Tensor, rng: Rng | None) -> tuple[Outputs, Tensor]:
        known, state = self._recall(obs, state)
        action = self.head.sample(outputs := self.actor(known).float(), rng)
        return {"action": action, "logprob": self.head.score(outputs, action)[0]}, state

    def evaluate(self, obs: Any, action: Tensor, state: Tensor) -> tuple[Outputs, Tensor]:
        known, state = self._recall(obs, state)
        logprob, entropy = self.head.score(self.actor(known).float(), action)
        value = self.critic(known)[:, 0].float()
        return {"logprob": logprob, "entropy": entropy, "value": value}, state
