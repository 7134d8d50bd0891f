"""Real Megatron-Core, under each layout, computes what `transformers` and `single` compute."""

import functools
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support.language import picture, write_rows, write_sums
from support.megatron_ranks import (
    MODELS,
    TEXT,
    converted,
    evaluating_twice,
    layout,
    learn,
    learner,
    on_ranks,
    save_model,
)

from etude.algorithms.grpo import GRPO
from etude.core import shards, store
from etude.core.errors import InputError
from etude.core.interfaces import Model
from etude.policies.language import LanguagePolicy
from etude.policies.pretrained import load_pretrained

pytestmark = pytest.mark.megatron
SPARSE = ("qwen3-moe", "moonlight", "deepseek-v3")
LAYOUTS = {"tensor": layout(tensor=2), "pipeline": layout(pipeline=2), "data": layout()}
LAYOUTS |= {"expert": layout(expert=2), "single": {}, "fsdp": {"backend.name": "fsdp"}}
LAYOUTS |= {"tensor+pipeline": layout(2, 2), "tensor+expert": layout(2, 1, 2)}
LAYOUTS |= {"pipeline+expert": layout(1, 2, 2), "tensor+data": layout(2)}
CONVERTED = [(name, how) for name in MODELS for how in ("tensor", "pipeline")]
CONVERTED += [(name, "expert") for name in SPARSE]
VARIANTS = {
    "critic": {"algorithm.name": "ppo", "algorithm.minibatch_size": 5, "algorithm.epochs": 2},
    "teacher": {"algorithm.name": "opd"},
    "skipped": {"reward.name": "support.megatron_ranks:rarely", "algorithm.kl_coef": 0}
    | {"algorithm.group_size": 2, "train.iterations": 6},
    "recomputed": {"backend.activation_checkpointing": True, "backend.micro_batch_tokens": 20},
    "frozen": {"policy.freeze": ["model.embed_tokens", "model.layers.0"]},
    "unclipped": {"algorithm.max_grad_norm": None},
    "bf16": {"backend.precision": "bf16", "train.iterations": 1},
    "sft": {},
}
TRAINED = [(name, how, None) for name, how in CONVERTED] + [("llama", "data", None)]
TRAINED += [("llama", how, v) for v in VARIANTS for how in ("tensor", "pipeline")]
TRAINED += [("moonlight", "expert", v) for v in ("skipped", "recomputed", "critic", "bf16")]
TRAINED += [("qwen3", "tensor", "bf16"), ("qwen2.5-vl", "pipeline", "recomputed")]
RESUMED = [
    ("llama", "tensor", "pipeline", "critic"),
    ("llama", "pipeline", "data", None),
    ("llama", "data", "single", None),
    ("llama", "fsdp", "tensor", None),
    ("deepseek-v3", "expert", "tensor", None),
    ("deepseek-v3", "single", "expert", None),
    ("qwen2.5-vl", "tensor", "pipeline", None),
]
ON_FOUR = [("llama", "tensor+pipeline"), ("qwen3", "tensor+data")]
ON_FOUR += [("deepseek-v3", "tensor+expert"), ("qwen3-moe", "pipeline+expert")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    for name in MODELS:
        save_model(folder / name, name)
    save_model(folder / "teacher", "qwen3")
    write_sums(folder / "sums.jsonl")
    (folder / "a.png").write_bytes(picture(0))
    rows = ({"prompt": f"{n}?", "answer": n, "images": ["a.png"] * (n % 3 == 0)} for n in range(30))
    write_rows(folder / "pictures.jsonl", rows)
    return folder


def problem(folder, name, how="single", variant=None):
    data = folder / ("pictures.jsonl" if name == "qwen2.5-vl" else "sums.jsonl")
    keys = {"policy.model": str(folder / name), "data.path": str(data), "train.iterations": 3}
    keys |= {"algorithm.lr": 1e-3, "algorithm.weight_decay": 0.5, "backend.micro_batch_size": 3}
    # At the usual 1e-8, Adam makes whole steps of gradients that are no more than rounding.
    keys |= LAYOUTS[how] | {"algorithm.adam_eps": 1e-5}
    if variant == "sft":
        return "sft", keys | {"algorithm.minibatch_size": 7}
    keys |= {"reward.name": "support.language:count_sevens", "rollout.max_new_tokens": 6}
    keys |= {"algorithm.prompts": 3, "algorithm.group_size": 4, "algorithm.kl_coef": 0.1}
    keys |= {"algorithm.teacher": str(folder / "teacher")} if variant == "teacher" else {}
    return "grpo", keys | VARIANTS.get(variant, {})


alone = functools.cache(
    lambda folder, name, variant: learn(*problem(folder, name, "single", variant))
)


def resuming(folder, name, first, second, variant):
    """Return two cases: one saves after an iteration, and one goes on from there."""
    saved = folder / f"{name}-{first}-{second}"
    recipe, keys = problem(folder, name, first, variant)
    return (
        functools.partial(learn, recipe, keys | {"train.iterations": 1}, save=saved),
        functools.partial(learn, *problem(folder, name, second, variant), load=saved),
    )


@pytest.fixture(scope="module")
def on_two(folder):
    cases = {c: functools.partial(learn, *problem(folder, *c)) for c in TRAINED}
    for case in [*CONVERTED, ("llama", "data")]:
        cases[case] = functools.partial(converted, *problem(folder, *case))
    for case in RESUMED:
        saving, loading = resuming(folder, *case)
        if case[1] == "single":
            saving()
        else:
            cases["saved", case] = saving
        if case[2] != "single":
            cases[case] = loading
    keys = problem(folder, "llama", "pipeline")[1] | {"backend.micro_batch_size": None}
    cases["twice"] = functools.partial(evaluating_twice, keys)
    return on_ranks(2, cases, folder / "two")


def assert_same(lines, expected, tolerance=(1e-4, 1e-6)):
    assert len(lines) == len(expected) and {"loss", "grad_norm"} <= expected[0].keys()
    assert any(line["grad_norm"] > 0.01 for line in expected)
    for line, other in zip(lines, expected, strict=True):
        assert line == pytest.approx(other, *tolerance)


@pytest.mark.parametrize("case", TRAINED, ids=str)
def test_two_ranks_take_the_steps_of_one(folder, on_two, case):
    name, _, variant = case
    expected = alone(folder, name, variant)
    if variant == "skipped":
        assert len(equal := {line["equal_groups"] for line in expected}) > 1 and 1 in equal
    for lines in on_two[case]:
        assert_same(lines, expected, *[(5e-2, 1e-3)] * (variant == "bf16"))


@pytest.mark.parametrize("case", CONVERTED, ids=str)
def test_there_and_back_is_exact_and_the_logits_match(folder, on_two, case):
    model, tokenizer, _ = load_pretrained(str(folder / case[0]))
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([TEXT[:-1]])).logits[0]
    assert on_two[case][-1]["logits"]
    for found in (found for rank in on_two[case] for found in rank["logits"]):
        torch.testing.assert_close(found, logits, rtol=0, atol=1e-5)
    policy = LanguagePolicy(model, tokenizer)
    original = store.weights(policy)
    back = {name: torch.full_like(tensor, torch.nan) for name, tensor in original.items()}
    buckets = [bucket for rank in on_two[case] for bucket in rank["buckets"]]
    shards.pour(buckets, back.items())
    torch.testing.assert_close(back, original, rtol=0, atol=0)
    sent = sum(piece.array.size for bucket in buckets for _, _, piece in bucket)
    assert sent == sum(map(torch.numel, original.values()))
    checksums = store.frozen_checksums(policy.requires_grad_(False))
    for rank in on_two[case]:
        assert rank["checksums"] == checksums and rank["bytes while offloaded"] == 0
        assert rank["weights"] < 0.9 * sent


def test_copies_of_a_model_share_its_moments_out(on_two):
    first, second = on_two["llama", "data"]
    assert first["moments"] + second["moments"] == first["weights"] == second["weights"]
    assert max(first["moments"], second["moments"]) < 0.51 * first["weights"]


@pytest.mark.parametrize("case", RESUMED, ids=str)
def test_a_checkpoint_resumes_under_another_layout(folder, on_two, case):
    name, first, second, variant = case
    lines = resuming(folder, *case)[1]() if second == "single" else on_two[case][0]
    assert_same(lines, alone(folder, name, variant)[1:])
    files = list((folder / f"{name}-{first}-{second}").iterdir())
    assert {file.suffix for file in files} == {".json", ".safetensors"}
    assert sum(file.name.startswith("shard-") for file in files) == (0 if first == "single" else 2)


def test_four_ranks_combine_the_ways_of_splitting(folder):
    cases = {}
    for name, how in ON_FOUR:
        cases["saved", name], cases[name] = resuming(folder, name, how, "tensor+pipeline", None)
        cases["whole", name] = functools.partial(learn, *problem(folder, name, how))
    results = on_ranks(4, cases, folder / "four")
    for name, _ in ON_FOUR:
        assert_same(results["whole", name][0], alone(folder, name, None))
        assert_same(results[name][0], alone(folder, name, None)[1:])


@pytest.mark.parametrize("name", ["llama", "deepseek-v3", "qwen2.5-vl"])
def test_megatron_bridge_supplies_the_model(folder, name, monkeypatch):
    from support import fake_bridge

    monkeypatch.setitem(sys.modules, "megatron.bridge", fake_bridge.module())
    recipe, keys = problem(folder, name, "data")
    for wanted in (True, False):
        with learner(recipe, keys | {"backend.bridge": wanted}) as rank:
            assert hasattr(rank.backend.models["policy"].network.config, "finalized") == wanted
    assert_same(learn(recipe, keys), alone(folder, name, None))
    monkeypatch.delattr(fake_bridge.AutoBridge, "from_hf_config")
    with pytest.raises(InputError, match=r"backend\.bridge=false"):
        learn(recipe, keys)


def test_an_averaged_model_is_refused(folder):
    class Averaging(GRPO):
        def models(self, policy):
            return super().models(policy) | {"slow": Model(policy.reference(), "averaged")}

    with pytest.raises(InputError, match="has an averaged model"):
        learn(*problem(folder, "llama", "data"), algorithm=Averaging)


def test_a_checkpoint_of_another_family_is_refused(folder, tmp_path):
    learn(*problem(folder, "llama", "data"), save=tmp_path / "saved")
    with pytest.raises(InputError, match=r"does not fit: '.*q_norm.weight' is missing"):
        learn(*problem(folder, "qwen3", "data"), load=tmp_path / "saved")


def test_two_passes_in_one_forward_are_refused_by_every_stage(on_two):
    assert ["must call evaluate() once" in message for message in on_two["twice"]] == [True, True]


def test_an_agent_learns_from_a_servers_answers(folder, tmp_path, monkeypatch):
    (package := tmp_path / "site/sglang").mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(Path(__file__).parents[1] / "support/fake_server.py", package / "launch_server.py")
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)
    keys = {"rollout.engine": "sglang", "rollout.server.folder": "server"}
    keys |= {"agent.name": "support.agents:twice"}
    expected = learn("grpo", problem(folder, "llama", "single", "teacher")[1] | keys)
    Path("routes.txt").unlink()
    assert_same(learn("grpo", problem(folder, "llama", "data", "teacher")[1] | keys), expected)
    assert Path("routes.txt").read_text().split().count("/update_weight_version") == 3
