"""Trains one library on one workload, and prints when each iteration ended.

Usage: python sides.py SIDE WORKLOAD THREADS ITERATIONS [ETUDE_KEY=VALUE ...]

With ITERATIONS_PER_TURN set, it waits for a line of input after each such stretch.
"""

import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import workloads
from workloads import (
    GROUP_SIZE,
    MICRO_BATCH,
    MODEL,
    NUM_ENVS,
    PROMPTS,
    WORKLOADS,
    Control,
    Soft,
    Tuning,
)

Tick = Callable[..., None]


def etude_settings(workload: Any, folder: Path) -> tuple[str, dict[str, Any]]:
    common = {"out": folder / "run", "eval.episodes": 0, "log.progress": False}
    if isinstance(workload, Soft):
        sizes = dict.fromkeys(
            ("algorithm.rollout_steps", "algorithm.start_steps"), workload.rollout_steps
        )
        return "sac", common | sizes | {"env.id": workload.env, "train.compile": True}
    if isinstance(workload, Control):
        return "ppo", common | {
            "env.id": workload.env,
            "env.num_envs": NUM_ENVS,
            "algorithm.rollout_steps": workload.rollout_steps,
            "algorithm.minibatch_size": workload.minibatch_size,
            "algorithm.epochs": workload.epochs,
            "algorithm.lr_schedule": "constant",
            "train.compile": True,
        }
    if isinstance(workload, Tuning):
        data = folder / "conversations.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in workloads.conversations()))
        sizes = {"algorithm.minibatch_size": workload.examples}
        return "sft", common | sizes | {"policy.model": MODEL, "data.path": data}
    data = folder / "problems.jsonl"
    data.write_text("\n".join(map(json.dumps, workloads.problems(workload))))
    return "grpo", common | {
        "policy.model": MODEL,
        "data.path": data,
        "reward.extract": "last_number",
        "rollout.max_new_tokens": workload.max_new_tokens,
        "algorithm.prompts": PROMPTS,
        "algorithm.group_size": GROUP_SIZE,
        "algorithm.skip_equal_groups": False,
        "backend.micro_batch_size": MICRO_BATCH,
    }


def run_etude(workload: Any, threads: int, iterations: int, folder: Path, tick: Tick) -> None:
    import etude
    from etude.core.recipe import parse_arguments

    recipe, settings = etude_settings(workload, folder)
    settings |= {"train.iterations": iterations, "train.threads": threads}

    def callback(metrics: dict[str, Any], _: Any) -> None:
        tick(metrics.get("completion_length") or metrics.get("trained_tokens"))

    etude.train(recipe, settings | parse_arguments(sys.argv[5:]), callbacks=[callback])


def _make_env(name: str) -> Any:
    import gymnasium

    if name.startswith("metaworld/"):
        import metaworld  # noqa: F401 - registers the id

        return gymnasium.make("Meta-World/MT1", env_name=name.removeprefix("metaworld/"))
    return gymnasium.make(name)


def _run_baselines(cls: Any, workload: Control, iterations: int, tick: Tick, **policy: Any) -> None:
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    class Timed(cls):
        def train(self) -> None:
            super().train()
            tick()

    envs = VecNormalize(DummyVecEnv([lambda: _make_env(workload.env)] * NUM_ENVS))
    model = Timed(
        "MlpPolicy",
        envs,
        n_steps=workload.rollout_steps,
        batch_size=workload.minibatch_size,
        n_epochs=workload.epochs,
        policy_kwargs={"net_arch": [64, 64], **policy},
        device="cpu",
    )
    model.learn(iterations * workload.rollout_steps * NUM_ENVS)


def _run_soft(cls: Any, workload: Soft, iterations: int, tick: Tick) -> None:
    from stable_baselines3.common.callbacks import BaseCallback

    class Timer(BaseCallback):
        def _on_step(self) -> bool:
            if self.num_timesteps % workload.rollout_steps == 0:
                tick()
            return True

    start = (
        workload.rollout_steps - 2
    )  # so that the first iteration ends with an update, as Etude's
    model = cls("MlpPolicy", _make_env(workload.env), learning_starts=start, device="cpu")
    model.learn(iterations * workload.rollout_steps, Timer())


def run_sb3(workload: Any, threads: int, iterations: int, folder: Path, tick: Tick) -> None:
    from stable_baselines3 import PPO, SAC

    if isinstance(workload, Soft):
        return _run_soft(SAC, workload, iterations, tick)
    _run_baselines(PPO, workload, iterations, tick)


def run_sbx(workload: Any, threads: int, iterations: int, folder: Path, tick: Tick) -> None:
    from flax.linen import tanh
    from sbx import PPO, SAC

    if isinstance(workload, Soft):
        return _run_soft(SAC, workload, iterations, tick)
    _run_baselines(PPO, workload, iterations, tick, activation_fn=tanh)


def run_zerorl(workload: Any, threads: int, iterations: int, folder: Path, tick: Tick) -> None:
    from zerorl.algorithms.ppo import easy_train_ppo
    from zerorl.config import AlgoConfig, TrainConfig

    config = TrainConfig(
        "model",
        "benchmark",
        str(folder),
        timestamp=iterations * workload.rollout_steps * NUM_ENVS,
        rollout_steps=workload.rollout_steps,
        num_envs=NUM_ENVS,
        normalize=True,
    )
    algorithm = AlgoConfig(batch_size=workload.minibatch_size, epochs=workload.epochs, ent_coef=0.0)
    trainer = easy_train_ppo(workload.env, config, algorithm)
    update = trainer.update_weights

    def timed(*arguments: Any, **options: Any) -> Any:
        result = update(*arguments, **options)
        tick()
        return result

    trainer.update_weights = timed
    trainer.train()


def run_trl(workload: Any, threads: int, iterations: int, folder: Path, tick: Tick) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

    lengths = []

    def reward(completions: list, answer: list, completion_ids: list, **_: Any) -> list[float]:
        lengths.append(sum(map(len, completion_ids)) / len(completion_ids))
        return [
            workloads.is_right(c[0]["content"], a) for c, a in zip(completions, answer, strict=True)
        ]

    class Timer(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick(lengths[-1] if lengths else None)

    common = {
        "output_dir": str(folder),
        "max_steps": iterations,
        "per_device_train_batch_size": MICRO_BATCH,
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": False,
        "gradient_checkpointing": False,  # on by default, and slower
        "use_cpu": True,
        "report_to": "none",
        "save_strategy": "no",
    }
    if isinstance(workload, Tuning):
        config = SFTConfig(gradient_accumulation_steps=workload.examples // MICRO_BATCH, **common)
        data = Dataset.from_list(workloads.conversations())
        SFTTrainer(MODEL, config, train_dataset=data, callbacks=[Timer()]).train()
        return
    config = GRPOConfig(
        num_generations=GROUP_SIZE,
        gradient_accumulation_steps=PROMPTS * GROUP_SIZE // MICRO_BATCH,
        max_completion_length=workload.max_new_tokens,
        loss_type="grpo",
        lr_scheduler_type="constant",
        **common,
    )
    data = Dataset.from_list(workloads.problems(workload))
    GRPOTrainer(MODEL, reward, config, data, callbacks=[Timer()]).train()


def main() -> None:
    side, name, threads, iterations = sys.argv[1:5]
    result: dict[str, Any] = {"ends": [], "resumes": [], "tokens": [], "peak_bytes": []}
    turn = int(os.environ.get("ITERATIONS_PER_TURN", 0))

    def tick(tokens: float | None = None) -> None:
        result["ends"].append(time.time())
        result["tokens"].append(tokens)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        result["peak_bytes"].append(peak * (1 if sys.platform == "darwin" else 1024))
        if turn and len(result["ends"]) % turn == 0:
            print("\nwaiting", flush=True)
            sys.stdin.readline()
        result["resumes"].append(time.time())

    import torch

    torch.set_num_threads(int(threads))
    with tempfile.TemporaryDirectory() as folder:
        globals()[f"run_{side}"](WORKLOADS[name], int(threads), int(iterations), Path(folder), tick)
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main()
