"""Connects a language model with its problems, its engine and its reward."""

from pathlib import Path
from typing import Any

import torch

from etude.core.devices import Runtime
from etude.core.errors import InputError
from etude.core.interfaces import AlgorithmConfig, GroupConfig, LabellingConfig
from etude.core.recipe import Draft
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.data import prompts
from etude.engines.builtin import BuiltinEngine
from etude.engines.choice import build_engine
from etude.engines.interface import Request, SamplingConfig
from etude.engines.stops import Stops
from etude.policies.language import LanguagePolicy
from etude.policies.trainable import freeze
from etude.rewards.scorer import Failures, Scorer
from etude.run.samples import write_samples
from etude.run.stored import Stored
from etude.run.tasks.language import evaluation, models
from etude.run.tasks.language.export import export
from etude.run.tasks.language.recipe import LanguageRecipe, ModelConfig
from etude.run.tasks.prompted import PromptedTask
from etude.sources.language.answers import Answerer, Attempt
from etude.sources.language.examples import ExampleSource
from etude.sources.language.groups import GroupSource
from etude.sources.language.posing import Deck, Poser
from etude.sources.language.prompts import PromptSource

_UNLIMITED = 2**62
# What the generic recipes, which also serve robots, leave to a language model.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": {"reward.name": "none", "eval.loss": True, "backend.micro_batch_tokens": 2048},
    "ppo": {"backend.micro_batch_size": 8},
}


class LanguageTask(PromptedTask):
    Recipe = LanguageRecipe
    PolicyConfig = ModelConfig
    defaults = {"policy.name": "lm", "algorithm.name": "grpo"}  # noqa: RUF012
    variants = {  # noqa: RUF012
        "ppo": "etude.algorithms.token_ppo:TokenPPO",
        "sft": "etude.algorithms.imitation:TokenSFT",
    }
    Source, usual_epochs, is_language = GroupSource, 3, True
    _adopted: float | None = None

    @classmethod
    def complete(cls, draft: Draft, given: dict[str, Any]) -> None:
        if draft.lookup("env.id") is None and draft.values.get("env") == {}:
            draft.values.pop("env.id", None)
            del draft.values["env"]
        for key, value in _DEFAULTS.get(draft.lookup("algorithm.name") or "", {}).items():
            if key != "reward.name" or not any(k.startswith("reward.") for k in draft.values):
                draft.values.setdefault(key, value)

    def __init__(self, recipe: Any, policy_part: Any, given: dict[str, Any]) -> None:
        super().__init__(recipe, policy_part, given)
        self.helper = "reward" if self.rewarded else ""
        self.failures = Failures(recipe.reward)

    def _refusals(self) -> dict[str, Any]:
        recipe, algorithm = self.recipe, self.recipe.algorithm
        name, samples = f"algorithm.name={algorithm.name}", isinstance(algorithm, GroupConfig)
        known = samples or self.has_epochs or type(algorithm) is AlgorithmConfig
        return {
            f"{name} does not fit this recipe, as its Config does not derive from GroupConfig. "
            "Prompts go with `grpo`, environments with `ppo`, chunks of actions with `vla-ppo`.": (
                not known or isinstance(algorithm, LabellingConfig)
            ),
            f"{name} learns from a reward. Set reward.name to something other than none.": (
                samples and not self.rewarded and not hasattr(algorithm, "teacher")
            ),
            "algorithm.refills needs groups that can differ. Set algorithm.group_size to 2 or "
            "more, and name a reward.": (
                getattr(algorithm, "refills", 0) and (algorithm.group_size < 2 or not self.rewarded)
            ),
            f"eval.samples={recipe.eval.samples} at eval.temperature=0 would all be alike. Set "
            "that temperature above 0.": recipe.eval.samples > 1 and not recipe.eval.temperature,
        }

    def require_units_for(self, processes: dict[str, int]) -> None:
        copies = processes["actor"] // self.recipe.backend.ranks_per_copy
        super().require_units_for(processes | {"actor": copies})

    def read_files(self) -> Any:
        replies = self.has_epochs or self.recipe.eval.loss
        return prompts.load_splits(self.recipe.data, replies=replies)

    def facts(self) -> float:
        return float(self.policy.shared_up_to)

    def adopt(self, facts: float) -> None:
        self._adopted = facts

    def open(self) -> dict[str, Any]:
        if self._adopted is not None:
            return {}
        self.splits = self.supplies or self.read_files()
        if self.rewarded:
            self.scorer = self.remote or Scorer.find(self.recipe.reward, self.given.get("reward"))
            self.scorer.require_usable(self.splits.checked(), self.recipe.data.path is None)
        self._decks: dict[tuple[Split, bool], Deck] = {}
        if self.recipe.data.layouts != "auto":
            return {}
        # False where it changes nothing, which is what earlier runs of such data are compared with.
        marked = (prompts.is_templated(problem.row["prompt"]) for problem in self.splits.checked())
        matters = self.splits.reads_beside_the_prompt or (self.recipe.data.chat and any(marked))
        return {"data.layouts": matters}

    def absolute_paths(self) -> dict[str, Any]:
        found = prompts.absolute_paths(self.recipe.data) | self.recipe.reward.absolute_paths()
        return super().absolute_paths() | found

    def _opener(self, cls: Any, weights: bool = True) -> models.Opener:
        temperature = 1.0 if self.has_epochs else self.recipe.rollout.temperature
        return models.Opener(cls, temperature, self.recipe.policy.max_pixels, weights)

    def build_skeleton(self) -> Any:
        policy = self.build_policy(weights=False)
        policy.shared_up_to = self._adopted
        return policy

    def build_policy(self, stored: Stored | None = None, *, weights: bool = True) -> Any:
        config, part, self._stored = self.recipe.policy, self.policy_part, stored
        if not (isinstance(part, type) and issubclass(part, LanguagePolicy)):
            raise InputError(f"policy.name={config.name} must subclass etude.LanguagePolicy.")
        if stored is None and config.model is None:
            raise InputError(
                "policy.model is not set. Name a model, such as "
                "policy.model=HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        opener = self._opener(part, weights)
        policy = opener.stored(stored) if stored else opener.plain(config.model)
        if config.lora and not stored:
            policy.add_lora(config.lora, config.lora_alpha, config.lora_targets)
        freeze(policy.model, config.freeze)
        return policy

    def open_model(self, name: str | None, key: str) -> LanguagePolicy:
        if name is None:
            raise InputError(f"{key} is not set. Name a model of the policy's family, or a run.")
        other = self._opener(LanguagePolicy).plain(name)
        models.require_same_tokens(self.policy, other, f"{key}={name}")
        prompt, most = self.recipe.data.max_prompt_tokens, other.max_length or _UNLIMITED
        if min(self._room(), prompt or _UNLIMITED) + self.recipe.rollout.max_new_tokens > most:
            raise InputError(
                f"{key}={name} reads only {most} tokens. Set data.max_prompt_tokens and "
                "rollout.max_new_tokens so that they add up to no more."
            )
        return other

    def save_policy(self, policy: Any, folder: Path) -> None:
        models.save(policy, folder)

    def export(self, form: str, folder: Path) -> None:
        export(self.policy, self._stored, form, folder)

    def connect(self, policy: Any, runtime: Runtime) -> None:
        super().connect(policy, runtime)
        self.engine = build_engine(policy, runtime, self.recipe.rollout)
        # A lambda, as a copy of the policy would take a bound method's whole task along.
        policy.respond = lambda prompt, deterministic: self._respond(prompt, deterministic)

    def disconnect(self) -> None:
        self.engine.close()

    def _respond(self, prompt: Any, deterministic: bool) -> str:
        data, row = self.recipe.data, prompt if isinstance(prompt, dict) else {"prompt": prompt}
        # Bare text can't fill a template that names other columns, so it is taken as finished.
        if not isinstance(prompt, dict) and not prompts.template_fields(data.template) <= {
            "prompt"
        }:
            data = data.model_copy(update={"template": None})
        data = data.model_copy(update={"layouts": True})
        posed = Poser(self.policy, data).prompt(prompts.problem_of(row, data))
        if len(posed.tokens) > self._room():
            raise InputError(
                f"The prompt has {len(posed.tokens)} tokens, and {self._room()} fit. Shorten it."
            )
        config = self.sampling(0.0 if deterministic else self.recipe.rollout.temperature)
        key = 0 if deterministic else int(torch.randint(2**62, ()))
        stops = Stops(self.policy.tokenizer, config.stop)
        request = Request(posed.tokens, key, posed.problem.images, stops or None)
        (completion,) = BuiltinEngine(self.policy, self.runtime).generate([request], config)
        return stops.split(self.policy.decode(completion.tokens))[0]

    def sampling(self, temperature: float) -> SamplingConfig:
        config: SamplingConfig = self.recipe.rollout.model_copy(update={"temperature": temperature})
        return config

    def _room(self) -> int:
        new_tokens, limit = self.recipe.rollout.max_new_tokens, self.policy.max_length or _UNLIMITED
        if new_tokens >= limit:
            raise InputError(
                f"rollout.max_new_tokens={new_tokens} leaves no room for a prompt in this model's "
                f"{limit} positions. Lower it."
            )
        return int(limit - new_tokens)

    def most_after_a_prompt(self) -> int:
        return int(self.recipe.rollout.max_new_tokens)

    def sequences_held(self) -> int:
        """Return of how many sequences the built-in engine keeps keys and values at once."""
        return int(self.recipe.rollout.batch_size)

    def posed(self, split: Split) -> Deck:
        return self._usable(split, whole=False)

    def examples(self, split: Split) -> Deck:
        return self._usable(split, whole=True)

    def _usable(self, split: Split, *, whole: bool) -> Deck:
        data, problems = self.recipe.data, self.problems(split)
        if (split, whole) not in self._decks:
            room = (self.policy.max_length or _UNLIMITED) if whole else self._room()
            poser = Poser(self.policy, data)
            pose = poser.conversation if whole else poser.prompt
            limit = min(room, data.max_prompt_tokens or _UNLIMITED)
            self._decks[split, whole] = Deck(problems, pose, limit, split)
        return self._decks[split, whole]

    @property
    def answerer(self) -> Any:
        return Answerer(self.policy, self.engine, self.scorer)

    def build_source(self, algorithm: Any, units: range | None = None) -> GroupSource:
        recipe = self.recipe
        if self.has_epochs:
            size = self.units()
            return ExampleSource(self.examples("train"), size, recipe.seed, units or range(size))
        if recipe.rollout.temperature == 0:
            raise InputError(
                "rollout.temperature=0 makes a group's samples all alike, so there is nothing to "
                "learn from. Set it above 0; eval.temperature=0 evaluates greedily."
            )
        units, deck = units or range(algorithm.prompts), self.posed("train")
        return self._prompt_source(
            self.answerer, self.failures, deck, algorithm, recipe.rollout, recipe.seed, units
        )

    def _prompt_source(self, *arguments: Any) -> GroupSource:
        return PromptSource(*arguments)

    def shown_attempts(self, attempts: list[Attempt], problems: list[int]) -> list[dict[str, Any]]:
        """Return held-out episodes for the trace viewer."""
        return []

    def _evaluate(self, split: Split, episodes: int, key: int) -> Scores:
        return evaluation.evaluate(self, split, episodes, key)

    def illustrate(self, folder: Path, before: list[Any], after: Scores) -> Path | None:
        if not after.samples:
            return None
        write_samples(folder / "samples.md", before, after.samples)
        return folder / "samples.md"

    def own_code(self) -> list[Any]:
        return [] if self.remote or self.scorer is None else self.scorer.own_code()

    def close(self) -> None:
        super().close()
        if hasattr(self, "engine"):
            self.disconnect()
