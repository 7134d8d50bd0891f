import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etude.core import partition, shards


def test_even_parts_by_hand():
    assert partition.evenly(range(3, 10), 3) == [range(3, 6), range(6, 8), range(8, 10)]
    assert list(map(len, partition.evenly(range(2), 3))) == [1, 1, 0]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.integers(1, 5), st.integers(2, 9))
def test_balanced_parts_are_the_best_of_all_cuts(costs, parts, longest):
    parts = max(parts, -(-len(costs) // longest))
    found = partition.balanced(costs, parts, longest)
    assert [i for part in found for i in part] == list(range(len(costs))) and len(found) == parts
    assert max(map(len, found)) <= longest and (all(found) or len(costs) < parts)
    cuts = itertools.combinations_with_replacement(range(len(costs) + 1), parts - 1)
    every = (list(itertools.pairwise([0, *cut, len(costs)])) for cut in cuts)
    best = min(
        max(sum(costs[a:b]) for a, b in edges)
        for edges in every
        if all(b - a <= longest for a, b in edges)
    )
    assert max(sum(costs[part.start : part.stop]) for part in found) == best


@pytest.mark.parametrize("size", [1, 40, 100, 10**6])
def test_weights_arrive_whole_in_buckets_of_any_size(size):
    torch.manual_seed(0)
    tensors = {
        "matrix": torch.randn(7, 3),
        "turned": torch.randn(3, 5).T,
        "half": torch.randn(9).bfloat16(),
        "count": torch.tensor(5),
        "mask": torch.rand(4) > 0.5,
        "empty": torch.zeros(0, 2),
    }
    expected = {name: x.clone() for name, x in tensors.items()}
    buckets = list(shards.buckets(tensors, size))
    for tensor in tensors.values():  # as learning goes on
        tensor.zero_()
    shards.pour(buckets, tensors.items())
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    assert max(sum(piece.array.nbytes for *_, piece in b) for b in buckets) <= max(size, 12)
