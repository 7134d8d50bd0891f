"""A head that does not act, but says whether an observation shows its instruction done."""

from typing import NoReturn

from torch import Tensor, nn

from etude.core.errors import InputError
from etude.policies.embodied.network import Head, Percept


class Success(Head):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.out = nn.Linear(width, 1)

    def forward(self, percept: Percept) -> Tensor:
        """Return the logit [B]."""
        return self.out(percept.summary)[:, 0].float()

    def sample(self, *_: object) -> NoReturn:
        raise InputError(
            "This model is a success classifier, and can't act. Use it as reward.name=classifier "
            "reward.model=RUN, and give a policy here."
        )

    score = imitate = sample
