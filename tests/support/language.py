import json
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from etude.policies.language import LanguagePolicy

END = 0
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
USUAL = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "llama": USUAL,
    "qwen3": USUAL,
    "gpt2": SIZES,
    "gpt_neox": SIZES | {"intermediate_size": 48},
    "mixtral": USUAL | {"num_local_experts": 3},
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
