"""Scores every passage for a query, by its words or by embeddings."""

import re
import threading
from typing import Any

import numpy as np

from etude.agents.tools.config import SearchConfig
from etude.core.errors import InputError, require

# Chinese and Japanese have no spaces, so each of their characters is a term.
_TERM = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")
_BATCH = 32


class Bm25:
    def __init__(self, passages: list[str]) -> None:
        terms = [_TERM.findall(passage.casefold()) for passage in passages]
        if not any(terms):
            raise InputError("The documents hold no words to search. Check agent.search.path.")
        self._index, self._size = require("bm25s", "agents").BM25(), len(passages)
        self._index.index(terms, show_progress=False)

    def scores(self, query: str) -> np.ndarray:
        """A passage that shares no word with the query gets minus infinity."""
        terms = [term for term in _TERM.findall(query.casefold()) if term in self._index.vocab_dict]
        scores = self._index.get_scores(terms) if terms else np.zeros(self._size)
        return np.where(scores > 0, scores, -np.inf)


class Dense:
    """The cosine between means of an encoder's last hidden states, as in Search-R1."""

    def __init__(self, passages: list[str], name: str, config: SearchConfig) -> None:
        transformers = require("transformers", "agents")
        import torch

        from etude.core import devices
        from etude.policies import pretrained

        def read(files: pretrained.Files) -> tuple[Any, Any]:
            settings, auto = files.config(), transformers.AutoModel
            pooled = settings.model_type in ("bert", "roberta", "xlm-roberta", "mpnet")
            unused = {"add_pooling_layer": False} if pooled else {}
            return files.model(auto, settings, "encoder", weights=True, **unused), files.tokenizer()

        with torch.random.fork_rng(devices=[]):
            model, self._tokenizer = pretrained.locate(name, read)
        self._model = model.to(devices.choose_device(config.device)).eval().requires_grad_(False)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        positions = getattr(model.config, "max_position_embeddings", 512)
        self._room = min(positions, self._tokenizer.model_max_length, 512)
        self._prefix, self._lock = config.query_prefix, threading.Lock()
        texts = [config.passage_prefix + passage for passage in passages]
        batches = (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
        self._vectors = np.concatenate([self._embed(batch) for batch in batches])

    def _embed(self, texts: list[str]) -> np.ndarray:
        texts = [text.encode(errors="replace").decode() for text in texts]
        with self._lock:
            inputs = self._tokenizer(
                texts, padding=True, truncation=True, max_length=self._room, return_tensors="pt"
            ).to(self._model.device)
            hidden = self._model(**inputs).last_hidden_state
        total = (hidden * inputs["attention_mask"][..., None]).sum(1)
        return (total / total.norm(dim=-1, keepdim=True).clamp(min=1e-12)).cpu().numpy()

    def scores(self, query: str) -> np.ndarray:
        return self._vectors @ self._embed([self._prefix + query])[0]


def best(scores: np.ndarray, count: int) -> list[int]:
    """Return the places of the highest finite scores. Of equal ones, the earlier comes first."""
    least = np.partition(scores, -min(count, len(scores)))[-min(count, len(scores))]
    places = np.flatnonzero((scores >= least) & np.isfinite(scores))
    return places[np.argsort(-scores[places], kind="stable")[:count]].tolist()
