import itertools
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import imageio.v3 as imageio
import pytest
from support.language import write_rows
from support.runs import QUICK, cli, spawn, train, words

from etude.core.config import fields
from etude.core.recipe import read_recipe, shipped
from etude.run.job import Job
from etude.run.stages.plan import has_stages
from etude.run.stages.run import Stages


def assert_refused(capsys, arguments, message):
    before = sorted(Path().rglob("*"))
    assert cli(*arguments) == 2
    assert message in capsys.readouterr().err
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("algorithm.gama=0.9", "Did you mean 'algorithm.gamma'?"),
        ("algoritm.lr=1", "Did you mean 'algorithm'?"),
        ("lr=1", "Did you mean 'algorithm.lr'?"),
        ("data.path=a", "Unknown key 'data'"),
        ("algorithm.name=pppo", "Did you mean 'ppo'?"),
        ("algorithm.name=grpo", "does not fit this recipe"),
        ("policy.name=lm", "policy.name=lm must be"),
        ("env.id=Cartpole-v1", "Did you mean 'CartPole-v1'?"),
        ("env.id=metaworld/window-opn-v3", "Did you mean 'metaworld/window-open-v3'?"),
        ("env.id=null", "env.id is not set"),
        ("env.id=nowhere:Env", "there is no module 'nowhere'"),
        ("env.id=support.envs:Targte", "Did you mean 'Target'?"),
        ("env.kwargs.gravty=1", "gravty"),
        ("env.kwargs.table={1: 2}", "would change on its way"),
        ("env.engine=envpol", "Did you mean 'envpool'?"),
        ("algorithm.lr=fast", "algorithm.lr='fast' is not valid"),
        ("algorithm.lr=1e-4,3e-4", "add --sweep"),
        ("algorithm.lr=0,001", "It should be a valid number.\n"),
        ("algorithm.lr=.nan", "finite"),
        ("algorithm.gamma=1.5", "less than or equal to 1"),
        ("env.num_envs=2.5", "env.num_envs=2.5 is not valid"),
        ("env.num_envs=true", "env.num_envs='true' is not valid"),
        ("train.steps=-5", "greater than 0"),
        ("algorithm=grpo", "is a section"),
        ("train.max_time=90", "such as 3h50m"),
        ("train.checkpoint_every=soon", "such as 3h50m"),
        ("train.resume_from=nowhere", "holds no checkpoint"),
        ("policy.hidden=[64,0]", "policy.hidden"),
        ("policy.hidden=[64", "policy.hidden"),
        ("policy.model=nowhere", "not a run or model"),
        ("policy.freeze=actr", "Did you mean 'actor'?"),
        ("log.to=wand", "Did you mean 'wandb'?"),
        ("device=cuda:99", "is not here"),
        ("device=gpu", "not a kind of device. Did you mean 'cuda'?"),
        ("out=/dev/null/run", "Can't write"),
        ("seed", "Write key=value"),
    ],
)
def test_a_bad_setting_exits_2_and_writes_nothing(setting, message, capsys):
    assert_refused(capsys, ["train", "ppo", *words(QUICK), setting], message)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("policy.model=./nowhere", "no model folder"),
        ("policy.model=null", "policy.model is not set"),
        ("policy.model=damaged", "can't be opened"),
        ("policy.model=mute", "tokenizer"),
        ("data.path=sum.jsonl", "Did you mean 'sums.jsonl'?"),
        ("data.path=null", "There are no prompts"),
        ("data.path=unanswered.jsonl", "line 2 has no answer"),
        ("data.path=unnamed.jsonl", "Set data.prompt_key to one of: riddle"),
        ("data.answer_key=anser", "Did you mean 'answer'?"),
        ("data.template={promt}", "Did you mean 'prompt'?"),
        ("data.held_out=40", "leaves no train prompts"),
        ("data.task=chain_sun", "Did you mean 'chain_sum'?"),
        ("reward.name=exakt", "Did you mean 'exact'?"),
        ("reward.name=os:getpid", "must be a function f(completion, row)"),
        ("reward.extract=boxd", "Did you mean 'boxed'?"),
        ("algorithm.group_size=1", "every advantage is zero"),
        ("rollout.temperature=0", "nothing to learn"),
        ("rollout.max_new_tokens=1e6", "leaves no room"),
    ],
)
def test_a_bad_language_setting_exits_2_and_writes_nothing(setting, message, grpo, capsys):
    shutil.copytree(grpo["policy.model"], "damaged")
    shutil.copytree(grpo["policy.model"], "mute", ignore=shutil.ignore_patterns("tok*"))
    os.truncate("damaged/model.safetensors", 5000)
    write_rows("unanswered.jsonl", [{"prompt": "a", "answer": 0}, {"prompt": "b", "answer": None}])
    write_rows("unnamed.jsonl", [{"riddle": "a"}])
    assert_refused(capsys, ["train", "grpo", *words(grpo), "reward.name=exact", setting], message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "ppo-cartpol"], "Did you mean 'ppo-cartpole'?"),
        (["train", "ppo-cartpole", "train.steps=null"], "no budget"),
        (["recipes", "missing.yaml"], "neither a shipped recipe nor a file"),
        (["eval", "./runs/a/b"], "There is no"),
        (["eval", "myrun"], "There is no run or model at myrun"),
        (["eval", "."], "holds no model"),
        (["plot", "nowhere"], "metrics.jsonl"),
    ],
)
def test_a_bad_argument_exits_2(arguments, message, capsys):
    assert_refused(capsys, arguments, message)


def test_a_missing_extra_gives_the_install_command(grpo, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_refused(capsys, ["train", "grpo", *words(grpo)], "'transformers>=5.")


def test_an_error_in_the_users_code_keeps_its_traceback():
    process = spawn("train", "ppo", "env.id=support.envs:Target", "env.kwargs.fault=raise")
    output = process.communicate()[0]
    assert process.returncode == 1 and "support/envs.py" in output and "ZeroDivisionError" in output


@pytest.mark.parametrize("name", shipped())
def test_a_printed_recipe_explains_every_key_and_is_the_same_recipe(name, capsys):
    assert cli("recipes") == 0
    assert f"\n{name} " in "\n" + capsys.readouterr().out
    assert cli("recipes", name) == 0
    lines = capsys.readouterr().out.splitlines()
    Path("printed.yaml").write_text("\n".join(lines))
    if has_stages(read_recipe(name)):
        drafts = map(read_recipe, (name, "printed.yaml"))
        shipped_one, printed = (Stages(draft, {}, 0, blank=True) for draft in drafts)
        assert printed.listed() == shipped_one.listed()
        return
    job = Job(read_recipe(name), blank=True)
    assert Job(read_recipe("printed.yaml"), blank=True).settings() == job.settings()
    commented = [
        a.lstrip().startswith("#") and not b.lstrip().startswith("#")
        for a, b in itertools.pairwise(lines)
    ]
    assert sum(commented) == len(list(fields(job.Recipe)))


@pytest.mark.plots
def test_plot_compares_runs_whatever_their_names(capsys):
    train({"out": "_a$\\x$"}), train({"seed": 1})
    assert cli("plot", "_a$\\x$", "run", "--metric", "entropy") == 0
    assert imageio.imread("curves.png").std() > 0
    assert_refused(capsys, ["plot", "run", "--metric", "rewrd"], "Did you mean 'reward'?")


def test_doctor(capsys):
    assert cli("doctor") == 0
    report = capsys.readouterr().out
    assert all(word in report for word in ("torch", "cpu (", "compiler", "rendering", "envpool 1."))


def test_a_terminal_gets_a_progress_bar():
    mine, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = spawn("train", "ppo", *words(QUICK), stderr=theirs, env=variables)
    process.communicate()
    screen = os.read(mine, 65536).decode(errors="ignore")
    os.close(mine), os.close(theirs)
    assert all(part in screen for part in ("━", "100%", "reward", "steps/s", "left"))


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "etude", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "train" in done.stdout and not any(name in done.stderr for name in ("torch", "numpy"))
