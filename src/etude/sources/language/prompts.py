"""Experience from sampling groups of answers to prompts."""

from typing import Any

import numpy as np
import torch

from etude.core import seeds
from etude.core.batch import Batch
from etude.core.interfaces import GroupConfig
from etude.engines.interface import SamplingConfig
from etude.policies.passage import table
from etude.rewards.scorer import Failures
from etude.sources.language.answers import Attempt, meta_of
from etude.sources.language.groups import GroupSource
from etude.sources.language.posing import Deck, Posed

Group = list[Attempt]


class PromptSource(GroupSource):
    """Answers the groups `units` of each batch, and counts the steps of them all.

    With `refills` in `groups`, a group that is all right or all wrong gives its place to another
    prompt. Each place is refilled on its own, so the batch is the same on any number of workers.
    """

    def __init__(
        self,
        answerer: Any,
        failures: Failures,
        deck: Deck,
        groups: GroupConfig,
        sampling: SamplingConfig,
        seed: int,
        units: range,
    ) -> None:
        super().__init__(deck, seed, units)
        self.answerer, self.failures = answerer, failures
        self.groups, self.sampling = groups, sampling
        self.refills: int = getattr(groups, "refills", 0)

    def _posed(self, clock: int, places: list[int], refill: int) -> tuple[list[Posed], np.ndarray]:
        """Return the problem and the key of each sample, in the batch that begins at `clock`."""
        size = self.groups.group_size
        problems = [self.deck.draw(self.seed, clock + place, refill) for place in places]
        episodes = (clock + np.array(places))[:, None] * size + np.arange(size)
        key = seeds.key(self.seed, "sample", *([refill] if refill else []))
        return [p for p in problems for _ in range(size)], seeds.keys(key, episodes.flatten())

    def _sample(self, places: list[int], refill: int) -> list[Group]:
        size = self.groups.group_size
        attempts = self.answerer(*self._posed(self.clock, places, refill), self.sampling)
        return [attempts[start : start + size] for start in range(0, len(attempts), size)]

    def collect(self, version: int) -> Batch:
        tried: dict[int, list[Group]] = {place: [] for place in self.units}
        wanted, sampled = list(self.units), list[Attempt]()
        with self.answerer.engine.turn():
            for refill in range(self.refills + 1):
                for place, group in zip(wanted, self._sample(wanted, refill), strict=True):
                    tried[place].append(group)
                    sampled += group
                self.failures.check([attempt.reward for attempt in sampled])
                if not (wanted := [place for place in wanted if _is_uniform(tried[place][-1])]):
                    break
        batch = self._batch([groups[-1] for groups in tried.values()], version)
        place = batch["obs"]["prompt"]
        batch["attempts"] = torch.tensor([len(groups) for groups in tried.values()])[place]
        if self.refills:
            unfilled = torch.tensor([unit in wanted for unit in self.units])
            batch["weight"] = batch["weight"] * ~unfilled[place, None]
            self._recent["refills"] += [len(groups) - 1 for groups in tried.values()]
            self._recent["unfilled"] += unfilled.tolist()
        for attempt in sampled:
            self._note(attempt)
        self.clock += self.groups.prompts
        self.steps += (
            len(sampled) + (self.groups.prompts - len(self.units)) * self.groups.group_size
        )
        return batch

    def _tokens(self, groups: list[Group], version: int) -> Batch:
        completions = [attempt.completion for group in groups for attempt in group]
        batch = self._rows(
            [group[0].posed.tokens for group in groups],
            [group[0].posed.problem.images for group in groups],
            [completion.tokens for completion in completions],
            version,
        )
        return batch | {
            "logprob": table([completion.logprobs for completion in completions])[0],
            "limit": torch.full_like(batch["group"], self.sampling.max_new_tokens),
        }

    def _batch(self, groups: list[Group], version: int) -> Batch:
        attempts, batch = [a for group in groups for a in group], self._tokens(groups, version)
        finished = torch.tensor([attempt.completion.finished for attempt in attempts])
        failed = torch.tensor([attempt.reward.failure is not None for attempt in attempts])
        # A failed row weighs nothing. Its group's mean keeps it harmless to any baseline too.
        reward = torch.tensor([attempt.reward.total for attempt in attempts])
        means = reward.view(len(groups), -1).nanmean(1).nan_to_num()[batch["obs"]["prompt"]]
        return batch | {
            "weight": batch["weight"] * ~failed[:, None],
            "reward": means.where(failed, reward),
            "failed": failed,
            "terminated": finished,
            "truncated": ~finished,
            "meta": meta_of(attempts),
        }

    def _note(self, attempt: Attempt) -> None:
        if attempt.reward.failure is not None:
            self._recent["failed"].append(1)
        elif self.answerer.scorer is not None:
            self._recent["reward"].append(attempt.reward.total)
        for name, value in attempt.reward.parts.items():
            self._recent[name if name == "success" else f"reward/{name}"].append(value)
        self._recent["completion_length"].append(len(attempt.completion.tokens))
        self._recent["truncated"].append(not attempt.completion.finished)


def _is_uniform(group: Group) -> bool:
    """Judge by correctness where the reward states it, so that shaping does not hide it."""
    rewards = [attempt.reward for attempt in group if attempt.reward.failure is None]
    return len({reward.parts.get("success", reward.total) for reward in rewards}) < 2
