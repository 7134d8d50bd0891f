"""The HTTP interface of vLLM 0.32 to 0.35."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from etude.core.errors import InputError
from etude.engines.servers.client import Lost, Refused
from etude.engines.servers.dialect import ADAPTER, Answer, Dialect, Question
from etude.engines.servers.process import HOST

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the limits that it accepts


class VLLM(Dialect):
    name, package, module = "vLLM", "vllm", "vllm.entrypoints.launchers.api_server.entry"
    health, key_argument = "/health", "--api-key"
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}  # noqa: RUF012

    def _mode(self) -> str:
        """Its log-probabilities come either before the temperature, or after top_p as well."""
        config = self.setup.config
        raw = config.temperature in (0, 1) and config.top_p < 1
        return "raw_logprobs" if raw else "processed_logprobs"

    def needs(self) -> list[str]:
        needed = ["--enable-scale-out", "--logprobs-mode", self._mode()]
        if rank := self.setup.lora_rank:
            limit = next((limit for limit in _RANKS if limit >= rank), rank)
            needed += ["--enable-lora", "--max-lora-rank", str(limit)]
        if self.setup.config.server.sleep and not self.setup.on_cpu:
            needed += ["--enable-sleep-mode"]
        return needed

    def unties(self) -> bool:
        return self.setup.tied and self.setup.on_cpu and not self.setup.config.url

    def launch(self, model: Path) -> tuple[list[str], dict[str, str]]:
        config = self.setup.config
        arguments = ["--model", str(model), "--generation-config", "vllm"]
        arguments += ["--max-num-seqs", str(config.batch_size), "--disable-uvicorn-access-log"]
        if not self.setup.on_cpu:
            arguments += ["--gpu-memory-utilization", str(config.server.memory)]
        private = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST}
        return arguments, private | {"VLLM_API_KEY": self.client.key}

    def require_suitable(self) -> None:
        self.client.get("/v1/models")  # the first route that asks for the key
        settings = self.client.get("/server_info?config_format=json")["vllm_config"]
        mode = settings["model_config"]["logprobs_mode"]
        plain = self.setup.config.temperature in (0, 1) and self.setup.config.top_p == 1
        if mode != self._mode() and not (plain and mode == "raw_logprobs"):
            raise Refused(f"it reports {mode}")
        if self.setup.lora_rank and not settings["lora_config"]:
            raise Refused("it takes no adapter")
        if self.setup.tied and settings["parallel_config"]["worker_cls"].endswith("CPUWorker"):
            raise InputError(
                "On a CPU, vLLM does not update an output layer that is tied to the embeddings, as "
                "this model's is. Unset rollout.url: a server that Etude starts gets it untied."
            )

    def ask(self, question: Question, meanwhile: Callable[[], None]) -> Answer:
        config = question.config
        sampling = {
            "max_tokens": config.max_new_tokens,
            "temperature": config.temperature,
            "top_p": config.top_p,
            "seed": question.seed,
            "stop_token_ids": self.setup.stop_tokens,
            "ignore_eos": True,  # so that only those stop it
            "logprobs": 0,
            "stop": question.stop,
            "skip_special_tokens": False,  # as a stop string may be one
            "detokenize": bool(question.stop),
        }
        neutral = {"n": 1, "top_k": 0, "min_p": 0.0, "min_tokens": 0, "repetition_penalty": 1.0}
        neutral |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
        body = {
            "request_id": question.name,
            "model": ADAPTER if self.setup.lora_rank else None,
            "token_ids": question.tokens,
            "content_parts": [{"type": "image_url", "url": url} for url in question.images],
            "sampling_params": sampling | neutral,
        }
        reply = self.client.post("/inference/v1/generate", body, meanwhile)
        choice = reply["choices"][0]
        return Answer(
            choice["token_ids"],
            [entry["logprob"] for entry in choice["logprobs"]["content"] or ()],
            choice["finish_reason"],
            reply["usage"]["prompt_tokens"],
            {span["version"] for span in choice["weight_versions"] or ()},
        )

    def abort(self, name: str) -> None:
        self.client.post("/abort_requests", {"request_ids": [f"generate-tokens-{name}"]})

    def load_model(self, folder: Path) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self.client.post("/collective_rpc", call)

    def load_adapter(self, folder: Path) -> None:
        # Replacing it in place would have it read the folder again at every step.
        with contextlib.suppress(Refused):  # there is none yet
            self.client.post("/v1/unload_lora_adapter", {"lora_name": ADAPTER})
        self.client.post("/v1/load_lora_adapter", {"lora_name": ADAPTER, "lora_path": str(folder)})

    def flush(self) -> None:
        if not self.client.post("/reset_prefix_cache?reset_running_requests=true")["success"]:
            raise Lost("it would not drop its cache")
        self.client.post("/reset_encoder_cache")

    def stamp(self) -> str:
        return str(self.client.get("/weight_info")["weight_version"])

    def put_stamp(self, stamp: str) -> None:
        self.client.post("/update_weight_version", {"new_version": stamp})

    def sleep(self) -> None:
        self.client.post("/sleep?level=1")

    def wake(self) -> None:
        if self.client.get("/is_sleeping")["is_sleeping"]:
            self.client.post("/wake_up")
