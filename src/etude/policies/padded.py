"""The ordinary forward pass of a `transformers` model, for those that allow no layouts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from etude.policies.packing import Tokens


def padded(sequences: Sequence[Tokens], device: torch.device) -> dict[str, Any]:
    rows = [torch.tensor(sequence) for sequence in sequences]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
    lengths = tokens.new_tensor([len(row) for row in rows])
    present = torch.arange(tokens.shape[1], device=device) < lengths[:, None]
    return {"input_ids": tokens, "attention_mask": present.long(), "use_cache": False}


def logits_of(model: Any, states: Tensor) -> Tensor:
    """Apply the output layer, and whatever scale or cap the model's config puts after it."""
    config, logits = model.config.get_text_config(), model.get_output_embeddings()(states)
    scale = getattr(config, "logit_scale", None) or 1 / getattr(config, "logits_scaling", 1)
    logits = logits if scale == 1 else logits * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return (logits / cap).tanh() * cap if cap else logits


def final_states(model: Any, inputs: dict[str, Any]) -> tuple[Tensor, bool]:
    """Return the [B, L, width] that the output layer reads, without making all of its logits.

    Also return whether `logits_of` gave the model's own logits at the one token that was tried.
    """
    read: list[Tensor] = []

    def keep(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        read.append(arguments[0])
        return arguments[0][:1, :1]

    with model.get_output_embeddings().register_forward_pre_hook(keep):
        own = model(**inputs).logits
    with torch.no_grad():
        ours = logits_of(model, read[0][:1, :1])
    return read[0], ours.shape == own.shape and torch.allclose(ours.to(own), own, 1e-3, 1e-5)
