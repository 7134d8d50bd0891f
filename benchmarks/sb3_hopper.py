"""Prints what Stable-Baselines3's SAC scores with the settings of `sac-hopper`, for one seed."""

import sys

import gymnasium
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

seed = int(sys.argv[1])
model = SAC("MlpPolicy", "Hopper-v5", learning_starts=1000, seed=seed, device="cpu").learn(100_000)
envs = VecMonitor(DummyVecEnv([lambda: gymnasium.make("Hopper-v5")] * 20))
envs.seed(10**6 + 100 * seed)
print(evaluate_policy(model, envs, n_eval_episodes=100)[0])
