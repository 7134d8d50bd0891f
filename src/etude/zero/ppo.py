"""PPO as two functions that an `update_weights` calls, over Etude's advantages and backend."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from etude.algorithms.advantages import gae
from etude.algorithms.losses import clipped_policy_loss
from etude.core.batch import Batch
from etude.core.interfaces import Outputs
from etude.zero.agents import eval_action, get_buffer_params_model, is_built_in, require_methods
from etude.zero.buffer import Buffer, require_fields
from etude.zero.config import AlgoConfig, require_sound
from etude.zero.descent import Objective, Schedule, descend
from etude.zero.spellings import also_named

_FIELDS = ("state", "action", "log_prob", "value", "advantage", "return")
_COEFFICIENTS = ("ent_coef", "value_coef", "clip_eps")


@also_named(rewards="reward", values="value", dones="done")
def gae_compute(
    reward: Tensor,
    value: Tensor,
    last_value: Tensor,
    done: Tensor,
    buffer: Buffer,
    algo_config: AlgoConfig,
) -> None:
    """Write `advantage` and `return` into the buffer.

    Args:
        reward: [T, N], as `value` and `done` are.
        last_value: [N], of the states after the last step.
        done: 1 where an episode ended, for either reason. What follows there is the buffer's
            `final_value`, if it has that: the last state's value at a time limit, and otherwise 0.
    """
    require_fields(buffer, "advantage", "return")
    steps = len(reward)
    reward, value, done = (x.detach().reshape(steps, -1).float() for x in (reward, value, done))
    following = torch.cat([value[1:], last_value.detach().reshape(1, -1)])
    final = buffer.data["final_value"][:steps] if "final_value" in buffer.data else 0.0
    ended = done != 0
    last = ended.clone()
    last[-1] = True
    columns = {
        "reward": reward,
        "value": value,
        "next_value": torch.where(ended, final, following),
        "terminated": torch.zeros_like(last),
        "last": last,
    }
    advantage = gae({name: x.T.flatten() for name, x in columns.items()}, algo_config)
    advantage = advantage.view(-1, steps).T
    for name, result in (("advantage", advantage), ("return", advantage + value)):
        buffer.data[name][:steps] = result.reshape(buffer.data[name][:steps].shape)


def ppo_loss(
    agent: Any,
    params: dict[str, Tensor],
    buffers: dict[str, Tensor],
    states: Tensor,
    actions: Tensor,
    old_log_prob: Tensor,
    old_values: Tensor,
    advantages: Tensor,
    returns: Tensor,
    ent_coef: float,
    value_coef: float,
    clip_eps: float,
    clip_vf: float,
) -> Outputs:
    """Return the minibatch's `loss`, and its `policy_loss`, `value_loss` and `entropy_loss`."""
    logits, value = torch.func.functional_call(agent, (params, buffers), (states,))
    logprob, entropy = eval_action(agent.build_distribution(logits), actions)
    value, old_values, returns = value.flatten(), old_values.flatten(), returns.flatten()
    minibatch = {
        "logprob": old_log_prob.flatten(),
        "advantage": advantages.flatten(),
        "weight": torch.ones_like(returns),
    }
    terms = clipped_policy_loss({"logprob": logprob}, minibatch, SimpleNamespace(clip=clip_eps))
    error = (value - returns).square()
    if clip_vf:
        near = value.clamp(old_values - clip_eps, old_values + clip_eps)
        error = error.maximum((near - returns).square())
    policy_loss, value_loss, entropy = terms["loss"].mean(), error.mean() / 2, entropy.mean()
    return {
        "loss": policy_loss + value_coef * value_loss - ent_coef * entropy,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy_loss": entropy,
    }


def ppo_func(
    agent: Any,
    optimizer: Optimizer,
    buffer: Buffer,
    algo_config: AlgoConfig,
    scheduler: Any = None,
    ppo_loss_func: Callable[..., Outputs] = ppo_loss,
    device: Any = None,
) -> Outputs:
    """Take `epochs` passes over the buffer, step the scheduler, and return the mean of each term.

    Advantages are standardised over the whole buffer. `device` is the agent's, whatever is given.
    """
    require_methods(agent, *(["build_distribution"] if ppo_loss_func is ppo_loss else []))
    require_fields(buffer, *_FIELDS)
    require_sound(algo_config)
    if isinstance(scheduler, Schedule):
        scheduler.follow(algo_config.lr)
    data = buffer.get_all(reshape=True)
    batch: Batch = {name: data[name].detach() for name in _FIELDS}
    advantage = batch["advantage"]
    spread = advantage.std() if len(advantage) > 1 else 0.0
    batch["advantage"] = (advantage - advantage.mean()) / (spread + 1e-8)
    batch |= {name: getattr(algo_config, name) for name in _COEFFICIENTS}
    clip_vf = getattr(algo_config, "clip_vf", False)

    def terms(agent: Any, minibatch: Mapping[str, Any]) -> Outputs:
        arguments = (minibatch[name] for name in (*_FIELDS, *_COEFFICIENTS))
        return ppo_loss_func(agent, *get_buffer_params_model(agent), *arguments, clip_vf)

    traces = ppo_loss_func is ppo_loss and is_built_in(agent)
    objective = Objective(terms, (bool(clip_vf),) if traces else None)
    means = descend(agent, optimizer, objective, batch, algo_config)
    if scheduler is not None:
        scheduler.step()
    return means
