"""Describes an agent's episodes for the trace viewer, from the very tensors that are trained."""

import itertools
from typing import Any

import torch

from etude.core.batch import Batch, num_rows, per_row
from etude.data.prompts import answers_of, as_text
from etude.sources.language.agents import agent_meta_of, rows_of, traces_of
from etude.sources.language.answers import Attempt, meta_of

_MOST = 32


def _rounded(values: Any) -> list[float]:
    return [float(f"{value:.4g}") for value in values]


def _sequences(batch: Batch, row: int, tokenizer: Any) -> list[dict[str, Any]]:
    obs, length = batch["obs"], int(batch["obs"]["length"][row])
    if not batch["turns"][row]:
        return []
    place, prompts = obs["prompt"][row], obs["prompts"]
    prompt = prompts["tokens"][place, : prompts["length"][place]].tolist()
    columns = {"logprobs": batch["logprob"], "weights": batch["weight"]}
    if "advantage" in batch:
        columns["advantages"] = per_row(batch["advantage"], batch["weight"]).expand_as(obs["mask"])
    tokens, opens, mask = (x[row].tolist() for x in (batch["action"], obs["opens"], obs["mask"]))
    starts, sequences = sorted({0, length, *(i for i in range(length) if opens[i])}), []
    for start, stop in itertools.pairwise(starts):
        spans, given = [], [] if opens[start] else prompt
        for sampled, run in itertools.groupby(range(start, stop), mask.__getitem__):
            places = list(run)
            own = [tokens[i] for i in places]
            if not sampled:
                given = given + own
                continue
            if given:
                spans.append(
                    {"sampled": False, "text": tokenizer.decode(given), "tokens": len(given)}
                )
            span = {"sampled": True, "text": tokenizer.decode(own), "tokens": len(own)}
            span["pieces"], given = [tokenizer.decode([token]) for token in own], []
            spans.append(span | {k: _rounded(x[row, places].tolist()) for k, x in columns.items()})
        sequences.append({"agent": int(batch["speaker"][row, start]), "spans": spans})
    return sequences


def of_batch(batch: Batch, tokenizer: Any) -> list[dict[str, Any]]:
    """Describe the first episodes of a batch that an algorithm has prepared."""
    meta, episodes = batch["meta"], []
    for row in range(min(num_rows(batch), _MOST)):
        (parts, failure), sampled = meta["scored"][row], batch["obs"]["mask"][row]
        advantage = batch["advantage"][row] if "advantage" in batch else None
        if advantage is not None:
            advantage = float(advantage[sampled].mean() if advantage.ndim else advantage)
        skipped = "skip" in batch and bool(batch["skip"][row])
        episodes.append(
            {
                "group": int(batch["group"][row]),
                "prompt": as_text(meta["row"][row]["prompt"]),
                "answer": meta["completion"][row],
                "expected": answers_of(meta["row"][row]),
                "reward": None if failure else float(batch["reward"][row]),
                "failure": failure,
                "parts": parts,
                "ending": meta["ending"][row],
                "advantage": advantage,
                "trained": bool(batch["weight"][row].any()) and not skipped,
                "sequences": _sequences(batch, row, tokenizer),
            }
        )
    return episodes


def of_attempts(
    attempts: list[Attempt], problems: list[int], tokenizer: Any
) -> list[dict[str, Any]]:
    """Describe the first held-out episodes, of which nothing is trained."""
    attempts = attempts[:_MOST]
    batch = rows_of([[trace] for trace in traces_of(attempts)])
    batch |= {
        "weight": torch.zeros_like(batch["weight"]),
        "group": torch.tensor(problems[:_MOST]),
        "reward": torch.tensor([attempt.reward.total for attempt in attempts]),
        "meta": meta_of(attempts) | agent_meta_of(attempts),
    }
    return of_batch(batch, tokenizer)
