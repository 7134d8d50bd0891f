"""Conversations to imitate."""

from collections.abc import Sequence

from etude.core.batch import Batch
from etude.policies.passage import table
from etude.sources.language.groups import GroupSource
from etude.sources.language.posing import Deck, Posed


class ExampleSource(GroupSource):
    """Yields its units of `size` examples. A row's action starts at the assistant's first token."""

    def __init__(self, deck: Deck, size: int, seed: int, units: range) -> None:
        super().__init__(deck, seed, units)
        self.size = size

    def collect(self, version: int) -> Batch:
        batch = self.batch([self.deck.draw(self.seed, self.clock + i) for i in self.units], version)
        self.steps = self.clock = self.clock + self.size
        self._recent["trained_tokens"] += batch["weight"].sum(1).tolist()
        return batch

    def batch(self, examples: Sequence[Posed], version: int = 0) -> Batch:
        starts = [posed.taught.index(True) for posed in examples]
        cut = list(zip(examples, starts, strict=True))
        batch = self._rows(
            [posed.tokens[:start] for posed, start in cut],
            [posed.problem.images for posed in examples],
            [posed.tokens[start:] for posed, start in cut],
            version,
        )
        batch["obs"]["mask"] = table([posed.taught[start:] for posed, start in cut])[0]
        return batch | {"weight": batch["obs"]["mask"].float()}
