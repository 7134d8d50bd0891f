"""Heads that do not act, but rate recorded frames: RECAP's value, and STEAM's offsets."""

from collections.abc import Sequence
from typing import ClassVar, NoReturn

import torch
from torch import Tensor, nn

from etude.core.errors import InputError
from etude.core.interfaces import Outputs
from etude.core.rng import Rng
from etude.policies.embodied.layers import perceptron
from etude.policies.embodied.network import Head, Percept

HEADS = ("value", "offsets")


class Onlooker(Head):
    """A head that can't act, and says what it is for instead."""

    refusal: ClassVar[str]

    def sample(self, percept: Percept, rng: Rng | None) -> NoReturn:
        raise InputError(self.refusal)

    def score(self, percept: Percept, drawn: Tensor) -> NoReturn:
        raise InputError(self.refusal)

    def imitate(self, percept: Percept, target: Tensor, rng: Rng) -> NoReturn:
        raise InputError(self.refusal)


class Rater(Onlooker):
    refusal = (
        "This model rates recorded frames, and can't act. Give it to a stage with `job: label`, "
        "and give a policy here."
    )


class Value(Rater):
    """A distribution over `bins` returns from -1 to 0."""

    def __init__(self, width: int, bins: int) -> None:
        super().__init__()
        self.out = nn.Linear(width, bins)

    def forward(self, percept: Percept) -> Outputs:
        logits = self.out(percept.summary).float()
        returns = torch.linspace(-1, 0, logits.shape[1], device=logits.device)
        return {"logits": logits, "value": (logits.softmax(1) * returns).sum(1)}


class Offsets(Rater):
    """Classifiers of the offset between two frames, which share only what is perceived."""

    def __init__(self, width: int, hidden: Sequence[int], bins: int, members: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(perceptron([2 * width, *hidden, bins]) for _ in range(members))

    def forward(self, first: Percept, second: Percept) -> Outputs:
        """Return `logits` [B, M, N], and as `reversed` those of the frames in the other order."""
        ends = torch.stack([first.summary, second.summary])
        pairs = torch.cat([ends, ends.flip(0) - ends], 2)
        logits = torch.stack([member(pairs) for member in self.members], 2).float()
        return {"logits": logits[0], "reversed": logits[1]}
