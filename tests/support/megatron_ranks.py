"""Runs functions on several ranks without Ray, so that many cases share one start."""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from etude.algorithms.grpo import GRPO
from etude.core import partition, shards, store
from etude.core.batch import Shared
from etude.core.errors import InputError
from etude.core.ranks import Ranks
from etude.core.recipe import read_recipe
from etude.run.job import Job
from etude.run.learner import Learner
from etude.run.loop import Budget, Position
from etude.run.traces import TRACES
from support.language import ARCHITECTURES, save_tiny_vlm, tiny_model, tiny_tokenizer

_V3 = {"q_lora_rank": 12, "n_routed_experts": 8, "n_group": 4, "topk_group": 2}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0}
_YARN |= {"mscale_all_dim": 1.0, "original_max_position_embeddings": 1024}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
# Two groups of heads for each of two ranks, and heads that are not hidden_size / heads wide.
_GROUPED = {"num_attention_heads": 8, "num_key_value_heads": 4}
_GROUPED |= {"pad_token_id": 40}  # the question mark, which every prompt has
TEXT = [(7 * n * n + n) % 43 for n in range(40)]
MODELS = {
    "llama": ("llama", _GROUPED | {"tie_word_embeddings": True, "rope_parameters": _LLAMA3}),
    "qwen2.5": ("qwen2", _GROUPED | {"num_hidden_layers": 3}),
    "qwen3": ("qwen3", _GROUPED),
    "qwen3-moe": ("qwen3_moe", _GROUPED | {"norm_topk_prob": True}),
    "moonlight": ("deepseek_v3", {"rms_norm_eps": 1e-2}),
    "deepseek-v3": ("deepseek_v3", _V3 | {"num_experts_per_tok": 4, "rope_parameters": _YARN}),
    "qwen2.5-vl": ("qwen2_5_vl", {}),
}


def save_model(folder, name):
    """Norms and biases are random too, so that none can stand in for another."""
    from transformers import AutoModelForImageTextToText

    architecture, changes = MODELS[name]
    if architecture in ARCHITECTURES:
        model = tiny_model(architecture, **changes)
        tiny_tokenizer().save_pretrained(folder)
    else:
        model = AutoModelForImageTextToText.from_pretrained(save_tiny_vlm(folder))
    for tensor in store.weights(model).values():
        if tensor.ndim == 1:
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return str(folder)


def layout(tensor=1, pipeline=1, expert=1):
    sizes = {"tensor": tensor, "pipeline": pipeline, "expert": expert}
    return {"backend.name": "megatron"} | {f"backend.{k}_parallel": n for k, n in sizes.items()}


class Rank(Learner):
    """The first rank of each copy of the model has the rollouts inside."""

    def _workers(self):
        if self.ranks.size == 1:
            return super()._workers()
        units = partition.evenly(range(self.task.units()), self.peers.size)[self.peers.rank]
        return {} if self.fellows.rank else {units: self._acting_copy(units)}

    def _publish(self):
        by_rank = shards.to_wire(self.ranks.gather(super()._publish()))
        return [bucket for some in by_rank for bucket in some]


@contextlib.contextmanager
def learner(recipe, settings, ranks=None, **parts):
    job = Job(read_recipe(recipe, settings), parts)
    job.choose_backend(ranks.size if ranks else 1)
    with job.running(), contextlib.ExitStack() as cleanup:
        yield Rank(job, cleanup, ranks)


def learn(recipe, settings, ranks=None, *, load=None, save=None, **parts):
    """Return each iteration's metrics. `load` and `save` are folders for the state."""
    with learner(recipe, settings, ranks, **parts) as rank:
        position = Position()
        if load:
            state = store.load_state(load)
            rank.backend.load_state_dict(state["backend"])
            rank.source.load_state_dict(state["source"])
            position = Position(**state["position"])
        lines = list(rank.train(Budget(None, rank.job.recipe.train.iterations), position))
        if save:
            state = {"backend": rank.backend.state_dict(), "source": rank.source.state_dict()}
            save.mkdir(exist_ok=True)
            store.save_shard(save, state, rank.ranks.rank)
            if rank.ranks.rank == 0:
                store.save_state(save, state | {"position": vars(position)})
            rank.ranks.gather(None)
    return [line | {"elapsed_s": 0, TRACES: 0} for line in lines]


def converted(recipe, keys, ranks):
    """Return the published weights, and the logits for a text, if this stage makes them."""
    with learner(recipe, keys, ranks) as rank:
        stage, logits = rank.backend.models["policy"], []
        own = stage.logits
        stage.logits = lambda states: logits.append(own(states)) or logits[-1]
        prompts = {"tokens": torch.tensor([TEXT[:1]]), "length": torch.tensor([1])}
        obs = {"prompts": Shared(prompts), "prompt": torch.tensor([0])}
        batch = {"obs": obs | {"length": torch.tensor([len(TEXT) - 1])}}
        rank.backend.score("policy", batch | {"action": torch.tensor([TEXT[1:]])})
        with rank.backend.offloaded():
            parked = sum(p.untyped_storage().nbytes() for p in stage.network.parameters())
        held = sum(p.numel() for p in stage.network.parameters())
        slices = rank.backend.steps["policy"].optimiser._slices.values()
        moments = sum(state["exp_avg"].numel() for _, state in slices)
        return {
            "buckets": list(shards.buckets(rank.backend.published(), 1000)),
            "logits": logits,
            "checksums": store.frozen_checksums(rank.backend.declared["reference"].module),
            "bytes while offloaded": parked,
            "weights": held,
            "moments": moments,
        }


class Twice(GRPO):
    def forward(self, models, minibatch):
        return super().forward(models, minibatch) | super().forward(models, minibatch)


def evaluating_twice(keys, ranks):
    with pytest.raises(InputError) as refusal:
        learn("grpo", keys, ranks, algorithm=Twice)
    return str(refusal.value)


def characters(completion, row):
    return len(completion)


def rarely(completion, row):
    """Most groups are then all alike, so a rank, or a whole step, has nothing to compute."""
    return float(completion[:1] in "78")


def on_ranks(size, cases, folder):
    """Call each case with its `Ranks`, in order. Return what each rank got, by the case's name."""
    folder.mkdir()
    (folder / "cases").write_bytes(cloudpickle.dumps(cases))
    command = [sys.executable, "-m", __name__, str(folder), str(size)]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with contextlib.ExitStack() as stack:
        ranks = [subprocess.Popen([*command, str(rank)], env=variables) for rank in range(size)]
        for rank in ranks:
            stack.callback(rank.kill)
        deadline = time.monotonic() + 900
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert codes == [0] * size
    results = [pickle.loads((folder / f"results-{rank}").read_bytes()) for rank in range(size)]
    return {name: [each[name] for each in results] for name in cases}


def _main(folder, size, rank):
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=size)
    results = {}
    for name, case in pickle.loads((folder / "cases").read_bytes()).items():
        print(f"rank {rank}: {name}", file=sys.stderr)
        results[name] = case(Ranks(rank, size))
    (folder / f"results-{rank}").write_bytes(pickle.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
