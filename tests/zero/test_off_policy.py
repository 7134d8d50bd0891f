import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml

from etude import InputError, load, zero


class Aim(gym.Env):
    """One step, which pays for an action that has the sign of what is shown."""

    observation_space = gym.spaces.Box(99, 101, (1,))

    def __init__(self, discrete):
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = int(self.np_random.integers(2))
        return np.array([99 + 2 * self.goal], np.float32), {}

    def step(self, action):
        return np.array([100], np.float32), -abs(np.sum(action) - self.goal), True, False, {}


def config(steps=640):
    return zero.TrainConfig("m", "p", "kept", steps, 20, 4, normalize=True)


@pytest.mark.parametrize("name", ["sac", "dqn", "ddpg"])
def test_each_learns_and_saves_a_state_dict(name):
    torch.manual_seed(0)
    own = {"start_steps": 80, "updates_per_step": 0.25, "temperature": 0.01, "mine": 1}
    algo, env = zero.AlgoConfig(lr=1e-2, batch_size=32, **own), Aim(name == "dqn")
    trainer = getattr(zero, f"easy_train_{name}")(env, config(), algo, hidden_layer=16)
    trainer.train(model_save=True)
    assert len(trainer.episode_rewards) == 640 and min(trainer.test(6)) > -0.2
    assert np.ravel(trainer.policy.predict([[99.0], [101.0]])) == pytest.approx([0, 1], abs=0.2)
    torch.testing.assert_close(torch.load("kept/m.pt"), trainer.agent.state_dict())
    keys = yaml.safe_load((trainer.out / "config.yaml").read_text())["algorithm"]
    assert (keys["minibatch_size"], keys["tau"], keys["start_steps"]) == (32, 0.005, 80)
    seen = [[99.5], [100.0], [100.5], [99.0], [101.0]]
    assert (
        load(trainer.out, policy=trainer.agent).predict(seen) == trainer.policy.predict(seen)
    ).all()


@pytest.mark.parametrize(
    ("length", "cycle", "ratio"), [(8, 4, 1 / 4), (10, 5, 1 / 5), (7, 7, 2 / 7), (1, 1, 1)]
)
def test_dqn_takes_any_length_of_rollout(length, cycle, ratio):
    trainer = zero.easy_train_dqn(Aim(True), zero.TrainConfig("m", "p", "kept", length, length, 1))
    trainer.train()
    keys = yaml.safe_load((trainer.out / "config.yaml").read_text())["algorithm"]
    assert (keys["cycle_steps"], keys["updates_per_step"]) == (cycle, ratio)


def test_what_does_not_fit_is_refused():
    with pytest.raises(InputError, match="takes Discrete actions"):
        zero.easy_train_dqn("Pendulum-v1", config())
    with pytest.raises(InputError, match=r"act\(\) and evaluate\(\)"):
        zero.easy_train_sac("Pendulum-v1", config(), agent=zero.PolicyAgent(3, 1, False))
