"""Slots that are spread over other processes, here or on a cluster."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from etude.core import timeline
from etude.core.embodiment import join_rows


class Link(Protocol):
    def send(self, method: str, *arguments: Any, size: int = 0) -> None: ...
    def receive(self) -> Any: ...
    def close(self) -> None: ...


class Spread:
    """Each link leads to `Scenes` that hold the slots of its range."""

    def __init__(self, links: dict[range, Link]) -> None:
        self.links = links

    def begin(self, method: str, rows: np.ndarray, *columns: np.ndarray) -> Callable[[], Any]:
        asked: list[Link] = []
        for held, link in self.links.items():
            if (mine := (rows >= held.start) & (rows < held.stop)).any():
                arguments = (column[mine] for column in columns)
                link.send(method, rows[mine] - held.start, *arguments, size=int(mine.sum()))
                asked.append(link)
        return timeline.timed("wait for env", lambda: _gathered(asked))

    def close(self) -> None:
        for link in self.links.values():
            link.close()


def _gathered(links: Sequence[Link]) -> Any:
    return join_rows([link.receive() for link in links])
