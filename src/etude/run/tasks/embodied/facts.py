"""Finds out which body a run is about, and what its policy will have seen."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from etude.core import skeleton
from etude.core.embodiment import Embodiment, Normalization, require_match
from etude.core.errors import InputError
from etude.core.rng import borrowed_globals
from etude.policies.embodied import building
from etude.policies.embodied.network import Network, Origin
from etude.run.stored import Stored
from etude.run.tasks.embodied import lineage
from etude.run.tasks.protocol import overlap

if TYPE_CHECKING:
    from etude.run.tasks.embodied.task import EmbodiedTask


@dataclass(frozen=True)
class Facts:
    embodiment: Embodiment
    normalization: Normalization
    demonstrated: int
    trained_episodes: list[str]
    """The signatures of the recorded episodes that this run or one before it learned from."""
    overlap: str
    """Whether they met a benchmark's official initial states."""


def identify(task: "EmbodiedTask", inherited: Stored | None) -> Facts:
    """Settle on one embodiment and normalisation, and hold every side to it.

    Args:
        inherited: The model of Etude's that it reopens or starts from, if there is one.
    """
    config, sides = task.recipe.policy, []
    if task.recordings:
        sides.append((f"the data set {task.recipe.data.path}", task.recordings.embodiment, "data"))
    if task.factory:
        sides.append(
            (f"the environment {task.factory.world.id}", task.factory.world.embodiment, "env")
        )
    normalization = None
    if model := inherited or lineage.exported(config.model):
        embodiment, own = lineage.describe(model)
        sides.append((f"the policy {model.folder}", embodiment, ""))
        normalization = own if inherited else None
    if not sides:
        raise InputError(
            f"{config.model} does not say which robot it drives. Fine-tune it with the recipe "
            "sft and load that run, or evaluate it with env.id or data.path."
        )
    for index, (name, embodiment, section) in reversed(list(enumerate(sides))):
        for other in sides[index + 1 :]:
            require_match((name, embodiment), other[:2], section)
    embodiment = sides[-1][1]
    for _, side, _ in sides:
        embodiment = embodiment.completed_by(side)
    building.require_coherent(config, embodiment)
    recordings, relative = task.recordings if task.learns else None, config.relative_actions
    if normalization is None and not (recordings and task.has_epochs):
        normalization = task.network.published(config, embodiment)
    if normalization is None and recordings:
        auto = config.normalize == "auto"
        kind = task.network.normalization_kind(config) if auto else config.normalize
        normalization = recordings.normalization(kind, relative, _horizon(task, embodiment))
    demonstrated = recordings.frames("train") if recordings else 0
    normalization = normalization or Normalization.from_bounds(embodiment, relative)
    past = _trace_episodes(task, model), overlap(task.recipe, model)
    return Facts(embodiment, normalization, demonstrated, *past)


def _horizon(task: "EmbodiedTask", embodiment: Embodiment) -> int:
    """Return how far ahead the network predicts changes, which only a built one can say."""
    if not task.recipe.policy.relative_actions:
        return 1
    with borrowed_globals(), skeleton.without_weights():
        network: Network = task.network(embodiment, task.recipe.policy, Origin(weights=False))
    return network.horizon


def _trace_episodes(task: "EmbodiedTask", model: Stored | None) -> list[str]:
    """Return what the policy will have been trained on, and keep the past out of its scores."""
    known, recordings = lineage.trained_episodes(model), task.recordings
    if recordings:
        recordings.never_score(known | task.off_limits)
        if task.imitates:
            known |= set(map(recordings.signature, recordings.splits["train"]))
    return sorted(known)
