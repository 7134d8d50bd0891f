"""The HTTP interface of SGLang 1.0."""

import contextlib
import json
import uuid
from collections.abc import Callable
from pathlib import Path

from etude.engines.servers.client import Refused
from etude.engines.servers.dialect import ADAPTER, Answer, Dialect, Question
from etude.engines.servers.process import HOST


class SGLang(Dialect):
    name, package, module = "SGLang", "sglang", "sglang.launch_server"
    health, key_argument = "/ready", "--admin-api-key"
    variables = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "0"}  # noqa: RUF012

    def needs(self) -> list[str]:
        needed = []
        if rank := self.setup.lora_rank:
            needed += ["--enable-lora", "--max-lora-rank", str(rank)]
            needed += ["--lora-target-modules", "all"]
        if self.setup.config.server.sleep and not self.setup.on_cpu:
            needed += ["--enable-memory-saver", "--enable-weights-cpu-backup"]
        return needed

    def launch(self, model: Path) -> tuple[list[str], dict[str, str]]:
        config, keys = self.setup.config, model.with_name("keys.yaml")
        keys.write_text(json.dumps(dict.fromkeys(("api-key", "admin-api-key"), self.client.key)))
        arguments = ["--model-path", str(model), "--config", str(keys)]
        arguments += ["--sampling-defaults", "openai"]
        arguments += ["--max-running-requests", str(config.batch_size), "--log-level-http", "error"]
        if not self.setup.on_cpu:
            arguments += ["--mem-fraction-static", str(config.server.memory)]
        # Its ranks would meet at a port, which torch opens on every interface.
        meeting = f"file://{model.parent / uuid.uuid4().hex}"
        variables = {"SGLANG_HOST_IP": HOST, "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": meeting}
        return arguments, variables

    def require_suitable(self) -> None:
        self.stamp()

    def ask(self, question: Question, meanwhile: Callable[[], None]) -> Answer:
        config = question.config
        sampling = {
            "max_new_tokens": config.max_new_tokens,
            "temperature": config.temperature,
            "top_p": config.top_p,
            "sampling_seed": question.seed,
            "stop_token_ids": self.setup.stop_tokens,
            "stop": question.stop or None,
            "ignore_eos": False,
        }
        neutral = {"n": 1, "top_k": -1, "min_p": 0.0, "min_new_tokens": 0}
        neutral |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
        body = {
            "rid": question.name,
            "lora_path": ADAPTER if self.setup.lora_rank else None,
            "input_ids": question.tokens,
            "image_data": question.images or None,
            "sampling_params": sampling | neutral,
            "return_logprob": True,
        }
        facts = self.client.post("/generate", body, meanwhile)["meta_info"]
        sampled = facts.get("output_token_logprobs") or ()
        return Answer(
            [entry[1] for entry in sampled],
            [entry[0] for entry in sampled],
            facts["finish_reason"]["type"],
            facts.get("prompt_tokens", 0),
            {span["version"] for span in facts.get("weight_versions") or ()},
        )

    def abort(self, name: str) -> None:
        self.client.post("/abort_request", {"rid": name})

    def load_model(self, folder: Path) -> None:
        self.client.post("/update_weights_from_disk", {"model_path": str(folder)})

    def load_adapter(self, folder: Path) -> None:
        with contextlib.suppress(Refused):  # there is none yet
            self.client.post("/unload_lora_adapter", {"lora_name": ADAPTER})
        self.client.post("/load_lora_adapter", {"lora_name": ADAPTER, "lora_path": str(folder)})

    def flush(self) -> None:
        self.client.post("/flush_cache?timeout=60")

    def stamp(self) -> str:
        return str(self.client.get("/model_info")["weight_version"])

    def put_stamp(self, stamp: str) -> None:
        self.client.post("/update_weight_version", {"new_version": stamp})

    def sleep(self) -> None:
        self.flush()  # which waits until it is idle
        self.client.post("/release_memory_occupation")

    def wake(self) -> None:
        self.client.post("/resume_memory_occupation")
