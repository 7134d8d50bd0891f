"""What a server needs on a CPU."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

# Without a limit, its cache would fill the memory.
ARGUMENTS = {
    "vllm": ["--kv-cache-memory-bytes", str(2**30), "--enforce-eager"],
    "sglang": [
        *("--device", "cpu", "--max-total-tokens", "16384"),
        *("--attention-backend", "torch_native", "--lora-backend", "torch_native"),
    ],
}
VARIABLES = {
    "vllm": {"VLLM_CPU_OMP_THREADS_BIND": "nobind"},  # the cores are shared with the trainer
    "sglang": {"SGLANG_USE_CPU_ENGINE": "1"},
}


def is_tied(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def untie(model: Any, folder: Path) -> None:
    """Give a saved model an output layer of its own.

    vLLM keeps a packed copy of a tied one, which it does not renew when it loads new weights.
    """
    head = model.get_output_embeddings()
    name = next(name for name, layer in model.named_modules() if layer is head)
    save_file({f"{name}.weight": head.weight.detach()}, folder / "head.safetensors")
    config = json.loads((folder / "config.json").read_text())
    for part in (config, config.get("text_config", {})):
        part["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config))
