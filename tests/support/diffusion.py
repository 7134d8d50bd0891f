"""Pipelines of the real architectures, tiny and random, and rewards for them."""

from pathlib import Path

import diffusers
import torch
import transformers
from safetensors.torch import load_file

from etude.data import shapes
from etude.policies.diffusion.tiny import tiny_sd3, word_tokenizer

SIZES = {
    "sd3": {"rollout.height": 8, "rollout.width": 16},
    "wan": {"rollout.height": 16, "rollout.width": 32, "rollout.frames": 5},
}


def sd3(**scheduler):
    """With a VAE that halves the sides and shifts its latents, and with SD3.5's attention."""
    torch.manual_seed(0)
    parts = tiny_sd3(shapes.WORDS).pipeline.components
    smaller = {"num_layers": 2, "attention_head_dim": 8, "caption_projection_dim": 16}
    latents = {"in_channels": 4, "out_channels": 4, "patch_size": 2, "pos_embed_max_size": 4}
    newer = {"qk_norm": "rms_norm", "dual_attention_layers": (0,)}
    config = {k: v for k, v in parts["transformer"].config.items() if k[0] != "_"}
    parts["transformer"] = diffusers.SD3Transformer2DModel(**config | smaller | latents | newer)
    parts["vae"] = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(4, 4),
        norm_num_groups=1,
        scaling_factor=1.5,
        shift_factor=0.06,
    )
    parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, **scheduler)
    return diffusers.StableDiffusion3Pipeline(**parts)


def wan(two=True, **options):
    """Wan2.2's A14B with `two` transformers, or with one, Wan2.1."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 16, "num_layers": 1}
    sizes |= {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16}
    text = transformers.UMT5Config(
        vocab_size=len(shapes.WORDS) + 3, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    statistics = {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [2.0, 1.5, 1.0, 0.5]}
    return diffusers.WanPipeline(
        tokenizer=word_tokenizer(shapes.WORDS),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=diffusers.AutoencoderKLWan(
            base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **statistics
        ),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        transformer=diffusers.WanTransformer3DModel(**sizes, rope_max_seq_len=16),
        transformer_2=diffusers.WanTransformer3DModel(**sizes, rope_max_seq_len=16)
        if two
        else None,
        boundary_ratio=0.875 if two else None,
        **options,
    )


def saved(pipeline, folder):
    pipeline.save_pretrained(folder)
    return str(Path(folder).resolve())


def settings(model, family):
    """Those of a run that takes a moment."""
    return SIZES[family] | {
        "policy.model": model,
        "policy.lora": 2,
        "policy.lora_alpha": 6,
        "data.task": "shapes",
        "data.held_out": 2,
        "reward.name": "support.diffusion:redness",
        "rollout.flow_steps": 4,
        "rollout.text_length": 6,
        "algorithm.prompts": 2,
        "algorithm.group_size": 3,
        "algorithm.minibatch_size": 3,
        "algorithm.lr": 3e-2,
        "backend.micro_batch_size": None,
        "eval.flow_steps": 3,
        "eval.samples": 1,
        "train.iterations": 2,
        "out": "run",
    }


def redness(pixels, row):
    assert pixels.dtype == "uint8" and row["colour"] in row["prompt"]
    return pixels[..., 0].mean() / 255


def trained_weights(run):
    files = sorted(Path(run, "model").glob("transformer*/*.safetensors"))
    assert files
    return {file.parent.name: load_file(file) for file in files}


def drawn_by_diffusers(pipeline, prompt, noise, keys):
    """Return what the pipeline itself makes of the noise, as values from 0 to 255."""
    named = {"rollout.frames": "num_frames", "rollout.guidance": "guidance_scale"}
    named |= {"rollout.height": "height", "rollout.width": "width"}
    named |= {
        "eval.flow_steps": "num_inference_steps",
        "rollout.text_length": "max_sequence_length",
    }
    named |= {
        "rollout.guidance_2": "guidance_scale_2",
        "rollout.negative_prompt": "negative_prompt",
    }
    options = {name: keys[key] for key, name in named.items() if key in keys}
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    return 255 * pipeline(prompt, latents=noise, output_type="np", **options)[0][0]
