"""The workloads that every side runs, with the same settings."""

import random
import re
from dataclasses import dataclass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_ENVS = 8
PROMPTS, GROUP_SIZE, MICRO_BATCH = 4, 8, 8


@dataclass(frozen=True)
class Control:
    """PPO with separate 64×64 tanh networks, and observations and rewards normalised."""

    env: str
    rollout_steps: int
    minibatch_size: int
    epochs: int
    window: int
    """Iterations in each timed stretch."""
    envs: int = NUM_ENVS


@dataclass(frozen=True)
class Soft(Control):
    """SAC in one environment with 256×256 ReLU networks, and one update after every step."""


@dataclass(frozen=True)
class Language:
    """GRPO in float32, with one optimiser step for each batch and no KL term."""

    story: bool
    max_new_tokens: int
    window: int = 1


@dataclass(frozen=True)
class Tuning:
    """Fine-tuning in float32 on `conversations`, with one optimiser step in each iteration."""

    examples: int = 16
    window: int = 1


WORKLOADS: dict[str, Control | Language | Tuning] = {
    "ppo-cartpole": Control("CartPole-v1", 128, 256, 4, window=20),
    "ppo-hopper": Control("Hopper-v5", 256, 64, 10, window=2),
    "ppo-metaworld": Control("metaworld/reach-v3", 256, 64, 10, window=2),
    "sac-pendulum": Soft("Pendulum-v1", 100, 256, 1, window=3, envs=1),
    "grpo-short": Language(story=True, max_new_tokens=32),
    "grpo-long": Language(story=False, max_new_tokens=192),
    "sft": Tuning(),
}


def problems(workload: Language) -> list[dict]:
    """Sums as chat messages: stories of about 100 tokens, or questions of about 30."""
    rng, rows = random.Random(0), []
    for _ in range(200):
        a, b = rng.randint(2, 40), rng.randint(2, 40)
        if workload.story:
            goods = rng.choice(["apples", "bricks", "candles", "ropes", "tiles", "kettles", "maps"])
            text = (
                f"{a} {goods} arrived at the market on Monday morning, and the stall keeper wrote "
                "the number down before she stacked them under the table. On Tuesday a second cart "
                f"brought {b} more. Nothing was sold, lost or broken on either day. How many "
                f"{goods} does she have now? Give the number."
            )
            prompt = [{"role": "user", "content": text}]
        else:
            question = f"Explain how to add {a} and {b}."
            prompt = [
                {"role": "system", "content": "Be clear."},
                {"role": "user", "content": question},
            ]
        rows.append({"prompt": prompt, "answer": str(a + b)})
    return rows


def conversations() -> list[dict]:
    """The stories, each with a reply of about 20 to 100 tokens."""
    rows = []
    for index, row in enumerate(problems(Language(story=True, max_new_tokens=0))):
        total = int(row["answer"])
        counted = ", ".join(map(str, range(total - index * 7 % 20, total + 1)))
        reply = f"She counts on to the last one: {counted}. So she has {total}."
        rows.append(
            {"prompt": row["prompt"], "completion": [{"role": "assistant", "content": reply}]}
        )
    return rows


def is_right(completion: str, answer: str) -> float:
    return float(re.findall(r"\d+", completion)[-1:] == [answer])
