"""Batches that are collected in parts, in stages, or ahead of learning."""

import contextlib
import json
import signal
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path

import pytest
import torch
from support.cluster import assert_agree, until
from support.envs import ODD_OBSERVATIONS, Spaces, Target
from support.networks import Follower, Plain
from support.runs import QUICK, assert_same_run, metrics, stop_after, train

import etude
from etude.core import errands
from etude.core.partition import evenly
from etude.core.ranks import Ranks
from etude.core.recipe import read_recipe
from etude.run.job import Job
from etude.sources.feed import Feed
from etude.sources.language.prompts import PromptSource


@pytest.mark.parametrize("kind", ["ppo", "grpo"])
def test_parts_are_the_cuts_of_the_whole(kind, grpo):
    settings = QUICK | {"env.num_envs": 5} if kind == "ppo" else grpo | {"algorithm.prompts": 5}
    given = {"env": Spaces(ODD_OBSERVATIONS, Target.action_space)} if kind == "ppo" else {}
    job = Job(read_recipe(kind, settings), given)
    with job.running():
        parts = evenly(range(5), 3)
        whole, *sources = (job.task.build_source(job.recipe.algorithm, p) for p in [None, *parts])
        for version in range(2):
            batch, pieces = whole.collect(version), [s.collect(version) for s in sources]
            for joined in (whole.join(pieces), whole.join([whole.cut(batch, p) for p in parts])):
                assert joined.get("meta") == batch.get("meta")
                torch.testing.assert_close(joined | {"meta": 0}, batch | {"meta": 0})
        state = whole.join_states([source.state_dict() for source in sources])
        torch.testing.assert_close(state | {"steps": whole.steps}, whole.state_dict())


class Worker:
    """Makes batches of one row, and notes the version of each."""

    def __init__(self, seconds):
        self.seconds, self.versions = seconds, []

    def call(self, method, weights, *arguments):
        if method != "collect":
            return {}
        time.sleep(self.seconds[len(self.versions) % len(self.seconds)])
        self.versions.append(weights.version)
        number = torch.tensor([len(self.versions) - 1])
        batch = {"action": number, "group": number, "version": torch.tensor([weights.version])}
        return batch | {"obs": {}}, {}, {"made": len(self.versions)}


def feed_of(workers, staleness):
    workers = dict(zip(evenly(range(len(workers)), len(workers)), workers, strict=True))
    return contextlib.closing(Feed(workers, PromptSource, len(workers), Ranks(), staleness, list))


@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_a_slow_learner_holds_the_workers_back(staleness):
    workers = [Worker([0]), Worker([0, 0.01, 0])]
    with feed_of(workers, staleness) as feed:
        for version in range(8):
            batch = feed.collect(version)
            assert batch["action"].tolist() == [version, version]
            assert version - staleness <= batch["version"].min() <= version
            allowed = version + 1 + (staleness if version else 0)
            until(lambda allowed=allowed: all(len(w.versions) == allowed for w in workers), 10)
            time.sleep(0.02)
            assert [len(worker.versions) for worker in workers] == [allowed] * 2
            assert [channel.state for channel in feed.channels] == [{"made": version + 1}] * 2
        assert feed.metrics().get("max_staleness", 0) == staleness


def test_a_slow_worker_takes_the_newest_weights():
    with feed_of([Worker([0.05])], staleness=5) as feed:
        ages = [int(feed.collect(version)["staleness"]) for version in range(12)]
    assert max(ages) <= 2 and min(ages[2:]) >= 1


@pytest.mark.parametrize("env", ["CartPole-v1", "Hopper-v5"])
def test_stages_change_nothing_but_rounding_and_resume(env):
    settings = {"env.id": env, "env.num_envs": 5, "algorithm.rollout_steps": 32}
    train(settings | {"out": "one"})
    train(settings | {"out": "three", "rollout.pipeline_stages": 3})
    assert_agree("three", "one")
    train(settings | {"rollout.pipeline_stages": 3}, callbacks=stop_after(2))
    train(settings | {"rollout.pipeline_stages": 3})
    assert_same_run("run", "three")


def test_one_stage_steps_while_the_policy_acts_for_the_other():
    meeting, met = threading.Barrier(2, timeout=20), []

    class Env(Target):
        def step(self, action):
            if not met:
                met.append(meeting.wait())
            return super().step(action)

    class Network(Plain):
        calls = 0

        def act(self, obs, state, rng):
            self.calls += 1
            if self.calls == 2:
                meeting.wait()
            return super().act(obs, state, rng)

    train({"rollout.pipeline_stages": 2}, env=Env, policy=Network)
    assert len(met) == 1 and len(metrics()) == 6


def test_stages_of_prompts(grpo):
    etude.train("grpo", grpo | {"out": "one"})
    etude.train("grpo", grpo | {"rollout.pipeline_stages": 5})
    assert_agree("run", "one", iterations=2)


def test_too_many_stages_are_refused():
    with pytest.raises(etude.InputError, match=r"pipeline_stages=5 needs .* has 4"):
        train({"rollout.pipeline_stages": 5})


def test_stale_ppo_learns_and_resumes_without_a_gap():
    class Checked(etude.PPO):
        def prepare(self, batch, ctx):
            assert (batch["staleness"] == ctx.version - batch["version"]).all()
            ctx.log("first", batch["group"].min())
            return super().prepare(batch, ctx)

    settings = {"train.max_staleness": 2, "train.iterations": 40, "algorithm.lr": 3e-3}
    settings |= {"eval.every": 7, "eval.episodes": 10}
    train(settings, env=Target, algorithm=Checked, callbacks=stop_after(9))
    assert train(settings, env=Target, algorithm=Checked).summary["eval"]["reward"] > 6.5
    assert [line["first"] for line in metrics()] == [64 * n for n in range(40)]
    assert 0 < max(line["max_staleness"] for line in metrics()) <= 2
    with pytest.raises(etude.InputError, match=r"train\.max_staleness was 2 and is now 0"):
        train(settings | {"train.max_staleness": 0}, env=Target, algorithm=Checked)


def test_stale_grpo_learns(grpo):
    settings = {"train.max_staleness": 2, "train.iterations": 30, "algorithm.lr": 3e-3}
    summary = etude.train("grpo", grpo | settings).summary
    assert summary["eval"]["reward"] > summary["eval_before"]["reward"] + 3
    assert 0 < max(line["max_staleness"] for line in metrics()) <= 2
    assert any("over_cap" in line for line in metrics())


def test_an_error_in_the_collecting_thread_is_raised():
    with pytest.raises(ZeroDivisionError, match="planted"):
        train({"train.max_staleness": 1}, env=lambda: Target("raise"))


def test_a_policy_that_is_an_average_reaches_the_copy_that_acts():
    settings = {"algorithm.lr": 0.03, "algorithm.rollout_steps": 32}
    train(settings | {"out": "one"}, algorithm=Follower)
    train(settings | {"backend.name": "fsdp"}, algorithm=Follower)
    assert_agree("run", "one", iterations=6)


def test_a_reward_that_keeps_time_by_a_signal_works_with_staleness(grpo):
    def reward(completion, row):
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
        return len(completion)

    assert etude.train("grpo", grpo | {"train.max_staleness": 1}, reward=reward).finished


def test_the_timeline_of_a_run_in_one_process(capsys):
    train({"train.profile": True, "train.max_staleness": 1})
    events = json.loads(Path("run/profile.json").read_text())["traceEvents"]
    threads = {e["name"]: e["tid"] for e in events if e["ph"] == "X"}
    assert threads["act"] == threads["simulate"] != threads["update"]
    assert "Where the time went" in capsys.readouterr().err


def test_a_thread_that_is_left_does_not_wait_for_the_main_one_for_ever():
    thread = errands.ServedThread("test")
    assert (
        errands.result(thread.submit(errands.on_main, threading.current_thread))
        is threading.main_thread()
    )
    work = thread.submit(errands.on_main, lambda: pytest.fail("It was left."))
    until(work.running)
    thread.leave()
    assert isinstance(work.exception(10), CancelledError)
    assert errands.result(errands.ServedThread("next").submit(errands.on_main, int)) == 0
