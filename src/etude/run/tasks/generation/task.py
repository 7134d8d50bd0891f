"""Connects a pipeline with its prompts and its reward."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

from etude.algorithms.generation import GenerationConfig
from etude.algorithms.imitation import SFT
from etude.core import store
from etude.core.devices import Runtime
from etude.core.errors import InputError
from etude.core.interfaces import AlgorithmConfig
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.data import captions, prompts, shapes
from etude.policies import lora
from etude.policies.checkpoints import locate
from etude.policies.diffusion import folders, tiny
from etude.policies.diffusion.config import PipelineConfig
from etude.policies.diffusion.families import Family
from etude.policies.diffusion.policy import DiffusionPolicy
from etude.policies.diffusion.trail import Trail
from etude.policies.trainable import freeze
from etude.rewards.pictures import PictureScorer
from etude.rewards.reward import Failures
from etude.run.stored import Stored, open_stored
from etude.run.tasks.generation import evaluation, is_pipeline, sheet
from etude.run.tasks.generation.recipe import GenerationRecipe
from etude.run.tasks.prompted import PromptedTask
from etude.sources.generation import CaptionSource, PictureSource, SampleSource
from etude.sources.language.posing import Deck, Posed


class GenerationTask(PromptedTask):
    """Its reward runs beside the sampler, on a cluster too, so that no picture travels."""

    Recipe = GenerationRecipe
    PolicyConfig = PipelineConfig
    defaults = {"policy.name": "diffusion", "algorithm.name": "flow-grpo"}  # noqa: RUF012
    Source, helper = PictureSource, ""
    _adopted = False

    def __init__(self, recipe: Any, policy_part: Any, given: dict[str, Any]) -> None:
        super().__init__(recipe, policy_part, given)
        self.failures = Failures(recipe.reward.in_full())

    def _refusals(self) -> dict[str, Any]:
        algorithm, steps = self.recipe.algorithm, self.recipe.rollout.flow_steps
        name, samples = f"algorithm.name={algorithm.name}", isinstance(algorithm, GenerationConfig)
        return {
            f"{name} does not train a diffusion pipeline. Choose flow-grpo, nft or sft.": (
                not (
                    samples
                    or isinstance(algorithm, SFT.Config)
                    or type(algorithm) is AlgorithmConfig
                )
            ),
            f"{name} learns from a reward. Set reward.name to shapes, compressibility, clip or "
            "module:function.": samples and not self.rewarded,
            f"algorithm.trained_steps is more than rollout.flow_steps={steps}. Lower it.": (
                samples and (algorithm.trained_steps or 0) > steps
            ),
            "rollout.guidance_2 has no effect while rollout.guidance is 1. Raise that, or unset "
            "it.": self.recipe.rollout.guidance_2 and self.recipe.rollout.guidance == 1,
        }

    def read_files(self) -> prompts.Splits:
        data = self.recipe.data
        if not (self.has_epochs or self.recipe.eval.loss):  # or a prompt could be on both sides
            data = data.model_copy(update={"image_keys": []})
        return captions.load_splits(data)

    def absolute_paths(self) -> dict[str, Any]:
        found = prompts.absolute_paths(self.recipe.data.for_the_readers())
        return super().absolute_paths() | found | self.recipe.reward.in_full().absolute_paths()

    def facts(self) -> None:
        return None

    def adopt(self, facts: None) -> None:
        self._adopted = True

    def open(self) -> dict[str, Any]:
        if self._adopted:
            return {}
        self.splits = self.supplies or self.read_files()
        if self.rewarded:
            self.scorer = PictureScorer(self.recipe.reward.in_full(), self.given.get("reward"))
            self.scorer.require_usable(self.splits.checked(), self.recipe.data.path is None)
        return {}

    def _pipeline(self, model: str | None, weights: bool) -> Family:
        """Return a hub name's, a folder's or a run's, with any adapter merged in."""
        if model is None:
            raise InputError(
                "policy.model is not set. Name a pipeline, such as "
                "policy.model=stabilityai/stable-diffusion-3.5-medium."
            )
        if model == tiny.NAME and not Path(model).exists():
            return tiny.tiny_sd3(shapes.WORDS, weights=weights)
        if is_pipeline(model) or (stored := open_stored(model)) is None:
            return folders.read_pipeline(locate(model), weights=weights)
        if stored.trained_weights is not None:
            raise InputError(
                f"policy.model={model} is a checkpoint, and no whole pipeline. Write one with "
                f"`etude export {model} --format hf --to DIR`, or set train.resume_from."
            )
        folders.require_whole(stored.folder)
        return folders.read_pipeline(stored.folder, weights=weights)

    def build_skeleton(self) -> DiffusionPolicy:
        return self.build_policy(weights=False)

    def build_policy(self, stored: Stored | None = None, *, weights: bool = True) -> Any:
        recipe, config, part = self.recipe, self.recipe.policy, self.policy_part
        if not (isinstance(part, type) and issubclass(part, DiffusionPolicy)):
            raise InputError(f"policy.name={config.name} must subclass DiffusionPolicy.")
        self._stored, merged = stored, stored and stored.trained_weights is None and stored.folder
        family = self._pipeline(str(merged) if merged else config.model, weights)
        if weights:
            family.size(recipe.rollout)
        if recipe.rollout.guidance_2 and family.boundary() is None and stored is None:
            raise InputError(
                f"rollout.guidance_2 is for a second transformer, and {config.model} has only one. "
                "Unset it."
            )
        own = recipe.eval.model_dump(include={"flow_steps", "guidance"}, exclude_none=True)
        policy = part(family, recipe.rollout, recipe.rollout.model_copy(update=own))
        policy.draws = not self._adopted
        if merged:
            return policy
        if config.lora:
            policy.add_lora(config.lora, config.lora_alpha, config.lora_targets)
        freeze(policy, config.freeze)
        if stored and stored.trained_weights is not None:
            trained = store.weights(policy, frozen=False)
            store.copy_weights(trained, stored.trained_weights, "The checkpoint")
        if most := getattr(recipe.algorithm, "trail", 0):
            policy.trail = Trail(policy, most, recipe.algorithm.trail_ramp)
        return policy

    def connect(self, policy: Any, runtime: Runtime) -> None:
        super().connect(policy, runtime)
        policy.autocast = runtime.autocast

    def save_policy(self, policy: Any, folder: Path) -> None:
        folders.write_pipeline(policy.family, policy.transformers(), folder)
        if lora.adapted_layers(policy):
            folders.write_adapters(policy.transformers(), folder / folders.ADAPTER)

    def export(self, form: str, folder: Path) -> None:
        policy, stored = self.policy, self._stored
        if form == "hf":
            folders.write_pipeline(policy.family, policy.transformers(), folder)
        elif form != "adapter":
            raise InputError(f"--format {form} is not there for a pipeline. Choose hf or adapter.")
        elif lora.adapted_layers(policy):
            folders.write_adapters(policy.transformers(), folder)
        elif stored and (stored.folder / folders.ADAPTER).is_dir():
            shutil.copytree(stored.folder / folders.ADAPTER, folder, dirs_exist_ok=True)
        else:
            raise InputError("This model has no adapter, as policy.lora was 0. Choose hf.")

    def _deck(self, split: Split) -> Deck:
        """No prompt is too long, as the text encoders cut it."""
        return Deck(self.problems(split), lambda problem: Posed(problem, []), 0, split)

    def examples(self, units: range, split: Split = "train") -> CaptionSource:
        size = self.units() if self.has_epochs else len(units)
        recipe = self.recipe
        return CaptionSource(recipe.data, size, self.policy, self._deck(split), recipe.seed, units)

    def build_source(self, algorithm: Any, units: range | None = None) -> PictureSource:
        if self.has_epochs:
            return self.examples(units or range(self.units()))
        dealing = self._deck("train"), self.recipe.seed, units or range(algorithm.prompts)
        return SampleSource(self.scorer, self.failures, algorithm, self.policy, *dealing)

    def _evaluate(self, split: Split, episodes: int, key: int) -> Scores:
        return evaluation.evaluate(self, split, episodes, key)

    def illustrate(self, folder: Path, before: list[Any], after: Scores) -> Path | None:
        sheet.write(folder / "samples.png", before, after.samples)
        return folder / "samples.png"

    def own_code(self) -> list[Any]:
        return [] if self.scorer is None else self.scorer.own_code()

    def data_fingerprints(self) -> dict[str, str]:
        """Also of the parts that a checkpoint knows nothing of."""
        frozen = self.policy.family.parts(trained=False)
        sums = {name: repr(store.frozen_checksums(part)).encode() for name, part in frozen.items()}
        settings = self.policy.family.pipeline.scheduler.config.items()
        sums["scheduler"] = repr(sorted(item for item in settings if item[0][0] != "_")).encode()
        parts = {f"the pipeline's {n}": hashlib.sha256(x).hexdigest() for n, x in sums.items()}
        return super().data_fingerprints() | parts
