"""Rows of experience that are kept for ever, and drawn from at random."""

import numpy as np
import torch

from etude.core.batch import Batch, concat, num_rows, select


class Buffer:
    """Grows by whole parts, so adding copies nothing that is already there."""

    def __init__(self, parts: list[Batch] | None = None) -> None:
        self.parts = parts or []

    def __len__(self) -> int:
        return sum(map(num_rows, self.parts))

    def add(self, rows: Batch) -> None:
        if num_rows(rows):
            self.parts.append(rows)

    def take(self, rows: np.ndarray) -> Batch:
        """Return those rows, of which there must be one, in the order given."""
        ends = np.cumsum([num_rows(part) for part in self.parts])
        owners = np.searchsorted(ends, rows, side="right")
        found = [
            select(self.parts[i], torch.from_numpy(rows[owners == i] - ends[i]))
            for i in np.unique(owners)
        ]
        return select(concat(found), torch.from_numpy(owners.argsort(kind="stable").argsort()))
