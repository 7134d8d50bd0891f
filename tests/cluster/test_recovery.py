"""benchmarks/kills.py does the same with twenty seeded kills."""

import os
from pathlib import Path

import pytest
from support.cluster import FREEZE, KILL, assert_agree, placed, strikes, until, workers
from support.envs import Target
from support.runs import metrics, train

import etude

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("shared_ray")]


@pytest.fixture(autouse=True)
def _nothing_is_left():
    yield
    until(lambda: not workers(), seconds=30)


def test_dead_and_hung_workers_are_replaced_and_a_dead_rank_restarts(capfd):
    settings = {"env.num_envs": 5, "train.iterations": 12, "train.checkpoint_every": 4}
    train(settings | {"out": "here"})
    plan = {
        2: ("env 1", KILL),
        3: ("rollout 0", KILL),
        6: ("actor 1", KILL),
        9: ("env 0", FREEZE),
        11: ("rollout 0", FREEZE),
    }
    cluster = placed(2, actor="0-1", rollout=0, env="0-1") | {"cluster.timeout": "2s"}
    train(settings | cluster | {"rollout.pipeline_stages": 2}, callbacks=[strikes(plan)])
    assert_agree("run", "here", iterations=12)
    errors = capfd.readouterr().err
    assert errors.count("is replaced") == 4 and "after iteration 4." in errors


def test_stale_batches_are_neither_lost_nor_taken_twice():
    class Counting(etude.PPO):
        def prepare(self, batch, ctx):
            ctx.log("first", batch["group"].min())
            ctx.log("distinct", len(batch["group"].unique()))
            return super().prepare(batch, ctx)

    plan = {3: ("rollout 1", KILL), 6: ("actor 0", KILL)}
    settings = {"train.max_staleness": 2, "train.iterations": 10, "train.checkpoint_every": 4}
    cluster = placed(2, actor=0, rollout="0-1")
    train(settings | cluster, algorithm=Counting, callbacks=[strikes(plan)])
    seen = [(line["first"], line["distinct"], line["steps"]) for line in metrics()]
    assert seen == [(64 * n, 64, 64 * (n + 1)) for n in range(10)]
    assert 0 < max(line["max_staleness"] for line in metrics()) <= 2


def test_a_reward_worker_dies_or_hangs_in_a_call_and_a_sharded_rank_restarts(grpo):
    def reward(completion, row):
        import time

        for fault, act in {"die": lambda: os._exit(1), "hang": lambda: time.sleep(999)}.items():
            if Path(fault).exists():
                Path(fault).unlink()
                act()
        return completion.count("7") + 0.01 * len(completion)

    def plant(line, policy):
        Path({1: "die", 2: "hang"}.get(line["iteration"], "nothing")).touch()

    # The rank that restarts must still take the starting model for its reference.
    grpo |= {"algorithm.kl_coef": 0.1, "train.checkpoint_every": 2}
    etude.train("grpo", grpo | {"out": "here"}, reward=reward)
    cluster = placed(reward=0) | {"cluster.timeout": "2s", "backend.name": "fsdp"}
    callbacks = [plant, strikes({3: ("actor 0", KILL)})]
    etude.train("grpo", grpo | cluster, reward=reward, callbacks=callbacks)
    assert_agree("run", "here", iterations=4)
    assert not Path("die").exists() and not Path("hang").exists()


def test_retries_are_bounded():
    with pytest.raises(etude.EtudeError, match=r"env rank 0 died or hung, after 1 restarts"):
        train(placed(env=0) | {"cluster.max_restarts": 1}, env=lambda: Target("die"))


def test_an_error_in_the_environment_arrives_once(capfd):
    with pytest.raises(etude.EtudeError) as caught:
        train(placed(2, env="0-1"), env=lambda: Target("raise"))
    message = str(caught.value)
    assert message.startswith("env rank 0 raised:\nTraceback") and 'envs.py", line' in message
    assert message.count("ZeroDivisionError: planted") == 1
    output = "".join(capfd.readouterr())
    assert "planted" not in output and "replaced" not in output


def test_an_error_on_one_rank_ends_the_other_and_closes_the_environments():
    class Noting(Target):
        def close(self):
            Path("closed").touch()

    class Faulty(etude.PPO):
        def prepare(self, batch, ctx):
            if batch["env"][0] > 0:
                Path("closed").unlink(missing_ok=True)
                raise KeyError("planted")
            return super().prepare(batch, ctx)

    with pytest.raises(etude.EtudeError, match=r"(?s)^actor rank 1 raised.*KeyError: 'planted'"):
        train(placed(2, actor="0-1", rollout=0), algorithm=Faulty, env=Noting)
    assert Path("closed").exists()


def test_bad_input_that_only_a_worker_can_see_leaves_no_run():
    with pytest.raises(etude.InputError, match=r"Did you mean 'CartPole-v1'.*\(In env rank 0"):
        train(placed(env=0) | {"env.id": "CartPol-v1"})
    assert not Path("run").exists()


def test_an_interpreter_that_is_not_there():
    setup = [{"node_ranks": 0, "python_interpreter_path": "/no/python"}]
    groups = [{"label": "sim", "node_ranks": 0, "env_configs": setup}]
    with pytest.raises(etude.InputError, match=r"On node 0 .* /no/python can't run Etude"):
        train({"cluster.node_groups": groups})
