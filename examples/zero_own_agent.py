"""PPO with a network of your own: an actor and a wider critic that share nothing."""

import torch
from torch import nn

from etude.zero import AlgoConfig, BaseAgent, TrainConfig, easy_train_ppo, eval_action


class Apart(BaseAgent):
    def __init__(self, inputs, choices):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, choices))
        self.critic = nn.Sequential(nn.Linear(inputs, 128), nn.SiLU(), nn.Linear(128, 1))

    def forward(self, state):
        return self.actor(state), self.critic(state)

    def build_distribution(self, logits):
        return torch.distributions.Categorical(logits=logits)

    def get_action(self, state, action=None):
        logits, value = self(state)
        dist = self.build_distribution(logits)
        action = dist.sample() if action is None else action
        log_prob, entropy = eval_action(dist, action)
        return {"action": action, "log_prob": log_prob, "entropy": entropy, "value": value}


torch.manual_seed(0)
config = TrainConfig(
    "pole", "own_agent", total_timesteps=12_000, rollout_steps=64, num_envs=16, normalize=True
)
algo_config = AlgoConfig(lr=1e-2, batch_size=256, epochs=4)
trainer = easy_train_ppo("CartPole-v1", config, algo_config, agent=Apart(4, 2))
trainer.train()
