"""What sources of tokens share: their units are groups of rows with one prompt."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from etude.core.batch import Batch, Shared, concat, num_rows, select
from etude.policies.passage import shared_prompts, table
from etude.sources.divisible import Divisible, Records, State
from etude.sources.language.posing import Deck


def token_rows(
    prompts: Sequence[Sequence[int]],
    images: Sequence[Sequence[bytes]],
    actions: Sequence[Sequence[int]],
) -> Batch:
    """There are equally many actions for each prompt."""
    size, (tokens, length) = len(actions) // len(prompts), table(actions)
    prompt = torch.arange(len(prompts)).repeat_interleave(size)
    return {
        "obs": {"prompts": shared_prompts(prompts, images), "prompt": prompt, "length": length},
        "action": tokens,
        # From lengths, never from the pad token, which may be the end token.
        "weight": (torch.arange(tokens.shape[1]) < length[:, None]).float(),
    }


class GroupSource(Divisible):
    """Goes through a deck. Its place is one counter, the number of groups in the batches so far."""

    def __init__(self, deck: Deck, seed: int, units: range) -> None:
        self.deck, self.seed, self.units = deck, seed, units
        self._recent: defaultdict[str, list[float]] = defaultdict(list)
        self._dropped = deck.dropped

    def _rows(
        self,
        prompts: Sequence[Sequence[int]],
        images: Sequence[Sequence[bytes]],
        actions: Sequence[Sequence[int]],
        version: int,
    ) -> Batch:
        """Return the keys that every batch has."""
        batch = token_rows(prompts, images, actions)
        return batch | self._ids(batch["obs"]["prompt"], version)

    def _ids(self, prompt: torch.Tensor, version: int) -> Batch:
        first, size = self.clock + self.units.start, len(prompt) // (int(prompt[-1]) + 1)
        return {
            "episode": first * size + torch.arange(len(prompt)),
            "group": first + prompt,
            "agent": torch.zeros_like(prompt),
            "version": torch.full_like(prompt, version),
        }

    def records(self) -> Records:
        recent, self._recent = self._recent, defaultdict(list)
        if not self.deck.measured:
            recent["dropped"], self._dropped = (
                [self.deck.dropped - self._dropped],
                self.deck.dropped,
            )
        return dict(recent)

    @staticmethod
    def summarise(records: Records) -> dict[str, float]:
        counts = {name: sum(records[name]) for name in ("dropped", "failed") if name in records}
        return Divisible.summarise(records) | counts

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "drawn": self.clock}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.clock = state["steps"], state["drawn"]

    @staticmethod
    def steps_in(batch: Batch) -> int:
        return int(batch["attempts"].sum()) if "attempts" in batch else num_rows(batch)

    @staticmethod
    def costs(batch: Batch) -> list[int]:
        obs = batch["obs"]
        return obs["prompts"]["length"].index_add(0, obs["prompt"], obs["length"]).tolist()

    @staticmethod
    def cut(batch: Batch, units: range) -> Batch:
        size = num_rows(batch) // len(batch["obs"]["prompts"]["length"])
        part = select(batch, slice(units.start * size, units.stop * size))
        prompts = Shared(select(dict(batch["obs"]["prompts"]), slice(units.start, units.stop)))
        return _with_obs(part, prompts=prompts, prompt=part["obs"]["prompt"] - units.start)

    @staticmethod
    def join(batches: Sequence[Batch]) -> Batch:
        batch = concat(batches)
        return _with_obs(batch, prompt=batch["group"] - batch["group"][0])

    @staticmethod
    def cut_state(state: State, units: range, total: int) -> State:
        return state

    @staticmethod
    def join_states(states: Sequence[State]) -> State:
        return states[0]


def _with_obs(batch: Batch, **entries: Any) -> Batch:
    return batch | {"obs": batch["obs"] | entries}
