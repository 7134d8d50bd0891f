import sys
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.runs import QUICK, assert_same_run, cli, stop_after
from support.sims import assert_conforms, scenes

import etude

EMBODIED = {"policy.hidden": [8], "policy.head": "gaussian", "policy.chunk": 2}
OFFICIAL = [(task, ~k) for task, count in zip("abc", (3, 5, 2), strict=True) for k in range(count)]
KEYS = QUICK | {"env.id": "pusht/a,b,c", "env.num_envs": 3, "env.kwargs.fault": "log"}
KEYS |= {"train.iterations": 2}


def starts():
    lines = map(str.split, Path("starts.txt").read_text().splitlines())
    Path("starts.txt").unlink()
    return [(task, int(seed)) for task, seed in lines]


def test_the_toy_conforms(toy):
    assert_conforms("pusht/a", cameras="side")


@pytest.mark.parametrize("recipe", ["ppo", "vla-ppo"])
@pytest.mark.parametrize(
    ("fault", "problems"),
    [("flipped", {"images"}), ("gripper", {"gripper"}), ("won", {"success"}), (None, set())],
)
def test_check_finds_what_does_not_conform(toy, recipe, fault, problems):
    keys = {"env.id": "pusht/a", "env.kwargs": {"fault": fault, "cameras": "side"}}
    keys |= {"env.num_envs": 2, "algorithm.rollout_steps": 8}
    found = etude.check(recipe, keys | (EMBODIED if recipe == "vla-ppo" else {}))
    assert {finding.name for finding in found if finding.status == "problem"} == problems


def test_check_finds_an_unseeded_simulator(toy):
    found = etude.check("vla-ppo", EMBODIED | {"env.id": "pusht/a", "env.kwargs.fault": "unseeded"})
    assert {f.name for f in found if f.status == "problem"} == {"seeding", "groups"}


@pytest.mark.parametrize(("recipe", "more"), [("ppo", {}), ("vla-ppo", EMBODIED)])
def test_each_official_state_is_used_once_and_the_score_says_how(toy, capsys, recipe, more):
    etude.train(recipe, KEYS | more)
    trained = starts()
    assert min(seed for _, seed in trained) >= 0 and {task for task, _ in trained} == set("abc")
    for count in (1, 4, 64):
        scores = etude.evaluate("run", {"eval.states": "official", "env.num_envs": count})
        assert sorted(start for start in starts() if start[1] < 0) == sorted(OFFICIAL)
    assert {task: each["episodes"] for task, each in scores["tasks"].items()} == Counter(
        task for task, _ in OFFICIAL
    )
    limits = {"a": 20, "b": 4, "c": 6}
    stated = {"states": "official", "complete": True, "step_limit": limits, "temperature": 0}
    assert scores["protocol"] == stated | {"overlap": "none"}

    assert cli("eval", "run", "eval.episodes=6", "env.max_episode_steps=3") == 0
    assert not set(starts()) & {*trained, *OFFICIAL}
    said = "(held-out states, up to 3 steps, temperature 0, overlap with training: none)"
    assert said in capsys.readouterr().out

    etude.train(recipe, KEYS | more | {"env.states": "official", "out": "seen"})
    assert set(starts()) <= set(OFFICIAL)
    etude.train(recipe, KEYS | more | {"policy.model": "seen", "out": "later"})
    scores = etude.evaluate("later", {"eval.states": "official", "eval.episodes": 4})
    assert scores["protocol"] == stated | {"complete": False, "overlap": "all"}
    both = etude.compare("seen", "run", {"eval.states": "official"})
    assert [both[each]["protocol"]["overlap"] for each in ("first", "second")] == ["all", "none"]

    crashing = {"env.python": sys.executable, "env.kwargs.fault": "at_-2", "env.num_envs": 1}
    scores = etude.evaluate("run", crashing | {"eval.states": "official", "eval.episodes": 4})
    assert 1 <= scores["crashed"] <= 4 and not scores["protocol"]["complete"]


def test_a_control_run_resumes_exactly_and_its_interpreter_needs_trust(toy):
    etude.train("ppo", KEYS | {"out": "whole"})
    etude.train("ppo", KEYS, callbacks=stop_after(1))
    etude.train("ppo", KEYS | {"env.python": sys.executable, "env.workers": 2})
    assert_same_run("whole", "run")
    assert etude.load("run").predict(np.zeros(7, np.float32)).shape == (2,)
    with pytest.raises(etude.InputError, match="places in a,b,c"):
        etude.evaluate("whole", {"env.id": "pusht/b,a,c"})
    with pytest.raises(etude.InputError, match=r"env\.python=.*--trust"):
        etude.evaluate("run")
    assert etude.evaluate("run", {"env.python": None, "eval.episodes": 3})["episodes"] == 3


@pytest.mark.parametrize(
    ("fault", "keys", "success", "total"),
    [("won", {}, 1, 2), ("won", {"sparse": True}, 1, 1), (None, {"sparse": True}, 0, 0)],
)
def test_the_rules_of_success(toy, fault, keys, success, total):
    row = np.zeros(1, int)
    with scenes("pusht/b", keys=keys, fault=fault) as opened:
        opened.start(row, row, row)
        report = opened.run(row, np.full((1, 9, 2), 0.5, np.float32))
    assert (report["success"][0], report["rewards"].sum()) == (success, total)


def test_success_at_the_end_is_not_reported_before(toy):
    row = np.zeros(1, int)
    with scenes("pusht/b", fault="won") as opened:
        opened.simulator.facts.success_at_end = True
        opened.start(row, row, row)
        flags = [opened.run(row, np.zeros((1, 1, 2), np.float32))["success"][0] for _ in range(4)]
    assert flags == [0, 0, 0, 1]


def test_an_offloaded_simulator_is_gone_while_the_policy_learns_and_changes_nothing(toy):
    guests = []

    def count(*_):
        commands = (" ".join(child.cmdline()) for child in psutil.Process().children())
        guests.append(sum(str(toy) in command for command in commands))

    etude.train("vla-ppo", KEYS | EMBODIED | {"env.python": sys.executable}, callbacks=[count])
    etude.train("vla-ppo", KEYS | EMBODIED | {"env.offload": True, "out": "off"}, callbacks=[count])
    assert guests == [1, 1, 0, 0]
    assert_same_run("run", "off")
