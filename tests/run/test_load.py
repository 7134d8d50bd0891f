import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.networks import Plain
from support.runs import cli, train

import etude
from etude.core.store import checksum


def edit_card(change, path="run/model/etude.json"):
    card = json.loads(Path(path).read_text())
    change(card)
    Path(path).write_text(json.dumps(card))


@pytest.mark.parametrize("model", ["run", "run/model", "run/checkpoints/00000006"])
def test_eval_prints_the_summarys_object(model, capsys):
    summary = train({"eval.episodes": 23}).summary
    capsys.readouterr()
    assert cli("eval", model, "--json") == 0
    assert json.loads(capsys.readouterr().out) == summary["eval"]


def test_a_language_run_and_its_starting_model_are_scored_on_the_same_prompts(grpo, capsys):
    summary = etude.train("grpo", grpo | {"eval.temperature": 1.0}).summary
    assert etude.evaluate("run", trust=True) == summary["eval"]
    same = {
        key: value for key, value in grpo.items() if key.startswith(("data", "reward", "rollout"))
    }
    assert (
        etude.evaluate(grpo["policy.model"], same | {"eval.temperature": 1.0})
        == summary["eval_before"]
    )
    assert etude.evaluate("run", {"eval.episodes": 9}, trust=True)["episodes"] == 9
    assert "repeat the 4 prompts" in capsys.readouterr().err
    assert "Before, reward" in Path("run/samples.md").read_text()


def test_other_data_is_evaluated_whole(grpo):
    etude.train("grpo", grpo | {"reward.name": "exact"})
    shutil.copy("sums.jsonl", "other.jsonl")
    assert etude.evaluate("run", {"data.path": "other.jsonl"})["episodes"] == 40
    assert etude.evaluate("run", {"data.path": "sums.jsonl"})["episodes"] == 4


@pytest.mark.parametrize(
    ("section", "key", "name"),
    [
        ("policy", "name", "planted:X"),
        ("env", "id", "planted:X"),
        ("env", "id", "planted:CartPole-v1"),
    ],
)
def test_a_module_that_a_model_names_is_imported_only_with_trust(section, key, name, capsys):
    train()
    Path("planted.py").write_text("open('ran', 'w').close()\n")
    edit_card(lambda card: card["recipe"][section].update({key: name}))
    assert cli("eval", "run") == 2
    assert "--trust" in capsys.readouterr().err and not Path("ran").exists()


def test_neither_the_algorithm_nor_a_reference_in_a_model_is_followed(monkeypatch):
    train()
    monkeypatch.setenv("SECRET", "CartPole-v1")
    edit_card(lambda card: card["recipe"]["algorithm"].update(name="missing:X", own_key=1))
    assert etude.evaluate("run")["episodes"] == 100
    edit_card(lambda card: card["recipe"]["env"].update(id="${oc.env:SECRET}"))
    with pytest.raises(etude.InputError, match="SECRET"):
        etude.evaluate("run")


def test_a_users_policy_is_passed_or_trusted():
    train(policy=Plain)
    with pytest.raises(etude.InputError, match="trust=True"):
        etude.load("run")
    assert (
        type(etude.load("run", policy=Plain).network)
        is type(etude.load("run", trust=True).network)
        is Plain
    )


def test_code_that_comes_with_a_language_model_is_not_run(tiny_model):
    shutil.copytree(tiny_model, "model")
    Path("model/planted.py").write_text("open('ran', 'w').close()\n")
    custom = {"model_type": "planted", "auto_map": {"AutoConfig": "planted.X"}}
    edit_card(lambda config: config.update(custom), "model/config.json")
    with pytest.raises(etude.InputError, match="custom code"):
        etude.load("model")
    assert not Path("ran").exists()


def test_missing_statistics_are_an_error():
    train()
    path = Path("run/model/model.safetensors")
    save_file({k: v.clone() for k, v in load_file(path).items() if "encoder" not in k}, path)
    edit_card(lambda card: card["checksums"].update({path.name: checksum(path)}))
    with pytest.raises(etude.InputError, match=r"encoder.* is missing"):
        etude.load("run")


@pytest.mark.parametrize("file", ["model.safetensors", "etude.json"])
def test_a_damaged_model_exits_2(file, capsys):
    train()
    path = Path("run/model", file)
    path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    assert cli("eval", "run") == 2
    assert f"{path} is damaged" in capsys.readouterr().err


def test_an_environment_that_does_not_match_is_refused():
    train()
    with pytest.raises(
        etude.InputError, match=r"trained on the observation space .* Acrobot-v1 has"
    ):
        etude.evaluate("run", {"env.id": "Acrobot-v1"})


def test_a_scorer_that_may_run_the_completion_needs_trust(grpo):
    etude.train("grpo", grpo | {"data.task": "chain_sum", "data.size": 20, "reward.name": "task"})
    with pytest.raises(etude.InputError, match="--trust"):
        etude.evaluate("run")
    with pytest.raises(etude.InputError, match=r"goes with data\.task"):
        etude.evaluate("run", {"data.path": "sums.jsonl"}, trust=True)


def test_predict_takes_finished_text_or_a_row_where_the_template_names_columns(grpo):
    etude.train("grpo", grpo | {"data.template": "{prompt} or {answer}"})
    policy = etude.load("run")
    assert policy.predict("1+1? or 2") == policy.predict({"question": "1+1?", "answer": 2})


def test_a_language_policys_own_parameters_are_seeded_and_saved(grpo):
    class WithHead(etude.LanguagePolicy):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.head = torch.nn.Parameter(torch.randn(3))

        def evaluate(self, obs, action):
            outputs = super().evaluate(obs, action)
            return outputs | {"logprob": outputs["logprob"] * self.head[0]}

    live = []
    for out in ("run", "again"):
        keep = [lambda _, policy: live.append(policy.head.detach().clone())]
        etude.train("grpo", grpo | {"out": out}, policy=WithHead, callbacks=keep)
    assert torch.equal(live[3], live[7]) and not torch.equal(live[0], live[3])
    assert torch.equal(etude.load("run", policy=WithHead).head, live[3])


def test_an_environment_object_is_not_rebuilt_from_its_class_alone():
    train(env=gym.make("CartPole-v1", max_episode_steps=5))
    with pytest.raises(etude.InputError, match="Pass it as env="):
        etude.evaluate("run", trust=True)
    assert etude.evaluate("run", env=gym.make("CartPole-v1", max_episode_steps=5))["reward"] == 5
