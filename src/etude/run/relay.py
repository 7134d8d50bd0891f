"""The feed of ranks that hold one model between them, and so learn from the same rows."""

from typing import Any

from etude.core.batch import Batch
from etude.core.ranks import Ranks
from etude.sources.feed import Feed


class Relay(Feed):
    """The first of the `fellows` has the workers, and hands its share of a batch to the others."""

    def __init__(self, fellows: Ranks, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.fellows = fellows

    def _share(self, parts: list[Batch]) -> Batch:
        return self.fellows.from_first(None if self.fellows.rank else super()._share(parts))

    def metrics(self) -> dict[str, float]:
        if self.fellows.rank:
            self._ages.clear()
        return self.fellows.from_first(None if self.fellows.rank else super().metrics())

    def state_dict(self) -> dict[str, Any]:
        return {} if self.fellows.rank else super().state_dict()
