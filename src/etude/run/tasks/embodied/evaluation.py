"""Scores an embodied policy: in its environment, and on recorded episodes that it never saw."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from etude.core import seeds
from etude.core.console import say, warn
from etude.core.embodiment import Observation, join_rows
from etude.core.errors import InputError
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.core.tree import tree_map
from etude.envs.render import save_gif
from etude.run.tasks.embodied import rating, sources
from etude.run.tasks.protocol import Protocol
from etude.sources.embodied.drivers import Performing
from etude.sources.embodied.player import Player, Start, Turn, queued

if TYPE_CHECKING:
    from etude.run.tasks.embodied.task import EmbodiedTask

_FILMED, _READ = 9, 64


def _acts(task: "EmbodiedTask") -> bool:
    return task.factory is not None and task.acts


def episodes(task: "EmbodiedTask", split: Split) -> int:
    config = task.recipe.eval
    asked = config.episodes if split == "test" else config.validation_episodes
    if config.ablate == "images" and not task.facts().embodiment.cameras:
        raise InputError("eval.ablate=images has nothing to blank, as this policy has no camera.")
    if config.ablate != "none" and task.rates:
        raise InputError("eval.ablate is not for a model that rates frames. Remove it.")
    if _acts(task):
        world = task.factory.world
        return Protocol(task.recipe, world.benchmark, split).episodes(len(world.tasks))
    held = len(task.recordings.splits[split]) if task.recordings else 0
    if not held and asked != 0 and (split != "test" or asked != "auto" or not task.learns):
        raise InputError(
            f"data.held_out={task.recipe.data.held_out} leaves no {split} episode that was not "
            "trained on, and there is no environment to evaluate in. Raise it, give other data, or "
            "set eval.episodes=0 eval.every=0."
        )
    return held if asked == "auto" else min(held, int(asked))


def evaluate(task: "EmbodiedTask", split: Split, count: int) -> Scores:
    scores = task.play(split, count) if _acts(task) else Scores([], count=count)
    if task.recordings:
        held = task.recordings.splits[split]
        held = held if _acts(task) else held[:count]
        for episode, other in zip(held, _donors(task, len(held), 1), strict=True):
            for name, values in _measured(task, episode, held[other]).items():
                scores.measures.setdefault(name, []).extend(values)
    if split == "test" and scores.measures.get("recall") == []:
        warn("No held-out frame shows a success, so there is no recall. Raise data.held_out.")
    return scores


def _donors(task: "EmbodiedTask", count: int, tasks: int) -> np.ndarray:
    """Return whose instruction each episode gets. Tasks that take turns get all equally often."""
    numbers = np.arange(count)
    draws = seeds.keys(seeds.key(task.recipe.eval.seed, "shuffle"), numbers)
    return np.lexsort((draws, numbers % tasks))


def _ablated(obs: Any, what: str, instructions: Callable[[], Any]) -> Any:
    if what == "instruction":
        return obs | {"instruction": instructions()}
    if what == "images":
        return obs | {"images": tree_map(lambda image: image * 0, obs["images"])}
    return obs


def _measured(task: "EmbodiedTask", episode: int, donor: int) -> dict[str, list[float]]:
    recordings = task.recordings
    assert recordings is not None
    if task.rates:
        return rating.measure(task, episode)

    def lent() -> Any:
        instruction = recordings.read(donor, 0, 1, 1)["obs"]["instruction"]
        return instruction.expand(len(frames["mask"]), -1)

    length, parts = recordings.dataset.lengths[episode], []
    for start in range(0, length, _READ):
        frames = recordings.read(episode, start, min(length, start + _READ), task.policy.chunk)
        frames["obs"] = _ablated(frames["obs"], task.recipe.eval.ablate, lent)
        if task.classifies:
            said = task.acting.classify(frames["obs"]) > 0
            parts.append(
                {"right": (said == frames["success"]).numpy(), "success": frames["success"].numpy()}
            )
        else:
            chunk = task.policy.embodiment.clip(
                task.acting.act(frames["obs"], None)["chunk"].numpy()
            )
            errors = np.abs(chunk - frames["action"].numpy()).mean(2)
            parts.append({"errors": errors[frames["mask"].numpy()]})
    found = join_rows(parts)
    if task.classifies:
        right, success = found["right"].astype(float), found["success"]
        return {"recall": right[success].tolist(), "specificity": right[~success].tolist()}
    return {"action_error": [float(found["errors"].mean())] if len(found["errors"]) else []}


def _instructions(player: Player, starts: list[Start]) -> np.ndarray:
    slots, first = next(iter(player.stages.values())), np.zeros(1, np.int64)
    reports = (slots.begin("start", first, first + s.seed, first + s.task)() for s in starts)
    return join_rows([report["obs"]["instruction"] for report in reports])


def played(task: "EmbodiedTask", split: Split, count: int) -> Scores:
    config, world = task.recipe.eval, task.factory.world
    key, tasks = seeds.key(config.seed, "evaluation"), len(world.tasks)
    protocol = Protocol(task.recipe, world.benchmark, split)
    chosen = protocol.starts(count, tasks, lambda n: seeds.episode_seed(key, split, 0, n))
    starts = [Start(n, *start) for n, start in enumerate(chosen)]
    slots = min(count, task.recipe.env.num_envs)
    player = sources.player(task, slots, seeds.key(key, split), tensors=True)
    with contextlib.closing(player):
        if config.ablate == "instruction":
            shuffled = _instructions(player, starts)[_donors(task, count, tasks)]

        def show(turn: Turn) -> Observation:
            numbers = [episode.start.number for episode in turn.episodes]
            return _ablated(turn.obs, config.ablate, lambda: shuffled[numbers])

        reward = None if world.has_reward else sources.success_reward(task)
        driver = Performing(task.acting, world.embodiment, config.temperature > 0, show, reward)
        ended, turns = player.play(queued(starts), driver)
    successes = np.array([episode.success for episode in ended])
    ends = np.cumsum([episode.length for episode in ended])
    actions = np.split(turns["executed"][turns["mask"]].numpy(), ends[:-1])
    scores = Scores(
        [episode.reward for episode in ended],
        None if np.isnan(successes).all() else np.nan_to_num(successes).tolist(),
        tasks=[world.tasks[start.task] for start in starts] if tasks > 1 else None,
        crashed=sum(episode.lost for episode in ended),
        first_actions=[
            ((s.seed, s.task), a) for s, a in zip(starts[:_FILMED], actions, strict=False)
        ],
    )
    return replace(scores, protocol=protocol.described(scores, task.facts().overlap))


def film(factory: Any, scores: Scores, path: Path) -> Path | None:
    """Draw the first episodes side by side. Each ends in a green frame, or a red one."""
    starts, actions = map(list, zip(*scores.first_actions, strict=True))
    if isinstance(frames := factory.film(starts, actions), str):
        say(f"No {path.name}: {frames}")
        return None
    frames = np.pad(frames, ((0, 0), (0, 0), (2, 2), (2, 2), (0, 0)), constant_values=90)
    frames = np.concatenate([frames, frames[-1:].repeat(8, 0)])
    for index, won in enumerate((scores.successes or [])[: len(starts)]):
        tile = frames[-9:, index]
        tile[:, :2] = tile[:, -2:] = tile[:, :, :2] = tile[:, :, -2:] = (
            (0, 190, 0) if won else (220, 0, 0)
        )
    columns = math.ceil(math.sqrt(len(starts)))
    frames = np.pad(frames, ((0, 0), (0, -len(starts) % columns), (0, 0), (0, 0), (0, 0)))
    time, _, height, width, _ = frames.shape
    grid = frames.reshape(time, -1, columns, height, width, 3).transpose(0, 1, 3, 2, 4, 5)
    save_gif(path, list(grid.reshape(time, -1, columns * width, 3)), milliseconds=120)
    return path
