"""`etude collect`: records episodes as a LeRobot data set."""

import contextlib
import hashlib
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from etude.core import seeds, store
from etude.core.batch import Batch
from etude.core.config import added_defaults, seconds
from etude.core.console import say, warn
from etude.core.embodiment import Observation, join_rows, unpack_texts
from etude.core.errors import EtudeError, InputError
from etude.core.recipe import Draft, to_yaml
from etude.core.tree import tree_map
from etude.data.lerobot import Writer
from etude.envs.embodied.teleop import require_expert
from etude.run import folder as run_folder
from etude.run import resume
from etude.run.job import Job
from etude.run.stopping import Deadline
from etude.run.summary import Result
from etude.sources.embodied.drivers import Stepping
from etude.sources.embodied.player import Start, queued

_CONTENTS = ("meta", "data", "videos", "images", "config.yaml")
_HOPELESS = 200  # failures in a row
_LARGE_IMAGE = 128


def collection_job(draft: Draft, given: dict[str, Any]) -> Job:
    """Return a job whose `out` is the data set: as given, or else what the recipe would read."""
    draft.values.setdefault("kind", "embodied")
    job = Job(draft, given, learns=False)
    recipe = job.recipe
    by = recipe.collect.by
    if by == "auto" and (recipe.teleop.name != "scripted" or job.task.is_on_robot):
        by = "teleop"
    elif by == "auto":
        by = "policy" if recipe.policy.model else "expert"
    if not recipe.env.id:
        raise InputError("There is nothing to record in. Set env.id, such as env.id=tabletop.")
    if by == "policy" and not recipe.policy.model:
        raise InputError("collect.by=policy needs one. Set policy.model to a run or a model.")
    model = None if by == "expert" else recipe.policy.model
    out = recipe.out or recipe.data.path
    job.settle({"collect.by": by, "policy.model": model, "out": out, "data.path": None})
    return job


def shaping(job: Job) -> dict[str, Any]:
    """Return the keys that decide which episodes are recorded."""
    settings = job.settings()
    sections = ("seed", "env.", "teleop.", *(["policy."] if job.recipe.policy.model else []))
    keys = resume.learning_settings(job.Recipe, settings)
    own = {f"collect.{key}": value for key, value in settings["collect"].items()}
    kept = {key: value for key, value in keys.items() if key.startswith(sections)} | own
    return {
        key: value for key, value in kept.items() if key not in ("collect.episodes", "env.num_envs")
    }


def collect(job: Job, started: float, fresh: bool) -> Result:
    task: Any = job.task
    with job.running(placed=job.recipe.policy.model is not None):
        identity = shaping(job) | task.data_fingerprints()
        if "the starting model" in identity:  # which is known by what it holds, wherever it lies
            del identity["policy.model"]
        digest = hashlib.sha256(
            json.dumps(resume.naming(identity, added_defaults(job.Recipe)), sort_keys=True).encode()
        ).hexdigest()
        folder = Path(job.recipe.out or f"runs/{job.name}-{digest[:8]}").expanduser()
        job.settle({"out": str(folder)})
        driver = _driver(job)
        key, expert = seeds.key(job.recipe.seed, "collect"), task.factory.world.has_expert
        with (
            contextlib.closing(task.player(1, key, advises=expert)) as player,
            run_folder.locked(folder),
        ):
            if fresh:
                run_folder.set_aside(folder, _CONTENTS)
            writer = _writer(job, folder, identity)
            (folder / "meta").mkdir(exist_ok=True)  # marks it before there is an episode
            store.write_text(folder / "config.yaml", to_yaml(job.settings()))
            finished = _record(job, player, driver, writer, started)
    summary = {"episodes": writer.episodes, "frames": writer.frames}
    summary |= {name: writer.notes[name] for name in ("successes", "attempts")}
    if job.recipe.log.progress:
        say(
            "{episodes} episodes of {frames} frames, {successes} successful, are in ".format(
                **summary
            )
            + f"{folder}."
        )
    return Result(folder, summary, finished)


def _driver(job: Job) -> Stepping:
    task: Any = job.task
    config, world = job.recipe.collect, task.factory.world
    if config.by == "expert":
        require_expert(world, "collect.by=expert")
    elif config.expert_share:
        require_expert(world, "collect.expert_share")
        if config.by == "teleop":
            raise InputError("collect.expert_share replaces a policy, not a person. Remove it.")
    acting = task.acting if job.recipe.policy.model else None
    return task.stepping(acting, operated=config.by == "teleop", samples=config.sample)


def list_changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    return "".join(
        f"\n  - {key} has changed"
        if " " in key
        else f"\n  - {key} was {json.dumps(old[key])} and is now {json.dumps(value)}"
        for key, value in new.items()
        if old.get(key, value) != value
    )


def _writer(job: Job, folder: Path, identity: dict[str, Any]) -> Writer:
    if run_folder.is_run(folder):
        raise InputError(f"out={folder} is a run. Choose another folder for the data set.")
    if (folder / "config.yaml").exists() and not (folder / "meta").exists():
        raise InputError(
            f"out={folder} is no data set, and its config.yaml would be lost. Choose another."
        )
    embodiment, video = job.task.factory.world.embodiment, job.recipe.collect.video  # type: ignore[attr-defined]
    if video == "auto":
        video = any(min(size) >= _LARGE_IMAGE for size in embodiment.cameras.values())
    notes = {"settings": identity, "attempts": 0, "successes": 0}
    writer = Writer(folder, embodiment, video=video, notes=notes)
    if listed := list_changes(added_defaults(job.Recipe) | writer.notes["settings"], identity):
        if not job.recipe.train.allow_changes:
            raise resume.ChangedError(
                f"The episodes in {folder} were recorded differently:{listed}\nUndo that, set them "
                "aside with --fresh, or add to them with train.allow_changes=true."
            )
        warn(f"Adding to {folder} despite these changes:{listed}")
        writer.notes = writer.notes | {"settings": identity}
    return writer


def _record(job: Job, player: Any, driver: Stepping, writer: Writer, started: float) -> bool:
    """Play one episode after another, and write each as it ends. Return false if time ran out."""
    recipe, config, notes = job.recipe, job.recipe.collect, dict(writer.notes)
    tasks, said = job.task.factory.world.tasks, time.monotonic()  # type: ignore[attr-defined]
    deadline = Deadline(recipe.train.max_time and seconds(recipe.train.max_time), started)
    if recipe.log.progress and writer.episodes < config.episodes:
        say(
            f"Recording episodes {writer.episodes + 1} to {config.episodes} in {recipe.out}. Each "
            "is saved as it ends, and the same command goes on."
        )
    while writer.episodes < config.episodes:
        seed = seeds.episode_seed(player.key, "train", 0, notes["attempts"])
        task = writer.episodes % len(tasks)
        driver.expert_share = float(seeds.key(seed, "expert") / 2**63 < config.expert_share)
        (episode,), turns = player.play(queued([Start(notes["attempts"], seed, task)]), driver)
        notes["attempts"] += 1
        if episode.lost:
            warn("That episode was cut short, and is left out.")
        if not episode.lost and (episode.success > 0 or config.keep == "all"):
            notes["successes"] += episode.success > 0
            closing = driver.last_seen if config.closing_frame else None
            writer.add(**_frames(turns, closing), notes=dict(notes))
        elif notes["attempts"] - writer.notes["attempts"] >= _HOPELESS:
            raise EtudeError(
                f"{_HOPELESS} episodes of '{tasks[task]}' in a row have failed, and tasks take "
                "turns. Leave it out, check that the environment reports info['success'], or set "
                "collect.keep=all."
            )
        if recipe.log.progress and time.monotonic() - said > 10:
            said = time.monotonic()
            say(f"Recorded {writer.episodes} of {config.episodes} episodes.")
        if deadline.would_overrun() and writer.episodes < config.episodes:
            say("Out of time. The same command goes on.")
            return False
    return True


def _frames(turns: Batch, closing: Observation | None) -> dict[str, Any]:
    turns = tree_map(lambda x: x.numpy(), turns)
    obs, action = turns["obs"], turns["action"]
    columns = {
        "next.reward": turns["rewards"][:, 0],
        "next.done": turns["terminated"] | turns["truncated"],
        "next.success": turns["success"],
        "intervention": turns["intervention"],
    }
    if closing is not None:  # it repeats the last action, and its flags are false
        obs, action = join_rows([obs, closing]), np.concatenate([action, action[-1:]])
        columns = {name: np.pad(values, (0, 1)) for name, values in columns.items()}
    texts, index = unpack_texts(obs["instruction"])
    return obs | {"instruction": [texts[i] for i in index], "action": action, "columns": columns}
