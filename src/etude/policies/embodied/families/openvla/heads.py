"""Heads over what a published model itself predicts: action tokens, or the actions."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from etude.core.rng import Rng
from etude.policies.embodied.gaussian import normal_score
from etude.policies.embodied.network import Head, Percept
from etude.policies.embodied.tokens import ParallelTokens


@dataclass(frozen=True)
class Gripper:
    """Converts the last dimension between a robot's and the model's: 1 opens, and 0 closes."""

    opening: int
    """The robot's normalised action that opens, -1 or 1. With 0 nothing is converted."""

    def to_robot(self, chunk: Tensor) -> Tensor:
        last = torch.where(chunk[..., -1:] > 0.5, self.opening, -self.opening)
        return torch.cat([chunk[..., :-1], last], -1) if self.opening else chunk

    def to_model(self, chunk: Tensor) -> Tensor:
        last = chunk[..., -1:] * self.opening > 0
        return torch.cat([chunk[..., :-1], last], -1) if self.opening else chunk


@dataclass(frozen=True)
class Prediction(Percept):
    values: Tensor = field(kw_only=True)
    """Actions [B, T, D], or the logits [B, T × D, vocabulary] of their tokens."""


@dataclass(frozen=True)
class Continuation(Prediction):
    """Its `values` are the logits of the first token."""

    read: Callable[[Tensor], Tensor] = field(kw_only=True)
    """Appends token ids [B, N] to those read so far, and returns the logits after each."""


class PredictedMean(Head):
    """Explores around a model's regression, and is fine-tuned by the L1 error."""

    def __init__(
        self, shape: tuple[int, int], log_std: float, gripper: Gripper, limit: float = torch.inf
    ) -> None:
        super().__init__()
        self.shape, self.log_std, self.gripper, self.limit = shape, log_std, gripper, limit
        self.log_std_change = nn.Parameter(torch.zeros(shape[1]))

    def _normal(self, percept: Percept) -> tuple[Tensor, Tensor]:
        assert isinstance(percept, Prediction)
        return percept.values[:, : self.shape[0]], self.log_std + self.log_std_change

    def sample(self, percept: Percept, rng: Rng | None) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_std = self._normal(percept)
        drawn = mean if rng is None else mean + log_std.exp() * rng.normal(*self.shape)
        return drawn, self.gripper.to_robot(drawn), normal_score(drawn, mean, log_std)[0]

    def score(self, percept: Percept, drawn: Tensor) -> tuple[Tensor, Tensor]:
        return normal_score(drawn, *self._normal(percept))

    def imitate(self, percept: Percept, target: Tensor, rng: Rng) -> Tensor:
        assert isinstance(percept, Prediction)
        target = self.gripper.to_model(target).clamp(-self.limit, self.limit)
        return (percept.values - target).abs().mean(2)


class ActionTokens(ParallelTokens):
    """Chooses among the last `bins` words before `end`, of which the last is the lowest action.

    What is drawn is a token's bin, from 0 up. The bins lie between `bins` edges, so the highest,
    which only an action of 1 falls into, is decoded as the one below it.
    """

    def __init__(
        self, shape: tuple[int, int], bins: int, end: int, temperature: float, gripper: Gripper
    ) -> None:
        super().__init__(0, shape, bins, temperature)
        self.end, self.gripper = end, gripper

    def _build(self, width: int) -> None:
        """The language model has all the weights."""

    def _ids(self, tokens: Tensor) -> Tensor:
        return self.end - 1 - tokens

    def _of_bins(self, logits: Tensor) -> Tensor:
        return logits[..., self.end - self.bins : self.end].flip(-1).float()

    def _of_words(self, percept: Percept, tokens: Tensor) -> Tensor:
        """Return the logits [B, L, vocabulary] at the places of `tokens`."""
        assert isinstance(percept, Prediction)
        if isinstance(percept, Continuation) and tokens.shape[1] > 1:
            return torch.cat([percept.values, percept.read(self._ids(tokens[:, :-1]))], 1)
        return percept.values[:, : tokens.shape[1]]

    def encode(self, chunk: Tensor) -> Tensor:
        edges = torch.linspace(-1, 1, self.bins, device=chunk.device)
        values = self.gripper.to_model(chunk).flatten(1).clamp(-1, 1)
        return torch.bucketize(values, edges, right=True) - 1

    def decode(self, tokens: Tensor) -> Tensor:
        return self.gripper.to_robot(super().decode(tokens.clamp(max=self.bins - 2) + 0.5))

    def sample(self, percept: Percept, rng: Rng | None) -> tuple[Tensor, Tensor, Tensor]:
        assert isinstance(percept, Prediction)
        logits = self._of_bins(percept.values[:, : self.length])
        tokens = self._pick(logits, rng)
        while isinstance(percept, Continuation) and tokens.shape[1] < self.length:
            following = self._of_bins(percept.read(self._ids(tokens[:, -1:])))
            logits = torch.cat([logits, following], 1)
            tokens = torch.cat([tokens, self._pick(following, rng)], 1)
        return tokens, self.decode(tokens), self._scored(logits / self.temperature, tokens)[0]

    def score(self, percept: Percept, drawn: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._of_bins(self._of_words(percept, drawn))
        return self._scored(logits / self.temperature, drawn)

    def imitate(self, percept: Percept, target: Tensor, rng: Rng) -> Tensor:
        """Over the whole vocabulary, because upstream decodes without a mask."""
        tokens = self.encode(target)
        logits = self._of_words(percept, tokens).flatten(0, 1).float()
        loss = nn.functional.cross_entropy(logits, self._ids(tokens).flatten(), reduction="none")
        return loss.view_as(target).mean(2)
