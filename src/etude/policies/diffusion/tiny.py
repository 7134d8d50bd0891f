"""An untrained SD3 of 8 × 8 pixels, which learns to draw on a CPU with nothing downloaded."""

from collections.abc import Sequence
from typing import Any

import diffusers
import tokenizers
import torch
import transformers

from etude.policies.diffusion.families import Family, Sd3

NAME = "tiny-sd3"
_SIDE, _WIDTH, _TEXT_WIDTH, _TOKENS = 8, 64, 32, 5


def word_tokenizer(words: Sequence[str]) -> Any:
    """Return a tokenizer with one token for each of `words`, and one for all others."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *words])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\W+"), "removed")
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", 1)]
    )
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_max_length=_TOKENS, **special
    )


@torch.no_grad()
def _transparent_vae() -> Any:
    """Return a VAE whose weights are set so that its latents are the pixels.

    Its channels are x, -x and a large constant of either sign. The constants fix what the last
    normalisation divides by, and silu(x) - silu(-x) is x.
    """
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8,),
        latent_channels=3,
        norm_num_groups=1,
        sample_size=_SIDE,
        scaling_factor=2.0,
        shift_factor=-1.0,  # black is 0
        use_quant_conv=False,
        use_post_quant_conv=False,
        mid_block_add_attention=False,
    )
    for parameter in vae.parameters():
        parameter.zero_()
    large, signed = 1024.0, torch.cat([torch.eye(3), -torch.eye(3)])
    for half in (vae.encoder, vae.decoder):
        half.conv_in.weight[:6, :, 1, 1] = signed
        half.conv_in.bias[6:] = torch.tensor([large, -large])
        half.conv_norm_out.weight[:6] = large / 2
        half.conv_out.weight[:3, :6, 1, 1] = signed.T
    return vae


def tiny_sd3(words: Sequence[str], *, weights: bool = True) -> Family:
    """Its text encoders are random and stay so. They tell only `words` apart."""
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=_SIDE,
        patch_size=4,
        in_channels=3,
        out_channels=3,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=_WIDTH // 2,
        caption_projection_dim=_WIDTH,
        joint_attention_dim=2 * _TEXT_WIDTH,
        pooled_projection_dim=2 * _TEXT_WIDTH,
        pos_embed_max_size=2,
    )
    text = {"vocab_size": len(words) + 3, "pad_token_id": 0, "eos_token_id": 1}
    clip = transformers.CLIPTextConfig(
        hidden_size=_TEXT_WIDTH,
        intermediate_size=_TEXT_WIDTH,
        projection_dim=_TEXT_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=_TOKENS,
        bos_token_id=None,
        **text,
    )
    t5 = transformers.T5Config(
        d_model=2 * _TEXT_WIDTH, d_kv=8, d_ff=_TEXT_WIDTH, num_layers=1, num_heads=2, **text
    )
    builders = {
        "vae": _transparent_vae,
        "text_encoder": lambda: transformers.CLIPTextModelWithProjection(clip),
        "text_encoder_2": lambda: transformers.CLIPTextModelWithProjection(clip),
        "text_encoder_3": lambda: transformers.T5EncoderModel(t5),
    }
    parts = {name: build() if weights else None for name, build in builders.items()}
    parts |= {f"tokenizer{suffix}": word_tokenizer(words) for suffix in ("", "_2", "_3")}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return Sd3(transformer=transformer, scheduler=scheduler, **parts)
