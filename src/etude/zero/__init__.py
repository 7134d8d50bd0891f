"""zeroRL's names, over Etude's loop. docs/zero.md describes them."""

from etude.zero.agents import (
    ActorCriticAgent,
    BaseAgent,
    PolicyAgent,
    eval_action,
    get_buffer_params_model,
)
from etude.zero.buffer import Buffer, get_actor_critic_buffer, get_policy_buffer, get_replay_buffer
from etude.zero.config import AlgoConfig, TrainConfig
from etude.zero.envs import BaseEnv, get_env, get_obs_act, vectorize_env
from etude.zero.off_policy import easy_train_ddpg, easy_train_dqn, easy_train_sac
from etude.zero.on_policy import BaseTrain, easy_train_ppo
from etude.zero.ppo import gae_compute, ppo_func, ppo_loss

__all__ = [
    "ActorCriticAgent",
    "AlgoConfig",
    "BaseAgent",
    "BaseEnv",
    "BaseTrain",
    "Buffer",
    "PolicyAgent",
    "TrainConfig",
    "easy_train_ddpg",
    "easy_train_dqn",
    "easy_train_ppo",
    "easy_train_sac",
    "eval_action",
    "gae_compute",
    "get_actor_critic_buffer",
    "get_buffer_params_model",
    "get_env",
    "get_obs_act",
    "get_policy_buffer",
    "get_replay_buffer",
    "ppo_func",
    "ppo_loss",
    "vectorize_env",
]
