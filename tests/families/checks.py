"""What must hold of every family. Each check takes an `EmbodiedPolicy` and observations."""

import contextlib
from types import SimpleNamespace

import torch

from etude.algorithms.losses import clipped_policy_loss
from etude.core import store
from etude.core.rng import Rng


def _keys(obs, start=0):
    return torch.arange(start, start + len(obs["state"]))


@contextlib.contextmanager
def _trained(policy, lr):
    """Yield a function that takes a step down a loss. The weights are put back afterwards."""
    before = {name: x.clone() for name, x in store.weights(policy).items()}
    optimizer = torch.optim.Adam([p for p in policy.parameters() if p.requires_grad], lr)

    def step(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    yield step
    store.copy_weights(store.weights(policy), before, "the copy")


def ratio_starts_at_one(policy, obs, atol=1e-3):
    """Also when a row is scored apart from those with which it was drawn."""
    with torch.no_grad():
        drawn = policy.act(obs, None, Rng(_keys(obs)))[0]
        other = policy.act(obs, None, Rng(_keys(obs, 100)))[0]
    assert drawn["logprob"].abs().sum() > 0
    assert not torch.equal(drawn["action"], other["action"])
    scored = policy.evaluate(obs, drawn["action"])["logprob"]
    torch.testing.assert_close(scored, drawn["logprob"], atol=atol, rtol=0)
    last = {"images": {name: x[-1:] for name, x in obs["images"].items()}}
    last |= {key: obs[key][-1:] for key in ("state", "instruction")}
    alone = policy.evaluate(last, drawn["action"][-1:])["logprob"]
    torch.testing.assert_close(alone, drawn["logprob"][-1:], atol=atol, rtol=0)


def overfits_one_batch(policy, obs, steps=60, lr=3e-3, share=0.2):
    """The loss on one batch, with one draw of noise, falls to `share` of where it began."""
    shape = len(obs["state"]), policy.horizon, policy.embodiment.action_size
    scaled = torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 1.6 - 0.8
    actions = scaled * policy.action_scale + policy.action_shift
    with _trained(policy, lr) as step:
        losses = [step(policy.imitate(obs, actions, _keys(obs)).mean()) for _ in range(steps)]
    assert losses[-1] < share * losses[0], losses


def rl_favours_the_advantaged(policy, obs, lr=1e-5):
    """Two actions are drawn for each observation, and one step is taken in favour of the first."""
    with torch.no_grad():
        good, bad = (policy.act(obs, None, Rng(_keys(obs, start)))[0] for start in (0, 100))

    def changes():
        scored = [policy.evaluate(obs, drawn["action"])["logprob"] for drawn in (good, bad)]
        pairs = zip(scored, (good, bad), strict=True)
        return torch.stack([(new - old["logprob"]).flatten(1).sum(1) for new, old in pairs])

    with _trained(policy, lr) as step:
        change = changes()
        advantages = torch.tensor([[1.0], [-1.0]]).expand_as(change)
        minibatch = {
            "logprob": 0 * change.detach(),
            "advantage": advantages,
            "weight": advantages.abs(),
        }
        step(
            clipped_policy_loss({"logprob": change}, minibatch, SimpleNamespace(clip=0.2))[
                "loss"
            ].mean()
        )
        with torch.no_grad():
            raised, lowered = changes().sum(1)
    assert raised > 0, raised
    assert raised > lowered, (raised, lowered)
