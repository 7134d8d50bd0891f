"""Draws tokens from logits, and keeps the completions that they build."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from etude.core import seeds
from etude.core.errors import NonFiniteError
from etude.engines.interface import Completion, Pending, Request, SamplingConfig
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


class Draft:
    """A request, with as much of its completion as there is."""

    def __init__(self, request: Request, config: SamplingConfig) -> None:
        self.request, self.config = request, config
        self.completion, self.pending = Completion(), Pending()
        self._uniform: np.ndarray | None = None

    @property
    def longest(self) -> int:
        return len(self.request.prompt) + self.config.max_new_tokens

    @property
    def goes_on(self) -> bool:
        done = self.completion
        return not (done.finished or done.aborted) and len(done.tokens) < self.config.max_new_tokens

    def noise(self) -> float:
        if self._uniform is None:
            bits = seeds.keys(self.request.key, np.arange(self.config.max_new_tokens)) >> 39
            self._uniform = (bits + 1).astype(np.float32) / 2**24
        return float(self._uniform[len(self.completion.tokens)])


def extend(drafts: Sequence[Draft], logits: Tensor, stop_tokens: Collection[int]) -> None:
    """Add a token to each draft, from its row of the logits."""
    start = 0
    for way, alike in itertools.groupby(drafts, lambda d: (d.config.temperature, d.config.top_p)):
        some = list(alike)
        uniform = torch.tensor([draft.noise() for draft in some], device=logits.device)
        tokens, logprobs = draw(logits[start : start + len(some)], uniform, *way)
        start += len(some)
        if not logprobs.isfinite().all():
            raise NonFiniteError(
                "The model's logits are not finite during generation. If training had begun, "
                "lower algorithm.lr; if not, its weights are damaged."
            )
        for draft, token, logprob in zip(some, tokens.tolist(), logprobs.tolist(), strict=True):
            draft.completion.tokens.append(token)
            draft.completion.logprobs.append(logprob)
            ends, so_far = draft.request.ends, draft.completion.tokens
            draft.completion.finished = token in stop_tokens or bool(ends and ends(so_far))
