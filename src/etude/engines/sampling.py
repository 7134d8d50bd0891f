"""Draws tokens from logits, and keeps the completions that they build."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from etude.core import seeds
from etude.core.errors import NonFiniteError
from etude.engines.interface import Completion, Request, SamplingConfig
from etude.policies.logits import log_distribution


def draw(
    logits: Tensor, uniform: Tensor, temperature: float, top_p: float
) -> tuple[Tensor, Tensor]:
    """Return [B] tokens and their log-probabilities, from [B, V] logits and [B] noise in (0, 1]."""
    log_p = log_distribution(logits, temperature)
    if temperature == 0:
        tokens = log_p.argmax(1, keepdim=True)
    else:
        p = log_p.exp()
        if top_p < 1:
            ranked, order = p.sort(dim=1, descending=True, stable=True)
            p = p.scatter(1, order, ranked * (ranked.cumsum(1) - ranked < top_p))
        cumulative = p.cumsum(1)
        tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:])
        tokens = tokens.clamp(max=p.shape[1] - 1)
    return tokens[:, 0], log_p.gather(1, tokens)[:, 0]


class Sampler:
    """Extends the completions of some requests by one token at a time."""

    def __init__(
        self, requests: Sequence[Request], config: SamplingConfig, stop_tokens: Collection[int]
    ) -> None:
        self.config, self.stop_tokens = config, stop_tokens
        self.completions = [Completion() for _ in requests]
        steps = np.arange(config.max_new_tokens)
        bits = np.stack([seeds.keys(request.key, steps) for request in requests]) >> 39
        self._uniform = torch.from_numpy((bits + 1).astype(np.float32) / 2**24)

    def extend(self, rows: list[int], logits: Tensor) -> list[int]:
        """Add a token to each completion in `rows`, and return those tokens."""
        steps = [len(self.completions[row].tokens) for row in rows]
        uniform = self._uniform[rows, steps].to(logits.device)
        tokens, logprobs = draw(logits, uniform, self.config.temperature, self.config.top_p)
        if not logprobs.isfinite().all():
            raise NonFiniteError(
                "The model's logits are not finite during generation. If training had begun, "
                "lower algorithm.lr; if not, its weights are damaged."
            )
        for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            completion = self.completions[row]
            completion.tokens.append(token)
            completion.logprobs.append(logprob)
            completion.finished = token in self.stop_tokens
        return tokens.tolist()

    def goes_on(self, row: int) -> bool:
        completion = self.completions[row]
        return not completion.finished and len(completion.tokens) < self.config.max_new_tokens
