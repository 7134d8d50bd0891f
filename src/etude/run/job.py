"""Turns a draft recipe into validated settings and the parts that they name."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from pydantic import create_model

from etude.core import registry, seeds, skeleton
from etude.core.compiler import find_compiler
from etude.core.config import Config, text_keys, validate
from etude.core.console import say
from etude.core.devices import Runtime, choose_device, explain_out_of_memory
from etude.core.errors import InputError
from etude.core.interfaces import Algorithm, Policy
from etude.core.recipe import Draft
from etude.core.rng import borrowed_globals, seed_globals
from etude.core.store import require_same_frozen
from etude.run import backend_fit
from etude.run.stages.plan import has_stages
from etude.run.stored import Stored
from etude.run.tasks import choice

NAMED_BY = {
    "env": "env.id",
    "policy": "policy.name",
    "algorithm": "algorithm.name",
    "reward": "reward.name",
    "agent": "agent.name",
}
_COMPILE_SECONDS = 30  # about what the compiler takes with a cold cache


class Job:
    """A recipe with its task, for training, checking, evaluating or loading.

    Args:
        given: Python objects for the parts in `NAMED_BY`, in place of their names.
        learns: Whether the algorithm is needed. If not, its module is never imported.
        blank: Whether keys that it can't run without may be unset, as in a recipe to fill in.
    """

    def __init__(
        self,
        draft: Draft,
        given: dict[str, Any] | None = None,
        *,
        learns: bool = True,
        blank: bool = False,
    ) -> None:
        given = dict(given or {})
        for kind, part in list(given.items()):
            if part is not None:
                draft.update(
                    {NAMED_BY[kind]: part if isinstance(part, str) else registry.name_of(part)}
                )
            if part is None or isinstance(part, str):
                del given[kind]
        if has_stages(draft):
            raise InputError(
                f"{draft.name} has stages, and this takes one job. Give the recipe that a stage "
                "extends, or RUN/stages/NAME/config.yaml."
            )
        algorithm = _algorithm_asked_for(draft, given) if learns else None
        self.name, task_class = draft.name, choice.task_class(draft, algorithm)
        task_class.complete(draft, given)
        if (
            algorithm
            and not draft.lookup("policy.name")
            and task_class.defaults["policy.name"] == "mlp"
        ):
            for key, value in algorithm.policy_keys.items():
                if draft.lookup(f"policy.{key}") is None:
                    draft.values[f"policy.{key}"] = value
        if draft.values.get("train.epochs") == "auto":
            draft.values["train.epochs"] = task_class.usual_epochs
        for key, default in task_class.defaults.items():
            draft.values.setdefault(key, default)
        loose = draft.resolve(text_keys(task_class.Recipe))

        def named(section: str, kind: str) -> Any:
            key = NAMED_BY[section]
            name = loose[section].get("name") if isinstance(loose[section], dict) else None
            name = name if isinstance(name, str) else task_class.defaults[key]
            if kind == "algorithm" and not registry.is_registered(kind, name):
                name = task_class.variants.get(name, name)
            return given[section] if section in given else registry.find(kind, name, key)

        policy_part = named("policy", "model")
        sections = {"policy": _config_class(policy_part, task_class.PolicyConfig, "policy")}
        if learns:
            self.algorithm_class = named("algorithm", "algorithm")
            if not (
                isinstance(self.algorithm_class, type)
                and issubclass(self.algorithm_class, Algorithm)
            ):
                raise InputError("algorithm.name must name a subclass of etude.Algorithm.")
            sections["algorithm"] = _config_class(
                self.algorithm_class, task_class.AlgorithmConfig, "algorithm"
            )
        self.Recipe = _recipe_class(task_class.Recipe, **sections)
        self.text_keys = text_keys(self.Recipe)
        settings = draft.resolve(self.text_keys)
        if not learns:
            del settings["algorithm"]
        self.recipe: Any = validate(self.Recipe, settings, draft.origins)
        self.task = task_class(self.recipe, policy_part, given)
        if not blank:
            self.task.require_coherent()
        self.settled: dict[str, Any] = {}
        self.small = True
        self.policy: Policy
        self.runtime: Runtime

    def settle(self, choices: dict[str, Any]) -> None:
        """Put what was left to be decided into the recipe."""
        self.settled |= choices
        for key, value in choices.items():
            self.recipe = self.task.recipe = _with_key(self.recipe, key, value)

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = self.recipe.model_dump(mode="json")
        return settings

    def build_algorithm(self) -> Algorithm:
        algorithm: Algorithm = self.algorithm_class(self.recipe.algorithm)
        if (remembers := getattr(self.policy, "remembers", False)) != algorithm.carries_state:
            raise InputError(
                f"policy.name={self.recipe.policy.name} has {'a' if remembers else 'no'} memory, "
                f"unlike what algorithm.name={self.recipe.algorithm.name} trains. Leave "
                f"policy.name unset, or set algorithm.name={'recurrent-' if remembers else ''}ppo."
            )
        # A lambda, as a copy of the algorithm would take a bound method's whole task along.
        algorithm.open_model = lambda name, key: self.task.open_model(name, key)
        return algorithm

    def require_budget(self) -> None:
        train = self.recipe.train
        if train.epochs and not self.task.has_epochs:
            raise InputError(
                "train.epochs counts passes over examples to imitate, which this recipe does not "
                "make. Set train.steps or train.iterations."
            )
        if not (train.steps or train.iterations or train.epochs or self.task.is_server):
            if self.name == "collect":
                raise InputError("This recipe only records. Run it with `etude collect collect`.")
            raise InputError("The run has no budget. Set train.steps or train.iterations.")

    def require_backend_for(self, ranks: int) -> None:
        backend_fit.require_fit(self.task, self.algorithm_class, ranks)

    def choose_backend(self, ranks: int) -> None:
        self.require_backend_for(ranks)
        if self.recipe.backend.name == "auto":
            self.settle({"backend.name": "ddp" if ranks > 1 else "single"})

    def place(self, stored: Stored | None = None, *, hollow: bool = False) -> None:
        """Build the policy, and put it on its device. A hollow one has no values to put there."""
        recipe = self.recipe
        choose_device(recipe.device)  # fail before a long load
        seed = recipe.seed if stored is None else stored.card["recipe"].get("seed", 0)
        seed_globals(seeds.key(seed, "weights"))
        if hollow:
            with skeleton.without_weights():
                self.policy = self.task.build_skeleton().eval()
            skeleton.name_origins(self.policy)
        else:
            self.policy = self.task.build_policy(stored).eval()
        if stored is not None and stored.trained_weights is not None:
            require_same_frozen(self.policy, stored.card["frozen"], stored.folder)
        self.small = self.task.is_small(self.policy)
        device = choose_device(recipe.device, small=self.small)
        compiled = hasattr(self, "algorithm_class") and self._compiles(device)
        self.runtime = Runtime(device, recipe.backend.precision, compiled)
        self.runtime.select()
        self.task.connect(self.policy if hollow else self.policy.to(device), self.runtime)
        self.settle({"device": str(device), "train.compile": compiled})
        self.settle(self.task.absolute_paths())

    def _compiles(self, device: torch.device) -> bool:
        wanted = self.recipe.train.compile
        if wanted == "auto":
            simple = (
                self.small and device.type == "cpu" and not self.recipe.backend.micro_batch_size
            )
            wanted = simple and self.task.seconds_saved_by_compiling() > _COMPILE_SECONDS
        if wanted and not self.policy.traceable:
            say("Running uncompiled, because this policy's shapes change with every batch.")
        elif wanted and find_compiler() is None:
            say("Running uncompiled, because there is no C++ compiler; install g++ or clang.")
        else:
            return bool(wanted)
        return False

    @contextlib.contextmanager
    def running(
        self, stored: Stored | None = None, *, hollow: bool = False, placed: bool = True
    ) -> Iterator[None]:
        """Open the task and place the policy. Afterwards, leave the process as it was."""
        threads = torch.get_num_threads()
        try:
            with borrowed_globals(), contextlib.closing(self.task):
                self.task.stored = stored
                self.settle(self.task.open())
                if placed:
                    self.place(stored, hollow=hollow)
                if (wanted := self.recipe.train.threads) != "auto" or self.small:
                    torch.set_num_threads(1 if wanted == "auto" else wanted)
                yield
        except Exception as error:
            if (explained := explain_out_of_memory(error)) is None:
                raise
            raise explained from error
        finally:
            torch.set_num_threads(threads)


def _recipe_class(base: type[Config], **sections: type[Config]) -> Any:
    typed: Any = {name: (cls, ...) for name, cls in sections.items()}
    # It has no source, and pydantic would look through every imported module for its docstrings.
    options = {"use_attribute_docstrings": False}
    return create_model("Recipe", __base__=base, __cls_kwargs__=options, **typed)


def _with_key(config: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    value = _with_key(getattr(config, name), rest, value) if rest else value
    return config.model_copy(update={name: value})


def _algorithm_asked_for(draft: Draft, given: dict[str, Any]) -> type[Algorithm] | None:
    """Return its class before the task is known, which may have a variant of it."""
    part, name = given.get("algorithm"), draft.lookup("algorithm.name")
    if part is None and name:
        part = registry.find("algorithm", name, "algorithm.name")
    return part if isinstance(part, type) and issubclass(part, Algorithm) else None


def _config_class(part: Any, base: type[Config], section: str) -> type[Config]:
    cls = getattr(part, "Config", base)
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise InputError(
            f"{section}.name: {registry.name_of(part).partition(':')[2]} does not fit this recipe, "
            f"as its Config does not derive from {base.__name__}. Environments go with recipe "
            "`ppo`, RolloutConfig and NetworkConfig; prompts go with `grpo` and GroupConfig; "
            "chunks of actions with `vla-ppo` and ChunkConfig."
        )
    return cls
