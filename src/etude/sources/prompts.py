"""Experience from sampling groups of answers to prompts."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from etude.core import partition, seeds, timeline
from etude.core.batch import Batch, Shared, concat, num_rows, select
from etude.core.interfaces import GroupConfig
from etude.data.prompts import Problem
from etude.engines.interface import Completion, Engine, Request, SamplingConfig
from etude.policies.language import LanguagePolicy
from etude.rewards.scorer import Reward, Scorer
from etude.sources.divisible import Divisible, Records, State


@dataclass(frozen=True)
class Posed:
    """A problem with the tokens of its prompt."""

    problem: Problem
    tokens: list[int]


@dataclass(frozen=True)
class Attempt:
    posed: Posed
    completion: Completion
    text: str
    reward: Reward


@dataclass(frozen=True)
class Answerer:
    """Has the policy answer problems, and scores its answers."""

    policy: LanguagePolicy
    engine: Engine
    scorer: Scorer

    def __call__(
        self, problems: Sequence[Posed], keys: np.ndarray, config: SamplingConfig
    ) -> list[Attempt]:
        requests = [Request(p.tokens, key) for p, key in zip(problems, keys.tolist(), strict=True)]
        completions: list[Completion] = []
        texts: list[str] = []
        rewards: list[Reward] = []

        @timeline.span("generate")
        def generate(part: range) -> list[Completion]:
            return self.engine.generate(requests[part.start : part.stop], config)

        parts = [p for p in partition.evenly(range(len(requests)), config.pipeline_stages) if p]
        # Scoring keeps this thread, as some rewards keep time by signals.
        with self.engine.turn(), ThreadPoolExecutor(1, "generate") as thread:
            made = thread.map(generate, parts) if len(parts) > 1 else map(generate, parts)
            for part, some in zip(parts, made, strict=True):
                completions += some
                texts += (self.policy.decode(completion.tokens) for completion in some)
                asked = [posed.problem for posed in problems[part.start : part.stop]]
                rewards += self.scorer(texts[part.start :], asked)
        return list(map(Attempt, problems, completions, texts, rewards))


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.argsort(seeds.keys(seeds.key(seed, "prompts", epoch), np.arange(size)))


class PromptSource(Divisible):
    """Goes through the problems in a new order each epoch. Its place is one counter.

    It answers the groups `units` of each batch, and counts the steps of them all.
    """

    def __init__(
        self,
        answerer: Answerer,
        problems: Sequence[Posed],
        groups: GroupConfig,
        sampling: SamplingConfig,
        seed: int,
        units: range,
    ) -> None:
        self.units = units
        self.answerer, self.problems, self.seed = answerer, problems, seed
        self.groups, self.sampling = groups, sampling
        self._recent: defaultdict[str, list[float]] = defaultdict(list)

    def _problem(self, number: int) -> Posed:
        epoch, place = divmod(number, len(self.problems))
        return self.problems[int(_epoch_order(self.seed, epoch, len(self.problems))[place])]

    def collect(self, version: int) -> Batch:
        count, size = self.groups.prompts, self.groups.group_size
        problems = [self._problem(self.clock + offset) for offset in self.units]
        prompt = torch.arange(len(problems)).repeat_interleave(size)
        episode = self.steps + np.arange(self.units.start * size, self.units.stop * size)
        keys = seeds.keys(seeds.key(self.seed, "sample"), episode)
        attempts = self.answerer([problems[i] for i in prompt.tolist()], keys, self.sampling)
        group = prompt + self.clock + self.units.start
        self.clock += count
        self.steps += count * size
        for attempt in attempts:
            self._note(attempt)

        completions = [attempt.completion for attempt in attempts]
        tokens, length = _padded([completion.tokens for completion in completions])
        prompt_tokens, prompt_length = _padded([posed.tokens for posed in problems])
        finished = torch.tensor([completion.finished for completion in completions])
        return {
            "obs": {
                "prompts": Shared(tokens=prompt_tokens, length=prompt_length),
                "prompt": prompt,
                "length": length,
            },
            "action": tokens,
            "logprob": _padded([completion.logprobs for completion in completions])[0],
            # From lengths, never from the pad token, which may be the end token.
            "weight": (torch.arange(tokens.shape[1]) < length[:, None]).float(),
            "reward": torch.tensor([attempt.reward.total for attempt in attempts]),
            "terminated": finished,
            "truncated": ~finished,
            "episode": torch.from_numpy(episode),
            "group": group,
            "agent": torch.zeros_like(group),
            "version": torch.full_like(group, version),
            "meta": {
                "completion": [attempt.text for attempt in attempts],
                "extracted": [attempt.reward.extracted for attempt in attempts],
                "row": [attempt.posed.problem.row for attempt in attempts],
            },
        }

    def _note(self, attempt: Attempt) -> None:
        self._recent["reward"].append(attempt.reward.total)
        for name, value in attempt.reward.parts.items():
            self._recent[name if name == "success" else f"reward/{name}"].append(value)
        self._recent["completion_length"].append(len(attempt.completion.tokens))
        self._recent["truncated"].append(not attempt.completion.finished)

    def records(self) -> Records:
        recent, self._recent = self._recent, defaultdict(list)
        return dict(recent)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "drawn": self.clock}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.clock = state["steps"], state["drawn"]

    @staticmethod
    def steps_in(batch: Batch) -> int:
        return num_rows(batch)

    @staticmethod
    def costs(batch: Batch) -> list[int]:
        obs = batch["obs"]
        return obs["prompts"]["length"].index_add(0, obs["prompt"], obs["length"]).tolist()

    @staticmethod
    def cut(batch: Batch, units: range) -> Batch:
        size = num_rows(batch) // len(batch["obs"]["prompts"]["length"])
        part = select(batch, slice(units.start * size, units.stop * size))
        table = Shared(select(dict(batch["obs"]["prompts"]), slice(units.start, units.stop)))
        return _with_obs(part, prompts=table, prompt=part["obs"]["prompt"] - units.start)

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


def _padded(rows: Sequence[Sequence[float]]) -> tuple[Tensor, Tensor]:
    table = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return table, torch.tensor([len(row) for row in rows])
