import copy

import pytest
import torch
from support.envs import Counter
from support.runs import backend_for, gradient, rollouts, snapshot, vector

import etude
from etude.algorithms.ppo import PPO
from etude.backends.adam import Adam
from etude.backends.step import weighted_sum
from etude.core.interfaces import AlgorithmConfig


def cartpole():
    source, policy = rollouts(vector(id="CartPole-v1"), length=15)
    return source.collect(0), policy


@pytest.mark.parametrize(
    "config",
    [*({"micro_batch_size": n} for n in (1, 7, 29, 99)), {"activation_checkpointing": True}],
)
def test_any_split_gives_the_same_gradient(config):
    batch, policy = cartpole()
    whole = gradient(backend_for(PPO(PPO.Config()), copy.deepcopy(policy)), batch)
    parts = gradient(backend_for(PPO(PPO.Config()), policy, **config), batch)
    torch.testing.assert_close(parts, whole)


def test_tokens_are_averaged_over_the_step_not_over_micro_batches():
    class Given(etude.Algorithm):
        def forward(self, models, minibatch):
            return {"one": next(models["policy"].parameters()).sum() * 0 + 1}

        def loss(self, outputs, minibatch):
            return outputs["one"] * minibatch["action"]

    losses, mask = torch.tensor([[4.0, 9, 9], [0, 0, 0]]), torch.tensor([[1.0, 0, 0], [1, 1, 1]])
    backend = backend_for(Given(Given.Config()), cartpole()[1], micro_batch_size=1)
    assert gradient(backend, {"action": losses, "weight": mask})[0] == 1


def test_a_loss_that_was_broadcast_by_mistake_is_refused():
    with pytest.raises(etude.InputError, match=r"shape \[3, 3\]"):
        weighted_sum("loss", torch.ones(3, 1) - torch.ones(3), torch.ones(3))


@pytest.mark.parametrize("traced", [False, True])
def test_adam_equals_torchs_with_clipping(traced):
    torch.manual_seed(0)
    mine = {"w": torch.randn(3, 2), "b": torch.randn(2)}
    theirs = [p.clone() for p in mine.values()]
    adam = Adam(
        mine, AlgorithmConfig(max_grad_norm=2, weight_decay=0.1, adam_beta1=0.8, adam_eps=1e-2)
    )
    reference = torch.optim.AdamW(theirs, 0.1, (0.8, 0.999), 1e-2, 0.1)
    for scale in (5, 0.1, 3, 0.2):
        grads = [scale * torch.randn_like(p) for p in theirs]
        for a, b, grad in zip(mine.values(), theirs, grads, strict=True):
            a.grad, b.grad = grad.clone(), grad.clone()
        norm = (
            adam.traced_step(mine, grads, adam.moments, adam.next_rates(0.1))
            if traced
            else adam.step(0.1)
        )
        torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, 2))
        reference.step()
        torch.testing.assert_close(list(mine.values()), theirs)


def test_each_epoch_sees_every_sample_once_in_a_new_order():
    seen = []

    class Watching(PPO):
        def prepare_step(self, minibatch, ctx):
            seen.extend(minibatch["group"].tolist())
            return minibatch

    batch, policy = cartpole()
    backend_for(Watching(PPO.Config(epochs=2, minibatch_size=8)), policy).learn(
        batch, progress=0, lr=0
    )
    assert sorted(seen[:30]) == sorted(seen[30:]) == list(range(30))
    assert seen[:30] != seen[30:]


def test_updates_have_their_own_models_and_periods_and_averages_follow():
    class Two(etude.Algorithm):
        def models(self, policy):
            critic, target = torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False)
            critic.weight.data[:], target.weight.data[:] = 0, 0
            return super().models(policy) | {
                "critic": etude.Model(critic),
                "target": etude.Model(target, "averaged", follows="critic", rate=0.5),
            }

        def updates(self):
            def forward(models, minibatch):
                return {"weight": models["critic"].weight.sum()}

            climb = etude.Update(
                lambda out, _: -out["weight"], forward, trains=["critic"], period=2
            )
            return {"critic": climb}

    source, policy = rollouts(vector(Counter), length=2)
    before = snapshot(policy.network)
    backend = backend_for(Two(Two.Config(minibatch_size=1)), policy)
    backend.learn(source.collect(0), progress=0, lr=1.0)
    # Of four minibatches two take a step, and Adam moves by lr under a constant gradient.
    assert backend.models["critic"].weight.item() == pytest.approx(2)
    assert backend.models["target"].weight.item() == pytest.approx(1.25)
    torch.testing.assert_close(snapshot(policy.network), before)
    assert backend.state_dict()["models"].keys() == {"policy", "critic", "target"}


def test_a_model_that_no_update_trains_is_refused():
    class Forgetful(PPO):
        def models(self, policy):
            return super().models(policy) | {"critic": etude.Model(torch.nn.Linear(1, 1))}

    with pytest.raises(etude.InputError, match="No update trains the model 'critic'"):
        backend_for(Forgetful(PPO.Config()), cartpole()[1])
