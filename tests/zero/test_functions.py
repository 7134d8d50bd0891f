"""The parts that a script calls, against cases worked by hand."""

import copy
import math

import pytest
import torch
from torch import nn

from etude import InputError, NonFiniteError, zero
from etude.zero.descent import compiling


def config(steps, envs=1, **more):
    return zero.TrainConfig("m", "p", rollout_steps=steps, num_envs=envs, device="cpu", **more)


def advantages(final_value=None):
    """Environment 0 runs on. Environment 1 ends at its second step."""
    fields = ["advantage", "return", *(["final_value"] if final_value else [])]
    buffer = zero.Buffer(data=dict.fromkeys(fields, ()), config=config(3, 2))
    if final_value:
        buffer.data["final_value"][1, 1] = final_value
    zero.gae_compute(
        rewards=torch.tensor([[1.0, 1], [2, 2], [3, 3]]),
        value=torch.tensor([[2.0, 2], [4, 4], [6, 6]])[..., None],
        last_value=torch.tensor([[8.0], [2.0]]),
        done=torch.tensor([[0.0, 0], [0, 1], [0, 0]]),
        buffer=buffer,
        algo_config=zero.AlgoConfig(gamma=0.5, gae_lambda=0.5),
    )
    return buffer.data["advantage"].T.tolist(), buffer.data["return"].T.tolist()


def test_gae_stops_at_the_end_of_an_episode():
    # Errors are 1, 1, 1 and 1, -2, -2; each passes a quarter back.
    assert advantages() == (
        [[1.3125, 1.25, 1], [0.5, -2, -2]],
        [[3.3125, 5.25, 7], [2.5, 2, 4]],
    )


def test_gae_bootstraps_from_a_final_value_and_still_stops():
    # The second error becomes 2 + 10 / 2 - 4.
    assert advantages(final_value=10)[0] == [[1.3125, 1.25, 1], [1.75, 3, -2]]


class Coin(zero.BaseAgent):
    """Takes action 1 with probability sigmoid(logit), and values every state alike."""

    def __init__(self):
        super().__init__()
        self.logit, self.value = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def forward(self, state):
        logits = torch.stack([torch.zeros(()), self.logit])
        return logits.expand(len(state), 2), self.value.expand(len(state), 1)

    def build_distribution(self, logits):
        return torch.distributions.Categorical(logits=logits)


def two_tosses(returns=1.0):
    """Their ratios are 2 and 1, and their standardised advantages are ±sqrt(1/2)."""
    buffer = zero.get_actor_critic_buffer((1,), (), config(2))
    common = {"value": -1.0, "return": returns}
    buffer.insert(action=1, log_prob=math.log(0.25), advantage=7, **common)
    buffer.insert(action=0, log_prob=math.log(0.5), advantage=3, **common)
    return buffer


@pytest.mark.parametrize("returns", [1.0, 8.0])
def test_one_step_of_ppo(returns):
    agent, half = Coin(), math.sqrt(0.5)
    optimizer = torch.optim.SGD(agent.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)
    algo = zero.AlgoConfig(epochs=1, ent_coef=0.1, value_coef=0.25)
    terms = zero.ppo_func(agent, optimizer, two_tosses(returns), algo, scheduler, device="cpu")
    policy, value = -(1.2 - 1) * half / 2, returns**2 / 2
    assert {name: x.item() for name, x in terms.items()} == pytest.approx(
        {
            "loss": policy + 0.25 * value - 0.1 * math.log(2),
            "policy_loss": policy,
            "value_loss": value,
            "entropy_loss": math.log(2),
        }
    )
    # The first toss is clipped, and the entropy is at its peak: only the second moves the logit.
    step = torch.tensor([half / 4, 0.25 * returns])
    step *= min(1, 0.5 / step.norm())
    torch.testing.assert_close(torch.stack([agent.logit, agent.value]), step)
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_a_clipped_value_is_judged_near_the_old_one():
    agent, algo = Coin(), zero.AlgoConfig(epochs=1, clip_vf=True)
    terms = zero.ppo_func(agent, torch.optim.SGD(agent.parameters()), two_tosses(), algo, None)
    assert terms["value_loss"] == pytest.approx((-0.8 - 1) ** 2 / 2)
    assert agent.value == 0


def test_an_own_loss_gets_every_row_in_each_epoch_and_each_coefficient_in_its_place():
    buffer, agent, calls = zero.get_actor_critic_buffer((1,), (), config(5)), Coin(), []
    for row in range(5):
        fields = ("state", "action", "log_prob", "value", "return", "advantage")
        buffer.insert(**{name: row + 10 * place for place, name in enumerate(fields)})

    def loss(agent, params, buffers, states, actions, logprob, values, advantages, returns, *rest):
        rows = states[:, 0]
        for place, column in enumerate((actions, logprob, values, returns), start=1):
            assert torch.equal(column, rows + 10 * place)
        torch.testing.assert_close(advantages, (rows - 2) / math.sqrt(2.5))
        assert rest == (0.3, 0.7, 0.1, False)
        calls.append(rows.tolist())
        return {"loss": params["logit"] * 0.1, "rows": len(rows)}

    algo = zero.AlgoConfig(epochs=2, batch_size=2, ent_coef=0.3, value_coef=0.7, clip_eps=0.1)
    optimizer = torch.optim.SGD(agent.parameters(), 1.0)
    terms = zero.ppo_func(agent, optimizer, buffer, algo, None, ppo_loss_func=loss)
    assert list(map(len, calls)) == [2, 2, 1] * 2 and calls[:3] != calls[3:]
    assert sorted(row for call in calls[:3] for row in call) == [0, 1, 2, 3, 4]
    assert (agent.logit.item(), terms["rows"].item()) == pytest.approx((-0.6, 5 / 3))


def test_a_loss_that_is_not_finite_leaves_the_weights_alone():
    agent = Coin()
    with pytest.raises(NonFiniteError, match="value_loss"):
        optimizer = torch.optim.Adam(agent.parameters())
        zero.ppo_func(agent, optimizer, two_tosses(math.nan), zero.AlgoConfig())
    assert agent.value == agent.logit == 0


@pytest.mark.extras
@pytest.mark.filterwarnings("error::UserWarning")
def test_compiled_steps_are_adams_own_and_take_up_every_change(monkeypatch, capsys):
    torch.manual_seed(0)
    first, buffer = (
        zero.ActorCriticAgent(3, 2, False),
        zero.get_actor_critic_buffer((3,), (2,), config(32)),
    )
    for _ in range(32):
        buffer.insert(**{name: torch.randn(x.shape[1:]) for name, x in buffer.data.items()})
    buffer.data["log_prob"] -= 3

    def learn():
        torch.manual_seed(1)
        agent, algo = copy.deepcopy(first), zero.AlgoConfig(batch_size=32, clip_vf=True)
        optimizer = torch.optim.Adam(agent.parameters(), 1e-2, (0.8, 0.9), 1e-5)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        terms = []
        for change in ({}, {"ent_coef": 0.5, "epochs": 1}, {"value_coef": 2, "clip_eps": 0.05}):
            vars(algo).update(change)
            terms.append(zero.ppo_func(agent, optimizer, buffer, algo, scheduler))
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return terms, agent.state_dict(), dict(optimizer.state_dict()["state"])

    eager = learn()
    monkeypatch.setattr(torch.optim.Adam, "step", lambda _: pytest.fail("It ran eagerly."))
    with compiling():
        torch.testing.assert_close(learn(), eager, rtol=2e-3, atol=5e-5)
    assert "uncompiled" not in capsys.readouterr().err


def test_a_buffer_gives_what_is_filled_and_refuses_what_does_not_fit():
    buffer = zero.Buffer({"state": (2,), "reward": ()}, config(2, 3))
    buffer.insert(state=torch.arange(6).view(3, 2), reward=4)
    assert buffer.size == 1 and buffer.get_all()["state"].shape == (1, 3, 2)
    assert buffer.get_all(reshape=True)["reward"].tolist() == [4, 4, 4]
    with pytest.raises(InputError, match="has no 'rewards'"):
        buffer.insert(rewards=1)
    with pytest.raises(
        InputError, match=r"'state' takes steps of shape \[3, 2\], and got \[3, 5\]"
    ):
        buffer.insert(state=torch.zeros(3, 5))
    buffer.insert(reward=5)
    with pytest.raises(InputError, match="full"):
        buffer.insert(reward=6)


def test_both_spellings_and_derived_settings():
    assert config(10, timestamp=500) == config(10, total_timesteps=500)
    settings = config(10, timestamp=500)
    assert (settings.num_update, settings.model_path) == (50, ".checkpoints/m.pt")
    settings.num_envs, settings.timestamp, settings.model_name = 4, 1000, "n"
    assert (settings.num_update, settings.model_path) == (25, ".checkpoints/n.pt")
    settings = config(10, num_update=3, model_path="here.pt")
    assert (settings.num_update, settings.model_path) == (3, "here.pt")
    assert zero.AlgoConfig(own=1).to_dict().items() >= {"own": 1, "epochs": 10}.items()
    with pytest.raises(InputError, match="another name"):
        config(10, timestamp=500, total_timesteps=500)
    with pytest.raises(ValueError, match="Raise total_timesteps"):
        config(10, 2, total_timesteps=19)


def test_spaces():
    assert zero.get_obs_act(zero.get_env("CartPole-v1", 2)) == ((4,), (), 4, 2, True)
    assert zero.get_obs_act(zero.get_env(env_id="Pendulum-v1")) == ((3,), (1,), 3, 1, False)
    with pytest.raises(InputError, match="FlattenObservation"):
        zero.get_obs_act(zero.get_env("Blackjack-v1"))
    with pytest.raises(InputError, match="Did you mean 'CartPole-v1'"):
        zero.get_env("Cartpole-v1")
