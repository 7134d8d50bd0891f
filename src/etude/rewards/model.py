"""A `transformers` sequence classifier as the reward."""

import functools
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from etude.core import devices
from etude.core.errors import InputError, suggest
from etude.data.prompts import Problem
from etude.policies import pretrained
from etude.rewards import background
from etude.rewards.config import PartConfig
from etude.rewards.grader import Case, Grader, now, text_of
from etude.rewards.reward import NoScore

Encoded = dict[str, list[int]]


def _read(files: pretrained.Files) -> tuple[Any, Any]:
    config, kind = files.config(), "sequence classifier"
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(f"{files.name} is a '{config.model_type}' model. Give a {kind}.")
    auto = transformers.AutoModelForSequenceClassification
    return files.model(auto, config, kind, weights=True), files.tokenizer()


class RewardModel(Grader):
    """Reads the cases in batches, in the order in which they arrive, on a thread."""

    def __init__(self, config: PartConfig) -> None:
        super().__init__(config)
        if config.model is None:
            raise InputError("The model reward needs reward.model: a folder or a hub name.")
        with torch.random.fork_rng(devices=[]):
            model, self._tokenizer = pretrained.locate(config.model, _read)
        self._model = model.to(devices.choose_device(config.device)).eval()
        self._text = model.config.get_text_config()
        self._has_pad = self._text.pad_token_id is not None
        positions = getattr(self._text, "max_position_embeddings", None) or 2**62
        self._room = min(positions, self._tokenizer.model_max_length)
        labels = {name: int(index) for index, name in model.config.id2label.items()}
        if (len(labels) > 1 or config.label is not None) and config.label not in labels:
            raise InputError(
                f"Set reward.label to the class of {config.model} that is to be rewarded. "
                + suggest(config.label or "", labels)
            )
        self._label = labels[str(config.label)] if len(labels) > 1 else None
        self._pool = background.threads(1, self.timeout * config.batch_size, exclusive=True)
        self._waiting: list[tuple[Encoded, Future[Any]]] = []

    def require_usable(self, problems: Iterable[Problem], generated: bool) -> None:
        if shown := next((problem for problem in problems if problem.images), None):
            raise InputError(
                f"{shown.where} has an image, which a reward model can't see. Use a judge."
            )

    def _encode(self, case: Case) -> Encoded:
        messages = [{"role": m["role"], "content": text_of(m)} for m in case.messages]
        if self._tokenizer.chat_template:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False)
            encoded = self._tokenizer(text, add_special_tokens=False, verbose=False)
        else:
            prompt = "\n\n".join(message["content"] for message in messages[:-1])
            encoded = self._tokenizer(prompt, case.completion, verbose=False)
        if (length := len(encoded["input_ids"])) > self._room:
            raise NoScore(f"It has {length} tokens, and the reward model reads {self._room}.")
        return dict(encoded) | {"attention_mask": [1] * length}

    def start(self, case: Case) -> Future[Any]:
        encoded = now(lambda: self._encode(case))
        if encoded.exception():
            return encoded
        self._waiting.append((encoded.result(), future := Future[Any]()))
        if len(self._waiting) == self.config.batch_size:
            self.flush()
        return future

    def flush(self) -> None:
        batch = [item for item in self._waiting if item[1].set_running_or_notify_cancel()]
        self._waiting = []

        def share_out(scores: Future[list[float]]) -> None:
            for index, (_, future) in enumerate(batch):
                if error := scores.exception():
                    future.set_exception(error)
                else:
                    future.set_result(scores.result()[index])

        if batch:
            work = functools.partial(self._scores, [encoded for encoded, _ in batch])
            self._pool.submit(work).add_done_callback(share_out)

    @torch.inference_mode()
    def _scores(self, batch: list[Encoded]) -> list[float]:
        if not self._has_pad:  # a decoder scores the last token that is not the pad token
            last = {encoded["input_ids"][-1] for encoded in batch}
            self._text.pad_token_id = min(set(range(len(last) + 1)) - last)
        inputs = {
            name: pad_sequence(
                [torch.tensor(encoded[name]) for encoded in batch],
                batch_first=True,
                padding_value=self._text.pad_token_id if name == "input_ids" else 0,
            ).to(self._model.device)
            for name in batch[0]
        }
        logits = self._model(**inputs).logits
        scores = logits[:, 0] if self._label is None else logits.softmax(-1)[:, self._label]
        return list(scores.tolist())

    def close(self) -> None:
        self._pool.close()
