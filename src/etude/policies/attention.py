"""Plugs a `Layout` into a `transformers` model, and finds out whether the model allows it."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from etude.policies.packing import Layout, Tree

_NAME = "etude"
_NOT_PLAIN_ATTENTION = ("softcap", "s_aux", "position_bias")


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> Any:
    layout = options.pop("etude_layout", None)
    if layout is None:
        return AttentionInterface()["sdpa"](module, q, k, v, attention_mask, **options)
    if any(options.get(name) is not None for name in _NOT_PLAIN_ATTENTION):
        raise NotImplementedError
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return layout.attend(id(module), q, k, v, options.get("scaling"))[None], None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])


def hidden_states(model: Any, layout: Layout, seen: dict[str, Any] | None = None) -> Tensor:
    """Return [tokens, width]: what the output layer reads at each of the layout's tokens.

    Args:
        seen: What a vision-language model's language part takes in place of the tokens.
    """
    # A four-dimensional mask is passed on untouched, which saves building one that nobody reads.
    unread = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=layout.tokens.device)
    body = model.base_model.language_model if seen else model.base_model
    inputs = seen or {"input_ids": layout.tokens[None], "position_ids": layout.positions[None]}
    outputs = body(**inputs, attention_mask=unread, use_cache=False, etude_layout=layout)
    states: Tensor = outputs.last_hidden_state[0]
    return states


def enable_layouts(model: Any) -> float:
    """Return up to what sequence length layouts give this model's own logits; 0 if they don't.

    They fail where tokens mix outside attention (state-space and convolution layers), where the
    logits are capped or scaled, and beyond a sliding window.
    """
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if (
        model.config._attn_implementation not in ("sdpa", _NAME)
        or not model.is_backend_compatible()
    ):
        return 0
    if kinds - {"full_attention", "sliding_attention", "chunked_attention"}:
        return 0
    if getattr(config, "final_logit_softcapping", None):  # too gentle on small logits to be seen
        return 0
    model.set_attn_implementation(_NAME)
    if model.device.type != "meta" and not _agrees(model):  # a skeleton is told by its builder
        model.set_attn_implementation("sdpa")
        return 0
    limits = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):  # these rescale by the longest position
        limits.append(rope.get("original_max_position_embeddings", config.max_position_embeddings))
    return min((limit for limit in limits if limit), default=math.inf)


@torch.no_grad()
def _agrees(model: Any) -> bool:
    # Ordinary tokens, as a model may magnify rounding at special ones that it never learned.
    middle = model.get_input_embeddings().weight.shape[0] // 2
    a, b, c, d, e = range(middle - 2, middle + 3)
    prompts, continuations = [[a, b, c], [a, d], [a, d]], [[e], [c, b], [e, e]]
    tree = Tree(prompts, continuations, model.device)
    sequences = [start + rest for start, rest in zip(prompts, continuations, strict=True)]
    expected = model(input_ids=torch.tensor(sequences, device=model.device), use_cache=False).logits
    try:
        logits = model.get_output_embeddings()(hidden_states(model, tree))[torch.tensor(tree.paths)]
    except Exception:  # models refuse the layout in as many ways as there are models
        return False
    if logits.shape != expected.shape:
        return False
    return bool((logits - expected).abs().max() <= 1e-4 * expected.abs().max())
