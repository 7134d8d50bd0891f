"""PPO in one call: train, save the weights, and draw an episode."""

import torch

from etude.zero import AlgoConfig, TrainConfig, easy_train_ppo

torch.manual_seed(0)
config = TrainConfig("pole", "one_call", total_timesteps=16_000, rollout_steps=64, num_envs=16)
trainer = easy_train_ppo(
    "CartPole-v1", config, AlgoConfig(lr=3e-3, batch_size=256, value_coef=0.05, epochs=4)
)
trainer.train(model_save=True)

if __name__ == "__main__":
    trainer.test()
