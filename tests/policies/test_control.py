import copy
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from support.envs import ODD_OBSERVATIONS, Spaces, Target
from support.networks import ColumnValue
from support.runs import backend_for, policy_for, rollouts, snapshot, train, vector
from torch import distributions

import etude
from etude.core.rng import Rng
from etude.core.spaces import space_from_json, space_to_json
from etude.policies.heads import make_head
from etude.policies.normalize import RunningMoments

ACTIONS = [
    spaces.Box(-0.1, 0.1, (2, 2), np.float64),
    spaces.Box(-np.inf, np.inf, (1,)),
    spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, np.finfo(np.float32).max])),
    spaces.Box(-1, 1, ()),
    spaces.Box(0, 9, (2,), np.int64),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [5, 0]]),
    spaces.MultiBinary((2, 2)),
]


@pytest.mark.parametrize(
    ("space", "logprob"),
    [(spaces.MultiDiscrete([2, 3]), -math.log(6)), (spaces.MultiBinary((2, 2)), -4 * math.log(2))],
)
def test_a_uniform_policy_gives_one_log_probability_a_sample(space, logprob):
    head = make_head(space)
    outputs = torch.zeros(3, head.size)
    found, entropy = head.score(outputs, head.sample(outputs, Rng(torch.arange(3))))
    assert found.tolist() == (-entropy).tolist() == pytest.approx([logprob] * 3)


@given(st.integers(0, 1000))
def test_heads_agree_with_torch_distributions(seed):
    x = torch.randn(4, 3, generator=torch.Generator().manual_seed(seed))
    cases = [
        (spaces.Box(2, 8, (3,)), distributions.Normal(5 + 3 * x, 3 * math.exp(-0.5))),
        (spaces.MultiBinary(3), distributions.Bernoulli(logits=x)),
        (spaces.MultiDiscrete([3]), distributions.Categorical(logits=x[:, None])),
    ]
    for space, reference in cases:
        head = make_head(space, log_std=-0.5)
        action = head.sample(x, Rng(torch.arange(4) + seed))
        expected = reference.log_prob(action.float()).sum(1), reference.entropy().sum(1)
        torch.testing.assert_close(head.score(x, action), expected)


def test_the_environment_gets_the_clipped_action_and_the_batch_keeps_the_sampled_one():
    source, policy = rollouts(
        vector(lambda: Spaces(spaces.Discrete(2), spaces.Box(-1, 1, (1,)))), 200
    )
    batch = source.collect(0)
    assert batch["action"].max() > 1.5
    assert torch.equal(batch["executed"], batch["action"].clamp(-1, 1))
    torch.testing.assert_close(
        policy.evaluate(batch["obs"], batch["action"])["logprob"], batch["logprob"]
    )


@pytest.mark.parametrize("action_space", ACTIONS, ids=str)
def test_odd_spaces_train_save_and_predict(action_space):
    train({"train.iterations": 2}, env=Spaces(copy.deepcopy(ODD_OBSERVATIONS), action_space))
    policy, obs = etude.load("run"), ODD_OBSERVATIONS.sample()
    assert (policy.observation_space, policy.action_space) == (ODD_OBSERVATIONS, action_space)
    for deterministic in (True, False):
        action = policy.predict(obs, deterministic=deterministic)
        assert action_space.contains(action) and action.dtype == action_space.dtype
        assert np.isfinite(action).all()
    assert np.array_equal(policy.predict(dict(reversed(obs.items()))), policy.predict(obs))


@pytest.mark.parametrize("shape", [(64, 64, 3), (3, 40, 50), (12, 12)])
def test_images_stay_uint8_and_are_scaled_once(shape):
    space = spaces.Box(255, 255, shape, np.uint8)
    source, policy = rollouts(vector(lambda: Spaces(space, spaces.Discrete(2))), length=2)
    obs = source.collect(0)["obs"]
    assert obs.dtype == torch.uint8 and obs.shape == (4, *shape)
    assert policy.encoder(obs).unique().tolist() == [1.0]
    assert policy.network.features.parts[0].layers[0].in_channels == (3 if len(shape) == 3 else 1)


def test_a_discrete_observation_counts_from_its_start():
    policy = policy_for(spaces.Discrete(3, start=-1), spaces.Discrete(2))
    assert policy.network.features(policy.encoder(torch.tensor([-1, 1]))).tolist() == [
        [1, 0, 0],
        [0, 0, 1],
    ]


@pytest.mark.parametrize(
    "space", [ODD_OBSERVATIONS, spaces.Box(0, 1, (2,), bool), *ACTIONS], ids=str
)
def test_a_space_survives_strict_json(space):
    assert space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False))) == space


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5))
def test_running_moments_equal_those_of_all_the_counted_rows(sizes):
    ctx = backend_for(
        etude.PPO(etude.PPO.Config()), policy_for(spaces.Discrete(2), spaces.Discrete(2))
    )
    values = 100 + torch.randn(sum(sizes), 2, generator=torch.Generator().manual_seed(0))
    weight, moments = (torch.arange(len(values)) % 5 != 4).float(), RunningMoments((2,))
    for part, part_weight in zip(values.split(sizes), weight.split(sizes), strict=True):
        moments.update(part, part_weight, ctx)
    variance, mean = torch.var_mean(values[weight > 0].double(), 0, correction=0)
    torch.testing.assert_close(
        [moments.mean, moments.variance], [mean.float(), variance.float()], atol=1e-3, rtol=0
    )


def test_normalisation_is_saved_and_frozen():
    live, points = [], np.linspace(99, 101, 21)[:, None]
    settings = {"algorithm.lr": 1e-2, "train.iterations": 15, "eval.episodes": 4}
    train(
        settings, env=Target, callbacks=[lambda _, policy: live.append((policy, snapshot(policy)))]
    )
    policy, at_the_end = live[-1]
    actions = policy.predict(points).tolist()
    torch.testing.assert_close(snapshot(policy), at_the_end, rtol=0, atol=0)
    torch.testing.assert_close(snapshot(etude.load("run")), at_the_end, rtol=0, atol=0)
    assert policy.encoder.parts[0].count == 15 * 64 and policy.returns.count == 15 * 64
    code = f"import etude; print(etude.load('run').predict({points.tolist()}).tolist())"
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == actions
    assert (actions[0], actions[-1]) == (5, 6)


def test_predict_names_a_wrong_shape():
    with pytest.raises(
        etude.InputError, match=r"shape \(3,\), and this policy was trained on \(4,\)"
    ):
        policy_for(spaces.Box(0, 1, (4,)), spaces.Discrete(2)).predict([0, 0, 0])


def test_a_value_with_a_last_axis_is_refused_rather_than_broadcast():
    with pytest.raises(etude.InputError, match=r"'value' the shape \[64, 1\]"):
        train(policy=ColumnValue)


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 1, (10, 10, 4), np.uint8), spaces.Box(0, 255, (8, 8, 1), np.float32)]
)
def test_an_image_is_scaled_by_its_own_bound(space):
    policy = policy_for(space, spaces.Discrete(2))
    assert policy.encoder(torch.tensor(space.high)[None]).unique().tolist() == [1.0]


def test_a_thin_box_is_not_taken_for_an_image():
    space = spaces.Box(0, 1, (10, 3, 20))
    assert policy_for(space, spaces.Discrete(2)).predict(space.sample()) in (0, 1)
