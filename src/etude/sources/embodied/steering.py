"""Episodes of a steered policy, as transitions of its small actor: a chunk is one step of those."""

from typing import Any

import torch

from etude.core.batch import Batch
from etude.core.tree import tree_map
from etude.envs.embodied.scenes import Report
from etude.sources.embodied.drivers import Exploring, as_tensors
from etude.sources.embodied.player import Turn, take
from etude.sources.replayed import Stretches


class Steering(Exploring):
    """Keeps what the actor saw in place of the images."""

    def decide(self, turn: Turn) -> Batch:
        outputs: Any = self.acting.act(as_tensors(turn.obs), turn.keys)
        self._seen = outputs["seen"]
        executed = torch.from_numpy(self.embodiment.clip(outputs["chunk"].numpy()))
        return {"obs": outputs["seen"], "action": outputs["action"], "executed": executed}

    def review(self, report: Report) -> Batch:
        super().review(report)
        # Only what follows a time limit is ever valued.
        final = tree_map(lambda x: x.new_zeros(len(report["mask"]), *x.shape[1:]), self._seen)
        if (cut := report["truncated"]).any():
            seen = self.acting.act(as_tensors(take(report["obs"], cut)), None)["seen"]
            tree_map(lambda into, x: into.index_put_((torch.from_numpy(cut),), x), final, seen)
        return {"final_obs": final}


def chunk_stretches(batch: Batch, gamma: float) -> Stretches:
    rewards, last = batch["rewards"] * batch["mask"], batch["last"]
    steps = {name: batch[name] for name in ("obs", "action", "terminated", "length")}
    steps["reward"] = rewards @ gamma ** torch.arange(rewards.shape[1], dtype=rewards.dtype)
    found = steps, last, take(batch["final_obs"], last), batch["episode"][last]
    stretches: Stretches = tree_map(torch.Tensor.numpy, found)
    return stretches
