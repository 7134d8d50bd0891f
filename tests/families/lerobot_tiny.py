"""Tiny checkpoints of lerobot's real architectures, written by lerobot, with random weights.

The robot is `support.embodied.Point`, or that with a second camera.
"""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import torch

HORIZON, CHUNK, STEPS, STATE_SIZE = 4, 3, 3, 1
TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 600}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
QWEN_VISION |= {
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
}
VAE = {"base_dim": 4, "decoder_base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
CHAT = (
    "{% for m in messages %}{% for c in m.content %}{% if c.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ c.text }}{% endif %}"
    "{% endfor %}{% endfor %}"
)
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def statistics():
    """Each of lerobot's modes gives another shift and scale."""

    def of(middle, half):
        middle, half = torch.tensor(middle), torch.tensor(half)
        found = {"mean": middle + 0.05, "std": half / 2, "min": middle - half, "max": middle + half}
        return found | {"q01": middle - 0.8 * half, "q99": middle + 0.9 * half}

    return {
        "observation.state": of([0.1] * STATE_SIZE, [0.7] * STATE_SIZE),
        "action": of([-0.1, 0.45], [0.8, 0.5]),
    }


def _features(cameras, size=(8, 8)):
    from lerobot.configs import FeatureType, PolicyFeature

    inputs = {
        f"observation.images.{k}": PolicyFeature(FeatureType.VISUAL, (3, *size)) for k in cameras
    }
    return {
        "input_features": inputs
        | {"observation.state": PolicyFeature(FeatureType.STATE, (STATE_SIZE,))},
        "output_features": {"action": PolicyFeature(FeatureType.ACTION, (2,))},
        "n_action_steps": CHUNK,
        "device": "cpu",
        "dtype": torch.float32,
    }


def _tokenizer(special=(), **named):
    """A token for each byte."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    vocab = {token: i for i, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=[], extra_special_tokens=named or None)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = CHAT
    return tokenizer


def _qwen_ids(tokenizer):
    names = "vision_start", "vision_end", "image", "video"
    ids = tokenizer.convert_tokens_to_ids(QWEN_TOKENS)
    return {f"{name}_token_id": i for name, i in zip(names, ids, strict=True)}


def smolvla(base, cameras):
    import transformers as t
    from lerobot.policies import SmolVLAConfig

    named = {
        "fake_image_token": "<fake>",
        "global_image_token": "<global>",
        "image_token": "<image>",
    }
    tokenizer = _tokenizer(end_of_utterance_token="<end>", **named)
    t.SmolVLMProcessor(
        t.SmolVLMImageProcessor(), tokenizer, t.SmolVLMVideoProcessor()
    ).save_pretrained(base)
    vision = VISION | {"image_size": 16, "patch_size": 4}
    text = TEXT | {"model_type": "llama", "pad_token_id": 256}
    t.SmolVLMConfig(vision_config=vision, text_config=text, pad_token_id=256).save_pretrained(base)
    return SmolVLAConfig(
        **_features(cameras),
        vlm_model_name=str(base),
        chunk_size=HORIZON,
        num_steps=STEPS,
        max_state_dim=4,
        max_action_dim=4,
        resize_imgs_with_padding=(16, 16),
        num_vlm_layers=2,
    )


def evo1(base, cameras):
    import transformers as t
    from lerobot.policies import Evo1Config

    tokenizer = _tokenizer(["<IMG_CONTEXT>", "<img>", "</img>"])
    tokenizer.save_pretrained(base)
    config = t.InternVLConfig(
        vision_config=VISION | {"image_size": [16, 16], "patch_size": [4, 4]},
        text_config=TEXT | {"model_type": "qwen2"},
        image_seq_length=4,
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
    )
    t.InternVLModel(config).save_pretrained(base)
    sizes = {"embed_dim": 32, "hidden_dim": 32, "state_hidden_dim": 16, "num_heads": 2}
    return Evo1Config(
        **_features(cameras) | sizes,
        vlm_model_name=str(base),
        chunk_size=HORIZON,
        num_inference_timesteps=STEPS,
        num_layers=2,
        max_state_dim=4,
        max_action_dim=4,
        max_text_length=96,
        image_resolution=(16, 16),
        use_flash_attn=False,
    )


def groot(base, cameras):
    """`base` is a checkpoint in NVIDIA's layout, which knows the robot as libero_sim."""
    import transformers as t
    from lerobot.policies import GrootConfig
    from lerobot.policies.groot.groot_n1_7 import GR00TN17, GR00TN17Config

    qwen = base.parent / "qwen"
    tokenizer = _tokenizer(QWEN_TOKENS)
    images = t.Qwen2VLImageProcessor(patch_size=16, min_pixels=32**2, max_pixels=64**2)
    text = TEXT | {"rope_parameters": ROPE | {"mrope_interleaved": True}}
    vlm = t.Qwen3VLConfig(text_config=text, vision_config=QWEN_VISION, **_qwen_ids(tokenizer))
    for part in (tokenizer, images, t.Qwen3VLVideoProcessor(), vlm):
        part.save_pretrained(qwen)
    blocks = {"positional_embeddings": None, "num_attention_heads": 2, "attention_head_dim": 16}
    blocks |= {"dropout": 0.2, "final_dropout": True}
    dit = {"num_layers": 4, "norm_type": "ada_norm", "output_dim": 32}
    config = GR00TN17Config(
        model_name=str(qwen),
        dtype="float32",
        select_layer=2,
        backbone_embedding_dim=32,
        hidden_size=32,
        input_embedding_dim=32,
        max_state_dim=4,
        max_action_dim=4,
        action_horizon=HORIZON + 2,
        max_seq_len=16,
        num_inference_timesteps=STEPS,
        diffusion_model_cfg=blocks | dit | {"interleave_self_attention": True},
        vl_self_attention_cfg=blocks | {"num_layers": 1},
    )
    _save_plainly(GR00TN17(config, load_backbone_weights=False), base)
    groups = {"state": {"x": ("observation.state", 0)}}
    groups["action"] = {"x": ("action", 0), "gripper": ("action", 1)}
    known = {
        part: {
            name: {key: [x[i].item()] for key, x in statistics()[feature].items()}
            for name, (feature, i) in each.items()
        }
        for part, each in groups.items()
    }
    modalities = {part: {"modality_keys": list(each)} for part, each in groups.items()}
    modalities["action"]["delta_indices"] = list(range(HORIZON))
    modalities["video"] = {"modality_keys": list(cameras), "delta_indices": [0]}
    processing = {
        "image_target_size": [32, 32],
        "image_crop_size": [28, 28],
        "use_percentiles": True,
    }
    processing |= {"modality_configs": {"libero_sim": modalities}}
    (base / "statistics.json").write_text(json.dumps({"libero_sim": known}))
    (base / "processor_config.json").write_text(json.dumps({"processor_kwargs": processing}))
    return GrootConfig(
        **_features(cameras),
        base_model_path=str(base),
        embodiment_tag="libero_sim",
        action_decode_transform=None,
        chunk_size=HORIZON,
        max_state_dim=4,
        max_action_dim=4,
        use_bf16=False,
    )


def molmoact2(base, cameras):
    """`base` is a checkpoint in Ai2's layout, which knows the robot as point."""
    from lerobot.policies import MolmoAct2Config
    from lerobot.policies.molmoact2 import modeling_molmoact2 as molmo

    named = {"image_start_token_id": "<im_start>", "image_end_token_id": "<im_end>"}
    named |= {"image_patch_id": "<im_patch>", "image_col_id": "<im_col>"}
    named |= {"low_res_image_start_token_id": "<low_res_im_start>", "image_low_res_id": "<im_low>"}
    named |= {"frame_start_token_id": "<frame_start>", "frame_end_token_id": "<frame_end>"}
    named |= {"action_start_token_id": "<action_start>", "action_end_token_id": "<action_end>"}
    states = [f"<state_{x}>" for x in ("start", "end", *range(256))]
    tokenizer = _tokenizer(
        [*named.values(), *states, "<|im_start|>", "<|im_end|>", "<action_output>"]
    )
    tokenizer.save_pretrained(base)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    config = molmo.HFMolmoAct2Config(
        vit_config=VISION | heads | {"image_default_input_size": [28, 28], "image_num_pos": 4},
        adapter_config=heads
        | {"vit_layers": [-1], "hidden_size": 16, "intermediate_size": 24, "text_hidden_size": 32},
        text_config=TEXT | {"max_position_embeddings": 512},
        action_expert_config={"hidden_size": 32, "num_layers": 2, "num_heads": 2}
        | {"ffn_multiple_of": 16, "timestep_embed_dim": 16},
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in named.items()},
    )
    _save_plainly(molmo.MolmoAct2ForConditionalGeneration(config), base)
    images = {"size": {"height": 28, "width": 28}, "crop_mode": "resize"}
    (base / "processor_config.json").write_text(json.dumps({"image_processor": images}))
    state, action = ({k: x.tolist() for k, x in each.items()} for each in statistics().values())
    known = {
        "state_stats": state | {"mask": [True]},
        "action_stats": action | {"mask": [True, False]},
    }
    known |= {"action_horizon": HORIZON, "n_action_steps": CHUNK, "setup_type": "a point"}
    known |= {"camera_keys": [f"observation.images.{name}" for name in cameras]}
    (base / "norm_stats.json").write_text(json.dumps({"metadata_by_tag": {"point": known}}))
    return MolmoAct2Config(
        **_features(cameras),
        checkpoint_path=str(base),
        norm_tag="point",
        num_inference_steps=STEPS,
        lora_rank=2,
    )


def fastwam(base, cameras):
    import transformers as t
    from diffusers import AutoencoderKLWan
    from lerobot.policies import FastWAMConfig
    from lerobot.policies.cosmos3.configuration_cosmos3 import Wan2pt2VAEConfig
    from lerobot.policies.fastwam import configuration_fastwam as defaults

    _tokenizer().save_pretrained(base)
    AutoencoderKLWan.from_config(vars(Wan2pt2VAEConfig(**VAE))).save_pretrained(base / "vae")
    text = t.UMT5Config(vocab_size=300, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    t.UMT5EncoderModel(text).save_pretrained(base / "text_encoder")
    sizes = {"ffn_dim": 32, "freq_dim": 16, "text_dim": 16, "num_layers": 2}
    sizes |= {"num_heads": 2, "attn_head_dim": 12}
    return FastWAMConfig(
        **_features(cameras, (32, 64 // len(cameras))),
        action_dim=2,
        proprio_dim=1,
        action_horizon=HORIZON,
        num_video_frames=5,
        action_video_freq_ratio=1,
        image_size=(32, 64),
        num_inference_steps=STEPS,
        tokenizer_model_id=str(base),
        text_encoder_model_id=str(base),
        tokenizer_max_len=20,
        prompt_template="do: {task}",
        video_dit_config=defaults.default_video_dit_config(2) | sizes | {"hidden_dim": 24},
        action_dit_config=defaults.default_action_dit_config(2) | sizes | {"hidden_dim": 32},
    )


def cosmos3(base, cameras, edge=False):
    from lerobot.policies.cosmos3 import configuration_cosmos3 as c

    tokenizer = _tokenizer(QWEN_TOKENS)
    tokenizer.save_pretrained(base)
    text = TEXT | {"rope_parameters": dict(ROPE)}
    if edge:
        joining = {"input_hidden_size": 16, "merger_intermediate_size": 16, "out_hidden_size": 32}
        mot = c.Nemotron3DenseVLMoTConfig(
            text_config=text, vision_config=VISION, projector_config=joining
        )
    else:
        mot = c.Qwen3VLMoTConfig(
            text_config=text, vision_config=QWEN_VISION, **_qwen_ids(tokenizer)
        )
    return (c.Cosmos3EdgeConfig if edge else c.Cosmos3NanoConfig)(
        **_features(cameras),
        mot_backbone=mot,
        tokenizer_name=str(base),
        vae=c.Wan2pt2VAEConfig(**VAE, z_dim=3, latents_mean=[0.1] * 3, latents_std=[0.1] * 3),
        chunk_size=HORIZON,
        max_action_dim=5,
        num_inference_steps=STEPS,
        timestep_embedding_dim=16,
        fps=10,
        view_size=(32, 32),
        view_description="",
    )


def pi0_fast(base, cameras):
    """The FAST tokenizer comes as code, which here is the copy of it that lerobot ships."""
    import transformers as t
    from lerobot.policies import PI0FastConfig
    from lerobot.policies.molmoact2.molmoact2_hf_model.action_tokenizer import (
        UniversalActionProcessor,
    )
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<eos>", "<bos>", "<unk>", "Action", ":", "|", "go", "left", "right"]
    words += [*"0123456789", *(f"<{i}>" for i in range(FAST_VOCAB - len(words) - 10))]
    text = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    text.pre_tokenizer = pre_tokenizers.Split(Regex(r"[A-Za-z]+|\S"), "removed", invert=True)
    named = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    t.PreTrainedTokenizerFast(tokenizer_object=text, **named).save_pretrained(base / "text")
    chunks = list(np.random.default_rng(0).uniform(-1, 1, (20, HORIZON, 2)))
    UniversalActionProcessor.fit(chunks, scale=5, vocab_size=60).save_pretrained(base / "fast")
    source = f"from {UniversalActionProcessor.__module__} import UniversalActionProcessor\n"
    (base / "fast" / "fast.py").write_text(f"{source}class Fast(UniversalActionProcessor): ...\n")
    path = base / "fast" / "processor_config.json"
    own = {"processor_class": "Fast", "auto_map": {"AutoProcessor": "fast.Fast"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    return PI0FastConfig(
        **_features(cameras) | {"n_action_steps": HORIZON},
        chunk_size=HORIZON,
        text_tokenizer_name=str(base / "text"),
        action_tokenizer_name=str(base / "fast"),
        image_resolution=(16, 16),
        tokenizer_max_length=20,
        max_action_tokens=16,
        max_decoding_steps=12,
        fast_skip_tokens=0,
        validate_action_token_prefix=False,
        trust_remote_code=True,
    )


FAST_VOCAB = 80
CONFIGS = {"smolvla": smolvla, "evo1": evo1, "groot-n1.7": groot, "molmoact2": molmoact2}
CONFIGS |= {"fastwam": fastwam, "cosmos3": cosmos3, "pi0-fast": pi0_fast}


def shrink(patch, root):
    """Replace the sizes and the hub names that lerobot has as constants."""
    from lerobot.policies.cosmos3 import processor_cosmos3
    from lerobot.policies.fastwam.wan import components
    from lerobot.policies.groot import processor_groot
    from lerobot.policies.pi0_fast import modeling_pi0_fast as fast

    whole = fast.PaliGemmaForConditionalGenerationWithPiGemma

    def paligemma(config):
        vision = VISION | {"image_size": 16, "patch_size": 8, "projection_dim": 32}
        for part, sizes in ((config.text_config, TEXT), (config.vision_config, vision)):
            part.update(sizes | {"vocab_size": FAST_VOCAB})
        return whole(config)

    patch.setattr(fast, "PaliGemmaForConditionalGenerationWithPiGemma", paligemma)
    patch.setattr(components, "WAN22_DIFFUSERS_MODEL_ID", str(root / "fastwam"))
    patch.setattr(processor_groot, "GROOT_N1_7_BACKBONE_MODEL", str(root / "qwen"))
    patch.setitem(processor_cosmos3.VIDEO_CANVAS_SIZES, "256", {"1,1": (32, 32), "2,1": (64, 32)})


def _stir(model):
    """Layers that start at 0, or nearly, would hide a mistake before them."""
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)


def _save_plainly(model, folder):
    from safetensors.torch import save_file

    _stir(model)
    model.config.save_pretrained(folder)
    tensors = {name: x.clone() for name, x in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save(kind, root, folder, cameras=("front",), options=None, **changes):
    """Write a checkpoint to `folder`, and the base models that it names to `root`."""
    from lerobot.policies import get_policy_class, make_pre_post_processors

    torch.manual_seed(0)
    base = root / kind.replace(".", "-")
    shutil.rmtree(base, ignore_errors=True)
    config = CONFIGS[kind](base, cameras, **options or {})
    vars(config).update(changes)
    if hasattr(config, "action_dit_config"):
        config.__post_init__()
    policy = get_policy_class(config.type)(config)
    _stir(policy)
    for part in (policy, *make_pre_post_processors(config, dataset_stats=statistics())):
        part.save_pretrained(folder)
    return folder


def opened(folder):
    """Return lerobot's own policy and processors, loaded strictly, in float32."""
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies import get_policy_class, make_pre_post_processors

    config = PreTrainedConfig.from_pretrained(folder, trust_remote_code=True)
    vars(config).update(dtype=torch.float32, use_bf16=False)
    policy = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
    pre, post = make_pre_post_processors(config, str(folder))
    return SimpleNamespace(policy=policy.eval(), pre=pre, post=post)
