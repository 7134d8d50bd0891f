import itertools

import numpy as np
import pytest
import torch

from etude.core import seeds
from etude.core.rng import Rng


def keyed(count, base=0):
    return torch.from_numpy(seeds.keys(seeds.key(base), np.arange(count)))


def test_noise_belongs_to_a_row_whatever_batch_it_is_in():
    keys = keyed(6)
    assert torch.equal(Rng(keys).normal(3)[[4, 1]], Rng(keys[[4, 1]]).normal(3))


def test_normal_noise_is_standard_and_independent_across_draws_dimensions_and_rows():
    rng = Rng(keyed(40_000))
    noise = torch.cat([rng.normal(3), rng.normal(2)], 1)
    assert noise.mean(0).abs().max() < 0.02
    assert (noise**4).mean().item() == pytest.approx(3, abs=0.1)
    covariance = torch.cat([noise[1:], noise[:-1]], 1).T.cov()
    torch.testing.assert_close(covariance, torch.eye(10), atol=0.025, rtol=0)


def test_categorical_draws_follow_their_probabilities():
    draws = Rng(keyed(40_000)).categorical(torch.tensor([0.6, 0.3, 0.1]).log().expand(40_000, 3))
    assert (draws.bincount() / 40_000).tolist() == pytest.approx([0.6, 0.3, 0.1], abs=0.01)


def test_neighbouring_seeds_environments_and_splits_share_no_episode():
    cases = list(itertools.product(range(4), seeds.SPLITS, range(8), range(20)))
    found = {seeds.episode_seed(seeds.key(seed), *rest) for seed, *rest in cases}
    assert len(found) == len(cases)
    assert max(found) < 2**31


def test_a_key_is_the_same_alone_as_among_others():
    base, ids = seeds.key("any"), np.array([[0], [7], [-1], [2**63 - 1]])
    alone = np.concatenate([seeds.keys(base, row[None]) for row in ids])
    np.testing.assert_array_equal(alone, seeds.keys(base, ids), strict=True)
