"""Connects a policy that emits chunks with its recordings and its environment."""

import inspect
from dataclasses import asdict
from pathlib import Path
from typing import Any

from etude.core import interfaces, store
from etude.core.console import warn
from etude.core.errors import InputError
from etude.core.interfaces import (
    AlgorithmConfig,
    GroupConfig,
    ImitationConfig,
    LabellingConfig,
    RolloutConfig,
)
from etude.core.ranks import Ranks
from etude.core.recipe import Draft
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.data.labels import Labels
from etude.data.recordings import Recordings
from etude.data.stream import Stream
from etude.envs.embodied.factory import SceneFactory
from etude.envs.embodied.teleop import teleoperator
from etude.policies.embodied import building
from etude.policies.embodied.config import ChunkConfig
from etude.policies.embodied.network import Network, Origin
from etude.policies.embodied.policy import EmbodiedPolicy
from etude.policies.embodied.raters import HEADS
from etude.policies.worlds.model import CANNOT_ACT, Dynamics
from etude.run.stored import CARD, Stored, open_stored, require_stored
from etude.run.tasks.base import Task
from etude.run.tasks.embodied import evaluation, lineage, rating, sources
from etude.run.tasks.embodied.facts import Facts, identify
from etude.run.tasks.embodied.imagined import ImaginedFactory
from etude.run.tasks.embodied.recipe import EmbodiedRecipe
from etude.sources.embodied.aggregate import Aggregate
from etude.sources.embodied.drivers import Acting, Stepping
from etude.sources.embodied.player import Player
from etude.sources.embodied.units import UnitSource

_EXAMPLES = 8192  # at most, in an iteration whose size is left to `auto`


class EmbodiedTask(Task):
    Recipe = EmbodiedRecipe
    PolicyConfig = ChunkConfig
    AlgorithmConfig = AlgorithmConfig
    Source, is_embodied = UnitSource, True
    defaults = {"policy.name": "vla", "algorithm.name": "ppo"}  # noqa: RUF012
    variants = {  # noqa: RUF012
        "ppo": "etude.algorithms.chunked:ChunkPPO",
        "grpo": "etude.algorithms.chunked:ChunkGRPO",
        "opd": "etude.algorithms.opd:ChunkOPD",
    }

    Policy: type[EmbodiedPolicy] = EmbodiedPolicy
    frames_an_example = 1
    factory: Any = None
    """A `SceneFactory`, or one that stands in for it."""
    recordings: Recordings | None = None
    _start: Stored | None = None
    _facts: Facts | None = None

    @classmethod
    def complete(cls, draft: Draft, given: dict[str, Any]) -> None:
        lineage.inherit(draft, "policy" in given)

    def __init__(self, recipe: Any, policy_part: Any, given: dict[str, Any]) -> None:
        super().__init__(recipe, policy_part, given)
        if not (inspect.isclass(policy_part) and issubclass(policy_part, Network)):
            raise InputError(
                f"policy.name={recipe.policy.name} emits no chunks. Use vla, or a published "
                "family such as pi0."
            )
        if issubclass(policy_part, Dynamics) and self.Policy is EmbodiedPolicy:
            raise InputError(CANNOT_ACT)
        self.network: type[Network] = policy_part
        algorithm = recipe.algorithm
        self.learns = type(algorithm) is not AlgorithmConfig
        self.labels = isinstance(algorithm, LabellingConfig)
        self.has_epochs = isinstance(algorithm, ImitationConfig) and not self.labels
        self.imitates = self.has_epochs or self.labels or bool(getattr(algorithm, "demo_coef", 0))
        self.helper = "env" if recipe.env.id else ""
        self.units_key = (
            "algorithm.minibatch_size"
            if self.has_epochs
            else "algorithm.prompts"
            if isinstance(algorithm, GroupConfig)
            else "env.num_envs"
        )
        self.classifies = getattr(recipe.policy, "head", None) == "success"
        self.rates = getattr(recipe.policy, "head", None) in HEADS
        self.acts = not (self.classifies or self.rates)
        self.trained_by: dict[str, Any] = {}
        """The `algorithm` section of the stored model."""

    def require_coherent(self) -> None:
        rating.require_coherent(self)
        if self.learns:
            sources.require_coherent(self)
            sources.reward_function(self)

    def absolute_paths(self) -> dict[str, Any]:
        recipe, found = self.recipe, super().absolute_paths()
        named = {
            "data.path": recipe.data.path,
            "data.labels": recipe.data.labels,
            "policy.backbone": getattr(recipe.policy, "backbone", None),
            "policy.lora_from": recipe.policy.lora_from,
            "env.world.model": recipe.env.world.model,
            "env.world.data": recipe.env.world.data,
        }
        if recipe.reward.name == "classifier":
            named["reward.model"] = recipe.reward.model
        folders = {k: Path(v).expanduser() for k, v in named.items() if v and v != "small"}
        return found | {key: str(path.resolve()) for key, path in folders.items() if path.is_dir()}

    def facts(self) -> Facts:
        assert self._facts is not None
        return self._facts

    def adopt(self, facts: Facts) -> None:
        self._facts = facts

    def open(self) -> dict[str, Any]:
        if self._facts is not None:
            return {}
        recipe, settled = self.recipe, dict[str, Any]()
        if recipe.env.id:
            self.factory = self._factory()
            sources.require_reward(self)
        if path := recipe.data.path:
            needed = self.learns or not (self.acts and self.factory)
            if needed or Path(path).expanduser().exists():
                self.recordings = Recordings(recipe.data, stratified=self.classifies)
            else:
                warn(f"There is no {path} any more, so the action error is left out.")
        if not (self.factory or self.recordings):
            raise InputError("There is nothing to act in or on. Set env.id or data.path.")
        if self.recordings and self.classifies:
            self.recordings.require_successes()
        if self.learns and self.recordings and not self.recordings.frames("train"):
            raise InputError("data.held_out=all leaves nothing to train on. Lower it.")
        if recipe.policy.value_head == "auto":
            settled["policy.value_head"] = isinstance(recipe.algorithm, RolloutConfig)
        if self.has_epochs and self.recordings:
            settled |= self._sizes(self.recordings) | rating.annotate(self, self.recordings)
        return settled

    def _factory(self) -> Any:
        config, given = self.recipe.env, self.given.get("env")
        if self.remote or not config.is_imagined(given):
            return self.remote or SceneFactory(config, given)
        return ImaginedFactory(config)

    def stream(self) -> Stream:
        assert self.recordings is not None
        return Stream(self.recordings, self.policy.horizon, self.recipe.seed, rating.stride(self))

    def _sizes(self, recordings: Recordings) -> dict[str, int]:
        algorithm, epochs = self.recipe.algorithm, self.recipe.train.epochs
        frames, examples = recordings.frames("train"), algorithm.examples
        if examples == "auto":
            size = self.frames_an_example * recordings.frame_bytes
            fit = self.recipe.data.buffer_mb * 2**20 // (2 * size)
            examples = -(-frames // -(-frames // max(1, min(_EXAMPLES, fit))))
        sizes = {"algorithm.examples": max(examples, algorithm.minibatch_size)}
        return sizes | ({"train.steps": epochs * frames} if epochs else {})

    def _find_start(self) -> None:
        if model := self.recipe.policy.model:
            own = self.network.reads_own_format
            self._start = open_stored(model) if own else require_stored(model, "policy.model")
            if self._start and "steering" in self._start.card["recipe"].keys() - dict(self.recipe):
                raise InputError(
                    f"policy.model={model} has an actor that steers it, which this recipe would "
                    "drop. Give its base policy, or go on with the recipe that trained it."
                )

    def _build(self, origin: Origin, start: Any = None) -> EmbodiedPolicy:
        facts, config = self.facts(), self.recipe.policy
        return building.build(
            self.network, config, facts.embodiment, facts.normalization, origin, start, self.Policy
        )

    def _origin(self, *, weights: bool) -> Origin:
        if self._start is None:
            return Origin(None, weights)
        return Origin(self._start.folder if self._start.trained_weights is None else None, False)

    def build_skeleton(self) -> EmbodiedPolicy:
        self._find_start()
        return self._build(self._origin(weights=False))

    def build_policy(self, stored: Stored | None = None) -> EmbodiedPolicy:
        whole = stored is not None and stored.trained_weights is None
        if not whole:
            self._find_start()
        self._facts = self._facts or identify(self, stored or self._start)
        if model := stored or self._start:
            self.trained_by = model.card["recipe"].get("algorithm", {})
        if stored and whole:
            policy = self._build(Origin(stored.folder, weights=False))
        else:
            start = self._start and lineage.starting_weights(self._start, self.recipe.policy)
            policy = self._build(self._origin(weights=True), start)
        if stored:
            tensors = stored.trained_weights or building.read(stored.folder)
            store.copy_weights(store.weights(policy, frozen=whole), tensors, str(stored.folder))
        return policy

    def open_model(self, name: str | None, key: str) -> EmbodiedPolicy:
        from etude.run.reopen import policy_of

        if name is None:
            raise InputError(f"{key} is not set. Name a run of a policy with the same token head.")
        lineage.describe(stored := require_stored(name, key))
        other: EmbodiedPolicy = policy_of(stored, "cpu")
        lineage.require_same_tokens(self.policy, other, f"{key}={name}")
        return other

    def save_policy(self, policy: EmbodiedPolicy, folder: Path) -> None:
        building.save(policy, folder)

    def export(self, form: str, folder: Path) -> None:
        from etude.policies.embodied.export import export

        config, base = self.recipe.policy, Path(self.recipe.policy.model or "")
        published = not base.is_absolute() or (
            (base / "config.json").is_file() and not (base / CARD).exists()
        )
        export(self.policy, form, folder, config.model if published else None)
        lineage.write_export(folder, self.card(), config)
        if form == "adapter" and not published:
            warn(
                f"These adapters are right only on top of {base}, which peft can't open. Write it "
                f"with `etude export {base} --format hf --to BASE`, and load them onto that."
            )

    def card(self) -> dict[str, Any]:
        facts = self.facts()
        return {
            "embodiment": facts.embodiment.to_json(),
            "normalization": asdict(facts.normalization),
            "trained_episodes": facts.trained_episodes,
            "overlap": facts.overlap,
        }

    def is_small(self, policy: EmbodiedPolicy) -> bool:
        return (
            not policy.embodiment.cameras and sum(p.numel() for p in policy.parameters()) < 500_000
        )

    @property
    def acting(self) -> Acting:
        return Acting(self.policy, self.runtime, self.recipe.rollout.batch_size)

    def player(self, count: int, key: int, **options: bool) -> Player:
        return sources.player(self, count, key, **options)

    def stepping(self, acting: Acting | None, *, operated: bool, **options: bool) -> Stepping:
        """With `operated`, a teleoperator acts, or corrects the policy."""
        world = self.factory.world
        person = teleoperator(self.recipe.teleop, world) if operated else None
        return Stepping(world.embodiment, acting, person, **options)

    def build_source(self, algorithm: Any, units: range | None = None) -> UnitSource:
        return sources.build(self, algorithm, units or range(self.units()))

    def layered(self, source: interfaces.Source, ranks: Ranks) -> interfaces.Source:
        if not self.labels:
            return source
        recipe = self.recipe
        return Aggregate(
            source, recipe.algorithm.examples, self.facts().demonstrated, recipe.seed, ranks
        )

    def episodes(self, split: Split) -> int:
        return evaluation.episodes(self, split)

    def play(self, split: Split, episodes: int) -> Scores:
        return evaluation.played(self, split, episodes)

    def _evaluate(self, split: Split, episodes: int, key: int) -> Scores:
        return evaluation.evaluate(self, split, episodes)

    def illustrate(self, folder: Path, before: list[Any], after: Scores) -> Path | None:
        if not (self.recipe.eval.video and after.first_actions):
            return None
        return evaluation.film(self.factory, after, folder / "episode.gif")

    def own_code(self) -> list[Any]:
        reward = sources.reward_function(self) if self.learns else None
        return [None if self.remote or not self.factory else self.factory.maker, reward]

    def data_fingerprints(self) -> dict[str, str]:
        found = {"the data": self.recordings.dataset.fingerprint()} if self.recordings else {}
        if self.recordings and isinstance(labels := self.recordings.annotate, Labels):
            found["the labelling"] = labels.fingerprint
        if self._start:
            found["the starting model"] = lineage.fingerprint(self._start)
        if isinstance(self.factory, SceneFactory):
            found |= self.factory.fingerprints
        return found | sources.reward_fingerprint(self.recipe.reward)
