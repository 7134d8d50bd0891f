"""The built-in network for control: separate actor and critic MLPs over shared features."""

from typing import Any

from gymnasium import spaces
from torch import Tensor, nn

from etude.core.interfaces import Outputs
from etude.core.rng import Rng
from etude.policies.backbones import Features, mlp
from etude.policies.control import NetworkConfig
from etude.policies.heads import make_head


class ActorCritic(nn.Module):
    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, config: NetworkConfig
    ) -> None:
        super().__init__()
        self.features = Features(observation_space)
        self.head = make_head(action_space, config.log_std)
        widths = [self.features.size, *config.hidden]
        self.actor = mlp([*widths, self.head.size], config.activation, last_gain=0.01)
        self.critic = mlp([*widths, 1], config.activation, last_gain=1.0)

    def act(self, obs: Any, state: Any, rng: Rng | None) -> tuple[Outputs, Any]:
        outputs = self.actor(self.features(obs)).float()
        action = self.head.sample(outputs, rng)
        return {"action": action, "logprob": self.head.score(outputs, action)[0]}, state

    def evaluate(self, obs: Any, action: Tensor) -> Outputs:
        features = self.features(obs)
        logprob, entropy = self.head.score(self.actor(features).float(), action)
        return {
            "logprob": logprob,
            "entropy": entropy,
            "value": self.critic(features)[:, 0].float(),
        }
