"""Which task a recipe is, and what is said when its parts call for different ones."""

import pytest

from etude.core.errors import InputError
from etude.core.recipe import read_recipe
from etude.run.job import Job


@pytest.mark.parametrize(
    ("algorithm", "policy"),
    [
        *(("cfg", "lm"), ("recap", "lm"), ("sac", "lm"), ("steam", "diffusion")),
        *(("classifier", "diffusion"), ("rl-token", "world"), ("nft", "mlp")),
    ],
)
def test_a_policy_of_another_kind_is_named_before_any_other_key(algorithm, policy):
    keys = {"algorithm.name": algorithm, "policy.name": policy, "reward.name": "exact"}
    with pytest.raises(InputError, match=f"={algorithm} can't train policy.name={policy}"):
        Job(read_recipe("sft", keys))


@pytest.mark.parametrize("algorithm", ["recap", "steam", "cfg"])
def test_what_learns_from_recordings_is_never_taken_for_text(algorithm):
    job = Job(read_recipe("sft", {"algorithm.name": algorithm, "data.path": "x"}), blank=True)
    assert job.recipe.kind == "embodied"


@pytest.mark.parametrize("policy", ["squashed", "q", "gated-flow"])
def test_a_network_without_a_critic_is_refused_before_anything_is_opened(policy):
    with pytest.raises(InputError, match=f"policy.name={policy} has none"):
        Job(read_recipe("ppo", {"policy.name": policy}))
