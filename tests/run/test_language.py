"""Every way to train a language model, through the public interface."""

import base64
import json
from pathlib import Path

import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
import yaml
from support.language import VLMS, picture, save_tiny_model, save_tiny_vlm, write_rows
from support.runs import assert_same_run, cli, metrics, stop_after

import etude
from etude.core import store
from etude.engines.builtin import BuiltinEngine
from etude.rewards.scorer import Reward
from etude.run.tasks.language.evaluation import majority, pass_at

LEARNING = {"train.iterations": 20, "algorithm.lr": 1e-2, "eval.temperature": 1, "eval.episodes": 8}
LEARNING |= {"backend.micro_batch_size": None}
OPENED = transformers.AutoModelForCausalLM.from_pretrained


def learns(recipe, settings):
    summary = etude.train(recipe, settings).summary
    return summary["eval"]["reward"] > 4 > 1 > summary["eval_before"]["reward"]


@pytest.mark.parametrize(
    "name", ["dapo", "dr-grpo", "gspo", "rloo", "reinforce++", "reinforce++-baseline"]
)
def test_each_algorithm_learns(grpo, name):
    assert learns("grpo", grpo | LEARNING | {"algorithm.name": name})


def test_the_recipe_ppo_takes_prompts_and_its_critic_learns_the_reward(grpo):
    assert learns("ppo", grpo | LEARNING | {"algorithm.critic_lr": 2e-2, "train.iterations": 30})
    assert metrics()[0]["critic/value"] == 0 and metrics()[-1]["critic/value"] > 3


@pytest.mark.parametrize("architecture", ["deepseek_v3", "qwen3_moe"])
def test_a_mixture_of_experts_learns_and_opens_again(grpo, architecture):
    model = str(save_tiny_model("moe", architecture))
    assert learns("grpo", grpo | LEARNING | {"policy.model": model})
    trained = etude.load("run/checkpoints/00000020").model
    torch.testing.assert_close(OPENED("run/model").state_dict(), trained.state_dict())


def test_distillation_needs_no_reward_and_brings_the_student_to_its_teacher(grpo):
    etude.train("grpo", grpo | LEARNING | {"out": "teacher"})
    keys = grpo | LEARNING | {"algorithm.name": "opd", "algorithm.teacher": "teacher"}
    etude.train("grpo", keys | {"reward.name": "none"})
    assert metrics()[-1]["teacher_kl"] < metrics()[0]["teacher_kl"] / 4
    assert "reward" not in metrics()[0]
    assert etude.evaluate("run", {"reward.name": grpo["reward.name"]})["reward"] > 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm.name": "opd"}, "algorithm.teacher is not set"),
        ({"algorithm.name": "opd", "algorithm.teacher": "other"}, "another vocabulary"),
        ({"reward.name": "none"}, "learns from a reward"),
        ({"algorithm.name": "ppo", "algorithm.group_size": 1, "algorithm.refills": 1}, "groups"),
        ({"algorithm.name": "ppo", "algorithm.loss": "sequence"}, "each token an advantage"),
        ({"eval.samples": 4}, "all be alike"),
        ({"policy.lora": 2, "policy.lora_targets": "qproj"}, "q_proj"),
        ({"policy.lora": 2, "policy.lora_targets": "lm_head", "policy.model": "short"}, "merged"),
        ({"algorithm.name": "opd", "algorithm.teacher": "short"}, "reads only 12 tokens"),
        ({"eval.ablate": "images"}, "no held-out prompt has an image"),
    ],
)
def test_what_cannot_work_is_refused(grpo, changes, message):
    save_tiny_model("other"), save_tiny_model("short", "gpt2", n_positions=12)
    words = Path("other/tokenizer.json")
    words.write_text(words.read_text().replace('"z"', '"Z"'))
    with pytest.raises(etude.InputError, match=message):
        etude.train("grpo", grpo | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm.name": "ppo", "policy.lora": 2, "algorithm.kl_coef": 0.1},
        {"algorithm.name": "dapo", "algorithm.group_size": 2, "rollout.batch_size": 4},
    ],
)
def test_a_resumed_run_is_the_unbroken_one(grpo, changes):
    etude.train("grpo", grpo | changes | {"out": "whole"})
    etude.train("grpo", grpo | changes, callbacks=stop_after(2))
    etude.train("grpo", grpo | changes)
    assert_same_run("whole", "run")


def test_lora_trains_and_stores_only_the_adapter_and_exports_both_ways(grpo):
    keys = {"policy.lora": 4, "algorithm.kl_coef": 0.01, "algorithm.lr": 3e-2}
    etude.train("grpo", grpo | keys | {"data.system_prompt": "```\n# <b>"})
    assert metrics()[0]["kl"] == 0 < metrics()[-1]["kl"]
    state = json.loads(Path("run/checkpoints/00000004/state.json").read_text())["backend"]
    assert all(".lora_" in name for name in state["models"]["policy"])

    tokens = torch.tensor([[5, 6, 7]])
    expected = etude.load("run/checkpoints/00000004").model(tokens).logits
    assert not torch.allclose(OPENED(grpo["policy.model"])(tokens).logits, expected, atol=1e-2)
    assert cli("export", "run", "--format", "hf", "--to", "merged") == 0
    (
        etude.export("run", "adapter", "first"),
        etude.export("run/checkpoints/00000004", "adapter", "b"),
    )
    brief = {"algorithm.lr": 0, "train.iterations": 1, "out": "next"}
    etude.train("grpo", grpo | brief | {"policy.model": "run/checkpoints/00000004"})
    adapted = (peft.AutoPeftModelForCausalLM.from_pretrained(folder) for folder in ("first", "b"))
    for model in (*map(OPENED, ("merged", "run/model", "next/model")), *adapted):
        torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=1e-4)

    card = Path("first/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "peft"
    assert "After training: reward" in card and str(Path.cwd().parent) not in card
    assert yaml.safe_load(card.split("````")[1][4:])["data"]["system_prompt"] == "```\n# <b>"
    with pytest.raises(etude.InputError, match="no adapter"):
        etude.export("next", "adapter", "none")


@pytest.mark.parametrize("family", VLMS)
def test_a_vision_language_model_learns_from_its_images(family):
    urls = [f"data:image/png;base64,{base64.b64encode(picture(n)).decode()}" for n in range(2)]
    rows = [{"question": f"{n}?", "image": urls[n % 2], "answer": "xy"[n % 2]} for n in range(40)]
    keys = {
        "data.path": write_rows("rows.jsonl", rows),
        "data.held_out": 10,
        "reward.name": "exact",
    }
    keys |= {"rollout.max_new_tokens": 2, "policy.model": save_tiny_vlm("model", family)}
    tuning = {"algorithm.lr": 5e-3, "algorithm.minibatch_size": 5, "train.epochs": 8, "out": "sft"}
    assert etude.train("sft", keys | tuning).summary["eval"]["success"] == 1
    assert etude.evaluate("sft", {"eval.ablate": "images"})["success"] < 0.9
    assert etude.load("sft").predict({"question": "77?", "image": urls[1]}) == "y"

    keys |= {"policy.model": "sft", "policy.lora": 2, "rollout.temperature": 2, "out": "run"}
    etude.train("grpo", keys | {"algorithm.engine_cap": 2, "train.iterations": 1})
    assert metrics()[0]["engine_gap"] < 1e-4 and metrics()[0]["grad_norm"] > 0
    transformers.AutoModelForImageTextToText.from_pretrained("run/model")


def test_an_image_is_refused_by_a_model_of_text(grpo):
    Path("a.png").write_bytes(picture(0))
    write_rows("sums.jsonl", [{"prompt": f"{n}", "image": "a.png"} for n in range(5)])
    with pytest.raises(etude.InputError, match=r"line \d: it has an image"):
        etude.train("grpo", grpo)


@pytest.fixture
def chats(tiny_model):
    turns = [("user", "a?"), ("assistant", "bb"), ("user", "{}?"), ("assistant", "{}")]
    rows = [
        {
            "messages": [
                {"role": r, "content": text.format("c" * n)} for r, text in turns[n % 2 * 2 :]
            ]
        }
        for n in range(1, 13)
    ]
    return {"policy.model": tiny_model, "data.path": write_rows("chats.jsonl", rows), "out": "run"}


@pytest.mark.parametrize("tokens", [None, 30])
def test_fine_tuning_has_the_loss_and_gradient_of_transformers_however_it_is_packed(chats, tokens):
    keys = {"data.held_out": 0, "eval.episodes": 0, "algorithm.minibatch_size": 12}
    etude.train("sft", chats | keys | {"train.epochs": 1, "backend.micro_batch_tokens": tokens})
    model, policy = OPENED(chats["policy.model"]), etude.load(chats["policy.model"])
    total, count = 0, 0
    for n in range(1, 13):
        pieces = ["u:a?\na:", "bb"] * (1 - n % 2) + [f"{chr(10) * (1 - n % 2)}u:{'c' * n}?\na:"]
        pieces = list(map(policy.encode, [*pieces, "c" * n + "<end>"]))
        labels = [t if i % 2 else -100 for i, piece in enumerate(pieces) for t in piece]
        given = torch.tensor([[token for piece in pieces for token in piece]])
        total += model(given, labels=torch.tensor([labels]), num_items_in_batch=1).loss
        count += sum(label >= 0 for label in labels)
    (total / count).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    (line,) = metrics()
    assert [line["loss"], line["grad_norm"]] == pytest.approx(
        [total.item() / count, norm.item()], rel=1e-4
    )


def test_fine_tuning_reports_its_held_out_loss_and_resumes(chats):
    keys = chats | {"algorithm.lr": 1e-2, "algorithm.minibatch_size": 3, "data.held_out": 2}
    summary = etude.train("sft", keys | {"out": "whole"}).summary
    assert (
        summary["steps"] == 3 * 9 and summary["eval"]["loss"] < summary["eval_before"]["loss"] / 2
    )
    assert etude.evaluate("whole") == summary["eval"]
    etude.train("sft", keys, callbacks=stop_after(4)), etude.train("sft", keys)
    assert_same_run("whole", "run")
    findings = {finding.name: finding for finding in etude.check("sft", keys)}
    assert "c<end>]]" in findings["example 1"].message and findings["gradients"].status == "ok"


def test_pass_at_k_and_the_majority_by_hand():
    assert [pass_at(k, 4, 1) for k in (1, 2, 4)] == pytest.approx([1 / 4, 1 / 2, 1])
    assert pass_at(2, 5, 2) == pytest.approx(1 - 3 / 10) and pass_at(3, 5, 0) == 0

    def vote(*answers):
        return majority([Reward(0, {"success": a in ("1,000", "1000.0")}, a) for a in answers])

    assert vote("1,000", "1000.0", "7", None, None, None) == 1 and vote("7", "7", "1,000") == 0
    assert vote("7", "1,000") == 0.5 and vote(None) == 0


def test_several_samples_are_all_saved_and_give_pass_at_k(grpo):
    def has_a_seven(completion, row):
        return {"success": "7" in completion}

    keys = {"eval.samples": 6, "eval.temperature": 1, "train.iterations": 1}
    scores = etude.train("grpo", grpo | keys, reward=has_a_seven).summary["eval"]
    lines = list(map(json.loads, Path("run/completions.jsonl").read_text().splitlines()))
    solved = {line["problem"] for line in lines if "7" in line["completion"]}
    assert len(lines) == scores["episodes"] == 24 and scores["pass@6"] == len(solved) / 4
    assert 0 < scores["success"] < scores["pass@2"] < scores["pass@4"] < scores["pass@6"]
    assert scores["majority@6_ci"][0] <= scores["majority@6"] <= scores["majority@6_ci"][1]
    assert etude.evaluate("run", reward=has_a_seven, completions="again.jsonl") == scores
    assert Path("again.jsonl").read_text() == Path("run/completions.jsonl").read_text()
    assert Path("run/completions-before.jsonl").read_text().count("\n") == 24


def test_a_stored_model_starts_no_program_and_reaches_no_server_that_it_names(grpo):
    etude.train("grpo", grpo | {"reward.name": "exact", "train.iterations": 1})
    path = Path("run/model/etude.json")
    card = json.loads(path.read_text())
    card["recipe"]["rollout"] |= {"engine": "vllm", "server": {"python": "/no/such/python"}}
    path.write_text(json.dumps(card))
    assert etude.evaluate("run")["episodes"] == 4
    own = "support.language:count_sevens"
    for part in ({"name": "http", "url": "http://localhost:1"}, {"name": own}):
        card["recipe"]["reward"]["plus"] = {"extra": part}
        path.write_text(json.dumps(card))
        with pytest.raises(etude.InputError, match=r"reward\.plus\.extra.*--trust"):
            etude.evaluate("run")
    named = {"reward.plus": {"extra": {"name": own}}}
    assert etude.evaluate("run", trust=True) == etude.evaluate("run", named)


@pytest.mark.parametrize(
    "recipe", ["math-r1-1.5b", "math-r1-7b", "math-moonlight", "vqa-qwen2.5-vl"]
)
def test_a_published_recipe_runs_at_a_tiny_size(recipe):
    if "vqa" in recipe:
        model, image = save_tiny_vlm("model"), {"bytes": picture(0), "path": None}
        rows = [{"question": f"{n}?", "choices": ["x", "y"], "image": image} for n in range(10)]
        pq.write_table(pa.Table.from_pylist([r | {"answer": "B"} for r in rows]), "rows")
    else:
        model = save_tiny_model("model", "deepseek_v3" if "moon" in recipe else "qwen2")
        write_rows(
            "rows", ({"prompt": f"u:{n}?a:", "solutions": [r"\boxed{7}"]} for n in range(10))
        )
    keys = {"policy.model": model, "data.path": "rows", "train.iterations": 1, "out": "run"}
    keys |= {"rollout.engine": "builtin", "rollout.max_new_tokens": 4, "algorithm.prompts": 2}
    summary = etude.train(recipe, keys | {"algorithm.skip_equal_groups": False}).summary
    (line,) = metrics()
    assert line["entropy"] > 0 and "success" in summary["eval"]
    assert line["reward"] == pytest.approx(
        line["success"] * (1 if "vqa" in recipe else 10) - 5 * ("math" in recipe)
    )


def test_a_spreadsheets_export_gives_the_same_run_and_resumes_it(grpo):
    etude.train("grpo", grpo | {"out": "whole"})
    rows = map(json.loads, Path("sums.jsonl").read_text().splitlines())
    lines = ["Übung 1;", "", "Prompt;ANSWER", *(f"{r['prompt']};{r['answer']}" for r in rows), ";"]
    Path("sums.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    etude.train("grpo", grpo, callbacks=stop_after(2))
    etude.train("grpo", grpo | {"data.path": "sums.csv"})
    assert_same_run("whole", "run")


def test_templated_prompts_are_read_as_they_are_and_reach_a_reward_as_messages(grpo):
    write_rows("sums.jsonl", ({"prompt": f"<|im_start|>{n}", "answer": n} for n in range(9)))
    brief = grpo | {"train.iterations": 1}
    etude.train("grpo", brief, reward=lambda completion, row, messages: len(messages))
    assert metrics()[0]["reward"] == 2
    findings = etude.check("sft", {key: grpo[key] for key in ("policy.model", "data.path")})
    assert "u:" not in findings[0].message and "<end>]]" in findings[0].message
    with pytest.raises(etude.InputError, match="would land outside"):
        etude.train("grpo", brief | {"data.system_prompt": "add"}, fresh=True)


def test_a_run_that_is_stored_without_data_layouts_keeps_its_prompts(grpo):
    write_rows(
        "sums.jsonl", ({"instruction": f"{n}?", "input": "xy", "output": n} for n in range(30))
    )
    keys = grpo | {"data.layouts": False}
    scores = etude.train("grpo", keys, callbacks=stop_after(2)).summary["eval"]
    checkpoint = Path("run/checkpoints/00000002")
    state = store.load_state(checkpoint)
    del state["identity"]["settings"]["data.layouts"], state["card"]["recipe"]["data"]["layouts"]
    store.save_state(checkpoint, state)
    store.write_manifest(checkpoint / "checkpoint.json", 1, checkpoint.glob("state.*"))
    assert etude.evaluate(checkpoint, trust=True, completions="again.jsonl") == scores
    assert "xy" not in json.loads(Path("again.jsonl").read_text().split("\n")[0])["prompt"]
    with pytest.raises(etude.InputError, match="layouts was false and is now true"):
        etude.train("grpo", grpo)
    assert etude.train("grpo", keys).summary["iterations"] == 4


def test_the_engine_of_a_copy_that_acts_is_closed(grpo, monkeypatch):
    used, closed, submit = set(), set(), BuiltinEngine.submit
    monkeypatch.setattr(
        BuiltinEngine, "submit", lambda self, *a: used.add(self) or submit(self, *a)
    )
    monkeypatch.setattr(BuiltinEngine, "close", lambda self: closed.add(self))
    etude.train(
        "grpo", grpo | {"train.max_staleness": 1, "algorithm.name": "dapo", "algorithm.refills": 1}
    )
    assert len(used) == 1 and used < closed
