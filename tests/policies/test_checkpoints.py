import json
import socket
from pathlib import Path

import huggingface_hub
import pytest
import transformers

from etude.policies import pretrained
from etude.policies.embodied.families.base import recognise
from etude.policies.embodied.families.starvla import network as starvla


def test_no_file_of_a_checkpoint_names_code_or_allows_it(monkeypatch):
    stated = {"name": "theirs:Code", "remote_code": True, "model": "other", "chunk": 3}
    monkeypatch.setattr(starvla.StarVla, "stated_keys", lambda folder: stated)
    assert recognise(Path()) == {"name": "starvla", "chunk": 3}


def test_no_family_is_asked_about_a_language_model(monkeypatch, tmp_path):
    monkeypatch.setattr(starvla.StarVla, "stated_keys", lambda folder: {})
    for kind, found in (("llama", {}), ("their_own", {"name": "starvla"})):
        config = {"model_type": kind, "architectures": ["SomeForCausalLM"]}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert recognise(tmp_path) == found


def test_a_cached_model_asks_the_hub_nothing(monkeypatch, tmp_path):
    cached, commit = tmp_path / "models--someone--tiny", "0" * 40
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"asked {host}"))

    def read(files):
        return files.model(transformers.AutoModelForCausalLM, files.config(), "", weights=True)

    assert pretrained.locate("someone/tiny", read).config.hidden_size == 8
