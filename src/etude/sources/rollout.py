"""Experience from stepping environments with the current policy."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import torch

from etude.core import seeds, timeline
from etude.core.batch import Batch, Shared, concat, num_rows, select
from etude.core.console import warn
from etude.core.devices import Runtime
from etude.core.spaces import network_dtype, to_network
from etude.core.tree import fill, leaves, pick, tree_map, walk
from etude.envs.base import Envs
from etude.policies.control import ControlPolicy
from etude.sources.acting import Acting, as_tensors, is_finite, require_finite
from etude.sources.divisible import Divisible, Records, State
from etude.sources.episodes import Episodes

_BY_ENV = {"episodes", "memory"}


class EnvSource(Divisible):
    """A batch holds equally many consecutive steps of one environment after another."""

    @staticmethod
    def summarise(records: Records) -> dict[str, float]:
        if not records.get("reward"):
            return {}
        means = Divisible.summarise(records)
        if not means.pop("reports_success"):  # a task may report it only when it succeeds
            del means["success"]
        return {"reward": means["reward"], "episodes": len(records["reward"])} | means

    @staticmethod
    def steps_in(batch: Batch) -> int:
        return int(batch["weight"].count_nonzero())

    @staticmethod
    def costs(batch: Batch) -> list[int]:
        return [1] * int(batch["env"][-1] - batch["env"][0] + 1)

    @staticmethod
    def cut(batch: Batch, units: range) -> Batch:
        length = num_rows(batch) // len(EnvSource.costs(batch))
        start, stop = units.start * length, units.stop * length
        ends = slice(int(batch["last"][:start].sum()), int(batch["last"][:stop].sum()))
        final = Shared(select(dict(batch["final"]), ends))
        return select(batch, slice(start, stop)) | {"final": final}

    @staticmethod
    def join(batches: Sequence[Batch]) -> Batch:
        return batches[0] if len(batches) == 1 else concat(batches)

    @staticmethod
    def cut_state(state: State, units: range, total: int) -> State:
        if "episodes" not in state:  # no environment has been stepped
            return state
        if len(state["episodes"]["number"]) != total:  # env.num_envs changed
            return state | {"obs": []}
        rows = slice(units.start, units.stop)
        obs = [leaf[rows] for leaf in state["obs"]]
        return state | {"obs": obs} | {k: select(state[k], rows) for k in _BY_ENV & state.keys()}

    @staticmethod
    def join_states(states: Sequence[State]) -> State:
        if "episodes" not in states[0]:
            return states[0]
        flags = {key: any(s[key] for s in states) for key in ("reports_success", "fell_back")}
        obs = list(concat([tuple(state["obs"]) for state in states]))
        joined = {key: concat([s[key] for s in states]) for key in _BY_ENV & states[0].keys()}
        return states[0] | flags | {"obs": obs} | joined


class NoEnvs(EnvSource):
    """Stands in for the rollouts of a run that never steps an environment."""

    def collect(self, version: int) -> Batch:
        return {}

    def records(self) -> Records:
        return {}

    def state_dict(self) -> State:
        return {"steps": self.steps}

    def load_state_dict(self, state: State) -> None:
        self.steps = state["steps"]


class RolloutSource(EnvSource):
    """Steps `envs`, which are the run's environments from `first` on, of `total` in all.

    Batches that begin within the run's first `random_steps` have uniform actions.
    """

    def __init__(
        self,
        envs: Envs,
        policy: ControlPolicy,
        runtime: Runtime,
        length: int,
        seed: int,
        first: int = 0,
        total: int | None = None,
        random_steps: int = 0,
    ) -> None:
        self.envs, self.length, self._random_steps = envs, length, random_steps
        self.units, self._total = range(first, first + envs.num_envs), total or envs.num_envs
        self._numbers = np.array(self.units)
        self.acting = Acting(policy, runtime)
        self.acting.forget(np.ones(envs.num_envs, bool))
        self.episodes = Episodes(envs.num_envs)
        self._key = seeds.key(seed, "act")
        self._reports_success = False
        self._paths = [path for path, _ in walk(envs.layout)]
        self._obs = self._observe(envs.reset()[0])

    def _observe(self, obs: Any) -> Any:
        obs = to_network(self.envs.layout, obs)
        require_finite("after a reset", self._numbers, observation=obs)
        return obs

    def collect(self, version: int) -> Batch:
        collecting = self.collecting(version)
        try:
            while True:
                next(collecting)
        except StopIteration as finished:
            return finished.value

    def collecting(self, version: int) -> Generator[None, None, Batch]:
        """Collect a batch, and yield whenever the environments have begun a step."""
        length, layout = self.length, self.envs.layout
        samples = np.arange(self.clock, self.clock + length)[:, None] * self._total + self._numbers
        keys = torch.from_numpy(seeds.keys(self._key, samples))
        steps, obs, outputs, finals = yield from self._step(keys)
        names = ["action"] if self._is_random() else self.acting.names
        self.clock += length
        self._obs = fill(layout, (leaf[-1].copy() for leaf in obs))

        steps = {name: array.swapaxes(0, 1) for name, array in steps.items()}
        done, real = steps["terminated"] | steps["truncated"], ~steps["idle"]
        numbers = self.episodes.add(
            steps["reward"], done, steps["success"], real, steps["executed"]
        )
        self.steps += int(real.sum())

        last = done | steps["idle"]
        last[:, -1] = True
        envs, times = last.nonzero()
        final = [leaf[times + 1, envs] for leaf in obs]
        for row in (ends := done[envs, times].nonzero()[0].tolist()):
            ended = finals[times[row]][envs[row]]
            for leaf, path in zip(final, self._paths, strict=True):
                leaf[row] = pick(ended, path)
        if ends:
            which = self._numbers[envs]
            require_finite("at the end of an episode", which, observation=fill(layout, final))

        env = self._numbers[:, None].repeat(length, 1)
        columns = {
            "obs": fill(layout, (leaf[:-1].swapaxes(0, 1) for leaf in obs)),
            "executed": steps["executed"],
            "reward": steps["reward"].astype(np.float32),
            "terminated": steps["terminated"],
            "truncated": steps["truncated"],
            "last": last,
            "weight": real.astype(np.float32),
            "env": env,
            "episode": numbers * self._total + env,
            "group": samples.T,
            "agent": np.zeros(env.shape, env.dtype),
            "version": np.full(env.shape, version, env.dtype),
        }
        batch: Batch = tree_map(_rows, columns)
        for name, series in zip(names, zip(*outputs, strict=True), strict=True):
            batch[name] = torch.stack(series, 1).flatten(0, 1)
        batch["final"] = Shared(obs=fill(layout, map(torch.from_numpy, final)))
        return batch

    def _step(self, keys: torch.Tensor) -> Generator[None, None, tuple[Any, ...]]:
        """Step T times. Return [T, N] records, [T + 1, N] observations, outputs and final ones."""
        shape, space = (self.length, self.envs.num_envs), self.envs.single_action_space
        flags = ("terminated", "truncated", "success", "idle")
        steps = {name: np.zeros(shape, bool) for name in flags} | {
            "reward": np.zeros(shape),
            "executed": np.zeros(shape + (space.shape or ()), space.dtype),
        }
        obs = [
            np.empty((shape[0] + 1, shape[1], *leaf.shape), network_dtype(leaf))
            for leaf in leaves(self.envs.layout)
        ]
        for series, first in zip(obs, leaves(self._obs), strict=True):
            series[0] = first
        inputs = list(
            zip(keys.unbind(), *(x.unbind() for x in as_tensors(tuple(obs))), strict=False)
        )
        self.acting.refresh(inputs[0][0], inputs[0][1:])
        chooses = self.acting.at_random if self._is_random() else self.acting

        # This loop is the hot path, so it looks nothing up twice.
        parts = [(x, path, x.dtype.kind == "f") for x, path in zip(obs, self._paths, strict=True)]
        rewards, executed = steps["reward"], steps["executed"]
        terminations, truncations = steps["terminated"], steps["truncated"]
        act, begin = timeline.timed("act", chooses), self.envs.begin
        continuous, remembers = executed.dtype.kind == "f", self.acting.policy.remembers
        outputs, finals = [], {}
        for t, arguments in enumerate(inputs):
            action, output = act(*arguments)
            if continuous and not is_finite(action):
                require_finite(self._where(t), self._numbers, action=action)
            outputs.append(output)
            executed[t] = action
            finish = begin(action)
            yield
            seen, rewards[t], terminations[t], truncations[t], info = finish()
            for series, path, floating in parts:
                series[t + 1] = pick(seen, path) if path else seen
                if floating and not is_finite(series[t + 1]):
                    now = fill(self.envs.layout, (x[t + 1] for x in obs))
                    require_finite(self._where(t), self._numbers, observation=now)
            if info:
                finals[t] = info.get("final_obs")
                for name in info.keys() & {"success", "idle"}:
                    steps[name][t] = info[name]
                self._reports_success |= "success" in info
            if remembers:
                self.acting.forget(terminations[t] | truncations[t] | steps["idle"][t])
        for t in () if is_finite(rewards) else range(self.length):
            require_finite(self._where(t), self._numbers, reward=rewards[t])
        return steps, obs, outputs, finals

    def _is_random(self) -> bool:
        return self.clock * self._total < self._random_steps

    def _where(self, t: int) -> str:
        return f"at its step {self.clock + t + 1}"

    def records(self) -> Records:
        finished, self.episodes.finished = self.episodes.finished, []
        reward, length, success = np.reshape(finished, (-1, 3)).T.tolist()
        records = {"reward": reward, "episode_length": length, "success": success}
        return records | {"reports_success": [self._reports_success]}

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "time": self.clock,
            "reports_success": self._reports_success,
            "fell_back": self.acting.fell_back,
            "obs": as_tensors(self._obs),
            "episodes": self.episodes.state_dict(),
        } | ({} if self.acting.memory is None else {"memory": self.acting.memory.cpu()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "episodes" not in state:
            return
        self.steps, self.clock = state["steps"], state["time"]
        self._reports_success, self.acting.fell_back = state["reports_success"], state["fell_back"]
        episodes, stored = self.episodes, [leaf.numpy() for leaf in state["obs"]]
        if [leaf.shape for leaf in stored] == [leaf.shape for leaf in leaves(self._obs)]:
            episodes.load_state_dict(state["episodes"])
            self._obs = self._observe(self.envs.rebuild(episodes.number.tolist(), episodes.taken()))
            if all(map(np.array_equal, stored, leaves(self._obs))):
                if self.acting.memory is not None:
                    self.acting.memory = state["memory"].to(self.acting.memory.device, copy=True)
                return
        else:
            episodes.number[:] = max(state["episodes"]["number"])
        warn("Replaying the episodes in flight did not reproduce them, so they start afresh.")
        episodes.abandon()
        self.acting.forget(np.ones(self.envs.num_envs, bool))
        self._obs = self._observe(self.envs.rebuild(episodes.number.tolist(), episodes.taken()))

    def close(self) -> None:
        self.envs.close()


def _rows(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array).reshape(-1, *array.shape[2:]))
