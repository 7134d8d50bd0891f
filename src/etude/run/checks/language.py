"""Checks of a batch of completions."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

from etude.algorithms.advantages import all_equal_in_group
from etude.backends.single import SingleBackend
from etude.core.batch import Batch
from etude.data.prompts import answers_of
from etude.policies.packing import Tree
from etude.run.checks import learning
from etude.run.checks.finding import Finding, verdict


def _prompts(batch: Batch) -> list[list[int]]:
    table = batch["obs"]["prompts"]
    return [table["tokens"][i, : table["length"][i]].tolist() for i in batch["obs"]["prompt"]]


def check_completions(task: Any, batch: Batch) -> Iterator[Finding]:
    meta, size, prompts = batch["meta"], task.recipe.algorithm.group_size, _prompts(batch)
    for number, row in enumerate(range(0, len(prompts), size)[:3], start=1):
        parts = {
            "prompt": task.policy.tokenizer.decode(prompts[row]),
            "completion": meta["completion"][row],
            "extracted": repr(meta["extracted"][row]),
            "expected": ", ".join(answers_of(meta["row"][row])),
            "reward": f"{batch['reward'][row]:g}",
        }
        lines = (
            f"{name + ':':<12}{textwrap.indent(text, ' ' * 12).lstrip(' ')}"
            for name, text in parts.items()
        )
        yield Finding(f"sample {number}", "note", "\n" + textwrap.indent("\n".join(lines), "    "))

    if task.rewarded:
        yield from _check_rewards(batch, size)
    if "ending" in meta:
        yield _check_endings(batch)
        return
    limit = f"rollout.max_new_tokens={task.recipe.rollout.max_new_tokens}"
    yield verdict(
        "length",
        f"Every completion hit the length limit, {limit}. Raise it, or ask for short answers."
        if batch["truncated"].all()
        else None,
        f"{batch['truncated'].float().mean():.0%} of the completions reach {limit}.",
    )


def _check_endings(batch: Batch) -> Finding:
    counts = Counter(batch["meta"]["ending"]).most_common()
    endings = ", ".join(f"{count} {ending}" for ending, count in counts)
    problem = (
        f"No episode ended by itself ({endings}). Raise that budget: agent.max_turns, max_tokens, "
        "max_context or max_time, or rollout.max_new_tokens."
    )
    return verdict("length", problem if batch["truncated"].all() else None, f"Endings: {endings}.")


def _check_rewards(batch: Batch, size: int) -> Iterator[Finding]:
    reward, equal = batch["reward"], all_equal_in_group(batch)
    groups = len(reward) // size
    constant = (
        f"All {len(reward)} completions scored {reward[0]:g}. Compare `extracted` with `expected`."
    )
    yield verdict(
        "rewards", constant if len(reward.unique()) == 1 else None, f"Mean {reward.mean():.3g}."
    )
    if size == 1:
        return
    yield verdict(
        "groups",
        f"In each of {groups} groups all samples score the same, so every advantage is zero. Use "
        "problems that the model sometimes solves, partial credit, a larger algorithm.group_size "
        "or a higher rollout.temperature."
        if equal.all()
        else None,
        f"{int((~equal).sum()) // size} of {groups} have rewards that differ.",
    )


def examine_examples(task: Any, backend: SingleBackend, loaded: int) -> Iterator[Finding]:
    """Show what fine-tuning trains on, and check one minibatch."""
    deck, decode = task.examples("train"), task.policy.tokenizer.decode
    for index in range(min(3, len(deck))):
        runs = itertools.groupby(zip(deck[index].tokens, deck[index].taught), lambda pair: pair[1])  # noqa: B905
        pieces = ((taught, decode([token for token, _ in run])) for taught, run in runs)
        text = "".join(f"[[{piece}]]" if taught else piece for taught, piece in pieces)
        shown = f"The loss is on what stands in [[ ]].\n{textwrap.indent(text, '    ')}"
        yield Finding(f"example {index + 1}", "note", shown)
    config = task.recipe.algorithm
    batch = task.build_source(config, range(min(config.minibatch_size, task.units()))).collect(0)
    part = next(backend.micro_batches(backend.prepare(batch, 0.0)))
    finding, activations = learning.check_gradients(backend, part)
    yield finding
    growth = max(1.0, deck.longest / sum(task.policy.costs(part)))
    yield learning.estimate_memory(
        backend, batch, loaded=loaded, batches=1, activations=activations * growth, generation=0
    )


def growth_at_worst(task: Any, micro_batch: Batch, rows: int) -> float:
    """Return how many times more tokens than this one the largest micro-batch can have."""
    prompts, lengths = _prompts(micro_batch), micro_batch["obs"]["length"].tolist()
    read = [
        tokens[: n - 1] for tokens, n in zip(micro_batch["action"].tolist(), lengths, strict=True)
    ]
    longest = task.posed("train").longest
    new_tokens = task.most_after_a_prompt()
    if longest + new_tokens > task.policy.shared_up_to:
        padded = len(prompts) * max(len(p) + len(c) for p, c in zip(prompts, read, strict=True))
        return float(rows * (longest + new_tokens) / padded)
    worst = -(-rows // task.recipe.algorithm.group_size) * longest + rows * new_tokens
    return float(worst / len(Tree(prompts, read, micro_batch["action"].device).tokens))


def generation_bytes(task: Any) -> int:
    """Return the size of a full cache of keys and values, and of the weights' packed copy."""
    config = task.policy.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    per_token = (
        2
        * config.num_hidden_layers
        * (getattr(config, "num_key_value_heads", None) or heads)
        * width
    )
    tokens = task.posed("train").longest + task.most_after_a_prompt()
    packed = task.policy.model.num_parameters() if task.runtime.device.type == "cpu" else 0
    return int(4 * (task.sequences_held() * tokens * per_token + packed))
