"""The wrong guesses of someone who is new, and what they are told."""

import re
import shlex
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.runs import QUICK, cli

import etude
from etude.core import extras
from etude.core.errors import install_hint
from etude.core.scores import describe
from etude.core.tracebacks import formatted

MINE = """
import etude
from support.envs import Target

class Old(Target):
    def reset(self):
        return super().reset()[0]

class Lossless(etude.Algorithm):
    Config = etude.RolloutConfig

class Misspelt(Lossless):
    def loss(self, outputs, minibatch):
        return outputs["log_prob"]

def by_answer(completion, answer):
    return float(completion == answer)

def with_prompt(prompt, completion):
    return float("7" in completion)

def misspelt(completion, row):
    return row["Antwort"]
"""
PPO = ["train", "ppo", "env.id=CartPole-v1", "train.iterations=1", "algorithm.rollout_steps=2"]
PPO += ["eval.episodes=0"]


@pytest.fixture(autouse=True)
def own_files():
    for name in ("beginner.py", "code.py"):
        Path(name).write_text(MINE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "env.id=CartPole-v1"], "A recipe comes before env.id=CartPole-v1"),
        (["train", "beginner.py"], "is code, not a recipe"),
        (["train", "collect", "env.id=tabletop"], "`etude collect collect`"),
        ([*PPO, "env_id=CartPole-v1"], "Did you mean 'env.id'?"),
        ([*PPO, "algorithm.learning_rate=1"], "Did you mean 'algorithm.lr'?"),
        ([*PPO, "env.gravity=1"], "write env.kwargs.gravity."),
        ([*PPO, "env.id=Corridor-v7"], "that id. Name your own as module:Class, or as module:ID"),
        ([*PPO, "env.id=code:Old"], "hides your code.py"),
        ([*PPO, "env.id=beginner:Old"], "takes no seed"),
        ([*PPO, "algorithm.name=AWR"], "that name. Name one of your own"),
        ([*PPO, "algorithm.name=beginner:Lossless"], "Lossless must define loss"),
    ],
)
def test_a_wrong_guess_is_told_the_right_one(arguments, message, capsys):
    assert cli(*arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "second"), [("by_answer", "answer"), ("with_prompt", "completion")]
)
def test_a_reward_that_would_misread_the_row_is_refused(name, second, grpo):
    with pytest.raises(etude.InputError, match=f"takes `{second}` second"):
        etude.train("grpo", grpo | {"reward.name": f"beginner:{name}"})


def test_a_spreadsheet_without_answers_has_each_column_named_once(grpo):
    rows = "".join(f"Was ist {n}?;{n}\r\n" for n in range(20))
    Path("fragen.csv").write_text(f"Frage;Ergebnis\r\n{rows}", "utf-8-sig")
    keys = {"data.path": "fragen.csv", "data.prompt_key": "frage", "reward.name": "exact"}
    with pytest.raises(etude.InputError, match=r"columns are Ergebnis, Frage, prompt\)"):
        etude.train("grpo", grpo | keys)


def files_in(trace):
    return [Path(name).name for name in re.findall(r'File "(.+?)"', trace)]


def test_a_traceback_begins_in_the_users_code(grpo):
    with pytest.raises(KeyError) as caught:
        cli(*PPO, "algorithm.name=beginner:Misspelt")
    assert [entry.path.name for entry in caught.traceback[-2:]] == ["runs.py", "beginner.py"]
    with pytest.raises(etude.EtudeError) as caught:
        etude.train("grpo", grpo | {"reward.name": "beginner:misspelt"})
    assert files_in(str(caught.value)) == ["beginner.py"]


def test_a_traceback_without_such_code_stays_whole():
    with pytest.raises(KeyError) as caught:
        describe({"reward": 1, "reward_ci": None})
    error = caught.value.with_traceback(caught.tb.tb_next)
    assert files_in(formatted(error)) == ["scores.py"]


def test_wrong_guesses_at_a_server(capsys):
    etude.train("ppo", QUICK | {"train.iterations": 1, "out": "runs/reach"})
    assert cli("serve", "runs/raech") == cli("serve", "runs/reach", "port=8001") == 2
    said = capsys.readouterr().err
    assert "Did you mean 'runs/reach'?" in said and "Did you mean 'serve.port'?" in said
    for address in ("http://127.0.0.1:8000", "127.0.0.1:8000", "localhost:8000"):
        with pytest.raises(etude.InputError, match="Write it as ws://HOST:PORT"):
            etude.load(address)


def test_each_slow_part_says_what_it_does(capsys):
    record = ["collect", "collect", "env.id=tabletop", "out=demos"]
    assert cli(*record, "collect.episodes=1") == cli(*record, "collect.episodes=3") == 0
    assert "Recording episodes 2 to 3 in demos." in capsys.readouterr().err
    assert cli("train", "sft", "data.path=demos", "train.epochs=1") == 0
    order = r"Evaluating before.*over 1 episode\n.*100%[^\n]* loss \d.*Evaluating the trained"
    assert re.search(order, capsys.readouterr().err, re.DOTALL)


def test_an_extra_is_installed_by_its_packages_so_that_no_clone_is_needed(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    stated = project["optional-dependencies"]
    assert extras.requirements().keys() == stated.keys()
    pip, install, *asked = shlex.split(extras.install_command("vla"))
    wanted = {*stated["vla"], *stated["robot"]} - {"etude[robot]"}
    assert (pip, install) == ("pip", "install")
    assert set(map(Requirement, asked)) == set(map(Requirement, wanted))
    assert extras.packages("sim") == ["envpool", "mujoco"]

    def not_installed(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", not_installed)
    assert "pip install '.[vla]'" in install_hint("vla")
