"""Learning to answer prompts with a language model."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from safetensors.torch import load_file, save_file

from etude.core import seeds, store
from etude.core.config import Config
from etude.core.console import say, warn
from etude.core.devices import Runtime
from etude.core.errors import InputError
from etude.core.interfaces import GroupConfig
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.data import prompts
from etude.data.prompts import DataConfig, Problem, Prompt
from etude.engines.choice import build_engine
from etude.engines.interface import Request, SamplingConfig
from etude.policies.language import LanguagePolicy
from etude.policies.pretrained import load_pretrained
from etude.rewards.scorer import RewardConfig, Scorer
from etude.run.samples import write_samples
from etude.run.settings import Recipe
from etude.run.stored import Stored, open_stored
from etude.run.tasks.base import Task, freeze
from etude.sources.prompts import Answerer, Posed, PromptSource

_SHOWN = 10
_OWN_WEIGHTS = "policy.safetensors"  # what a subclass adds beside the model


class ModelConfig(Config):
    added_keys = ("lora", "lora_alpha", "lora_targets", "max_pixels")

    name: str = "lm"
    """lm, or a subclass of etude.LanguagePolicy by its registered name or module:Class."""
    model: str | None = None
    """A Hugging Face name, a model folder or a run."""
    freeze: list[str] = []  # noqa: RUF012 - pydantic copies it
    """Parts of the model that are not trained, by name, such as [model.embed_tokens]."""
    lora: NonNegativeInt = 0
    """The rank of LoRA adapters, which are then all that is trained; 0 trains the weights."""
    lora_alpha: PositiveFloat | None = None
    """The adapters are scaled by this over the rank; null makes that 1."""
    lora_targets: list[str] = []  # noqa: RUF012 - pydantic copies it
    """Endings of the adapted layers' names; [] is every linear layer of the language blocks."""
    max_pixels: PositiveInt | None = None
    """Larger images are scaled down to this area; null keeps the model's own limit."""


class LanguageRecipe(Recipe):
    policy: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    reward: RewardConfig = RewardConfig()
    rollout: SamplingConfig = SamplingConfig()


class LanguageTask(Task):
    Recipe = LanguageRecipe
    PolicyConfig = ModelConfig
    AlgorithmConfig = GroupConfig
    defaults = {"policy.name": "lm", "algorithm.name": "grpo"}  # noqa: RUF012
    Source = PromptSource
    helper, units_key = "reward", "algorithm.prompts"
    _adopted: float | None = None

    def read_files(self) -> list[Problem]:
        return prompts.load_problems(self.recipe.data)

    def facts(self) -> float:
        return float(self.policy.shared_up_to)

    def adopt(self, facts: float) -> None:
        self._adopted = facts

    def open(self) -> dict[str, Any]:
        if self._adopted is not None:
            return {}
        data = self.recipe.data
        self.problems = self.supplies or self.read_files()
        self.scorer = self.remote or Scorer.find(self.recipe.reward, self.given.get("reward"))
        self.scorer.require_usable(self.problems, data.path is None)
        self._splits = prompts.split_problems(self.problems, data.held_out)
        self._posed: dict[Split, list[Posed]] = {}
        return {}

    def absolute_paths(self) -> dict[str, Any]:
        path = self.recipe.data.path
        found = {"data.path": str(Path(path).expanduser().resolve())} if path else {}
        return super().absolute_paths() | found

    def build_skeleton(self) -> Any:
        policy = self.build_policy(weights=False)
        policy.shared_up_to = self._adopted
        return policy

    def build_policy(self, stored: Stored | None = None, *, weights: bool = True) -> Any:
        config, part = self.recipe.policy, self.policy_part
        if not (isinstance(part, type) and issubclass(part, LanguagePolicy)):
            raise InputError(f"policy.name={config.name} must subclass etude.LanguagePolicy.")
        if stored is None and config.model is None:
            raise InputError(
                "policy.model is not set. Name a model, such as "
                "policy.model=HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        source = stored or open_stored(config.model) or config.model
        model, tokenizer, sight, stages = _open_model(source, weights)
        policy = part(model, tokenizer, self.recipe.rollout.temperature)
        policy.sight = sight
        if config.lora and not (stored and stored.trained_weights is None):
            policy.add_lora(config.lora, config.lora_alpha, config.lora_targets)
        for stage in stages if weights else ():
            trained = {name: x for name, x in store.weights(policy).items() if name in stage}
            store.copy_weights(trained, stage, "The checkpoint")
        freeze(policy.model, config.freeze)
        return policy

    def save_policy(self, policy: Any, folder: Path) -> None:
        policy.save(folder)
        if own := {k: v for k, v in store.weights(policy).items() if not k.startswith("model.")}:
            save_file(
                {name: x.cpu().contiguous() for name, x in own.items()}, folder / _OWN_WEIGHTS
            )

    def export(self, form: str, folder: Path) -> None:
        self.save_policy(self.policy, folder) if form == "hf" else super().export(form, folder)

    def connect(self, policy: Any, runtime: Runtime) -> None:
        super().connect(policy, runtime)
        self.engine = build_engine(policy, runtime, self.recipe.rollout)
        # A lambda, as a copy of the policy would take a bound method's whole task along.
        policy.respond = lambda prompt, deterministic: self._respond(prompt, deterministic)

    def encode(self, prompt: Prompt) -> list[int]:
        data = self.recipe.data
        chat = data.chat and self.policy.tokenizer.chat_template is not None
        tokens: list[int] = self.policy.encode(prompts.for_model(prompt, data.system_prompt, chat))
        if not tokens:
            raise InputError("the prompt has no tokens. Give it some text.")
        return tokens

    def _respond(self, prompt: Any, deterministic: bool) -> str:
        data, row = self.recipe.data, prompt if isinstance(prompt, dict) else {"prompt": prompt}
        text = prompts.prompt_of(row, data.prompt_key)
        # Bare text can't fill a template that names other columns, so it is taken as finished.
        if isinstance(prompt, dict) or prompts.template_fields(data.template) <= {"prompt"}:
            text = prompts.fill_template(data.template, text, row)
        tokens = self.encode(text)
        if len(tokens) > self._room():
            raise InputError(
                f"The prompt has {len(tokens)} tokens, and {self._room()} fit. Shorten it."
            )
        config = self._sampling(0.0 if deterministic else self.recipe.rollout.temperature)
        request = Request(tokens, 0 if deterministic else int(torch.randint(2**62, ())))
        return str(self.policy.decode(self.engine.generate([request], config)[0].tokens))

    def _sampling(self, temperature: float) -> SamplingConfig:
        config: SamplingConfig = self.recipe.rollout.model_copy(update={"temperature": temperature})
        return config

    def _room(self) -> int:
        new_tokens, limit = self.recipe.rollout.max_new_tokens, self.policy.max_length or 2**62
        if new_tokens >= limit:
            raise InputError(
                f"rollout.max_new_tokens={new_tokens} leaves no room for a prompt in this model's "
                f"{limit} positions. Lower it."
            )
        return int(limit - new_tokens)

    def posed(self, split: Split) -> list[Posed]:
        """Tokenise a split's prompts. Those over the limit are dropped and counted, never cut."""
        if split not in self._posed:
            limit = min(self._room(), self.recipe.data.max_prompt_tokens or 2**62)
            everything = []
            for problem in self._splits[split]:
                try:
                    everything.append(Posed(problem, self.encode(problem.prompt)))
                except InputError as error:
                    raise InputError(f"{problem.where}: {error}") from None
            self._posed[split] = [posed for posed in everything if len(posed.tokens) <= limit]
            if long := [posed for posed in everything if len(posed.tokens) > limit]:
                message = (
                    f"{len(long)} of {len(everything)} {split} prompts are over {limit} tokens and "
                    f"are dropped; {long[0].problem.where} has {len(long[0].tokens)}. The limit "
                    "comes from data.max_prompt_tokens, or from the model's length less "
                    "rollout.max_new_tokens."
                )
                if not self._posed[split]:
                    raise InputError(message)
                warn(message)
        if not self._posed[split]:
            fix = (
                "Lower it" if split == "train" else "Raise it, or set eval.episodes=0 eval.every=0"
            )
            raise InputError(
                f"Of {len(self.problems)} rows, data.held_out={self.recipe.data.held_out} leaves "
                f"no {split} prompts. {fix}, or add prompts."
            )
        return self._posed[split]

    @functools.cached_property
    def answerer(self) -> Answerer:
        return Answerer(self.policy, self.engine, self.scorer)

    def build_source(self, algorithm: GroupConfig, units: range | None = None) -> PromptSource:
        if self.recipe.rollout.temperature == 0:
            raise InputError(
                "rollout.temperature=0 makes a group's samples all alike, so there is nothing to "
                "learn from. Set it above 0; eval.temperature=0 evaluates greedily."
            )
        recipe, units = self.recipe, units or range(algorithm.prompts)
        return PromptSource(
            self.answerer, self.posed("train"), algorithm, recipe.rollout, recipe.seed, units
        )

    def episodes(self, split: Split) -> int:
        config = self.recipe.eval
        asked = config.episodes if split == "test" else config.validation_episodes
        available = len(self.posed(split)) if asked else 0
        return available if asked == "auto" else int(asked)

    def _evaluate(self, split: Split, episodes: int, key: int) -> Scores:
        posed = self.posed(split)
        if episodes > len(posed) and split == "test":
            say(f"{episodes} episodes repeat the {len(posed)} prompts of data.held_out.")
        which = [episode % len(posed) for episode in range(episodes)]
        attempts = self.answerer(
            [posed[index] for index in which],
            seeds.keys(key, np.arange(episodes)),
            self._sampling(self.recipe.eval.temperature),
        )
        successes = [attempt.reward.parts.get("success") for attempt in attempts]
        samples = [
            {
                "prompt": prompts.for_model(attempt.posed.problem.prompt, None, chat=False),
                "answers": prompts.answers_of(attempt.posed.problem.row),
                "completion": attempt.text,
                "reward": attempt.reward.total,
            }
            for attempt in attempts[:_SHOWN]
        ]
        return Scores(
            [attempt.reward.total for attempt in attempts],
            [float(bool(s)) for s in successes] if any(s is not None for s in successes) else None,
            problems=which,
            samples=samples,
        )

    def illustrate(self, folder: Path, before: list[Any], after: Scores) -> Path:
        write_samples(folder / "samples.md", before, after.samples)
        return folder / "samples.md"

    def own_code(self) -> list[Any]:
        return [] if self.remote or self._adopted is not None else [self.scorer.function]

    def data_fingerprints(self) -> dict[str, str]:
        return {"the data": prompts.fingerprint(self.problems)}

    def close(self) -> None:
        if hasattr(self, "scorer"):
            self.scorer.close()
        if hasattr(self, "engine"):
            self.engine.close()


def _open_model(
    source: Stored | str, weights: bool
) -> tuple[Any, Any, Any, list[dict[str, torch.Tensor]]]:
    """Return a model, its tokenizer, and the stored weights to lay over it in turn."""
    if isinstance(source, str):
        return *load_pretrained(source, weights=weights), []
    if "data" not in source.card["recipe"]:
        raise InputError(f"{source.folder} holds a control policy. Give a language model.")
    if source.trained_weights is None:
        own = [load_file(path) for path in source.folder.glob(_OWN_WEIGHTS)]
        return *load_pretrained(str(source.folder), weights=weights), own
    base = source.card["recipe"]["policy"]["model"]
    model, tokenizer, sight, stages = _open_model(open_stored(base) or base, weights)
    return model, tokenizer, sight, [*stages, source.trained_weights]
