"""Experience from a user's verdicts on completions that were served, in the order they came."""

import bisect
from collections import defaultdict
from typing import Any

import torch

from etude.core.batch import Batch
from etude.core.interfaces import Source
from etude.data.feedback import Journal, Judged
from etude.policies.passage import table
from etude.sources.divisible import Divisible
from etude.sources.language.groups import token_rows


def _seen(judged: Judged) -> int:
    """Count the tokens that were shown, with the one that made the editor or the model stop."""
    ends = judged.sample.ends
    return min(len(ends), bisect.bisect_right(ends, judged.shown) + 1)


class FeedbackSource(Source):
    """Its place is the number of the last verdict that it gave. Accepted is 1, and rejected 0."""

    journal: Journal

    def __init__(self, size: int, limit: int) -> None:
        self._size, self._limit = size, limit
        self.after, self._of = 0, ""
        self._recent: defaultdict[str, list[float]] = defaultdict(list)

    def read_from(self, journal: Journal) -> None:
        if journal.id != self._of:  # a branch of a run has feedback of its own
            self.after, self._of = 0, journal.id
        self.journal = journal

    def is_ready(self) -> bool:
        return self.journal.waiting(self.after) >= self._size

    def collect(self, version: int) -> Batch:
        if not (verdicts := self.journal.read(self.after, self._size)):
            return {}
        samples, counts = [each.sample for each in verdicts], list(map(_seen, verdicts))
        pairs = list(zip(samples, counts, strict=True))
        batch = token_rows(
            [s.prompt for s in samples], [()] * len(pairs), [s.tokens[:n] for s, n in pairs]
        )
        ids, made = (
            self.steps + torch.arange(len(pairs)),
            torch.tensor([s.version for s in samples]),
        )
        finished = torch.tensor([s.finished or n < len(s.tokens) for s, n in pairs])
        self.after, self.steps = verdicts[-1].number, self.steps + len(verdicts)
        rewards = [float(each.accepted) for each in verdicts]
        self._recent["reward"] += rewards
        self._recent["completion_length"] += counts
        self._recent["staleness"] += (version - made).clamp(min=0).tolist()
        return batch | {
            "episode": ids,
            "group": ids,
            "agent": torch.zeros_like(ids),
            "version": made,
            # Never 0, as a crash may have lost the very weights that had this version.
            "staleness": (version - made).clamp(min=1),
            "logprob": table([s.logprobs[:n] for s, n in pairs])[0],
            "limit": torch.full_like(ids, self._limit),
            "reward": torch.tensor(rewards),
            "failed": torch.zeros_like(finished),
            "terminated": finished,
            "truncated": ~finished,
        }

    def metrics(self) -> dict[str, float]:
        recent, self._recent = self._recent, defaultdict(list)
        return Divisible.summarise(dict(recent)) | {"waiting": self.journal.waiting(self.after)}

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "after": self.after, "journal": self._of}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.after = state["steps"], state.get("after", 0)
        self._of = state.get("journal", "")
