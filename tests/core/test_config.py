import re

import pytest

from etude.core.errors import InputError
from etude.core.recipe import read_recipe
from etude.run.job import Job


def job(recipe, keys):
    return Job(read_recipe(recipe, keys), blank=True)


@pytest.mark.parametrize(
    ("recipe", "key", "value", "needed", "on", "off"),
    [
        ("grpo", "policy.lora_alpha", 8, "policy.lora", 4, 0),
        ("vla-ppo", "policy.bins", 16, "policy.head", "tokens", "flow"),
        ("grpo", "algorithm.kl_estimator", "k1", "algorithm.kl_coef", 0.1, 0),
        ("vla-ppo", "policy.lora_alpha", 8, "policy.lora", 4, 0),
        ("ppo", "algorithm.importance_cap", 3, "train.max_staleness", 1, 0),
        ("vla-ppo", "policy.noise_range", (0.2, 0.5), "policy.flow_noise", "learned", "sde"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(recipe, key, value, needed, on, off):
    with pytest.raises(
        InputError, match=f"{key}={re.escape(str(value))}.* no effect while {needed} is {off}"
    ):
        job(recipe, {key: value})
    job(recipe, {key: value, needed: on})
    job(recipe, job(recipe, {key: value, needed: off}).settings())  # as a run's config.yaml has it


def test_a_server_caps_importance_without_a_staleness_of_its_own():
    assert job("online-coder", {"algorithm.importance_cap": 3}).recipe.algorithm.importance_cap == 3
