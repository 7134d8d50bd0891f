"""Real architectures with a few thousand random weights, saved as `transformers` saves them."""

import json
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

ENCODERS = ("resnet", "convnext", "dinov2", "vit", "siglip", "clip")
VLMS = ("llava", "paligemma", "idefics3", "qwen2_5_vl")
WORDS = (
    "put the red green blue yellow purple orange white block ball cube plate bowl on in Task State "
    "Action user assistant"
)
PIECES = ["<pad>", "<eos>", "<bos>", "<unk>", *WORDS.split(), *string.printable[:97]]
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
VISION = LAYERS | {"hidden_size": 16, "image_size": 32, "patch_size": 16}
SIGLIP = VISION | {"model_type": "siglip_vision_model", "vision_use_head": False}
TEXT = LAYERS | {"hidden_size": 32, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
TEXT |= {"vocab_size": len(PIECES) + 8, "eos_token_id": 1, "bos_token_id": 2}
IMAGE = len(PIECES)  # the first token that is added
COLOURS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4], "resample": 3}
SQUARE = {"size": {"height": 32, "width": 32}}


def tiny_tokenizer(*added):
    """Knows a few words, and spells the others."""
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    core = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>", continuing_subword_prefix=""))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?[A-Za-z]+|[\s\S]"), "isolated")
    core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    names = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, padding_side="left", **names
    )
    tokenizer.add_tokens(list(added), special_tokens=True)
    return tokenizer


def _save(folder, auto, kind, **settings):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings))
        # Fresh gates are 0 and fresh norms do nothing, which would hide mistakes.
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                noise = torch.rand_like if name.endswith("running_var") else torch.randn_like
                tensor += 0.1 * noise(tensor)
    model.save_pretrained(folder)
    return Path(folder)


def _write(folder, name, settings):
    (folder / f"{name}_config.json").write_text(json.dumps(settings))


def save_tiny_encoder(folder, family="resnet"):
    auto, settings = transformers.AutoModelForImageClassification, VISION
    if family in ("resnet", "convnext"):
        settings = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}
    elif family in ("siglip", "clip"):
        auto, settings = transformers.AutoModel, {"vision_config": VISION, "text_config": TEXT}
    folder = _save(folder, auto, family, **settings)
    _write(folder, "preprocessor", {"image_processor_type": "ViTImageProcessor"} | SQUARE | COLOURS)
    return folder


def _template(image):
    return (
        "{% for m in messages %}{{ m.role }}:{% for c in m.content %}"
        "{% if c.type == 'image' %}" + image + "{% else %}{{ c.text }}{% endif %}"
        "{% endfor %};{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def _paligemma():
    text = TEXT | {"model_type": "gemma"}
    sizes = {"text_config": text, "vision_config": dict(SIGLIP), "projection_dim": 32}
    return sizes | {"hidden_size": 32, "image_token_index": IMAGE}


def save_tiny_vlm(folder, family="llava"):
    added, template, processor = ["<image>"], _template("<image>"), {}
    text = TEXT | {"model_type": "llama"}
    if family == "llava":
        vision = VISION | {"model_type": "clip_vision_model"}
        sizes = {"text_config": text, "vision_config": vision, "image_token_index": IMAGE}
        images = {"image_processor_type": "CLIPImageProcessor", "do_center_crop": False} | SQUARE
        processor = {"patch_size": 16, "num_additional_image_tokens": 1}
        processor["vision_feature_select_strategy"] = "default"
    elif family == "paligemma":
        sizes, template = _paligemma(), None
        images = {"image_processor_type": "SiglipImageProcessor", "image_seq_length": 4} | SQUARE
    elif family == "idefics3":
        added += ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
        sizes = {"text_config": text, "vision_config": dict(VISION), "image_token_id": IMAGE}
        sizes |= {"scale_factor": 2, "pad_token_id": 0}
        images = {"image_processor_type": "Idefics3ImageProcessor", "do_image_splitting": False}
        images |= {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
        processor, template = {"image_seq_len": 1}, "<bos>" + template
    else:
        added = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
        template = _template("<|vision_start|><|image_pad|><|vision_end|>")
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2}
        vision |= {"out_hidden_size": 32, "patch_size": 8, "fullatt_block_indexes": [1]}
        sizes = {"text_config": TEXT | {"rope_parameters": rope}, "vision_config": vision}
        for index, name in enumerate(("image", "video", "vision_start", "vision_end")):
            sizes[f"{name}_token_id"] = IMAGE + index
        images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 8}
        images["size"] = {"shortest_edge": 256, "longest_edge": 1024}
    folder = _save(folder, transformers.AutoModelForImageTextToText, family, **sizes)
    tiny_tokenizer(*added).save_pretrained(folder)
    _write(folder, "processor", processor | {"image_processor": images | COLOURS})
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def save_tiny_pi0(folder, kind="pi0", dimensions=4, **statistics):
    """It predicts 10 actions of up to so many dimensions. `statistics` go to its processor."""
    sizes = {"chunk_size": 10, "max_action_dim": dimensions} | (
        {"max_state_dim": dimensions} if kind == "pi0" else {}
    )
    vlm = _paligemma() | {"model_type": "paligemma"}
    expert = TEXT | {"model_type": "gemma", "hidden_size": 16}
    auto = transformers.AutoModelForImageTextToText
    folder = _save(folder, auto, kind, vlm_config=vlm, dit_config=expert, **sizes)
    tiny_tokenizer("<image>").save_pretrained(folder)
    images = {"image_processor_type": "PI0ImageProcessor", "image_seq_length": 4}
    images |= {"size": {"max_height": 32, "max_width": 32}, "pad_size": SQUARE["size"]}
    processor = {"processor_class": f"{kind.upper()}Processor", "image_processor": images}
    _write(
        folder,
        "processor",
        processor | {"chunk_size": 10, "max_state_dim": dimensions} | statistics,
    )
    return folder
