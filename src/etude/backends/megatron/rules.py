"""Where each weight of a `transformers` model lies in Megatron's: one table for each family."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Rule:
    """Converts one tensor, both ways.

    Attributes:
        name: In `transformers`. Each * stands for the same text as in `megatron`.
        megatron: With a #, each row of the tensor is one expert's weight, and # is its number.
        axis: Along which the tensor-parallel ranks split it.
        part: Which part of a fused weight it is. `gated` is both of `gate` and `up`.
    """

    name: str
    megatron: str
    axis: int | None = None
    part: Literal["all", "q", "k", "v", "gate", "up", "gated"] = "all"

    def cut(self, whole: Tensor, rank: int, ranks: int) -> Tensor:
        """Return a rank's share. A vocabulary that does not divide is padded with zeros."""
        if self.axis is None or ranks == 1:
            return whole
        if self.part == "gated":
            return whole.unflatten(0, (2, -1)).chunk(ranks, 1)[rank].flatten(0, 1)
        size = -(-whole.shape[self.axis] // ranks)
        share = whole.movedim(self.axis, -1)[..., rank * size : (rank + 1) * size]
        return pad(share, (0, size - share.shape[-1])).movedim(-1, self.axis)

    def join(self, shares: Sequence[Tensor], rows: int) -> Tensor:
        """Undo `cut`, for a tensor that had `rows` rows. The result has memory of its own."""
        if self.part == "gated":
            return torch.cat([share.unflatten(0, (2, -1)) for share in shares], 1).flatten(0, 1)
        return torch.cat(list(shares), self.axis or 0)[:rows]

    def within(self, fused: Tensor, heads: "Heads") -> Tensor:
        """Return [groups, rows, ...]: the memory in which a rank's weight holds its share."""
        if self.part in ("gate", "up"):
            return fused.chunk(2)[self.part == "up"][None]
        if self.part in ("q", "k", "v"):  # a group's queries, its key, its value, the next group
            sizes = [heads.queries_per_key * heads.width, heads.width, heads.width]
            return fused.unflatten(0, (-1, sum(sizes))).split(sizes, 1)["qkv".index(self.part)]
        return fused[None]


@dataclass(frozen=True)
class Heads:
    queries_per_key: int
    width: int


def _under(name: str, megatron: str, *rules: Rule) -> tuple[Rule, ...]:
    return tuple(replace(r, name=name + r.name, megatron=megatron + r.megatron) for r in rules)


def _qkv(kind: str) -> tuple[Rule, ...]:
    parts: tuple[Literal["q", "k", "v"], ...] = ("q", "k", "v")
    return tuple(Rule(f"{x}_proj.{kind}", f"linear_qkv.{kind}", 0, x) for x in parts)


_QK_NORMS = Rule("q_norm.weight", "q_layernorm.weight"), Rule("k_norm.weight", "k_layernorm.weight")
_LATENT = (
    Rule("q_proj.weight", "linear_q_proj.weight", 0),
    Rule("q_a_proj.weight", "linear_q_down_proj.weight", 0),
    Rule("q_a_layernorm.weight", "q_layernorm.weight"),
    Rule("q_b_proj.weight", "linear_q_up_proj.weight", 0),
    Rule("kv_a_proj_with_mqa.weight", "linear_kv_down_proj.weight", 0),
    Rule("kv_a_layernorm.weight", "kv_layernorm.weight"),
    Rule("kv_b_proj.weight", "linear_kv_up_proj.weight", 0),
)
_DENSE = (
    Rule("gate_proj.weight", "linear_fc1.weight", 0, "gate"),
    Rule("up_proj.weight", "linear_fc1.weight", 0, "up"),
    Rule("down_proj.weight", "linear_fc2.weight", 1),
)
_EXPERTS = (
    Rule("gate.weight", "router.weight"),
    Rule("experts.gate_up_proj", "experts.local_experts.#.linear_fc1.weight", 0, "gated"),
    Rule("experts.down_proj", "experts.local_experts.#.linear_fc2.weight", 1),
)
_SHARED_EXPERTS = (
    Rule("gate.e_score_correction_bias", "router.expert_bias"),
    *_under("shared_experts.", "shared_experts.", *_DENSE),
)
EMBEDDINGS, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"


def _decoder(
    attention: Sequence[Rule], mlp: Sequence[Rule] = (), root: str = "model."
) -> tuple[Rule, ...]:
    output = Rule("o_proj.weight", "linear_proj.weight", 1)
    layer = (
        Rule("input_layernorm.weight", "input_layernorm.weight"),
        *_under("self_attn.", "self_attention.", *attention, output),
        Rule("post_attention_layernorm.weight", "pre_mlp_layernorm.weight"),
        *_under("mlp.", "mlp.", *_DENSE, *mlp),
    )
    return (
        Rule(f"{root}embed_tokens.weight", EMBEDDINGS, 0),
        *_under(f"{root}layers.*.", "decoder.layers.*.", *layer),
        Rule(f"{root}norm.weight", "decoder.final_layernorm.weight"),
        Rule("lm_head.weight", OUTPUT, 0),
    )


FAMILIES = {
    "llama": _decoder(_qkv("weight")),
    "qwen2": _decoder(_qkv("weight") + _qkv("bias")),
    "qwen3": _decoder(_qkv("weight") + _QK_NORMS),
    "qwen3_moe": _decoder(_qkv("weight") + _QK_NORMS, _EXPERTS),
    "deepseek_v3": _decoder(_LATENT, _EXPERTS + _SHARED_EXPERTS),
    "qwen2_5_vl": (
        *_decoder(_qkv("weight") + _qkv("bias"), root="model.language_model."),
        Rule("model.visual.*", "visual.*"),
    ),
}
"""By `model_type`. Qwen2.5 is qwen2, and Moonlight is deepseek_v3."""
VALUE_HEAD = (Rule("lm_head.*", "output_layer.*"),)
"""Comes before a family's table, for a critic."""


def find(table: Sequence[Rule], name: str) -> Rule | None:
    """Return the rule for one tensor, with its names written out."""
    for rule in table:
        pattern = re.escape(rule.name).replace(r"\*\.", r"(\d+)\.").replace(r"\*", "(.+)")
        if match := re.fullmatch(pattern, name):
            megatron = rule.megatron.replace("*", "{}").format(*match.groups())
            return replace(rule, name=name, megatron=megatron)
    return None
