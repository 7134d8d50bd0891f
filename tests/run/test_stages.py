import json
import signal
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from support.embodied import POINT, SIZES, SMALL, collect
from support.runs import assert_same_run, cli, metrics

import etude

STAGES = [
    {"name": "demos", "job": "collect", "collect.episodes": 6},
    {"name": "sft", "extends": "sft", "data.path": "${stages.demos}", "train.epochs": 3} | SMALL,
    {"name": "rl", "extends": "vla-ppo", "policy.model": "${stages.sft}", "train.iterations": 4}
    | SIZES["vla-ppo"],
    {"name": "blind", "job": "eval", "policy.model": "${stages.rl}", "eval.ablate": "images"},
]


def write(stages=STAGES):
    recipe = POINT | {"out": "run", "eval": {"episodes": 4, "video": False}, "stages": stages}
    Path("all.yaml").write_text(yaml.safe_dump(recipe))
    return "all.yaml"


def test_it_resumes_in_the_stage_where_it_stopped():
    unbroken, seen = etude.train(write(), {"out": "unbroken"}), []

    def interrupt(line, policy):
        if "value_loss" in line and line["iteration"] == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        etude.train(write(), callbacks=[interrupt])
    assert not Path("run/summary.json").exists()
    result = etude.train(write(), callbacks=[lambda line, _: seen.append(line["iteration"])])
    assert seen == [3, 4]
    assert_same_run("run", "unbroken")
    assert result.summary["stages"]["blind"] == unbroken.summary["stages"]["blind"]
    assert result.summary["eval"] == etude.evaluate("run", trust=True)


def test_a_later_stage_is_extended_and_an_earlier_one_is_not_changed():
    etude.train(write())
    etude.train(write(), {"stages.rl.train.iterations": 6})
    assert len(metrics()) == 6
    kept = {name: Path("run", name).read_text() for name in ("config.yaml", "summary.json")}
    with pytest.raises(etude.InputError, match=r"(?s)stage 'sft'.*algorithm\.lr"):
        etude.train(write(), {"stages.sft.algorithm.lr": 0.1})
    assert {name: Path("run", name).read_text() for name in kept} == kept


def test_a_moved_run_goes_on():
    etude.train(write())
    Path("run").rename("moved")
    etude.train(write(), {"stages.rl.train.iterations": 5, "out": "moved"})
    assert len(metrics("moved")) == 5


def test_a_stage_that_is_done_again_makes_the_later_ones_look_at_their_start():
    etude.train(write())
    changed = {"stages.sft.algorithm.lr": 0.1}
    Path("run/stages/sft").rename("old-sft")
    with pytest.raises(etude.InputError, match=r"(?s)stage 'rl'.*starting model.*stages/rl else"):
        etude.train(write(), changed)
    Path("run/stages/rl").rename("old-rl")
    etude.train(write(), changed)
    etude.train(write(), changed | {"out": "unbroken"})
    assert_same_run("run", "unbroken")


def test_a_finished_stage_notices_that_its_data_has_changed():
    collect()
    stages = write([STAGES[1] | {"data.path": "data"}])
    etude.train(stages)
    collect({"collect.episodes": 14})
    with pytest.raises(etude.InputError, match="the data has changed"):
        etude.train(stages)


ONE = [{"name": "only", "extends": "ppo", "train.iterations": 1, "eval.video": False}]


def test_objects_of_one_class_get_a_run_each_and_do_not_share_one():
    def short(limit):
        return gym.wrappers.TimeLimit(gym.make("CartPole-v1").unwrapped, limit)

    Path("one.yaml").write_text(yaml.safe_dump({"stages": ONE}))
    results = [etude.train("one.yaml", env=short(limit)) for limit in (2, 3)]
    assert [result.summary["eval"]["reward"] for result in results] == [2, 3]
    with pytest.raises(etude.InputError, match="the arguments of env="):
        etude.train("one.yaml", {"out": str(results[0].out)}, env=short(3))


def test_a_finished_stage_notices_that_a_module_has_changed(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("one.yaml").write_text(yaml.safe_dump({"env.id": "cart:make", "stages": ONE}))
    Path("cart.py").write_text(
        "import gymnasium, cart_name\ndef make(): return gymnasium.make(cart_name.ID)"
    )
    Path("cart_name.py").write_text("ID = 'CartPole-v1'")
    model = etude.train("one.yaml").out / "stages/only/model/etude.json"
    written = model.stat().st_mtime_ns
    etude.train("one.yaml")
    assert model.stat().st_mtime_ns == written
    Path("cart_name.py").write_text("ID = 'CartPole-v0'")
    with pytest.raises(etude.InputError, match=r"(?s)stage 'only'.*cart_name has changed"):
        etude.train("one.yaml")


@pytest.mark.parametrize("key", ["train.resume_from", "train.epochs", "algorithm.gamma"])
def test_a_shared_key_that_suits_one_stage_says_how_to_name_it(key):
    with pytest.raises(etude.InputError, match=f"stages.NAME.{key}"):
        etude.train(write(), {key: "1"})
    assert not Path("run").exists()


def test_its_stored_recipe_repeats_it():
    etude.train(write())
    assert cli("train", "run/config.yaml", "out=again") == 0
    assert_same_run("run", "again")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"algorithm.lrr": 1}, r"stage 'rl'.*algorithm\.lr"),
        ({"policy.model": "${stages.blind}"}, "no earlier stage"),
        ({"name": "sft"}, "can't name a stage"),
        ({"name": "../rl"}, "can't name a stage"),
        ({"job": "trian"}, "'train'"),
        ({"reward.name": "clasifier"}, "'classifier'"),
    ],
)
def test_a_mistake_in_a_late_stage_is_found_before_the_first_begins(change, words):
    with pytest.raises(etude.InputError, match=f"(?s){words}"):
        etude.train(write([*STAGES[:2], STAGES[2] | change, STAGES[3]]))
    assert not Path("run").exists()


def test_the_demo_runs_at_a_tiny_size():
    tiny = {"stages.demos.collect.episodes": 4, "train.iterations": 1, "env.num_envs": 4}
    etude.train("vla-tabletop", tiny | {"eval.episodes": 9, "out": "run"})
    stages = json.loads(Path("run/summary.json").read_text())["stages"]
    assert list(stages) == ["demos", "sft", "rl", "shuffled-instructions", "blank-images"]
    assert len(stages["rl"]["eval"]["tasks"]) == 9 and Path("run/episode.gif").is_file()
