"""PPO with a loss of your own: a penalty on the divergence in place of clipping."""

import torch

from etude.zero import (
    ActorCriticAgent,
    AlgoConfig,
    BaseTrain,
    TrainConfig,
    eval_action,
    gae_compute,
    get_actor_critic_buffer,
    get_env,
    get_obs_act,
    ppo_func,
)


def penalised(
    agent,
    params,
    buffers,
    states,
    actions,
    old_log_prob,
    old_values,
    advantages,
    returns,
    ent_coef,
    value_coef,
    clip_eps,
    clip_vf,
):
    logits, values = torch.func.functional_call(agent, (params, buffers), (states,))
    log_prob, entropy = eval_action(agent.build_distribution(logits), actions)
    shift = log_prob - old_log_prob
    gain, divergence = (shift.exp() * advantages).mean(), (shift.exp() - 1 - shift).mean()
    error = torch.nn.functional.huber_loss(values.squeeze(-1), returns)
    loss = divergence - gain + value_coef * error - ent_coef * entropy.mean()
    return {"loss": loss, "divergence": divergence}


def update_weights(agent, buffer, scheduler, optimizer, last_output, algo_config):
    data = buffer.get_all()
    gae_compute(
        data["reward"], data["value"], last_output["value"], data["done"], buffer, algo_config
    )
    return ppo_func(agent, optimizer, buffer, algo_config, scheduler, ppo_loss_func=penalised)


torch.manual_seed(0)
config = TrainConfig("pole", "own_loss", total_timesteps=12_000, rollout_steps=64, num_envs=16)
env = get_env("CartPole-v1", config.num_envs)
obs_shape, action_shape, inputs, outputs, discrete = get_obs_act(env)
agent = ActorCriticAgent(inputs, outputs, discrete)
buffer = get_actor_critic_buffer(obs_shape, action_shape, config)
algo_config = AlgoConfig(lr=3e-3, batch_size=256, value_coef=0.2, epochs=4)
trainer = BaseTrain(agent, env, buffer, update_weights, config, algo_config)
trainer.train()
