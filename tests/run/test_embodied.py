"""Fine-tuning, reinforcing and evaluating embodied policies, through the public interface."""

import json
import shutil
from pathlib import Path

import imageio.v3 as imageio
import pytest
import torch
from support.cluster import model
from support.embodied import HEADS, POINT, SMALL, collect, settings, train
from support.runs import assert_same_run, cli, metrics, stop_after, words

import etude
from etude.core.errors import InputError

BRIEF = {"train.iterations": 2, "algorithm.minibatch_size": None, "algorithm.epochs": 1}


@pytest.fixture(scope="module")
def tuned(demos, tmp_path_factory):
    out = str(tmp_path_factory.mktemp("tuned") / "run")
    keys = {"data.path": demos, "train.epochs": 100, "algorithm.lr": 0.01, "out": out}
    train("sft", POINT | keys | {"algorithm.examples": 1024, "eval.episodes": 20})
    return out


def test_relative_actions_are_learned_as_changes_from_the_state():
    keys = {"env.id": "support.embodied:Joint"}
    collect(keys | {"collect.episodes": 30})
    keys |= {"policy.relative_actions": 1, "policy.chunk": 1, "policy.head": "tokens"}
    tuning = {"algorithm.examples": 2048, "algorithm.minibatch_size": 64, "algorithm.lr": 0.01}
    policy = etude.load(train("sft", keys | tuning | {"data.path": "data"}).out)
    assert policy.predict({"state": [[90], [110]]}).ravel() == pytest.approx([92, 108], abs=0.3)
    with pytest.raises(InputError, match="relative_actions=1, and this recipe has 0"):
        train("vla-ppo", keys | {"policy.model": "run", "policy.relative_actions": 0, "out": "rl"})
    without_data = etude.load(train("vla-ppo", keys | BRIEF | {"out": "bounds"}).out)
    assert without_data.normalization.action_shift == [0]


@pytest.mark.parametrize("head", HEADS)
def test_every_head_goes_through_every_algorithm(head, demos):
    train("sft", HEADS[head] | {"data.path": demos, "out": "sft"})
    every_group = BRIEF | {"algorithm.skip_equal_groups": False}
    for recipe, keys in {
        "dagger": {},
        "hg-dagger": {},
        "vla-ppo": BRIEF,
        "vla-grpo": every_group,
    }.items():
        train(recipe, {"policy.model": "sft", "out": recipe} | keys)
        assert not torch.equal(*(model(run)["network.trunk.0.weight"] for run in ("sft", recipe)))
    for line in metrics("vla-ppo") + metrics("vla-grpo"):  # each has one step to a batch
        assert line["approx_kl"] < 1e-6 and line["clip_fraction"] == 0


@pytest.mark.parametrize("recipe", ["vla-ppo", "vla-grpo"])
@pytest.mark.parametrize("head", ["flow-sde", "flow-noise", "tokens"])
def test_rl_learns_to_follow_the_instruction(recipe, head):
    keys = {"env.num_envs": 32, "algorithm.lr": 0.005, "algorithm.minibatch_size": 64}
    keys |= {"train.iterations": 15, "eval.episodes": 40}
    keys |= {"policy.noise_level": 1.0}
    keys |= {"policy.noise_range": [0.2, 0.5]} if head == "flow-noise" else {}
    keys |= {"algorithm.prompts": 16} if recipe == "vla-grpo" else {}
    summary = train(recipe, HEADS[head] | keys).summary
    assert summary["eval_before"]["success"] <= 0.5 and summary["eval"]["success"] >= 0.9


def test_fine_tuning_needs_no_environment_and_reports_held_out_error(demos):
    keys = {"data.path": demos, "data.episodes": ["0-14"], "data.held_out": 3, "out": "run"}
    keys |= {"train.epochs": 150, "data.shift": 0.1, "data.jitter": 0.1, "algorithm.lr": 0.005}
    keys |= {"algorithm.examples": 512, "policy.channels": [4], "policy.hidden": [32]}
    summary = etude.train("sft", keys).summary
    assert summary["eval"]["episodes"] == 2 and "success" not in summary["eval"]
    assert summary["eval"]["action_error"] < summary["eval_before"]["action_error"] / 4


def test_an_episode_that_was_trained_on_is_never_scored():
    collect()
    keys = SMALL | {"data.path": "data", "train.epochs": 1}
    etude.train("sft", keys | {"data.held_out": 3, "out": "some"})
    etude.train("sft", keys | {"data.held_out": 0, "data.image_size": [4, 4], "out": "all"})
    shutil.copytree("data", "copy")
    assert etude.evaluate("some", {"data.path": "copy"})["episodes"] == 3
    with pytest.raises(etude.InputError, match="that was not trained on"):
        etude.compare("some", "all")
    collect({"collect.episodes": 17, "out": "copy"})
    found = etude.compare("some", "all", {"data.path": "copy"})
    assert found["first"]["episodes"] == found["second"]["episodes"] == 5
    etude.train("sft", keys | {"policy.model": "some", "data.episodes": ["0-1"], "out": "heir"})
    assert etude.evaluate("heir", {"data.path": "copy"})["episodes"] <= 8


def test_a_model_records_its_body_and_stands_alone():
    stated = {"action_names": ["x", "y"], "action_units": ["m", "rad"], "action_mode": "absolute"}
    collect({"env.kwargs": stated})
    etude.train("sft", {"data.path": "data", "train.epochs": 1, "out": "sft"})
    train("vla-ppo", {"policy.model": "sft", "train.iterations": 1})
    normalization = etude.load("sft").normalization
    shutil.move("run/model", "moved")
    for folder in ("data", "sft", "run"):
        shutil.rmtree(folder)
    policy = etude.load("moved")
    assert stated.items() <= vars(policy.embodiment).items()
    assert policy.normalization == normalization and normalization.kind == "mean_std"
    assert etude.evaluate("moved", trust=True)["episodes"] == 4


@pytest.mark.parametrize("recipe", ["sft", "dagger", "hg-dagger", "vla-ppo", "vla-grpo"])
def test_a_resumed_run_is_the_unbroken_one(recipe, demos):
    keys = {"data.path": demos, "data.shift": 0.2, "train.iterations": 4}
    keys |= {"algorithm.demo_coef": 0.5} if "vla" in recipe else {}
    train(recipe, keys | {"out": "unbroken"})
    train(recipe, keys, callbacks=stop_after(2))
    train(recipe, keys)
    assert_same_run("run", "unbroken")


def test_stale_rollouts_are_corrected(tuned):
    for recipe in ("vla-ppo", "vla-grpo"):
        train(recipe, {"policy.model": tuned, "train.max_staleness": 1, "out": recipe})
        assert metrics(recipe)[-1]["max_staleness"] <= 1 and "over_cap" in metrics(recipe)[-1]


def test_a_stage_starts_from_merged_adapters(tuned, demos):
    keys = {"policy.model": tuned, "data.path": demos, "policy.lora": 2, "out": "lora"}
    adapted = train("sft", keys).summary
    name = "network.backbone.layers.0.{}weight"
    assert torch.equal(model("lora")[name.format("base_layer.")], model(tuned)[name.format("")])
    after = train("sft", {"policy.model": "lora", "data.path": demos}).summary
    assert after["eval_before"]["action_error"] == pytest.approx(
        adapted["eval"]["action_error"], 1e-4
    )
    assert model("run").keys() == model(tuned).keys()


@pytest.mark.parametrize(
    ("kwargs", "theirs", "ours"),
    [
        ({"camera": "wrist"}, "wrist (8×8)", "front (8×8)"),
        ({"joints": 3}, "actions of size 3", "actions of size 2"),
        ({"fps": 30}, "a rate of 30", "has 10"),
    ],
)
def test_a_data_set_that_does_not_fit_is_refused_with_both_sides(tuned, kwargs, theirs, ours):
    collect({"env.kwargs": kwargs, "collect.episodes": 2})
    for side, keys in (
        (f"policy {tuned}", {"policy.model": tuned}),
        ("environment support", POINT),
    ):
        with pytest.raises(etude.InputError) as refusal:
            etude.train("sft", {"data.path": "data", "out": "run"} | keys)
        assert all(part in str(refusal.value) for part in ("data set data", side, theirs, ours))
        assert not Path("run").exists()


def test_a_later_run_keeps_the_normalisation_or_is_refused(tuned):
    train("vla-ppo", {"policy.model": tuned, "policy.normalize": "mean_std"})
    with pytest.raises(etude.InputError, match="this recipe has quantile"):
        train("vla-ppo", {"policy.model": tuned, "policy.normalize": "quantile", "out": "other"})


def test_a_key_renames_cameras(tuned):
    collect({"env.kwargs.camera": "wrist"})
    keys = {"policy.model": tuned, "data.path": "data", "data.cameras.wrist": "front"}
    keys |= {"env.kwargs.camera": "top", "env.cameras.top": "front"}
    assert train("sft", keys).summary["eval_before"]["success"] == 1


@pytest.mark.parametrize(
    ("recipe", "keys", "words"),
    [
        ("sft", {}, "Set data.path"),
        ("sft", {"algorithm.epochs": 5}, "train.epochs=5"),
        ("dagger", {"env.id": "Pendulum-v1"}, "needs a scripted expert"),
        ("vla-ppo", {"algorithm.demo_coef": 1}, "Set data.path"),
        ("vla-ppo", {"policy.noise_level": 0}, "no likelihood"),
        ("vla-ppo", {"policy.freeze": ["bakbone"]}, "'backbone'"),
        ("vla-ppo", {"policy.model": "absent"}, "absent"),
        ("vla-grpo", {"algorithm.success_band": [0.9, 0.1]}, "holds no share"),
        ("vla-grpo", {"reward.name": "classifier"}, "needs reward.model"),
        ("vla-grpo", {"reward.model": "seer"}, "set reward.name"),
        ("vla-ppo", {"env.id": "Pendulum-v1", "eval.ablate": "images"}, "no camera"),
    ],
)
def test_what_cannot_work_is_refused(recipe, keys, words):
    with pytest.raises(etude.InputError, match=words):
        train(recipe, keys)
    assert not Path("run").exists()


def test_evaluation_is_by_task_on_the_same_episodes_for_every_run(tuned, capsys):
    first = train("vla-ppo", {"policy.model": tuned, "eval.episodes": 20, "seed": 5}).summary
    capsys.readouterr()
    assert cli("eval", tuned, "--json", "--trust", "--video", "grid.gif", "data.path=null") == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores == first["eval_before"]
    assert {name: task["episodes"] for name, task in scores["tasks"].items()} == {
        "left": 10,
        "right": 10,
    }
    assert scores["tasks"]["left"]["success_ci"] == pytest.approx([0.7225, 1], abs=1e-4)
    assert imageio.imread("grid.gif").shape[1:3] == (3 * 12, 3 * 12)
    shuffled = etude.evaluate(
        tuned, {"eval.ablate": "instruction", "eval.episodes": 100}, trust=True
    )
    assert 0.3 < shuffled["success"] < 0.7


@pytest.mark.parametrize("what", ["instruction", "images"])
def test_an_ablation_reaches_recorded_episodes_too(what, demos):
    keys = {"data.path": demos, "data.held_out": 10, "train.epochs": 30, "out": "run"}
    plain = etude.train("sft", keys).summary["eval"]["action_error"]
    assert etude.evaluate("run", {"eval.ablate": what})["action_error"] != pytest.approx(plain)


def test_two_policies_are_compared_on_the_same_episodes(tuned, capsys):
    train("vla-ppo", {"train.iterations": 1, "eval.episodes": 30, "eval.seed": 3})
    found = etude.compare("run", tuned, trust=True)
    assert found["first"] == etude.evaluate("run", trust=True) and found["second"]["episodes"] == 30
    gain = found["second"]["success"] - found["first"]["success"]
    assert found["difference"]["success"] == pytest.approx(gain)
    assert 0 < found["difference"]["success_ci"][0] <= gain
    assert cli("eval", tuned, tuned, "--trust") == 0
    assert "less the first: reward 0 [0, 0]" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", ["sft", "dagger", "vla-ppo", "vla-grpo"])
def test_check_finds_no_problem(recipe, demos):
    keys = {"data.path": demos, "algorithm.minibatch_size": 32, "env.num_envs": 32}
    found = etude.check(recipe, settings(recipe, keys))
    assert {"seeding", "gradients"} <= {finding.name for finding in found}
    assert [finding for finding in found if finding.status == "problem"] == []


def test_check_says_when_no_episode_ever_succeeds(capsys):
    assert cli("check", "vla-ppo", *words(settings("vla-ppo", {"env.max_episode_steps": 1}))) == 1
    assert "Fine-tune on demonstrations" in capsys.readouterr().out


def test_distillation_teaches_action_tokens_without_a_reward(demos):
    tuning = HEADS["tokens"] | {
        "data.path": demos,
        "algorithm.lr": 0.01,
        "algorithm.examples": 1024,
    }
    train("sft", tuning | {"train.epochs": 100, "out": "teacher"})
    train("sft", tuning | {"train.iterations": 1, "algorithm.lr": 0, "out": "student"})
    keys = {"policy.model": "student", "algorithm.name": "opd", "algorithm.teacher": "teacher"}
    keys |= {"algorithm.prompts": 32, "algorithm.group_size": 1, "env.num_envs": 32}
    keys |= {"algorithm.lr": 0.01, "algorithm.minibatch_size": 64}
    summary = train("vla-grpo", keys | {"train.iterations": 20, "eval.episodes": 40}).summary
    assert summary["eval_before"]["success"] <= 0.6 and summary["eval"]["success"] >= 0.9
    assert metrics()[-1]["teacher_kl"] < metrics()[0]["teacher_kl"] / 2
    train("sft", {"data.path": demos, "out": "flow"})
    with pytest.raises(etude.InputError, match="both have a head of tokens"):
        train("vla-grpo", keys | {"algorithm.teacher": "flow", "out": "other"})


def test_a_model_with_more_layers_than_the_recipe_is_not_loaded_in_part(demos):
    keys = {"data.path": demos, "train.iterations": 1, "eval.episodes": 0}
    train("sft", keys | {"policy.hidden": [8, 8], "out": "deep"})
    with pytest.raises(InputError, match=r"'network\.trunk\.2\.\w+' has no place"):
        train("sft", keys | {"policy.model": "deep", "policy.hidden": [8]})
