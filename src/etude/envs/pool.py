"""EnvPool: simulators in C++, on threads."""

import importlib.util
import os
import re
import warnings
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from etude.core.errors import InputError, first_line, require, suggest
from etude.core.tree import tree_map
from etude.envs.base import (
    SUCCESS_KEYS,
    Benchmark,
    Envs,
    EpisodeSeeds,
    StepResult,
    final_observations,
    put_rows,
    success_of,
)
from etude.envs.sparse import require_success
from etude.sims.metaworld_tasks import SUITES

if TYPE_CHECKING:
    from etude.envs.factory import EnvConfig

METAWORLD = "metaworld/"
# Where `auto` takes EnvPool: it is faster, and a test holds it to Gymnasium's dynamics.
PREFERRED = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")


def is_installed() -> bool:
    return importlib.util.find_spec("envpool") is not None


def is_metaworld(env_id: str) -> bool:
    return env_id.lower().startswith(METAWORLD)


def replaces_package(config: "EnvConfig") -> bool:
    """EnvPool has single tasks of MetaWorld, in this Python and without their official states."""
    name = str(config.id)
    several = "," in name or name.partition("/")[2].upper() in SUITES
    needs_package = several or config.python or config.url or config.states == "official"
    wanted = config.engine == "envpool" or (config.engine == "auto" and not needs_package)
    return wanted and is_metaworld(name)


def package_options(env_id: str) -> dict[str, Any]:
    """Return what makes a simulator's own package pay as EnvPool does."""
    return {"reward": "dense"} if is_metaworld(env_id) else {}


def benchmark(env_id: str, options: dict[str, Any]) -> Benchmark | None:
    limit = options.get("max_episode_steps", 500)
    return Benchmark([env_id], [limit], []) if is_metaworld(env_id) else None


def pool_id(env_id: str) -> str:
    """Return EnvPool's name for an id. MetaWorld's tasks go by MetaWorld's own names."""
    known = require("envpool", "sim").list_all_envs()
    tasks = {
        METAWORLD + re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name[len(METAWORLD) :]).lower(): name
        for name in known
        if is_metaworld(name)
    }
    if env_id in known:
        return env_id
    if env_id in tasks:
        return tasks[env_id]
    hint = suggest(env_id, tasks if is_metaworld(env_id) else known)
    raise InputError(f"env.id={env_id}: EnvPool has no such task. {hint or 'Try env.engine=auto.'}")


def make_pool(env_id: str, seeds: list[int], threads: int, **options: Any) -> Any:
    if is_metaworld(env_id):  # or else the goal is hidden, although it changes with each episode
        options = {"partially_observable": False} | options
    name, envpool = pool_id(env_id), require("envpool", "sim")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered")
        try:
            pool = envpool.make_gymnasium(
                name, num_envs=len(seeds), num_threads=threads, env_seed=seeds, **options
            )
        except (TypeError, ValueError, RuntimeError) as error:
            known = envpool.make_spec(name).config._fields
            hints = [suggest(key, known) for key in options if key not in known]
            raise InputError(
                f"env.kwargs: EnvPool's {name} refuses them ({first_line(error)[:200]}). "
                + (" ".join(hints).strip() or "Check their names and types.")
            ) from None
        _ = pool.observation_space, pool.action_space  # built on first use, with those warnings
    return pool


def stepping(pool: Any) -> Callable[[np.ndarray], StepResult]:
    """Return what steps every environment of a pool, and reports only their success.

    It passes by EnvPool's Python where it can, during which the simulator's threads stand idle.
    """
    names, specs, ids = list(pool._state_keys), pool.spec.action_array_spec, pool.all_env_ids

    def usual(actions: np.ndarray) -> StepResult:
        obs, reward, terminated, truncated, info = pool.step(actions)
        return obs, reward, terminated, truncated, success_of(info)

    if "obs" not in names or list(specs) != ["env_id", "players.env_id", "action"]:
        return usual
    wanted = itemgetter(*map(names.index, ("obs", "reward", "done", "trunc")))
    reported = [(key, names.index(f"info:{key}")) for key in SUCCESS_KEYS if f"info:{key}" in names]
    shape, dtype = (len(ids), *pool.action_space.shape), specs["action"].dtype

    def direct(actions: np.ndarray) -> StepResult:
        pool._send([ids, ids, actions.astype(dtype, order="C").reshape(shape)])
        obs, reward, done, truncated = wanted(state := pool._recv())
        info = success_of({key: state[at] for key, at in reported}) if reported else {}
        return obs, reward, done > truncated, truncated, info

    return direct


class PoolEnvs(Envs):
    """EnvPool with same-step autoreset.

    EnvPool takes a seed only at construction, so episode k is rebuilt by resetting k times. To
    bound that, an environment moves on to a newly seeded pool every `span` episodes.
    """

    def __init__(
        self,
        env_id: str,
        options: dict[str, Any],
        count: int,
        seeds: EpisodeSeeds,
        threads: int = 0,
        sparse: bool = False,
    ) -> None:
        self.env_id, self.options, self.seeds, self.sparse = env_id, options, seeds, sparse
        self.span = 256 if is_metaworld(env_id) else 65_536  # a reset takes 4 ms, or 20 µs
        self.threads = min(threads or available_cores(), count)
        if self.threads == available_cores() == os.cpu_count():
            # With a thread for every core, pinning stops two from waking on the same one.
            self.options = {"thread_affinity_offset": 0} | options
        self.num_envs = count
        self._episodes = np.zeros(count, np.int64)
        self._pools: dict[int, tuple[Any, Callable[[np.ndarray], StepResult]]] = {}
        self._unused = True
        pool = self._pool(0)
        action = pool.action_space
        if isinstance(action, spaces.Box):  # Gymnasium's versions take float32
            action = spaces.Box(action.low.astype(np.float32), action.high.astype(np.float32))
        super().__init__(count, pool.observation_space, action)

    def _pool(self, number: int) -> Any:
        if number not in self._pools:
            seeds = [self.seeds(env, number) for env in range(self.num_envs)]
            pool = make_pool(self.env_id, seeds, self.threads, **self.options)
            self._pools[number] = pool, stepping(pool)
        return self._pools[number][0]

    def _by_pool(self, rows: np.ndarray) -> list[tuple[Any, np.ndarray]]:
        numbers = self._episodes[rows] // self.span
        return [(self._pool(number), rows[numbers == number]) for number in set(numbers.tolist())]

    def _reset(self, rows: np.ndarray, obs: Any) -> None:
        for pool, part in self._by_pool(rows):
            put_rows(obs, part, pool.reset(part)[0])

    def _step(self, rows: np.ndarray, actions: np.ndarray) -> Any:
        """Step some environments, and return the results in arrays with a row for every one."""
        merged = None
        for pool, part in self._by_pool(rows):
            *arrays, info = pool.step(actions[part], part)
            result = (*arrays, success_of(info))
            merged = merged or tree_map(lambda x: np.zeros_like(x, shape=self._shape(x)), result)
            put_rows(merged, part, result)
        return merged

    def _shape(self, rows: np.ndarray) -> tuple[int, ...]:
        return (self.num_envs, *rows.shape[1:])

    def rebuild(self, episodes: Sequence[int], actions: Sequence[Any]) -> Any:
        self._episodes[:] = episodes
        wanted = set((self._episodes // self.span).tolist()) if self._unused else set()
        self._pools = {number: pool for number, pool in self._pools.items() if number in wanted}
        self._unused = False
        obs = tree_map(lambda s: np.zeros((self.num_envs, *s.shape), s.dtype), self.layout)
        for resets in range((self._episodes % self.span).max() + 1):
            self._reset(np.flatnonzero(self._episodes % self.span >= resets), obs)
        lengths = np.array([len(taken) for taken in actions])
        now = np.zeros_like(self.action_space.sample())
        for time in range(lengths.max()):
            rows = np.flatnonzero(lengths > time)
            now[rows] = [actions[row][time] for row in rows.tolist()]
            put_rows(obs, rows, tree_map(lambda x, rows=rows: x[rows], self._step(rows, now)[0]))
        return obs

    def step(self, actions: np.ndarray) -> StepResult:
        if len(self._pools) == 1:
            ((_, step),) = self._pools.values()
            obs, reward, terminated, truncated, info = step(actions)
        else:
            obs, reward, terminated, truncated, info = self._step(np.arange(self.num_envs), actions)
        if self.sparse:
            won = require_success(info)
            reward, terminated = won.astype(reward.dtype), terminated | won
        done = terminated | truncated
        if np.count_nonzero(done):
            info["final_obs"] = final_observations(obs, done)
            self._episodes += done
            self._reset(np.flatnonzero(done), obs)
            for number in self._pools.keys() - set((self._episodes // self.span).tolist()):
                del self._pools[number]
        return obs, reward, terminated, truncated, info

    def close_extras(self, **_: Any) -> None:
        self._pools.clear()


def available_cores() -> int:
    if "ETUDE_CPU_SLOTS" in os.environ:  # a worker's share of its node
        return int(os.environ["ETUDE_CPU_SLOTS"])
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
