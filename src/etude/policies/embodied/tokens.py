"""Heads that choose one of `bins` evenly spaced values in [-1, 1] for each dimension."""

import math

import torch
from torch import Tensor, nn

from etude.core.rng import Rng
from etude.policies.embodied.network import Head, Percept

# How far below the likeliest logit those outside the top k are put. A token that was drawn may be
# among them after an update, and its log-probability has to stay finite.
_RULED_OUT = 40.0


class ParallelTokens(Head):
    """Chooses all of a chunk's tokens at once, and independently."""

    top_k: int | None = None

    def __init__(self, width: int, shape: tuple[int, int], bins: int, temperature: float) -> None:
        super().__init__()
        self.shape, self.bins, self.temperature = shape, bins, temperature
        self.length = math.prod(shape)
        self._build(width)

    def _build(self, width: int) -> None:
        self.out = nn.Linear(width, self.length * self.bins)

    def _logits(self, summary: Tensor, tokens: Tensor) -> Tensor:
        """Return [B, L, bins], for each token given those before it."""
        return self.out(summary).float().unflatten(1, (self.length, self.bins))

    def _draw(self, summary: Tensor, rng: Rng | None) -> tuple[Tensor, Tensor]:
        logits = self._logits(summary, summary[:, :0])
        return self._pick(logits, rng), logits

    def _pick(self, logits: Tensor, rng: Rng | None) -> Tensor:
        if rng is None:
            return logits.argmax(-1)
        return rng.categorical(self._likeliest(logits / self.temperature))

    def _likeliest(self, logits: Tensor) -> Tensor:
        if not self.top_k or self.top_k >= self.bins:
            return logits
        top = logits.detach().topk(self.top_k).values
        return logits.where(logits >= top[..., -1:], top[..., :1] - _RULED_OUT)

    def _scored(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        log_p = self._likeliest(logits).log_softmax(2)
        chosen = log_p.gather(2, tokens[..., None])[..., 0]
        return chosen.unflatten(1, self.shape), -(log_p.exp() * log_p).sum(2).unflatten(
            1, self.shape
        )

    def encode(self, chunk: Tensor) -> Tensor:
        return ((chunk.flatten(1).clamp(-1, 1) + 1) * ((self.bins - 1) / 2)).round().long()

    def decode(self, tokens: Tensor) -> Tensor:
        return (tokens * (2 / (self.bins - 1)) - 1).unflatten(1, self.shape)

    def sample(self, percept: Percept, rng: Rng | None) -> tuple[Tensor, Tensor, Tensor]:
        tokens, logits = self._draw(percept.summary, rng)
        return tokens, self.decode(tokens), self._scored(logits / self.temperature, tokens)[0]

    def score(self, percept: Percept, drawn: Tensor) -> tuple[Tensor, Tensor]:
        return self._scored(self._logits(percept.summary, drawn) / self.temperature, drawn)

    def imitate(self, percept: Percept, target: Tensor, rng: Rng) -> Tensor:
        tokens = self.encode(target)
        log_p = self._logits(percept.summary, tokens).log_softmax(2)
        return -log_p.gather(2, tokens[..., None]).view(-1, *self.shape).mean(2)


class Tokens(ParallelTokens):
    """Chooses one token after another, each given all before it, as OpenVLA does.

    A token adds its embedding to a running sum, so scoring a chunk takes one pass.
    """

    def _build(self, width: int) -> None:
        self.start = nn.Linear(width, width)
        self.embedding = nn.Embedding(self.length * self.bins, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.out_weight = nn.Parameter(torch.zeros(self.length, width, self.bins))
        self.out_bias = nn.Parameter(torch.zeros(self.length, self.bins))
        nn.init.normal_(self.out_weight, std=width**-0.5)

    def _logits(self, summary: Tensor, tokens: Tensor) -> Tensor:
        places = torch.arange(self.length - 1, device=tokens.device) * self.bins
        added = self.embedding(tokens[:, :-1].T + places[:, None])
        hidden = torch.cat([self.start(summary).float()[None], added]).cumsum(0).relu()
        return (hidden @ self.out_weight).float().transpose(0, 1) + self.out_bias

    def _draw(self, summary: Tensor, rng: Rng | None) -> tuple[Tensor, Tensor]:
        hidden, tokens, logits = self.start(summary).float(), [], []
        for place in range(self.length):
            logits.append((hidden.relu() @ self.out_weight[place]).float() + self.out_bias[place])
            tokens.append(self._pick(logits[-1], rng))
            hidden = hidden + self.embedding(tokens[-1] + place * self.bins)
        return torch.stack(tokens, 1), torch.stack(logits, 1)
