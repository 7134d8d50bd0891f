"""A critic for a language model: it values every prefix of a completion."""

from typing import Any

from torch import Tensor, nn

from etude.core.batch import Batch
from etude.core.interfaces import Outputs, Policy
from etude.policies.language import LanguagePolicy
from etude.policies.passage import Passage


class TokenCritic(Policy):
    """Starts as a copy of the policy, with a new last layer. Frozen weights stay shared."""

    traceable = False

    def __init__(self, policy: LanguagePolicy) -> None:
        super().__init__()
        self.body = policy.twin()
        model = self.body.model
        model.set_output_embeddings(nn.Linear(model.get_output_embeddings().weight.shape[1], 1))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    @property
    def head(self) -> nn.Linear:
        return self.body.model.get_output_embeddings()

    def evaluate(self, obs: Any, action: Tensor) -> Outputs:
        """Return the [B, T] `value` of what comes before each token."""
        passage = Passage(obs, action)
        states, places, _ = self.body.states(passage)
        return {"value": passage.spread(self.head(states)[places, 0].float())}

    def predict(self, obs: Any, *, deterministic: bool = True) -> Any:
        raise TypeError("A critic does not answer.")

    def blocks(self) -> list[nn.Module]:
        return self.body.blocks()

    def shards(self) -> list[nn.Module]:
        return self.body.shards()

    def costs(self, batch: Batch) -> list[int]:
        return self.body.costs(batch)
