"""Upstream's OpenVLA at a tiny size, and upstream's own evaluation code."""

import functools
import importlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from families.openvla_cases import SIDE, WORDS, statistics

from etude.policies.embodied.families.openvla.prismatic import upstream

WIDTH, END, BINS = 32, 32000, 256
TRAP = "raise SystemExit('the code of a checkpoint ran')\n"


@functools.cache
def _register_towers():
    """With DINOv2's registers and layer scale, and SigLIP's pooling."""
    from timm.models import VisionTransformer, register_model

    def tower(options, img_size, act_layer=None, **_):
        sizes = {"patch_size": 56, "embed_dim": 16, "depth": 3, "num_heads": 2, "num_classes": 0}
        return VisionTransformer(img_size, act_layer=act_layer, **sizes, **options)

    @register_model
    def tiny_dino(**settings):
        return tower({"init_values": 0.5, "reg_tokens": 4, "no_embed_class": True}, **settings)

    @register_model
    def tiny_siglip(**settings):
        return tower({"class_token": False, "global_pool": "map"}, **settings)


def _tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["<unk>", "<s>", "</s>", "In", "What", "Out", "RED", *WORDS.split()]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=names)


def save_tiny(folder):
    """Write what upstream's fine-tuning does, in shards. Its config has other statistics."""
    _register_towers()
    torch.manual_seed(0)
    code, processing = (upstream(f"extern.hf.{n}_prismatic") for n in ("modeling", "processing"))
    text = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "vocab_size": END + 64, "initializer_range": 0.2}
    config = code.OpenVLAConfig(
        vision_backbone_id="dinosiglip-vit-so-224px",
        llm_backbone_id="llama2-7b-pure",
        text_config=text,
        timm_model_ids=["tiny_dino", "tiny_siglip"],
        norm_stats={"bridge_orig": statistics(seed=1), "taco_play": statistics(seed=2)},
    )
    model = code.OpenVLAForActionPrediction(config)
    with torch.no_grad():  # like a trained model, it answers with actions
        model.language_model.lm_head.weight[: END - BINS] *= 0.01
        model.language_model.lm_head.weight[END:] *= 0.01
    model.save_pretrained(folder, max_shard_size="5MB")
    images = processing.PrismaticImageProcessor(
        use_fused_vision_backbone=True,
        image_resize_strategy="resize-naive",
        input_sizes=[(3, SIDE, SIDE)] * 2,
        interpolations=["bicubic"] * 2,
        means=[(0.485, 0.456, 0.406), (0.5, 0.5, 0.5)],
        stds=[(0.229, 0.224, 0.225), (0.5, 0.5, 0.5)],
    )
    processing.PrismaticProcessor(images, _tokenizer()).save_pretrained(folder)
    (folder / "dataset_statistics.json").write_text(json.dumps({"suite_no_noops": statistics()}))
    return folder


def add_code(folder):
    """Name code as published checkpoints do. This ends the tests if it runs."""
    classes = {"AutoConfig": "own.Config", "AutoModelForVision2Seq": "own.Model"}
    classes |= {"AutoProcessor": "own.Processor", "AutoImageProcessor": "own.Images"}
    (folder / "own.py").write_text(TRAP)
    for name in ("config.json", "preprocessor_config.json", "tokenizer_config.json"):
        settings = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(settings | {"auto_map": classes}))


class _InFloat32:
    """Stands for torch in upstream's evaluation, whose bfloat16 would hide small differences."""

    bfloat16 = torch.float32

    def __getattr__(self, name):
        return getattr(torch, name)


@functools.cache
def evaluation():
    """Return upstream's `openvla_utils` and `robot_utils`, without its data loader or the hub."""
    upstream("extern.hf.modeling_prismatic")
    sys.modules["json_numpy"] = mock.Mock()  # it would patch json for all
    if constants := sys.modules.get("prismatic.vla.constants"):
        sys.modules["prismatic.vla.datasets.rlds.utils.data_utils"] = constants
    models, robots = (
        importlib.import_module(f"experiments.robot.{name}_utils") for name in ("openvla", "robot")
    )
    models.torch, models.DEVICE, models.model_is_on_hf_hub = _InFloat32(), "cpu", lambda _: False
    return SimpleNamespace(**vars(robots) | vars(models))


def for_libero(action):
    code = evaluation()
    return code.invert_gripper_action(code.normalize_gripper_action(action, binarize=True))
