"""PPO in an environment of your own: turn a dial to its mark."""

import numpy as np
import torch
from gymnasium import spaces

from etude.zero import AlgoConfig, BaseEnv, TrainConfig, easy_train_ppo


class Dial(BaseEnv):
    """Pays 1 for reaching the mark within ten turns. It observes the angle and the mark."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angle, self.turns = 0.0, 0
        self.mark = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.4, 1)
        return self.observe(), {}

    def observe(self):
        return np.array([self.angle, self.mark], np.float32)

    def step(self, action):
        self.angle += 0.2 * float(np.clip(action[0], -1, 1))
        self.turns += 1
        reached = bool(abs(self.angle - self.mark) < 0.15)
        return self.observe(), float(reached), reached, self.turns == 10, {}


torch.manual_seed(0)
config = TrainConfig("dial", "own_environment", total_timesteps=8000, rollout_steps=64, num_envs=16)
trainer = easy_train_ppo(Dial(), config, AlgoConfig(lr=3e-3, gamma=0.9, batch_size=256, epochs=4))
trainer.train()
