import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.envs import BrightHalf, Counter, Target
from support.runs import backend_for, metrics, rollouts, train, vector

import etude
from etude.algorithms.ppo import PPO


def test_the_loss_by_hand():
    ppo = PPO(PPO.Config(clip=0.2, value_coef=0.5, entropy_coef=0.1))
    logprob = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    outputs = {"logprob": logprob, "value": torch.full((5,), 3.0), "entropy": torch.full((5,), 2.0)}
    minibatch = {
        "logprob": torch.zeros(5),
        "advantage": torch.tensor([2.0, -2.0, 2.0, -2.0, 2.0]),
        "return": torch.ones(5),
        "weight": torch.full((5,), 0.2),
    }
    terms = ppo.loss(outputs, minibatch)
    surrogate = [-2.4, 3.0, -1.0, 1.6, -2.2]
    assert terms["loss"].tolist() == pytest.approx(
        [s + 0.5 * 4 - 0.1 * 2 for s in surrogate], abs=1e-6
    )
    assert terms["clip_fraction"].tolist() == [1, 1, 1, 1, 0]
    assert terms["approx_kl"][0].item() == pytest.approx(0.5 - math.log(1.5))
    terms["loss"].sum().backward()
    assert logprob.grad.tolist() == pytest.approx([0, 3, -1, 0, -2.2])


@pytest.mark.parametrize(("ends_by", "target"), [("truncated", 10), ("terminated", 1), ("both", 1)])
def test_only_a_time_limit_bootstraps_and_from_the_final_observation(ends_by, target):
    source, policy = rollouts(vector(lambda: Counter(1, ends_by)), length=3)
    policy.network.critic = torch.nn.Linear(1, 1, bias=False)  # V(reset) = 0 and V(final) = 10
    torch.nn.init.constant_(policy.network.critic.weight, 10)
    ppo = PPO(PPO.Config(gamma=0.9, normalize_reward=False))
    batch = backend_for(ppo, policy).prepare(source.collect(0), 0.0)
    assert batch["return"].tolist() == pytest.approx([target] * 6)


def test_the_end_of_a_rollout_bootstraps_from_its_own_environment():
    source, policy = rollouts(vector(lambda: Counter(9)), length=2)
    policy.network.critic = torch.nn.Linear(1, 1, bias=False)  # V = the number of steps taken
    torch.nn.init.ones_(policy.network.critic.weight)
    ppo = PPO(PPO.Config(gamma=0.5, gae_lambda=1, normalize_reward=False))
    batch = backend_for(ppo, policy).prepare(source.collect(0), 0.0)
    assert batch["return"].tolist() == [2, 2, 2, 2]  # 1 + 0.5·(1 + 0.5·2), and 1 + 0.5·2


def test_rewards_are_scaled_by_the_deviation_of_discounted_returns_across_batches():
    source, policy = rollouts(vector(lambda: Counter(3)), length=4)
    backend = backend_for(PPO(PPO.Config(gamma=0.5)), policy)
    backend.prepare(source.collect(0), 0.0)
    scaled = backend.prepare(source.collect(1), 0.0)["reward"]
    assert scaled.tolist() == pytest.approx([1 / np.std(([1, 1.5, 1.75] * 3)[:8])] * 8, rel=1e-5)


def test_a_minibatch_of_one_stays_finite():
    train({"env.num_envs": 5, "algorithm.rollout_steps": 13, "algorithm.minibatch_size": 64})
    assert all(math.isfinite(line["loss"] + line["grad_norm"]) for line in metrics())
    assert all(p.isfinite().all() for p in etude.load("run").parameters())


class Imitate(gym.Env):
    """Pays for one particular action."""

    observation_space = gym.spaces.Discrete(1)

    def __init__(self, space, best):
        self.action_space, self.best = space, np.array(best)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, -float(np.abs(action - self.best).sum()), True, False, {}


LEARN = {"algorithm.lr": 3e-3, "algorithm.rollout_steps": 32, "train.iterations": 40}


@pytest.mark.parametrize(
    ("space", "best"),
    [
        (gym.spaces.Box(10, 14, (2,)), [11, 13]),
        (gym.spaces.Box(-np.inf, np.inf, (1,), np.float64), [-1.5]),
        (gym.spaces.Discrete(3, start=-1), -1),
        (gym.spaces.MultiDiscrete([2, 3], start=[4, -1]), [5, 0]),
        (gym.spaces.MultiBinary((2, 2)), [[1, 0], [0, 1]]),
    ],
)
def test_it_finds_the_best_action_of_each_kind_of_space(space, best):
    train(LEARN | {"policy.log_std": -1.5}, env=lambda: Imitate(space, best))
    np.testing.assert_allclose(etude.load("run").predict(0), best, atol=0.25)


@pytest.mark.parametrize(("env", "best"), [(Target, 7), (BrightHalf, 1)])
def test_it_learns_from_offset_observations_and_from_pixels(env, best):
    summary = train(LEARN | {"eval.episodes": 50, "algorithm.gamma": 0.5}, env=env).summary
    assert summary["eval"]["reward"] > 0.9 * best > summary["eval_before"]["reward"]


def test_the_cartpole_recipe_reaches_its_mark():
    summary = etude.train("ppo-cartpole", {"eval.video": False}).summary
    assert summary["eval"]["reward"] >= 475 > 3 * summary["eval_before"]["reward"]


@pytest.mark.parametrize(
    ("bootstrap", "ends_by", "target"),
    [("never", "truncated", 1), ("never", "terminated", 1), ("always", "terminated", 10)],
)
def test_bootstrapping_at_no_end_or_at_every_end(bootstrap, ends_by, target):
    source, policy = rollouts(vector(lambda: Counter(1, ends_by)), length=3)
    policy.network.critic = torch.nn.Linear(1, 1, bias=False)  # V(reset) = 0 and V(final) = 10
    torch.nn.init.constant_(policy.network.critic.weight, 10)
    ppo = PPO(PPO.Config(gamma=0.9, normalize_reward=False, bootstrap=bootstrap))
    batch = backend_for(ppo, policy).prepare(source.collect(0), 0.0)
    assert batch["return"].tolist() == pytest.approx([target] * 6)


def test_the_clipped_huber_loss_of_the_critic_by_hand():
    value = torch.tensor([0.25, 1.0, -1.0, 0.0], requires_grad=True)
    zeros = dict.fromkeys(("logprob", "advantage", "value"), torch.zeros(4))
    minibatch = zeros | {"return": torch.tensor([1.0, 1, 0.5, 5]), "weight": torch.ones(4)}
    ppo = PPO(PPO.Config(value_clip=0.5, huber_delta=2))
    loss = ppo.loss(zeros | {"value": value}, minibatch)["loss"]
    # Inside the clip; past it towards the target; past it the other way; on the tangent.
    assert loss.tolist() == [0.75**2 / 2, 0.5**2 / 2, 1.5**2 / 2, 2 * (5 - 2 / 2)]
    assert torch.autograd.grad(loss.sum(), value)[0].tolist() == [-0.75, 0, -1.5, -2]
