import copy
import runpy
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from support.envs import Counter
from support.runs import metrics

from etude import InputError, zero
from etude.zero import on_policy

ROOT = Path(__file__).parents[2]


def config(updates=2, steps=4, envs=2, **more):
    return zero.TrainConfig("m", "p", "kept", updates * steps * envs, steps, envs, **more)


class Mirror(zero.BaseAgent):
    """Values a state at ten times itself, and acts beyond the bounds."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def get_action(self, state):
        value = 10 * state.flatten(1)[:, :1]
        mode = torch.full((len(state),), self.training)
        return {"action": torch.full_like(value, 5), "value": value, "episode": mode, "note": "x"}


def handed_over(env, settings, *names, buffer_class=zero.Buffer):
    """Return the trainer, and what each call of `update_weights` got, by environment."""
    shape, calls = zero.get_obs_act(env)[0], []
    data = {name: shape if "state" in name else () for name in names}

    def update_weights(*, agent, buffer, scheduler, optimizer, last_output, algo_config):
        seen = {
            n: x.flatten(0, 1).reshape(buffer.size, len(x[0]), -1)[..., 0].T.tolist()
            for n, x in buffer.get_all().items()
        }
        calls.append(seen | {"last": last_output and last_output["value"].tolist()})

    trainer = zero.BaseTrain(Mirror(), env, buffer_class(data, settings), update_weights, settings)
    trainer.train()
    return trainer, calls


@pytest.mark.parametrize("wrap", [lambda env: env, gym.vector.VectorWrapper])
def test_what_the_buffer_holds(wrap):
    makers = [lambda: Counter(3, "truncated"), lambda: Counter(2, "both")]
    env = wrap(gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep"))
    names = ("state", "next_state", "action", "done", "truncated", "terminated", "value", "episode")
    trainer, (first, second) = handed_over(env, config(), *names)
    assert first == {
        "state": [[0, 1, 2, 0], [0, 1, 0, 1]],
        "next_state": [[1, 2, 3, 1], [1, 2, 1, 2]],
        "action": [[5] * 4] * 2,
        "done": [[0, 0, 1, 0], [0, 1, 0, 1]],
        "truncated": [[0, 0, 1, 0], [0, 1, 0, 1]],
        "terminated": [[0, 0, 0, 0], [0, 1, 0, 1]],
        "value": [[0, 10, 20, 0], [0, 10, 0, 10]],
        "final_value": [[0, 0, 30, 0], [0, 0, 0, 0]],
        "episode": [[1] * 4] * 2,
        "last": [10, 20],
    }
    assert second["final_value"] == [[0, 30, 0, 0], [0, 0, 0, 0]]
    assert trainer.episode_rewards == [2, 3, 2, 3, 2, 2]
    assert [each.time for each in env.unwrapped.envs] == [2, 0]  # the script's own objects
    assert trainer.agent.training
    assert trainer.test() == [3] if env is env.unwrapped else trainer.test()[0] in (2, 3)


def test_an_own_insert_gets_each_step():
    class Doubling(zero.Buffer):
        def insert(self, reward):
            super().insert(reward=2 * reward)

    calls = handed_over(Counter(), config(1), "reward", buffer_class=Doubling)[1]
    assert calls == [{"reward": [[2] * 4] * 2, "last": None}]


def test_an_image_reaches_the_agent_unscaled():
    space = gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)
    env = gym.wrappers.TransformObservation(
        Counter(9), lambda x: np.full(space.shape, 100 + x[0], np.uint8), space
    )
    assert handed_over(env, config(1, envs=1), "state")[1][0]["state"] == [[100, 101, 102, 103]]


def test_normalised_states_are_those_that_the_agent_saw():
    trainer, calls = handed_over(Counter(4), config(normalize=True), "state", "value")
    expected = (torch.arange(4) - 1.5) / 1.25**0.5
    assert calls[1]["state"][0] == pytest.approx(expected.tolist())
    assert calls[1]["value"][0] == pytest.approx((10 * expected).tolist())
    torch.testing.assert_close(
        trainer.normalizer.normalize(torch.arange(4.0)[:, None])[:, 0], expected
    )


def test_each_run_is_fresh_and_goes_on_from_the_agents_weights():
    trainer = zero.easy_train_ppo("CartPole-v1", config(), zero.AlgoConfig(lr=0.01))
    trainer.train(model_save=True)
    saved = torch.load("kept/m.pt", weights_only=True)
    torch.testing.assert_close(saved, trainer.agent.state_dict())
    trainer.train()
    assert not torch.equal(saved["critic.weight"], trainer.agent.critic.weight)
    for run in ("kept/m-1", "kept/m-2"):
        assert [(line["steps"], line["lr"]) for line in metrics(run)] == [(8, 0.01), (16, 0.005)]
    trainer.agent.load_state_dict(saved)
    trainer.algo_config.lr, trainer.config.model_path = 0, "other/n.pt"
    trainer.train(save_model=True)
    torch.testing.assert_close(torch.load("other/n.pt"), saved, rtol=0, atol=0)


def test_torchs_seed_repeats_a_script():
    def script(seed):
        torch.manual_seed(seed)
        trainer = zero.easy_train_ppo("Pendulum-v1", config(), zero.AlgoConfig())
        trainer.train()
        return trainer.agent.actor.weight

    assert torch.equal(script(0), script(0)) and not torch.equal(script(0), script(1))


def changes_take_effect(settings):
    algo = zero.AlgoConfig(batch_size=16, epochs=4, ent_coef=0.0, value_coef=0.0)
    trainer = zero.easy_train_ppo("CartPole-v1", settings, algo, schedule_func=lambda _: 1)
    update, weights = trainer.update_weights, []
    changes = iter([{}, {"ent_coef": 3.0, "epochs": 1}, {"lr": 0.0, "value_coef": 2.0}])

    def changing(**arguments):
        vars(algo).update(next(changes))
        terms = update(**arguments)
        weights.append(copy.deepcopy(trainer.agent.actor.weight))
        return terms

    trainer.update_weights = changing
    trainer.train()
    for line, (entropy, value) in zip(metrics(trainer.out), [(0, 0), (3, 0), (3, 2)], strict=True):
        rest = value * line["value_loss"] - entropy * line["entropy_loss"]
        assert line["loss"] == pytest.approx(line["policy_loss"] + rest, abs=1e-4)
    assert not torch.equal(*weights[:2]) and torch.equal(*weights[1:])
    assert trainer.optimizer.state[trainer.agent.actor.weight]["step"] == 4 + 1 + 1


def test_changes_take_effect_mid_run():
    changes_take_effect(config(3, 8))


@pytest.mark.extras
@pytest.mark.long
def test_changes_take_effect_when_compiled(monkeypatch, capsys):
    monkeypatch.setattr(on_policy, "COMPILE_FROM_STEPS", 0)
    monkeypatch.setattr(torch.optim.Adam, "step", lambda _: pytest.fail("It ran eagerly."))
    changes_take_effect(config(3, 8, device="cpu"))
    said = capsys.readouterr().err
    assert ", compiled." in said and "uncompiled" not in said


def test_test_draws_each_episode():
    trainer = zero.easy_train_ppo(env_spec="CartPole-v1", config=config(), algo_config=None)
    (reward,) = trainer.test(gif_path="films/pole")
    assert reward >= 8 and len(imageio.imread("films/pole_0.gif")) > 4


def test_debug_notices_an_update_that_changes_nothing(capsys):
    handed_over(Counter(), config(1, debug=True), "reward")
    assert "changed no weight" in capsys.readouterr().err


@pytest.mark.extras
def test_tensorboard_and_the_profile():
    zero.easy_train_ppo("CartPole-v1", config(profile=True), zero.AlgoConfig()).train(use_tb=True)
    assert (
        list(Path("kept/m-1/tensorboard").glob("events*"))
        and Path("kept/m-1/profile.json").exists()
    )


def test_bad_input_is_named_and_leaves_no_run():
    def refused(message, env="CartPole-v1", agent=None, algo=None, **changes):
        with pytest.raises(InputError, match=message):
            trainer = zero.easy_train_ppo(env, config(), algo, base_agent=agent)
            vars(trainer.config).update(changes)
            trainer.train()

    refused("has no method get_action", agent=torch.nn.Linear(4, 2))
    refused("has no method build_distribution", Counter, Mirror())
    refused(
        r"'action' the shape \[2, 3\], and \[2, 1\]", Counter, zero.ActorCriticAgent(1, 3, False)
    )
    refused("returns none", agent=zero.PolicyAgent(4, 2, True))
    refused("pass agent=", "FrozenLake-v1")
    refused("batch_size=0", algo=zero.AlgoConfig(batch_size=0))
    refused("gamma=99", algo=zero.AlgoConfig(gamma=99))
    refused("lr=-1", algo=zero.AlgoConfig(lr=-1))
    refused("num_envs is 1, and the trainer has 2", num_envs=1)
    refused("set rollout_steps before", rollout_steps=8)
    assert list(Path("kept").iterdir()) == []


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("one_call", 60),
        ("own_agent", 60),
        ("own_environment", 0.8),
        ("own_loss", 60),
        ("own_update", 60),
    ],
)
def test_the_example_learns(name, least):
    rewards = runpy.run_path(f"{ROOT}/examples/zero_{name}.py")["trainer"].episode_rewards
    assert np.mean(rewards[:20]) < least < np.mean(rewards[-20:])


def test_the_page_runs_and_lists_every_name():
    text = (ROOT / "docs/zero.md").read_text()
    assert [name for name in zero.__all__ if f"`{name}" not in text] == []
    exec(text.split("```python\n")[1].split("```")[0], {})
    assert "actor.weight" in torch.load(".checkpoints/pole.pt")
