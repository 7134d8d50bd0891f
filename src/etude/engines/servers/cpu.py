"""What a server needs on a CPU, where it would otherwise fill the memory with its cache."""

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
