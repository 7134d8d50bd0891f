import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import networks
from support.envs import Target
from support.language import save_tiny_model
from support.runs import cli, words

import etude
from etude.run.checks import control


def problems(recipe, settings=None, **objects):
    findings = etude.check(recipe, settings, **objects)
    return {finding.name: finding.message for finding in findings if finding.status == "problem"}


@pytest.mark.parametrize("recipe", ["ppo-cartpole", "ppo-hopper", "ppo-halfcheetah", "ppo-window"])
def test_a_shipped_recipe_has_no_problem_and_nothing_is_written(recipe, capsys):
    assert cli("check", recipe, "env.num_envs=2") == 0
    assert "memory: Peak of about" in capsys.readouterr().out and not os.listdir()


@pytest.mark.parametrize(
    ("fault", "name", "message"),
    [
        ("outside", "observations", "outside Box(90.0, 110.0"),
        ("nan_obs", "observations", "NaN"),
        ("seed", "seeding", "super().reset(seed=seed)"),
        ("constant", "rewards", "constant 0"),
        ("nan_reward", "rewards", "Step 3 gave the reward nan"),
    ],
)
def test_a_fault_planted_in_the_environment(fault, name, message):
    found = problems("ppo", env=lambda: Target(fault))
    assert found.keys() - {"finite"} == {name} and message in found[name]


@pytest.mark.parametrize(
    ("network", "name", "message"),
    [
        (networks.WrongRatio, "ratio", "before any update"),
        (networks.DeadCritic, "gradients", "reaches network.value.weight, network.value.bias."),
        (networks.RootOfZero, "gradients", "Not finite in network.body"),
    ],
)
def test_a_fault_planted_in_the_policy(network, name, message):
    found = problems("ppo", env=Target, policy=network)
    assert list(found) == [name] and message in found[name]


def test_a_generator_of_the_environments_own_that_ignores_the_seed():
    class OwnGenerator(Target):
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def observe(self):
            self.value = self.generator.uniform(99, 101, 1)
            return self.value

    assert list(problems("ppo", env=OwnGenerator)) == ["seeding"]


def test_a_layer_that_starts_at_zero_is_no_fault():
    class Zeroed(networks.Plain):
        def __init__(self, observation_space, action_space):
            super().__init__(observation_space, action_space)
            self.logits.weight.data.zero_(), self.value.weight.data.zero_()

    assert not problems("ppo", env=Target, policy=Zeroed)


def test_a_sound_language_recipe_shows_three_samples(grpo, capsys):
    assert cli("check", "grpo", *words(grpo)) == 0
    output = capsys.readouterr().out
    assert all(output.count(f"{part}:  ") == 3 for part in ("prompt", "extracted", "reward"))
    assert output.count("completion: ") == 3 and "u:" in output and "Peak of about" in output


def test_groups_that_all_score_the_same(grpo):
    assert list(problems("grpo", grpo, reward=lambda completion, row: row["answer"])) == ["groups"]
    assert list(problems("grpo", grpo, reward=lambda completion, row: 1)) == ["rewards", "groups"]
    assert (
        "gave nan" in problems("grpo", grpo, reward=lambda completion, row: float("nan"))["finite"]
    )


def test_completions_that_all_hit_the_limit(grpo):
    class Endless(etude.LanguagePolicy):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.stop_tokens = set()

    assert "rollout.max_new_tokens=6" in problems("grpo", grpo, policy=Endless)["length"]


def test_a_problem_exits_1():
    assert cli("check", "ppo", "env.id=support.envs:Target", "env.kwargs.fault=seed") == 1


def test_the_memory_estimate_follows_the_keys_that_save_memory(grpo, tmp_path):
    model = save_tiny_model(tmp_path / "wide", hidden_size=128, intermediate_size=512)

    def activations(settings):
        message = etude.check(
            "grpo", grpo | {"policy.model": model, "rollout.max_new_tokens": 200} | settings
        )[-1].message
        return int(message.split("activations ")[1].split()[0].replace(",", ""))

    usual = activations({})
    assert activations({"backend.micro_batch_size": 2}) < usual / 2
    assert activations({"backend.activation_checkpointing": True}) < usual / 2


def test_a_slow_start_leaves_the_random_steps_their_time(monkeypatch):
    class Slow(Target):
        def reset(self, **options):
            late[0] += 10 * (options.get("seed") == 0)
            return super().reset(**options)

    late = [0]
    monkeypatch.setattr(control, "time", SimpleNamespace(monotonic=lambda: late[0]))
    assert not problems("ppo", env=Slow)


def test_a_backend_that_training_would_refuse_is_refused():
    with pytest.raises(etude.InputError, match="statistics of a whole minibatch"):
        etude.check("crossq-pendulum", {"backend.name": "ddp"})


def test_the_stages_that_need_no_other_are_checked_in_full():
    broken = {"name": "first", "extends": "ppo", "env.id": "support.envs:Target"}
    later = {"name": "second", "extends": "ppo", "policy.model": "${stages.first}"}
    Path("r.yaml").write_text(json.dumps({"stages": [broken, later]}))
    found = {f.name: f.status for f in etude.check("r.yaml", {"env.kwargs.fault": "constant"})}
    assert (found["rewards"], found["stage second"]) == ("problem", "note")
    assert os.listdir() == ["r.yaml"]
