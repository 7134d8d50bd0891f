"""Plays whole episodes with a frozen policy."""

import numpy as np
import torch

from etude.core import seeds
from etude.core.console import warn
from etude.core.scores import Scores
from etude.core.spaces import to_network
from etude.envs.base import Envs
from etude.sources.acting import Acting, as_tensors, require_finite


def play(
    envs: Envs,
    acting: Acting,
    episodes: int,
    *,
    max_steps: int,
    key: int | None = None,
) -> Scores:
    """Score exactly `episodes` episodes.

    Each environment owes a fixed share of them: taking the first ones to finish would favour
    short episodes. An episode succeeds if it reports success at any step.

    Args:
        max_steps: Where an episode is cut if it has not ended.
        key: Seeds the sampling of actions. Without one, the policy takes its likeliest.
    """
    count = envs.num_envs
    owed = np.array([len(share) for share in np.array_split(range(episodes), count)])
    results: dict[tuple[int, int], tuple[float, float]] = {}
    first_actions: list[np.ndarray] = []
    reports_success, cut, lost, time = False, 0, 0, 0
    begun = np.zeros(count, np.int64)
    while owed.any():  # more than once only if an episode is cut
        obs = envs.rebuild(begun.tolist(), [()] * count)
        total, length, won = np.zeros(count), np.zeros(count, np.int64), np.zeros(count, bool)
        playing = owed > 0
        acting.forget(np.ones(count, bool))
        while playing.any():
            obs = to_network(envs.layout, obs)
            require_finite("during evaluation", observation=obs)
            ids = np.arange(time * count, (time + 1) * count)
            keys = None if key is None else torch.from_numpy(seeds.keys(key, ids))
            action, _ = acting(keys, *as_tensors(obs))
            require_finite("during evaluation", action=action)
            if begun[0] == 0:
                first_actions.append(action[0].copy())
            obs, reward, terminated, truncated, info = envs.step(action)
            require_finite("during evaluation", reward=reward)
            time, done = time + 1, terminated | truncated
            acting.forget(done | info.get("idle", False))
            total += reward
            length += ~info["idle"] if "idle" in info else 1
            won |= info.get("success", False)
            reports_success |= "success" in info
            for env in np.flatnonzero(playing & (done | (length >= max_steps))):
                results[int(env), int(begun[env])] = float(total[env]), float(won[env])
                owed[env] -= 1
                begun[env] += 1
                cut += not done[env]
                lost += "lost" in info and bool(info["lost"][env])
                playing[env] = done[env] and owed[env] > 0
            total[done], length[done], won[done] = 0, 0, False
    if cut:
        warn(
            f"{cut} evaluation episodes had not ended after eval.max_steps={max_steps} and were "
            "cut. Give the environment a time limit with env.max_episode_steps."
        )
    # In an order that does not depend on the policy, so that two can be compared pair by pair.
    rewards, successes = map(list, zip(*(results[key] for key in sorted(results)), strict=True))
    reported = successes if reports_success else None
    return Scores(rewards, reported, first_actions=first_actions, crashed=lost)
