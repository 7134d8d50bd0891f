"""Every backend, with each of its options, takes the steps that `single` takes."""

import pytest
from support.language import write_sums
from support.networks import Follower
from support.ranks import learn, on_two_ranks
from support.runs import QUICK


def test_two_ranks_agree_with_one(grpo, tmp_path):
    def rarely(completion, row):
        """Most groups are then all alike, so a rank, or a whole step, has nothing to compute."""
        return float(completion[:1] in "78")

    ppo = QUICK | {"env.num_envs": 5, "algorithm.minibatch_size": 27, "train.iterations": 3}
    grpo |= {"data.path": str(write_sums(tmp_path / "sums.jsonl")), "algorithm.group_size": 2}
    offloaded = {"backend.cpu_offload": True, "backend.micro_batch_tokens": 20}
    problems = {
        "several models": ("ppo", ppo, {"algorithm": Follower}),
        "skipped groups": ("grpo", grpo | {"train.iterations": 6}, {"reward": rarely}),
        "offloaded": ("grpo", grpo | {"train.iterations": 2}, {}),
        "bf16": ("grpo", grpo | {"train.iterations": 1, "backend.precision": "bf16"}, {}),
    }
    cases = {
        (name, backend): (
            recipe,
            settings | {"backend.name": backend} | (offloaded if name == "offloaded" else {}),
            parts,
        )
        for name, (recipe, settings, parts) in problems.items()
        for backend in ("ddp", "fsdp")
    }
    results = on_two_ranks(cases, tmp_path)
    expected = {name: learn(*problem) for name, problem in problems.items()}
    equal = {line["equal_groups"] for line in expected["skipped groups"][0]}
    assert 1 in equal and len(equal) > 1
    for (name, backend), (lines, held) in results.items():
        tolerance = (5e-2, 1e-3) if name == "bf16" else (1e-4, 1e-6)
        for line, other in zip(lines, expected[name][0], strict=True):
            assert line == pytest.approx(other, *tolerance), (name, backend)
        share = held / expected[name][1]
        assert share <= 0.6 if backend == "fsdp" else share == 1, (name, backend)


@pytest.mark.parametrize(
    "option",
    [{"backend.cpu_offload": True}, {"backend.micro_batch_tokens": 20}, {"backend.name": "fsdp"}],
    ids=str,
)
def test_options_on_one_rank(grpo, option):
    grpo |= {"train.iterations": 2}
    pairs = zip(learn("grpo", grpo | option, {})[0], learn("grpo", grpo, {})[0], strict=True)
    for line, other in pairs:
        assert line == pytest.approx(other, 1e-4, 1e-6)
