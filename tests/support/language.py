import io
import json
import string
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from etude.policies.language import LanguagePolicy

END = 0
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
USUAL = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
MOONLIGHT = SIZES | {"intermediate_size": 48, "num_key_value_heads": 4, "q_lora_rank": None}
MOONLIGHT |= {"kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
MOONLIGHT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MOONLIGHT |= {"n_shared_experts": 2, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
ARCHITECTURES = {
    "llama": USUAL,
    "qwen2": USUAL,
    "qwen3": USUAL,
    "gpt2": SIZES,
    "gpt_neox": SIZES | {"intermediate_size": 48},
    "mixtral": USUAL | {"num_local_experts": 3},
    "qwen3_moe": USUAL | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "deepseek_v3": MOONLIGHT,
    "mistral": USUAL | {"sliding_window": 6},
    "gemma2": USUAL,
    "granite": USUAL | {"logits_scaling": 4.0},
    "bloom": SIZES,
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2},
}


def tiny_tokenizer():
    """One token for each character. The pad token is the end token."""
    symbols = ["<end>", "<unk>", *string.digits, *string.ascii_lowercase, *" +?:\n"]
    core = Tokenizer(models.WordLevel({s: i for i, s in enumerate(symbols)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<end>",
        pad_token="<end>",
        unk_token="<unk>",
        chat_template="{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}a:",
    )


def tiny_model(architecture="llama", **changes):
    torch.manual_seed(0)
    ids = {"eos_token_id": END, "pad_token_id": END, "bos_token_id": None}
    settings = ARCHITECTURES[architecture] | ids | {"initializer_range": 0.1} | changes
    config = transformers.AutoConfig.for_model(architecture, vocab_size=43, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def tiny_policy(architecture="llama", temperature=1.0, **changes):
    return LanguagePolicy(tiny_model(architecture, **changes), tiny_tokenizer(), temperature)


def save_tiny_model(folder, architecture="llama", **changes):
    tiny_model(architecture, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


VLMS = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
_SEEING = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ '<end>' if m.role == 'assistant' else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def save_tiny_vlm(folder, family="qwen2_5_vl", text=None, vision=None):
    """An image of 32×32 pixels becomes 4 tokens. `text` and `vision` change the two configs."""
    torch.manual_seed(0)
    tokenizer = tiny_tokenizer()
    added = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer.add_tokens(added, special_tokens=True)
    tokenizer.chat_template = _SEEING
    names = ("image", "video", "vision_start", "vision_end")
    ids = {f"{name}_token_id": 43 + index for index, name in enumerate(names)}
    text = ARCHITECTURES["qwen3_moe" if "moe" in family else "qwen3"] | (text or {})
    quarter = text["head_dim"] // 8
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [2 * quarter, *[quarter] * 2],
    }
    text |= {"vocab_size": 47, "rope_parameters": rope, "initializer_range": 0.1}
    text |= {"eos_token_id": END, "pad_token_id": END, "bos_token_id": None}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2}
    tower |= {"out_hidden_size": text["hidden_size"], "patch_size": 8, "initializer_range": 0.1}
    if family == "qwen2_5_vl":
        tower |= {"fullatt_block_indexes": [1], "window_size": 32}
    else:
        tower |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=tower | (vision or {}), **ids
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    size = {"shortest_edge": 256, "longest_edge": 4096}
    transformers.Qwen2VLImageProcessorPil(patch_size=8, size=size).save_pretrained(folder)
    return folder


def picture(seed, height=32, width=32):
    file = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def write_sums(path):
    return write_rows(path, ({"prompt": f"{i}+{i % 7}?", "answer": i + i % 7} for i in range(40)))


def count_sevens(completion, row):
    return completion.count("7") + 0.01 * sum(map(str.isdigit, completion))


def naive_logprobs(model, prompt, completion, temperature=1.0):
    """The reference: one whole sequence through the plain model."""
    logits = model(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]
