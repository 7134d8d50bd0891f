"""Scores a language model on held-out prompts."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from etude.core import seeds
from etude.core.batch import to_device
from etude.core.console import say
from etude.core.errors import InputError
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.data.prompts import answers_of, as_text
from etude.rewards.scorer import Reward
from etude.rewards.verifiers import vote_key
from etude.sources.language.answers import Attempt
from etude.sources.language.examples import ExampleSource
from etude.sources.language.posing import Deck, Posed, with_images_of

if TYPE_CHECKING:
    from etude.run.tasks.language.task import LanguageTask

_SHOWN, _SCORED_AT_ONCE = 10, 8


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k) if samples >= k else math.nan


def majority(rewards: Sequence[Reward]) -> float:
    """Whether the commonest answer is right. A tie counts as a draw among the tied."""
    votes: defaultdict[Hashable, list[bool]] = defaultdict(list)
    for reward in rewards:
        if (answer := vote_key(reward)) is not None:
            votes[answer].append(bool(reward.parts.get("success")))
    most = max(map(len, votes.values()), default=0)
    won = [sum(right) / most for right in votes.values() if len(right) == most]
    return float(np.mean(won or [0.0])) if rewards else math.nan


def _of_several(groups: list[list[Reward]], samples: int) -> dict[str, list[float]]:
    groups = [[reward for reward in group if reward.failure is None] for group in groups]
    counts = [(len(g), sum(bool(reward.parts.get("success")) for reward in g)) for g in groups]
    sizes = dict.fromkeys([*(2**power for power in range(1, samples.bit_length())), samples])
    passes = {f"pass@{k}": [pass_at(k, *count) for count in counts] for k in sizes}
    return passes | {f"majority@{samples}": list(map(majority, groups))}


def _problems(task: "LanguageTask", deck: Deck, count: int, key: int) -> list[Posed]:
    posed = [deck[index] for index in range(min(count, len(deck)))]
    if task.recipe.eval.ablate == "images":
        if not any(each.problem.images for each in posed):
            raise InputError("eval.ablate=images: no held-out prompt has an image. Unset it.")
        order = seeds.keys(key, np.arange(len(posed))).argsort().tolist()
        other = dict(zip(order, order[1:] + order[:1], strict=True))
        posed = [with_images_of(p, posed[other[i]], deck.pose) for i, p in enumerate(posed)]
    return posed


def _record(problem: int, attempt: Attempt) -> dict[str, Any]:
    reward = attempt.reward
    scored = {"reward": reward.total, "parts": reward.parts}
    return {
        "problem": problem,
        "prompt": as_text(attempt.posed.problem.prompt),
        "answers": answers_of(attempt.posed.problem.row),
        "completion": attempt.text,
        "tokens": len(attempt.completion.tokens),
        "truncated": not attempt.completion.finished,
        "extracted": reward.extracted,
    } | (scored if reward.failure is None else {"reward": None, "failure": reward.failure})


def _answers(task: "LanguageTask", split: Split, episodes: int, key: int) -> Scores:
    config, posed = task.recipe.eval, _problems(task, task.posed(split), episodes, key)
    if episodes > len(posed) and split == "test":
        say(f"{episodes} episodes repeat the {len(posed)} prompts of data.held_out.")
    which = [episode % len(posed) for episode in range(episodes) for _ in range(config.samples)]
    with task.engine.turn():
        attempts = task.answerer(
            [posed[index] for index in which],
            seeds.keys(key, np.arange(len(which))),
            task.sampling(config.temperature),
        )
    rewards, records = [a.reward for a in attempts], list(map(_record, which, attempts))
    task.failures.check(rewards)
    scores = Scores([reward.total for reward in rewards], problems=which, completions=records)
    scores.samples = records[:: config.samples][:_SHOWN]
    scores.traces = task.shown_attempts(attempts, which)
    if any("success" in reward.parts for reward in rewards):
        right = [math.nan if r.failure else float(bool(r.parts.get("success"))) for r in rewards]
        scores.successes = right
        if config.samples > 1:
            groups: list[list[Reward]] = [[] for _ in posed]
            for index, reward in zip(which[: len(posed) * config.samples], rewards, strict=False):
                groups[index].append(reward)
            scores.measures = _of_several(groups, config.samples)
    return scores


@torch.no_grad()
def _losses(task: "LanguageTask", split: Split, episodes: int, key: int) -> list[float]:
    """Return each example's mean negative log-probability of the assistant's tokens."""
    deck, policy, losses = task.examples(split), task.policy, []
    examples, source = _problems(task, deck, episodes, key), ExampleSource(deck, 1, 0, range(1))
    size = min(task.recipe.backend.micro_batch_size or _SCORED_AT_ONCE, _SCORED_AT_ONCE)
    temperature, policy.temperature = policy.temperature, 1.0
    try:
        for start in range(0, len(examples), size):
            batch = to_device(source.batch(examples[start : start + size]), task.runtime.device)
            with task.runtime.autocast():
                logprob = policy.evaluate(batch["obs"], batch["action"])["logprob"]
            losses += (-logprob.sum(1) / batch["weight"].sum(1)).tolist()
    finally:
        policy.temperature = temperature
    return losses


def evaluate(task: "LanguageTask", split: Split, episodes: int, key: int) -> Scores:
    scores = _answers(task, split, episodes, key) if task.rewarded else Scores([])
    if task.recipe.eval.loss:
        scores.measures["loss"] = _losses(task, split, episodes, key)
        scores.count = len(scores.measures["loss"])
    return scores
