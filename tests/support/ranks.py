"""Actor ranks without Ray, each with its rollouts inside, so that many cases share one start."""

import contextlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import torch.distributed as dist

from etude.core import partition, shards
from etude.core.ranks import Ranks
from etude.core.recipe import read_recipe
from etude.run.job import Job
from etude.run.learner import Learner
from etude.run.loop import Budget, Position


class Rank(Learner):
    def _workers(self):
        if self.ranks.size == 1:
            return super()._workers()
        units = partition.evenly(range(self.task.units()), self.ranks.size)[self.ranks.rank]
        return {units: self._acting_copy(units)}

    def _publish(self):
        by_rank = shards.to_wire(self.ranks.gather(super()._publish()))
        return [bucket for some in by_rank for bucket in some]


def learn(recipe, settings, parts, ranks=None):
    """Return each iteration's metrics, and the bytes of weights and moments that a rank holds."""
    job = Job(read_recipe(recipe, settings), parts)
    with job.running(), contextlib.ExitStack() as cleanup:
        rank = Rank(job, cleanup, ranks)
        lines = list(rank.train(Budget(None, job.recipe.train.iterations), Position()))
        tensors = list(rank.backend.modules.parameters())
        for step in rank.backend.steps.values():
            tensors += (x for kind in step.optimiser.moments.values() for x in kind.values())
        held = sum(shards.local(x).untyped_storage().nbytes() for x in tensors)
    return [line | {"elapsed_s": 0} for line in lines], max(rank.ranks.gather(held))


def on_two_ranks(cases, folder):
    """Return what `learn` gives for each case."""
    Path(folder, "cases").write_bytes(cloudpickle.dumps(cases))
    command = [sys.executable, "-m", __name__, str(folder)]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with contextlib.ExitStack() as stack:
        ranks = [subprocess.Popen([*command, str(rank)], env=variables) for rank in range(2)]
        for rank in ranks:
            stack.callback(rank.kill)
        assert [rank.wait(400) for rank in ranks] == [0, 0]
    return pickle.loads(Path(folder, "results").read_bytes())


def _main(folder, rank):
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    cases = pickle.loads(Path(folder, "cases").read_bytes())
    results = {name: learn(*case, Ranks(rank, 2)) for name, case in cases.items()}
    if rank == 0:
        Path(folder, "results").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
