"""Images and videos, from a pipeline of `diffusers`. Telling such a task imports none of it."""

from pathlib import Path

from etude.algorithms.generation import GenerationAlgorithm
from etude.core.interfaces import Algorithm
from etude.core.recipe import Draft


def is_pipeline(model: str | Path) -> bool:
    """Say whether it is the folder of a pipeline, and no model of Etude's or of a policy."""
    folder = Path(model).expanduser()
    other = any((folder / name).exists() for name in ("etude.json", "config.json"))
    return (folder / "model_index.json").is_file() and not other


def generates(draft: Draft, algorithm: type[Algorithm] | None) -> bool:
    if algorithm is not None and issubclass(algorithm, GenerationAlgorithm):
        return True
    return draft.values.get("policy.name") == "diffusion" or "rollout.guidance_2" in draft.values
