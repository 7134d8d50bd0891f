"""Has TRL and Etude compute GRPO's and fine-tuning's loss and gradient on one batch.

Run it with the Python that has the peers. The batches are TRL's own, and so is the tokenising.
"""

import argparse
import copy
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers
import trl
import workloads
from datasets import Dataset

from etude.algorithms.grpo import GRPO
from etude.algorithms.imitation import TokenSFT
from etude.backends.config import BackendConfig
from etude.backends.single import SingleBackend
from etude.core.devices import Runtime
from etude.data.prompts import DataConfig, Problem
from etude.policies.language import LanguagePolicy
from etude.policies.passage import shared_prompts, table
from etude.sources.language.posing import Poser

Result = tuple[float, torch.Tensor]
PLAIN = {"bf16": False, "use_cpu": True, "report_to": "none", "gradient_checkpointing": False}
ROWS = workloads.problems(workloads.WORKLOADS["grpo-long"])
REWARDS = [1.0, 0.0, 0.0, 0.5, 2.0, 0.0, 1.0, 1.0]
AVERAGES = {"grpo": "sequence", "dapo": "token", "dr_grpo": "constant"}


def opened(name: str) -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def gradient(model: Any) -> torch.Tensor:
    flat = torch.cat([p.grad.flatten() for p in model.parameters()])
    model.zero_grad()
    return flat


def nudge(model: Any) -> None:
    """Move the weights alike on both sides, so that ratios leave the clip and the KL is not 0."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data *= 1 + 0.04 * torch.randn(parameter.shape, generator=generator)


def batch_of(prompts: list[list[int]], actions: list[list[int]]) -> dict[str, Any]:
    tokens, length = table(actions)
    obs = {"prompts": shared_prompts(prompts, [()] * len(prompts)), "length": length}
    weight = (torch.arange(tokens.shape[1]) < length[:, None]).float()
    return {"obs": obs | {"prompt": torch.arange(len(prompts))}, "action": tokens, "weight": weight}


def real(tokens: torch.Tensor, mask: torch.Tensor) -> list[list[int]]:
    return [row[kept.bool()].tolist() for row, kept in zip(tokens, mask, strict=True)]


def backend_of(algorithm: Any, policy: LanguagePolicy) -> SingleBackend:
    return SingleBackend(BackendConfig(micro_batch_size=3), algorithm, policy, Runtime(), 0)


def grpo(name: str, folder: str) -> Iterator[tuple[str, Result, Result]]:
    config = trl.GRPOConfig(
        folder,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=16,
        temperature=0.8,
        num_iterations=2,
        beta=0.1,
        epsilon_high=0.28,
        use_bias_correction_kl=False,  # the paper's KL term
        model_init_kwargs={"dtype": "float32"},
        **PLAIN,
    )
    trainer = trl.GRPOTrainer(name, lambda **_: REWARDS, config, Dataset.from_list(ROWS))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    made = trainer._generate_and_score_completions([row for row in ROWS[:2] for _ in range(4)])
    for row, length in enumerate([16, 9, 16, 3, 12, 16, 5, 16]):  # as if some had ended early
        made["completion_mask"][row, length:] = 0
    made["num_items_in_batch"] = made["completion_mask"].sum()
    sides = (real(made[f"{x}_ids"], made[f"{x}_mask"]) for x in ("prompt", "completion"))
    batch = batch_of(*sides) | {"reward": torch.tensor(REWARDS), "group": torch.arange(8) // 4}
    batch |= {"logprob": torch.zeros_like(batch["weight"]), "limit": torch.full((8,), 16)}
    nudge(trainer.model)
    start = LanguagePolicy(*opened(name), temperature=0.8)
    for kind, average in AVERAGES.items():
        trainer.loss_type = kind
        loss = trainer._compute_loss(trainer.model, made)
        loss.backward()
        keys = {"kl_coef": 0.1, "clip_high": 0.28, "epochs": 2, "average": average}
        backend = backend_of(GRPO(GRPO.Config(**keys)), copy.deepcopy(start))
        prepared = backend.prepare(batch, 0.0)
        nudge(backend.policy)
        terms = backend.steps["policy"].backward(prepared)
        label = f"GRPO, average={average}, {terms['clip_fraction']:.0%} clipped"
        yield (
            label,
            (loss.item(), gradient(trainer.model)),
            (float(terms["loss"]), gradient(backend.policy)),
        )


def sft(name: str, folder: str) -> Iterator[tuple[str, Result, Result]]:
    rows = workloads.conversations()[:4]
    config = trl.SFTConfig(folder, model_init_kwargs={"dtype": "float32"}, **PLAIN)
    trainer = trl.SFTTrainer(name, config, train_dataset=Dataset.from_list(rows))
    made = trainer.data_collator(list(trainer.train_dataset))
    policy = LanguagePolicy(*opened(name))
    # TRL also trains on the newline after the end token, which no sampling reaches.
    ends = made["attention_mask"].sum(1) - 1
    made["labels"][range(len(rows)), ends] = -100
    problems = [Problem("", row["prompt"], {}, reply=row["completion"][0]) for row in rows]
    posed = list(map(Poser(policy, DataConfig()).conversation, problems))
    starts = [each.taught.index(True) for each in posed]
    prompts = [each.tokens[:n] for each, n in zip(posed, starts, strict=True)]
    actions = [each.tokens[n:] for each, n in zip(posed, starts, strict=True)]
    if actions != real(made["labels"], made["labels"] != -100):
        sys.exit("The two train on different tokens.")
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, made)
    loss.backward()
    backend = backend_of(TokenSFT(TokenSFT.Config()), policy)
    terms = backend.steps["policy"].backward(backend.prepare(batch_of(prompts, actions), 0.0))
    yield (
        "Fine-tuning",
        (loss.item(), gradient(trainer.model)),
        (float(terms["loss"]), gradient(policy)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=workloads.MODEL)
    name, agree = parser.parse_args().model, True
    with tempfile.TemporaryDirectory() as folder:
        for compare in (grpo, sft):
            for label, (their_loss, theirs), (loss, ours) in compare(name, folder):
                apart = float((ours - theirs).norm() / theirs.norm())
                print(f"{label}: loss {loss:.6f}, TRL {their_loss:.6f}; gradient {apart:.0e} apart")
                agree &= apart < 1e-3 and abs(loss - their_loss) < 1e-4 * max(1, abs(loss))
    sys.exit(not agree)


if __name__ == "__main__":
    main()
