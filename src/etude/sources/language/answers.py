"""Has the policy answer problems, and scores each answer while the others are generated."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from etude.agents.trace import Trace
from etude.core import timeline
from etude.data.prompts import Problem
from etude.engines.interface import Completion, Engine, Request, SamplingConfig
from etude.engines.stops import Stops
from etude.policies.language import LanguagePolicy
from etude.rewards.scorer import Reward, Scorer
from etude.sources.language.posing import Posed


@dataclass(frozen=True)
class Attempt:
    posed: Posed
    completion: Completion
    text: str
    reward: Reward
    trace: Trace | None = None
    """That of an agent, whose `completion` has only the tokens that it sampled in all turns."""


def meta_of(attempts: Sequence[Attempt]) -> dict[str, list[Any]]:
    return {
        "completion": [attempt.text for attempt in attempts],
        "extracted": [attempt.reward.extracted for attempt in attempts],
        "row": [attempt.posed.problem.row for attempt in attempts],
    }


@dataclass(frozen=True)
class Answerer:
    """Call it inside a turn of its engine. Without a scorer, every reward is 0."""

    policy: LanguagePolicy
    engine: Engine
    scorer: Scorer | None

    def __call__(
        self, problems: Sequence[Posed], keys: np.ndarray, config: SamplingConfig
    ) -> list[Attempt]:
        stops = Stops(self.policy.tokenizer, config.stop)
        requests = [
            Request(posed.tokens, key, posed.problem.images, stops or None, stop=stops.texts)
            for posed, key in zip(problems, keys.tolist(), strict=True)
        ]
        if config.pipeline_stages > 1:
            part = min(config.batch_size, -(-len(requests) // config.pipeline_stages))
            config = config.model_copy(update={"batch_size": part})
        pending = self.engine.submit(requests, config)
        rows = {each: row for row, each in enumerate(pending)}
        texts: dict[int, str] = {}

        def cases() -> Iterator[tuple[str, Problem]]:
            ended = self.engine.completed(pending)
            for _ in pending:
                with timeline.span("generate"):
                    row = rows[next(ended)]
                texts[row] = stops.split(self.policy.decode(pending[row].result().tokens))[0]
                yield texts[row], problems[row].problem

        try:
            if self.scorer is None:
                scored = [Reward(0.0, {}, None) for _ in cases()]
            else:
                scored = self.scorer.stream(cases())
        finally:
            self.engine.abort(pending)
        rewards = dict(zip(texts, scored, strict=True))
        return [
            Attempt(problems[i], each.result(), texts[i], rewards[i]) for each, i in rows.items()
        ]
