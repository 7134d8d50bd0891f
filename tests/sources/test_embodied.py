import numpy as np
import pytest
import torch
from support.embodied import Point, opened, train
from support.runs import metrics

import etude
from etude.core.ranks import Ranks
from etude.core.tree import leaves
from etude.policies.embodied.small import SmallBackbone


def collected(recipe, changes=None):
    with opened(recipe, changes) as (_, source):
        return source.collect(0)


def test_a_group_starts_from_one_state_and_then_differs():
    batch = collected("vla-grpo")
    first = batch["last"].roll(1)
    assert batch["group"][first].tolist() == [group for group in range(5) for _ in range(4)]
    states, actions = batch["obs"]["state"][first].view(5, 4), batch["executed"][first]
    assert (states == states[:, :1]).all() and len(states[:, 0].unique()) == 5
    assert len(actions.unique(dim=0)) == 20


@pytest.mark.parametrize(
    "changes",
    [
        {"env.num_envs": 1},
        {"env.num_envs": 64, "rollout.batch_size": 3, "rollout.pipeline_stages": 3},
    ],
)
def test_groups_do_not_depend_on_the_number_of_environments(changes):
    torch.testing.assert_close(collected("vla-grpo", changes), collected("vla-grpo"))


def test_only_a_cut_episode_has_a_value_after_it():
    batch = collected(
        "vla-ppo", {"env.max_episode_steps": 4, "policy.head": "gaussian", "policy.log_std": 1}
    )
    assert batch["truncated"].any() and batch["terminated"].any()
    assert torch.equal(batch["next_value"] != 0, batch["truncated"])
    assert torch.equal(batch["length"], batch["mask"].sum(1))


@pytest.mark.parametrize("recipe", ["vla-ppo", "vla-grpo"])
def test_images_stay_bytes_and_are_stored_once(recipe):
    batch = collected(recipe, {"env.id": "tabletop"})
    images = batch["obs"]["images"]["top"]
    stored = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in leaves(batch)}
    assert images.dtype == torch.uint8 and images.shape == (len(batch["mask"]), 32, 32, 3)
    assert sum(stored.values()) <= 1.2 * images.numel()


def test_dagger_labels_the_policys_own_states_with_the_experts_actions():
    batch = collected("dagger", {"algorithm.expert_share": 0})
    labels = batch["action"][:, 0]
    assert labels[:, 0].abs().unique().tolist() == [pytest.approx(0.8)]
    torch.testing.assert_close(labels[:, 1], batch["obs"]["state"][:, 0])
    assert not torch.isclose(batch["executed"][:, 0], labels).all(1).any()


def test_a_chunk_of_labels_goes_only_as_far_as_the_expert_was_followed():
    alone, led = (collected("dagger", {"algorithm.expert_share": share}) for share in (0, 1))
    assert alone["mask"][:, 0].all() and not alone["mask"][:, 1:].any()
    assert torch.equal(led["mask"][:, 1], ~led["last"])
    goes_on = led["mask"][:, 1].nonzero()[:, 0]
    assert torch.equal(led["action"][goes_on, 1], led["executed"][goes_on + 1, 0])


class EveryOther:
    """A teleoperator with a move that no policy makes."""

    def reset(self):
        self.time = 0

    def __call__(self, obs, proposed, expert):
        self.time += 1
        return np.array([0.125, obs["state"][0]]) if self.time in (2, 3) else None


class Never(EveryOther):
    def __call__(self, obs, proposed, expert):
        return None


def test_hg_dagger_draws_only_intervened_steps():
    with opened("hg-dagger", {"teleop.name": f"{__name__}:EveryOther"}) as (job, source):
        aggregate = job.task.layered(source, Ranks())
        batch, found = aggregate.collect(0), aggregate.metrics()
    assert found["labels"] == 2 * found["episodes"] < aggregate.steps
    assert (batch["action"][..., 0] == 0.125).all()
    assert set(batch["mask"].sum(1).tolist()) == {1, 2}
    torch.testing.assert_close(batch["action"][:, 0, 1], batch["obs"]["state"][:, 0])


def test_hg_dagger_learns_nothing_if_nobody_intervenes():
    seen = []

    def keep(line, policy):
        seen.append(torch.cat([p.detach().flatten() for p in policy.parameters()]))

    train("hg-dagger", {"teleop.name": f"{__name__}:Never"}, callbacks=[keep])
    assert torch.equal(seen[0], seen[-1]) and metrics()[-1]["labels"] == 0


@pytest.mark.parametrize("recipe", ["sft", "vla-ppo"])
def test_a_frozen_backbone_runs_once_for_each_observation(recipe, demos, monkeypatch):
    rows, forward = [], SmallBackbone.forward

    def counted(self, obs):
        rows.append(len(obs["state"]))
        return forward(self, obs)

    monkeypatch.setattr(SmallBackbone, "forward", counted)
    keys = {"policy.freeze": ["backbone"], "eval.episodes": 0, "data.path": demos}
    keys |= {"algorithm.epochs": 3, "train.iterations": 1} if recipe == "vla-ppo" else {}
    with opened(recipe, keys) as (job, source):
        batch = source.collect(0)
        once = (
            job.task.recordings.frames("train")
            if recipe == "sft"
            else len(batch["mask"]) + batch["truncated"].sum()
        )
    rows.clear()
    train(recipe, keys)
    assert sum(rows) == once
    train(recipe, keys | {"policy.cache_features": False, "out": "again"})
    assert sum(rows) > 3 * once
    assert metrics("again")[-1]["loss"] == pytest.approx(metrics()[-1]["loss"], 1e-3)


def test_an_environments_nan_is_named():
    class Broken(Point):
        def step(self, action):
            obs, *rest = super().step(action)
            return obs | {"state": obs["state"] * np.nan}, *rest

    with pytest.raises(etude.NonFiniteError, match="observation"):
        train("vla-ppo", env=Broken)
