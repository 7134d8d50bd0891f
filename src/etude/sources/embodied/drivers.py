"""Who acts in an episode: a policy in chunks, or an expert, a policy and a person step by step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from etude.core.batch import Batch, concat, select, to_device
from etude.core.devices import Runtime
from etude.core.embodiment import Embodiment, Observation, single_observation
from etude.core.errors import InputError
from etude.core.interfaces import Outputs
from etude.core.rng import Rng
from etude.core.tree import tree_map
from etude.envs.embodied.scenes import Report
from etude.policies.embodied.policy import EmbodiedPolicy
from etude.rewards.embodied import SuccessReward
from etude.sources.embodied.player import Driver, Turn, take

_HOST = torch.device("cpu")


def as_tensors(obs: Observation) -> Observation:
    return tree_map(torch.as_tensor, obs)


class Acting:
    """Runs a policy `size` rows at a time, and returns tensors in host memory."""

    def __init__(self, policy: EmbodiedPolicy, runtime: Runtime, size: int | None) -> None:
        self.policy, self.runtime, self.size = policy, runtime, size

    def _run(self, function: Callable[..., Any], obs: Observation, *others: Any) -> Any:
        count, parts = len(obs["state"]), []
        with torch.no_grad(), self.runtime.autocast():
            for start in range(0, count, self.size or count):
                given = select((obs, *others), slice(start, start + (self.size or count)))
                parts.append(to_device(function(*to_device(given, self.runtime.device)), _HOST))
        return parts[0] if len(parts) == 1 else concat(parts)

    def digest(self, obs: Observation) -> Observation:
        return self._run(self.policy.digest, obs) if self.policy.caches else obs

    def act(self, obs: Observation, keys: np.ndarray | None) -> Outputs:
        """Sample with `keys`, or take the likeliest."""

        def act(obs: Observation, keys: torch.Tensor | None) -> Outputs:
            return self.policy.act(obs, None, None if keys is None else Rng(keys))[0]

        return self._run(act, obs, None if keys is None else torch.from_numpy(keys))

    def rate(self, obs: Observation) -> Outputs:
        """Ask a head that does not act."""
        return self._run(lambda obs: self.policy.evaluate(obs, obs["state"]), obs)

    def classify(self, obs: Observation) -> torch.Tensor:
        return self.rate(obs)["logit"]


class Exploring(Driver):
    """Samples chunks, and keeps all that RL needs.

    Args:
        values_ends: Value the last observation of every episode, and not only after a time limit.
    """

    def __init__(
        self,
        acting: Acting,
        embodiment: Embodiment,
        reward: SuccessReward | None,
        values_ends: bool = False,
    ) -> None:
        self.acting, self.embodiment, self.reward = acting, embodiment, reward
        self.values_ends = values_ends

    def decide(self, turn: Turn) -> Batch:
        obs = self.acting.digest(as_tensors(turn.obs))
        outputs = self.acting.act(obs, turn.keys)
        executed = torch.from_numpy(self.embodiment.clip(outputs.pop("chunk").numpy()))
        return outputs | {"obs": to_device(obs, _HOST), "executed": executed}

    def review(self, report: Report) -> Batch:
        if self.reward is not None:
            self.reward.rewrite(report)
        if self.acting.policy.critic is None:
            return {}
        # Valuing a final observation here spares the batch its images.
        value = torch.zeros(len(report["mask"]))
        cut = report["truncated"] | (report["terminated"] & self.values_ends)
        if cut.any():
            final = as_tensors(take(report["obs"], cut))
            value[torch.from_numpy(cut)] = self.acting.act(final, None)["value"][:, 0]
        return {"next_value": value}


class Performing(Driver):
    """Acts for an evaluation, on what `show` lets it see. A `reward` also says what succeeds."""

    def __init__(
        self,
        acting: Acting,
        embodiment: Embodiment,
        samples: bool,
        show: Callable[[Turn], Observation],
        reward: SuccessReward | None = None,
    ) -> None:
        self.acting, self.embodiment, self.samples, self.show = acting, embodiment, samples, show
        self.reward = reward

    def decide(self, turn: Turn) -> Batch:
        chunk = self.acting.act(as_tensors(self.show(turn)), turn.keys if self.samples else None)
        return {"executed": torch.from_numpy(self.embodiment.clip(chunk["chunk"].numpy()))}

    def review(self, report: Report) -> Batch:
        if self.reward is not None:
            self.reward.rewrite(report)
            report["success"] = report["rewards"].sum(1)
        return {}


class Stepping(Driver):
    """Keeps every frame, with `action` as its label and whether that was an `intervention`.

    Args:
        acting: The policy, whose chunks are executed one action after another. Without one, the
            expert or the teleoperator acts alone.
        teleoperator: Builds one for a slot. When it acts, the policy's chunk is dropped.
        relabels: Label each step with the expert's action, whoever takes it.
    """

    expert_share = 0.0
    """The chance that the expert takes over a chunk of the policy's."""

    def __init__(
        self,
        embodiment: Embodiment,
        acting: Acting | None = None,
        teleoperator: Callable[[], Any] | None = None,
        *,
        samples: bool = False,
        relabels: bool = False,
        digests: bool = False,
    ) -> None:
        self.embodiment, self.acting, self.teleoperator = embodiment, acting, teleoperator
        self.samples, self.relabels, self.digests = samples, relabels, digests
        self._plans: dict[int, list[np.ndarray | None]] = {}
        self._people: dict[int, Any] = {}
        self.last_seen: Observation = {}

    def _plan(self, turn: Turn, obs: Observation) -> None:
        assert self.acting is not None
        slots = turn.slots.tolist()
        rows = [i for i, s in enumerate(slots) if not (turn.episodes[i].length and self._plans[s])]
        if rows:
            keys = turn.keys[rows]
            chunks = self.acting.act(take(obs, rows), keys if self.samples else None)["chunk"]
            yields = keys / 2**63 < self.expert_share
            for row, chunk, to_expert in zip(rows, chunks.numpy(), yields, strict=True):
                self._plans[slots[row]] = [None] * len(chunk) if to_expert else list(chunk)

    def _ask(self, turn: Turn, row: int, proposed: np.ndarray | None) -> np.ndarray | None:
        assert self.teleoperator is not None
        slot, advice = int(turn.slots[row]), None if turn.advice is None else turn.advice[row]
        if slot not in self._people:
            self._people[slot] = self.teleoperator()
        if not turn.episodes[row].length:
            self._people[slot].reset()
        action = self._people[slot](single_observation(turn.obs, row), proposed, advice)
        if np.shape(action) != (self.embodiment.action_size,) and not (
            action is None and self.acting
        ):
            raise InputError(
                f"The teleoperator gave {action!r}. It must return {self.embodiment.action_size} "
                "numbers, or None to let a policy act, if there is one."
            )
        return action

    def decide(self, turn: Turn) -> Batch:
        obs = as_tensors(turn.obs)
        if self.acting:
            obs = self.acting.digest(obs) if self.digests else obs
            self._plan(turn, obs)
        actions = np.zeros((len(turn.slots), self.embodiment.action_size), np.float32)
        intervened = np.zeros(len(actions), bool)
        for row, slot in enumerate(turn.slots.tolist()):
            action = self._plans[slot].pop(0) if self.acting else None
            action = None if action is None else self.embodiment.clip(action)
            if self.teleoperator and (taken := self._ask(turn, row, action)) is not None:
                action, intervened[row], self._plans[slot] = taken, True, []
            actions[row] = turn.advice[row] if action is None else action  # type: ignore[index]
        actions = self.embodiment.clip(actions)
        label = turn.advice if self.relabels else actions
        columns = {"executed": actions[:, None], "action": label, "intervention": intervened}
        return as_tensors(columns) | {"obs": obs}

    def review(self, report: Report) -> Batch:
        self.last_seen = report["obs"]
        return {"success": torch.from_numpy(report["success"] > 0)}
