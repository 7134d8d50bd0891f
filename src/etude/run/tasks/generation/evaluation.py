"""Scores a pipeline on held-out prompts, from the same noise every time."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from etude.core import seeds
from etude.core.batch import to_device
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.data import captions
from etude.data.prompts import Problem
from etude.rewards.reward import Reward
from etude.run.tasks.generation import sheet

if TYPE_CHECKING:
    from etude.run.tasks.generation.task import GenerationTask

_SHOWN, _SHOWN_OF_EACH = 12, 4


def _record(problem: int, text: str, key: int, reward: Reward) -> dict[str, Any]:
    scored = {"reward": reward.total, "parts": reward.parts}
    failed = {"reward": None, "failure": reward.failure}
    return {"problem": problem, "prompt": text, "key": key} | (failed if reward.failure else scored)


def _scores(rewards: list[Reward], which: list[int]) -> Scores:
    """A reward's parts are measures too, each with one value for a prompt."""
    scores = Scores([reward.total for reward in rewards], problems=which)
    for name in dict.fromkeys(name for reward in rewards for name in reward.parts):
        values = [reward.parts.get(name, math.nan) for reward in rewards]
        if name == "success":
            scores.successes = values
        else:
            scores.measures[f"reward/{name}"] = Scores(values, problems=which).series()["reward"]
    return scores


def _samples(task: "GenerationTask", problems: list[Problem], episodes: int, key: int) -> Scores:
    config, size = task.recipe.eval, task.recipe.rollout.batch_size
    episodes = episodes if task.rewarded else min(episodes, _SHOWN)
    which = [episode % len(problems) for episode in range(episodes) for _ in range(config.samples)]
    keys = torch.from_numpy(seeds.keys(key, np.arange(len(which))))
    texts = [captions.text_of(problems[index]) for index in which]
    rewards: list[Reward] = []
    shown = []
    for start in range(0, len(which), size):
        rows = slice(start, start + size)
        pixels = task.policy.draw(texts[rows], keys[rows], explore=config.temperature > 0)
        if task.rewarded:
            rewards += task.scorer.score(pixels, [problems[index] for index in which[rows]])
        for row, sample in enumerate(pixels, start):
            if row // config.samples < _SHOWN and row % config.samples < _SHOWN_OF_EACH:
                known = task.rewarded and rewards[row].failure is None
                reward = rewards[row].total if known else None
                shown.append(sheet.entry(row // config.samples, texts[row], sample, reward))
    task.failures.check(rewards)
    scores = _scores(rewards, which)
    scores.samples = shown
    scores.completions = list(map(_record, which, texts, keys.tolist(), rewards))
    return scores


@torch.no_grad()
def _losses(task: "GenerationTask", split: Split, problems: list[Problem], key: int) -> list[float]:
    source, size, losses = task.examples(range(1), split), task.recipe.rollout.batch_size, []
    keys = torch.from_numpy(seeds.keys(key, np.arange(len(problems))))
    for start in range(0, len(problems), size):
        batch = source.batch(problems[start : start + size], keys[start : start + size])
        batch = to_device(batch, task.runtime.device)
        with task.runtime.autocast():
            losses += task.policy.imitate(batch["obs"], batch["action"], batch["key"])[
                :, 0
            ].tolist()
    return losses


def evaluate(task: "GenerationTask", split: Split, episodes: int, key: int) -> Scores:
    problems = task.problems(split)[:episodes]
    scores = _samples(task, problems, episodes, key)
    if task.recipe.eval.loss:
        scores.measures["loss"] = _losses(task, split, problems, key)
        scores.count = len(problems)
    return scores
