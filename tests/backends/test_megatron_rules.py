"""The rules of conversion, and what the backend refuses. None of it needs Megatron's import."""

from pathlib import Path

import pytest
import torch
from support.cluster import placed
from support.language import tiny_policy
from support.megatron_ranks import MODELS, layout, save_model
from support.runs import QUICK

import etude
from etude.backends.config import BackendConfig
from etude.backends.megatron.rules import FAMILIES, Heads, find
from etude.backends.megatron.settings import Blueprint
from etude.core import shards
from etude.core.errors import InputError
from etude.policies.critic import TokenCritic
from etude.policies.language import LanguagePolicy
from etude.policies.pretrained import load_pretrained


def fused(names, tensors, rows, heads, rank, ranks):
    result = torch.full((rows // ranks,), torch.nan)
    for name, tensor in zip(names, tensors, strict=True):
        rule = find(FAMILIES["qwen2"], f"model.layers.3.{name}.weight")
        place = rule.within(result, heads)
        place.copy_(rule.cut(torch.tensor(tensor), rank, ranks).view_as(place))
    return result.tolist()


def test_each_group_of_heads_has_its_queries_its_key_and_its_value():
    names = [f"self_attn.{x}_proj" for x in "qkv"]
    tensors = range(8), range(10, 14), range(20, 24)
    found = [fused(names, tensors, 16, Heads(2, 1), rank, 2) for rank in range(2)]
    assert found == [[0, 1, 10, 20, 2, 3, 11, 21], [4, 5, 12, 22, 6, 7, 13, 23]]
    assert fused(names, tensors, 16, Heads(2, 2), 1, 2) == [4, 5, 6, 7, 12, 13, 22, 23]


def test_each_rank_has_its_gates_and_then_its_ups():
    names, tensors = ["mlp.gate_proj", "mlp.up_proj"], [range(4), range(10, 14)]
    assert fused(names, tensors, 8, None, 1, 2) == [2, 3, 12, 13]
    rule = find(FAMILIES["qwen3_moe"], "model.layers.11.mlp.experts.gate_up_proj")
    assert rule.megatron == "decoder.layers.11.mlp.experts.local_experts.#.linear_fc1.weight"
    assert rule.cut(torch.tensor([*tensors[0], *tensors[1]]), 1, 2).tolist() == [2, 3, 12, 13]


def test_a_vocabulary_is_padded_and_trimmed():
    rule, whole = find(FAMILIES["llama"], "lm_head.weight"), torch.arange(1, 6)[:, None]
    shares = [rule.cut(whole, rank, 4) for rank in range(4)]
    assert [share[:, 0].tolist() for share in shares] == [[1, 2], [3, 4], [5, 0], [0, 0]]
    assert rule.join(shares, 5).equal(whole)


@pytest.mark.parametrize("name", MODELS)
def test_every_tensor_has_a_place_of_its_own_and_comes_back_exactly(name, tmp_path):
    model, tokenizer, _ = load_pretrained(save_model(tmp_path / name, name))
    policy = LanguagePolicy(model, tokenizer)
    for module in (policy, TokenCritic(policy)):
        plan = Blueprint("policy", module, BackendConfig(tensor_parallel=2))
        assert len({(r.megatron, r.part) for r in plan.rules.values()}) == len(plan.tensors())
        for key, tensor in plan.tensors().items():
            rule = plan.rules[key]
            for whole in tensor if "#" in rule.megatron else [tensor]:
                ranks = 1 if rule.axis is None else 2
                shares = [rule.cut(whole, rank, ranks) for rank in range(ranks)]
                assert rule.join(shares, len(whole)).equal(whole), key


def test_only_the_wanted_rows_of_a_stored_tensor_are_read():
    whole = torch.arange(7)
    stored = shards.Pieces(whole.shape, [(5, whole[5:]), (0, whole[:2]), (2, whole[2:5])])
    assert shards.stored_rows(stored, range(1, 4)).tolist() == [1, 2, 3]
    assert shards.stored_rows(whole, range(5, 7)).tolist() == [5, 6]


@pytest.mark.parametrize(
    ("architecture", "changes", "sizes", "message"),
    [
        ("gpt2", {}, {}, "it is a 'gpt2', and there are rules for llama"),
        ("llama", {"attention_bias": True}, {}, "no place for .*q_proj.bias"),
        ("llama", {"hidden_act": "gelu"}, {}, "activation is gelu"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 6}, {}, "a sequence's length"),
        ("deepseek_v3", {"norm_topk_prob": False}, {}, "normalise"),
        ("deepseek_v3", {"n_group": 2, "num_experts_per_tok": 3}, {}, "rank its groups"),
        ("llama", {}, {"tensor_parallel": 4}, "does not divide its 2 key-value heads"),
        ("llama", {"intermediate_size": 47}, {"tensor_parallel": 2}, "47 features in .*gate_proj"),
        ("llama", {}, {"pipeline_parallel": 3}, "exceeds its 2 layers"),
        ("llama", {}, {"expert_parallel": 2}, "it has 0 experts"),
        ("qwen3_moe", {}, {"expert_parallel": 3}, "it has 4 experts"),
    ],
)
def test_a_model_that_megatron_cannot_hold(architecture, changes, sizes, message):
    with pytest.raises(InputError, match=message):
        Blueprint("policy", tiny_policy(architecture, **changes), BackendConfig(**sizes))


def test_a_policy_that_megatron_would_change():
    class Own(LanguagePolicy):
        def evaluate(self, obs, action):
            return super().evaluate(obs, action) | {"value": action}

    policy = tiny_policy()
    with pytest.raises(InputError, match="Etude's own evaluate"):
        Blueprint("policy", Own(policy.model, policy.tokenizer), BackendConfig())
    policy.model.model.layers[1].self_attn.k_proj.requires_grad_(False)
    with pytest.raises(InputError, match=r"it fuses .*q_proj.* and .*k_proj"):
        Blueprint("policy", policy, BackendConfig())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (layout() | {"policy.lora": 2}, "take no adapters"),
        (layout() | {"backend.cpu_offload": True}, "can't keep it on the host"),
        (layout(2, 2), "multiply to 4, and the actor has 1 process"),
        (layout(2) | placed(3, actor="0-2"), "multiply to 2, and the actor has 3"),
        (layout(2) | placed(8, actor="0-7", rollout="0-1"), "algorithm.prompts=3"),
        ({"backend.tensor_parallel": 2}, "are for backend.name=megatron"),
    ],
)
def test_keys_that_cannot_work_are_refused_before_anything_starts(grpo, keys, message, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(Path.cwd()))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr("etude.cluster.connection.private_ray", lambda: pytest.fail("Ray started."))
    with pytest.raises(InputError, match=message):
        etude.train("grpo", grpo | keys)
    assert not Path("run").exists()


def test_a_policy_that_is_no_language_model_is_refused():
    with pytest.raises(InputError, match="layers of a language model"):
        etude.train("ppo", QUICK | layout())
