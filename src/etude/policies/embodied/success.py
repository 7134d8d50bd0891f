"""A head that does not act, but says whether an observation shows its instruction done."""

from typing import NoReturn

from torch import Tensor, nn

from etude.core.errors import InputError
from etude.core.rng import Rng
from etude.policies.embodied.network import Head, Percept

_CANNOT_ACT = (
    "This model is a success classifier, and can't act. Use it as reward.name=classifier "
    "reward.model=RUN, and give a policy here."
)


class Success(Head):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.out = nn.Linear(width, 1)

    def forward(self, percept: Percept) -> Tensor:
        """Return the logit [B]."""
        return self.out(percept.summary)[:, 0].float()

    def sample(self, percept: Percept, rng: Rng | None) -> NoReturn:
        raise InputError(_CANNOT_ACT)

    def score(self, percept: Percept, drawn: Tensor) -> NoReturn:
        raise InputError(_CANNOT_ACT)

    def imitate(self, percept: Percept, target: Tensor, rng: Rng) -> NoReturn:
        raise InputError(_CANNOT_ACT)
