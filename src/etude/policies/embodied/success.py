"""A head that does not act, but says whether an observation shows its instruction done."""

from torch import Tensor, nn

from etude.policies.embodied.network import Percept
from etude.policies.embodied.raters import Onlooker


class Success(Onlooker):
    refusal = (
        "This model is a success classifier, and can't act. Use it as reward.name=classifier "
        "reward.model=RUN, and give a policy here."
    )

    def __init__(self, width: int) -> None:
        super().__init__()
        self.out = nn.Linear(width, 1)

    def forward(self, percept: Percept) -> Tensor:
        """Return the logit [B]."""
        return self.out(percept.summary)[:, 0].float()
