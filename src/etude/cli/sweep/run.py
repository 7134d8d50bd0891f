"""Checks every point of a sweep, runs them, and reports their scores across seeds."""

import json
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import etude
from etude.cli.sweep.grid import Point, grid
from etude.cli.sweep.places import log_of, places
from etude.core.config import seconds
from etude.core.console import say, show
from etude.core.errors import EtudeError, InputError
from etude.core.recipe import Draft, parse_arguments, read_recipe
from etude.core.scores import describe_seeds
from etude.run import plots
from etude.run.job import Job
from etude.run.stages.plan import has_stages
from etude.run.stages.run import Stages
from etude.run.stopping import OUT_OF_TIME, Signals

Words = Callable[[Point], list[str] | None]
"""Gives the settings of a point that is about to start, or nothing if the time is up."""


def _checked(recipe: str, point: Point) -> Draft:
    draft = read_recipe(recipe, parse_arguments(point.words))
    try:
        Stages(draft, {}, 0) if has_stages(draft) else Job(draft).require_budget()
    except InputError as error:
        raise InputError(f"With {point.label}: {error}") from None
    return draft


def sweep(recipe: str, words: Sequence[str], fresh: bool, jobs: int | None, on_ray: bool) -> int:
    """Return the exit status. A run that fails does not stop the others."""
    started, points = time.monotonic(), grid(recipe, words)
    if "train.max_time" in points[0].varied:
        raise InputError("train.max_time is for the sweep as a whole. Give it one value.")
    drafts = [_checked(recipe, point) for point in points]
    limit, threads = map(drafts[0].lookup, ("train.max_time", "train.threads"))

    def settings(point: Point) -> list[str] | None:
        if not limit:
            return point.words
        left = int(seconds(limit) - (time.monotonic() - started))
        return [*point.words, f"train.max_time={left}s"] if left > 0 else None

    if on_ray or (jobs or 1) > 1:
        if any(key.startswith("cluster.") for draft in drafts for key in draft.values):
            raise InputError(
                "A run with a cluster block takes all that it names, so such runs take turns. "
                "Leave out --jobs and --ray, or the block."
            )
        with places(on_ray, jobs, int(str(threads)) if str(threads).isdigit() else None) as place:
            command = ["train", recipe, *["--fresh"] * fresh]
            statuses = _side_by_side(command, points, settings, *place)
    else:
        statuses = [_here(recipe, point, settings(point), fresh) for point in points]
    _report([point for point, status in zip(points, statuses, strict=True) if status == 0])
    if failed := [
        p.label for p, s in zip(points, statuses, strict=True) if s not in (0, OUT_OF_TIME)
    ]:
        raise EtudeError(f"{len(failed)} of {len(points)} runs failed: {'; '.join(failed)}.")
    if OUT_OF_TIME in statuses:
        say("Out of time. The same command goes on.")
    return max(statuses)


def _here(recipe: str, point: Point, words: list[str] | None, fresh: bool) -> int:
    if words is None:
        return OUT_OF_TIME
    say(f"\n{point.label}")
    try:
        return (
            0 if etude.train(recipe, parse_arguments(words), fresh=fresh).finished else OUT_OF_TIME
        )
    except EtudeError as error:
        say(f"Error: {error}")
        return error.exit_status
    except Exception:  # in the user's own code
        traceback.print_exc()
        return 1


def _side_by_side(
    command: list[str], points: list[Point], settings: Words, make: Any, jobs: int, threads: int
) -> list[int]:
    children, signals = [], Signals()

    def run(point: Point) -> int:
        if signals.received or (words := settings(point)) is None:
            return OUT_OF_TIME
        children.append(child := make())
        log = log_of(point.folder)
        status = child.run([*command, *words], str(Path.cwd()), str(log.absolute()), threads)
        say(f"{point.label}: " + (f"exit status {status}, see {log}" if status else "done"))
        return int(status)

    try:
        points[0].folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Can't write to {error.filename}: {error.strerror}. Choose another `out`."
        ) from None
    say(f"{len(points)} runs, {jobs} at a time, in {points[0].folder.parent}.")
    with signals.installed(), signals.deferred(), futures.ThreadPoolExecutor(jobs) as pool:
        running = [pool.submit(run, point) for point in points]
        while futures.wait(running, 0.2).not_done:
            while signals.received and children:
                children.pop().stop()
        return [future.result() for future in running]


def _report(points: list[Point]) -> None:
    """Show the final scores of each setting, or of each of its stages, and draw the curves."""
    scores: dict[str, list[dict[str, Any]]] = {}
    drawn: dict[str, list[Path]] = {}
    for point in points:
        label = (
            " ".join(f"{k}={value}" for k, value in point.varied.items() if k != "seed") or "all"
        )
        summary = json.loads((point.folder / "summary.json").read_bytes())
        stages = {f"{label}, {name}": stage for name, stage in summary.get("stages", {}).items()}
        for name, result in (stages or {label: summary}).items():
            if result.get("eval"):
                scores.setdefault(name, []).append(result["eval"])
        if (point.folder / "metrics.jsonl").exists():
            drawn.setdefault(label, []).append(point.folder)
    for name, found in scores.items():
        show(f"{name}: {describe_seeds(found)}")
    if runs := [run for folders in drawn.values() for run in folders]:
        plots.plot(runs, to := runs[0].parent / "curves.png", group=drawn)
        show(f"Wrote {to}")
