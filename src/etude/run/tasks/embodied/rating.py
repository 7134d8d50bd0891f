"""Trains a value model or an ensemble on recorded episodes, scores it, and has it rate them."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from etude.algorithms.cfg import Cfg
from etude.algorithms.imitation import RatingConfig
from etude.algorithms.recap import Recap
from etude.algorithms.steam import Steam
from etude.core import seeds
from etude.core.batch import Batch, concat, select
from etude.core.interfaces import Outputs
from etude.core.refusals import refuse_first
from etude.core.rng import Rng
from etude.data.labels import Labels
from etude.data.recordings import Recordings
from etude.data.stream import draw_offsets

if TYPE_CHECKING:
    from etude.run.tasks.embodied.task import EmbodiedTask

_READ = 256


def method(task: "EmbodiedTask") -> Recap | Steam:
    """Return the algorithm as it trained the model. One that the model names is not imported."""
    kind: Any = Recap if task.recipe.policy.head == Recap.Config.head else Steam
    keys = dict(task.recipe.algorithm) if task.learns else task.trained_by
    return kind(kind.Config(**{k: v for k, v in keys.items() if k in kind.Config.model_fields}))


def stride(task: "EmbodiedTask") -> int:
    """Return how far apart the frames of a pair may be, or 0 if the model looks at one."""
    return getattr(method(task).config, "stride", 0) if task.rates else 0


def require_coherent(task: "EmbodiedTask") -> None:
    """Refuse keys of rating and guidance that contradict each other."""
    recipe, config = task.recipe, task.recipe.algorithm
    name, head = f"algorithm.name={config.name}", getattr(recipe.policy, "head", "flow")
    wanted, guided = getattr(config, "head", None), isinstance(config, Cfg.Config)
    span = 2 * config.stride if wanted == head == Steam.Config.head else 0
    refusals = {
        f"{name} trains policy.head={wanted}, with policy.name=vla. Set those.": (
            wanted and wanted != head
        ),
        f"policy.head={head} does not act, and {name} can't train it. Use the recipe recap-value "
        "or steam-value.": task.learns and task.rates and not wanted,
        f"policy.guidance steers a flow, and this head is {head}. Set policy.head=flow, or leave "
        "the key unset.": recipe.policy.guidance is not None and head != "flow",
        f"{name} needs data.labels, the folder of a stage with `job: label`. The recipes recap and "
        "steam have all stages.": guided and not recipe.data.labels,
        f"{name} trains a policy to be guided. Set policy.guidance=1.": (
            guided and recipe.policy.guidance is None
        ),
        f"{name} has no use for data.labels. Remove that, or use the recipe cfg.": (
            task.learns and recipe.data.labels and not guided
        ),
        f"policy.bins must be even, and divide twice algorithm.stride. Set policy.bins={span}.": (
            span and (recipe.policy.bins % 2 or span % recipe.policy.bins)
        ),
    }
    refuse_first(refusals)


def annotate(task: "EmbodiedTask", recordings: Recordings) -> dict[str, int]:
    """Have the recordings give what the algorithm learns from. Return the keys that they settle."""
    config = task.recipe.algorithm
    if isinstance(config, Cfg.Config):
        recordings.annotate = Labels(task.recipe.data.labels, recordings)
    if not isinstance(config, RatingConfig):
        return {}
    if isinstance(config, Recap.Config):
        recordings.require_outcomes()
    recordings.annotate = recordings.outcomes
    return {"algorithm.longest": recordings.longest()} if config.longest == "auto" else {}


def _rated(task: "EmbodiedTask", episode: int, stride: int, drawn: bool) -> tuple[Outputs, Batch]:
    """Return what the model says of each frame, and what is known of it.

    With a `stride`, each is paired with one that far on, or with one that is `drawn` up to there.
    """
    recordings = task.recordings
    assert recordings is not None
    facts = {name: torch.from_numpy(x) for name, x in recordings.outcomes(episode).items()}
    length, parts = len(facts["won"]), []
    rng = Rng(torch.from_numpy(seeds.keys(episode, np.arange(length))))
    following = facts["following"]
    facts["offset"] = draw_offsets(following, stride, rng) if drawn else following.clamp(max=stride)
    for start in range(0, length, _READ):
        seen = recordings.read(episode, start, min(length, start + _READ + stride), 1)["obs"]
        rows = torch.arange(min(_READ, length - start))
        later = {"later": select(seen, rows + facts["offset"][start + rows])} if stride else {}
        parts.append(task.acting.rate(select(seen, rows) | later))
    return concat(parts), facts


def measure(task: "EmbodiedTask", episode: int) -> dict[str, list[float]]:
    """Return the episode's mean of each term of the loss."""
    algorithm: Any = method(task)
    outputs, facts = _rated(task, episode, stride(task), drawn=True)
    counts = algorithm.prepare(facts | {"weight": torch.ones(len(facts["won"]))}, None)["weight"]
    terms = algorithm.loss(outputs, facts) if counts.any() else {}
    return {name: [float(values[counts > 0].mean())] for name, values in terms.items()}


def advantages(task: "EmbodiedTask", episode: int) -> np.ndarray:
    return method(task).advantages(*_rated(task, episode, stride(task), drawn=False)).numpy()
