"""An algorithm of your own: a policy gradient on discounted returns, with no critic."""

import torch

from etude.zero import AlgoConfig, BaseTrain, Buffer, PolicyAgent, TrainConfig, get_env


def policy_gradient(agent, buffer, scheduler, optimizer, last_output, algo_config):
    data = buffer.get_all()  # each is [steps, environments, ...]
    returns = data["reward"].clone()
    for t in range(buffer.size - 2, -1, -1):
        returns[t] += algo_config.gamma * (1 - data["done"][t]) * returns[t + 1]
    advantage = returns - returns.mean(1, keepdim=True)

    rows = buffer.get_all(reshape=True)
    log_prob = agent.get_action(rows["state"], rows["action"])["log_prob"]
    loss = -(log_prob * advantage.flatten()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    return {"loss": loss}


torch.manual_seed(0)
config = TrainConfig("pole", "own_update", total_timesteps=12_000, rollout_steps=64, num_envs=16)
env = get_env("CartPole-v1", config.num_envs)
buffer = Buffer(data={"state": (4,), "action": (), "reward": (), "done": ()}, config=config)
agent = PolicyAgent(4, 2, is_discrete=True)
trainer = BaseTrain(agent, env, buffer, policy_gradient, config, AlgoConfig(lr=2e-2, gamma=0.95))
trainer.train()
