import errno
import functools
import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from support.envs import Counter, Target
from support.language import write_rows
from support.runs import (
    ENDLESS,
    QUICK,
    assert_same_run,
    cli,
    metrics,
    spawn,
    stop_after,
    train,
    wait_for_iteration,
    words,
)

import etude
from etude.core import store
from etude.run.fingerprint import code_fingerprints


@pytest.mark.parametrize("kind", ["ppo", pytest.param("grpo", marks=pytest.mark.extras)])
def test_kill_9_at_random_moments_then_the_same_command_gives_identical_weights(kind, grpo):
    ppo = QUICK | {"env.id": "Pendulum-v1", "env.workers": 1, "train.iterations": 150}
    settings = ppo if kind == "ppo" else grpo | {"train.iterations": 60, "algorithm.kl_coef": 0.1}
    settings |= {"train.checkpoint_every": 1, "train.keep": 1}
    rng = random.Random(0)
    for kill in range(4 if kind == "ppo" else 2):
        process = spawn("train", kind, *words(settings))
        wait_for_iteration(process, "run", len(metrics()) + 1 + kill)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        assert "afresh" not in process.communicate()[0] and process.returncode == -9
    assert cli("train", kind, *words(settings)) == 0
    etude.train(kind, settings | {"out": "whole", "train.checkpoint_every": "1h"})
    assert_same_run("run", "whole")
    assert len(os.listdir("run/checkpoints")) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_first_and_a_second_process_is_refused(number, capsys):
    settings = QUICK | ENDLESS | {"env.workers": 1}
    process = spawn("train", "ppo", *words(settings), start_new_session=True)
    wait_for_iteration(process, "run", 2)
    assert cli("train", "ppo", *words(settings), "--fresh") == 2
    assert "Another process is training" in capsys.readouterr().err
    os.killpg(process.pid, number)
    output = process.communicate()[0]
    assert process.returncode == 128 + number and "Traceback" not in output
    done = len(metrics())
    assert os.listdir("run/checkpoints") == [f"{done:08d}"]
    train(settings, callbacks=stop_after(done + 2))
    train(settings | {"out": "whole"}, callbacks=stop_after(done + 2))
    assert_same_run("run", "whole")


def test_out_of_time_exits_75_and_the_same_command_finishes():
    settings = words(QUICK | {"train.iterations": 3, "train.max_time": "0.001s"})
    assert [cli("train", "ppo", *settings) for _ in range(3)] == [75, 75, 0]
    train({"train.iterations": 3, "out": "whole"})
    assert_same_run("run", "whole")


def test_it_stops_before_an_iteration_would_overrun(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    result = train(
        {"train.max_time": "35m"}, callbacks=[lambda *_: now.__setitem__(0, now[0] + 600)]
    )
    assert not result.finished and result.summary["iterations"] == 3


@pytest.mark.parametrize("stop", [3, 4])
def test_prompts_are_neither_skipped_nor_repeated(grpo, stop):
    write_rows("sums.jsonl", [{"prompt": str(number)} for number in range(12)])
    settings = grpo | {"train.iterations": 8, "data.held_out": 0, "eval.episodes": 0}
    etude.train("grpo", settings, callbacks=stop_after(stop))
    etude.train("grpo", settings)
    etude.train("grpo", settings | {"out": "whole"})
    assert_same_run("run", "whole")


def test_the_schedule_goes_on_and_a_larger_budget_stretches_it():
    settings = {"algorithm.lr": 1e-3, "train.iterations": 10}
    train(settings, callbacks=stop_after(5))
    train(settings)
    train(settings | {"train.iterations": 40}, callbacks=stop_after(11))
    assert [metrics()[i]["lr"] for i in (0, 5, 10)] == pytest.approx([1e-3, 5e-4, 7.5e-4])
    assert [line["iteration"] for line in metrics()] == list(range(1, 12))


def test_keys_that_do_not_shape_learning_may_change():
    train(callbacks=stop_after(2))
    free = {
        "env.workers": 2,
        "eval.episodes": 2,
        "train.keep": 5,
        "log.progress": False,
        "device": "cpu",
    }
    train(free | {"backend.activation_checkpointing": True})
    train({"out": "whole"})
    assert_same_run("run", "whole")


@pytest.mark.parametrize("file", ["state.safetensors", "state.json", "checkpoint.json"])
@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(file, damage, capsys):
    train({"train.checkpoint_every": 2}, callbacks=stop_after(4))
    path = Path("run/checkpoints/00000004", file)
    content = bytearray(path.read_bytes())
    content[-12] ^= 1
    path.unlink() if damage == "remove" else path.write_bytes(
        content[: 50 if damage == "cut" else None]
    )
    train()
    notices = capsys.readouterr().err
    assert "is damaged" in notices and "after iteration 2" in notices
    train({"out": "whole"})
    assert_same_run("run", "whole")


def test_with_every_checkpoint_damaged_nothing_is_overwritten():
    train()
    Path("run/checkpoints/00000006/state.json").write_text("{}")
    with pytest.raises(etude.InputError, match="No whole checkpoint is left"):
        train()
    assert len(metrics()) == 6


def test_a_full_disk_loses_no_checkpoint(capsys):
    settings = QUICK | {"train.checkpoint_every": 2, "train.keep": 1}
    train(settings, callbacks=stop_after(2))
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # noqa: E731
    process = spawn("train", "ppo", *words(settings), preexec_fn=limit)
    output = process.communicate()[0]
    assert (
        process.returncode == 1 and os.strerror(errno.EFBIG) in output and "Traceback" not in output
    )
    assert os.listdir("run/checkpoints") == ["00000002"]
    train(settings)
    train({"out": "whole"})
    assert_same_run("run", "whole")


def test_episodes_that_cannot_be_replayed_start_afresh_and_it_says_so(capsys):
    def unseeded():
        return Target("seed")

    train(env=unseeded, callbacks=stop_after(2))
    assert train(env=unseeded).summary["steps"] == 6 * 64
    assert "start afresh" in capsys.readouterr().err


def test_a_change_is_named_and_refused_and_each_way_on_works():
    train(callbacks=stop_after(3))
    changed = {"algorithm.clip": 0.1, "train.iterations": 5}
    with pytest.raises(etude.InputError) as refusal:
        train(changed)
    for part in (
        "clip was 0.2 and is now 0.1",
        "budget",
        "--fresh",
        "resume_from",
        "allow_changes",
    ):
        assert part in str(refusal.value)

    train(changed | {"train.resume_from": "run", "out": "branch"})
    assert metrics("branch")[:3] == metrics() and len(metrics("branch")) == 5
    train(changed | {"train.allow_changes": True})
    assert_same_run("run", "branch")

    Path("run/notes.txt").write_text("mine")
    train({"seed": 1, "train.iterations": 1}, fresh=True)
    assert len(metrics()) == 1 and Path("run/notes.txt").exists()
    assert_same_run("run.old-1", "branch")


def test_a_change_to_the_data_is_refused_but_not_another_way_of_saving_it(grpo):
    etude.train("grpo", grpo, callbacks=stop_after(1))
    text = Path("sums.jsonl").read_text()
    Path("sums.jsonl").write_text(text.replace("39+", "93+"))
    with pytest.raises(etude.InputError, match="the data has changed"):
        etude.train("grpo", grpo)
    Path("moved.jsonl").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert etude.train("grpo", grpo | {"data.path": "moved.jsonl"}).summary["iterations"] == 4


@pytest.mark.parametrize("edited", ["my_task", "my_helper"])
def test_a_change_to_the_users_modules_is_refused(edited):
    Path("my_helper.py").write_text("SCALE = 1\n")
    Path("my_task.py").write_text(
        "from my_helper import SCALE\nfrom support.envs import Target\nclass Mine(Target): pass\n"
    )
    command = ["train", "ppo", *words(QUICK | {"env.id": "my_task:Mine"})]
    assert spawn(*command).wait() == 0
    Path(f"{edited}.py").write_text(Path(f"{edited}.py").read_text() + "SCALE = 22\n")
    process = spawn(*command)
    assert (
        f"the module {edited} has changed" in process.communicate()[0] and process.returncode == 2
    )


def test_a_newer_format_is_refused_rather_than_skipped():
    train({"train.checkpoint_every": 3})
    manifest = Path("run/checkpoints/00000006/checkpoint.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(etude.InputError, match="Upgrade Etude"):
        train()


def test_a_model_without_checkpoints_or_a_folder_that_is_no_run_is_not_overwritten():
    train()
    shutil.rmtree("run/checkpoints")
    with pytest.raises(etude.InputError, match="--fresh"):
        train()
    Path("config.yaml").write_text("mine")
    with pytest.raises(etude.InputError, match="is not a run"):
        train({"out": "."}, fresh=True)
    assert sorted(os.listdir()) == ["config.yaml", "run"]


def test_state_keeps_tensors_that_share_memory():
    whole = torch.arange(4.0)
    state = {"a": whole, "b": [whole[:2], None, 1.5], "empty": [torch.zeros(0), torch.zeros(0)]}
    store.save_state(Path(), state)
    torch.testing.assert_close(store.load_state(Path()), state)


def test_objects_of_one_name_with_other_arguments_are_other_runs():
    def closure(length):
        return lambda: Counter(length)

    for make in (Counter, closure, lambda length: functools.partial(Counter, length)):
        outs = [train({"out": None, "train.iterations": 1}, env=make(n)).out for n in (3, 4, 3)]
        assert outs[0] == outs[2] != outs[1]
    train(env=Counter(3))
    with pytest.raises(etude.InputError, match="the arguments of env="):
        train(env=Counter(4))


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [("PAY = 1", "PAY = 2", True), ("x * PAY", "x + PAY", True), ("STEPS = 5", "STEPS = 9", False)],
)
def test_a_change_in_a_notebook_counts_if_the_environment_refers_to_it(old, new, changed):
    cell = (
        "STEPS = 5\nPAY = 1\nseen = []\n"
        "def pay(x):\n    seen.append(x)\n    return x * PAY\n"
        "class Env:\n    def step(self, x):\n        return pay(x)\n"
        "make = lambda: Env()\n"
    )
    scopes = [{"__name__": "__main__"} for _ in range(2)]
    exec(cell, scopes[0])
    exec("\n\n" + cell.replace(old, new) + "make().step(1)", scopes[1])
    first, second = (code_fingerprints([scope["make"]]) for scope in scopes)
    assert (first != second) == changed


def test_none_of_etudes_own_code_is_held_against_a_run():
    train()
    state = json.loads(Path("run/checkpoints/00000006/state.json").read_text())
    assert "the code of" not in str(state) and "fingerprints" in str(state)


def test_frozen_weights_that_a_checkpoint_left_out_must_be_the_same():
    frozen = {"policy.freeze": ["actor.0"]}
    train(frozen)
    scores = [etude.evaluate(model, {"seed": 1}) for model in ("run", "run/checkpoints/00000006")]
    assert scores[0] == scores[1]
    with pytest.raises(etude.InputError, match=r"frozen 'network\.actor\.0\.weight'"):
        train(frozen | {"seed": 1, "train.resume_from": "run", "out": "branch"})
    assert os.listdir() == ["run"]
