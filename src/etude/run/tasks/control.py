"""Learning to act in a Gymnasium environment."""

import contextlib
import functools
import inspect
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file
from torch import nn

from etude.core import partition, registry, seeds, store
from etude.core.console import say
from etude.core.errors import DamagedError, InputError
from etude.core.interfaces import AlgorithmConfig, RolloutConfig
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.core.spaces import is_image, space_from_json, space_to_json
from etude.core.tree import leaves
from etude.envs.base import Envs, EpisodeSeeds
from etude.envs.factory import EnvConfig, EnvFactory, EnvFacts
from etude.envs.render import write_gif
from etude.envs.threaded import ThreadedEnvs
from etude.policies.actors import ActorConfig
from etude.policies.control import ControlPolicy, NetworkConfig
from etude.policies.recurrent import RecurrentPolicy
from etude.policies.trainable import freeze
from etude.run.settings import Recipe, StagesConfig
from etude.run.stored import Stored, require_stored
from etude.run.tasks.base import Task
from etude.run.tasks.protocol import Protocol, StatesConfig, overlap
from etude.sources.acting import Acting
from etude.sources.pipelined import PipelinedSource
from etude.sources.play import play
from etude.sources.rollout import EnvSource, RolloutSource

_WEIGHTS = "model.safetensors"
_EVALUATION_ENVS = 20  # fixed, so that a score does not depend on env.num_envs
_LONGEST_VIDEO = 1000
_SPACES = ("observation", "action")


class ControlRecipe(Recipe):
    env: EnvConfig = EnvConfig()
    rollout: StagesConfig = StagesConfig()
    policy: NetworkConfig = NetworkConfig()
    eval: StatesConfig = StatesConfig()


class ControlTask(Task):
    Recipe = ControlRecipe
    PolicyConfig = NetworkConfig
    AlgorithmConfig = RolloutConfig
    defaults = {"policy.name": "mlp", "algorithm.name": "ppo"}  # noqa: RUF012

    Source = EnvSource
    helper, units_key = "env", "env.num_envs"

    factory: Any
    """An `EnvFactory`, one that stands in for it, or only its facts."""
    _model: Stored | None = None

    def require_coherent(self) -> None:
        policy, name = self.recipe.policy, self.recipe.algorithm.name
        learns = isinstance(self.recipe.algorithm, RolloutConfig)
        ours = name in registry.built_in("algorithm", "etude")
        ours &= policy.name in registry.built_in("model", "etude")
        if learns and ours and isinstance(policy, ActorConfig):
            raise InputError(
                f"algorithm.name={name} needs a critic, and policy.name={policy.name} has none, "
                "as it is for off-policy algorithms. Leave policy.name unset."
            )

    def open(self) -> dict[str, Any]:
        self.factory = self._factory()
        tasks = len(self.factory.benchmark.tasks) if self.factory.benchmark else 1
        if type(self.recipe.algorithm) is not AlgorithmConfig and self.factory.num_envs % tasks:
            raise InputError(
                f"Each environment keeps to one of the {tasks} tasks, so env.num_envs="
                f"{self.factory.num_envs} would favour some. Make it a multiple of {tasks}."
            )
        return {"env.engine": self.factory.engine, "env.num_envs": self.factory.num_envs}

    def _factory(self) -> Any:
        return self.remote or EnvFactory(self.recipe.env, self.given.get("env"))

    def facts(self) -> EnvFacts:
        return self.factory.facts()

    def adopt(self, facts: EnvFacts) -> None:
        self.remote = facts

    def build_skeleton(self, stored: Stored | None = None) -> ControlPolicy:
        config, spaces = self.recipe.policy, self._spaces(stored)
        network = self._network(*spaces)
        remembers = callable(getattr(network, "initial_state", None))
        kind = RecurrentPolicy if remembers else ControlPolicy
        policy = kind(network, *spaces, normalize=config.normalize_obs)
        freeze(policy.network, config.freeze)
        return policy

    def build_policy(self, stored: Stored | None = None) -> ControlPolicy:
        config, policy = self.recipe.policy, self.build_skeleton(stored)
        lacks_frozen = bool(stored and stored.trained_weights and config.freeze)
        if config.model and (stored is None or lacks_frozen):
            self._load(policy, require_stored(config.model, "policy.model"))
        if stored is not None:
            self._load(policy, stored)
        return policy

    def _spaces(self, stored: Stored | None) -> tuple[Any, Any]:
        if stored is None:
            return self.factory.observation_space, self.factory.action_space
        try:
            observation, action = (space_from_json(stored.card[f"{k}_space"]) for k in _SPACES)
        except (KeyError, TypeError, ValueError, AssertionError) as error:
            raise DamagedError(f"The spaces of {stored.folder} are damaged ({error!r}).") from None
        if hasattr(self, "factory"):
            for name, trained in zip(_SPACES, (observation, action), strict=True):
                if _outline(found := getattr(self.factory, f"{name}_space")) != _outline(trained):
                    raise InputError(
                        f"The model was trained on the {name} space {trained}, and "
                        f"{self.factory.id} has {found}. Use an environment that matches."
                    )
        return observation, action

    def _network(self, *spaces: Any) -> Any:
        part, name = self.policy_part, self.recipe.policy.name
        if not isinstance(part, nn.Module) and (hasattr(part, "act") or not inspect.isclass(part)):
            try:
                signature = inspect.signature(part)
                extra = {"config": self.recipe.policy} if "config" in signature.parameters else {}
                signature.bind(*spaces, **extra)
            except TypeError:
                raise InputError(
                    f"policy.name={name} must be a class that takes (observation_space, "
                    "action_space), and `config` if it wants the policy's keys."
                ) from None
            part = part(*spaces, **extra)
        if not (isinstance(part, nn.Module) and hasattr(part, "act") and hasattr(part, "evaluate")):
            raise InputError(
                f"policy.name={name} must be a torch.nn.Module with act(obs, state, rng) and "
                "evaluate(obs, action)."
            )
        return part

    def _load(self, policy: ControlPolicy, stored: Stored) -> None:
        trained = stored.card.get("tasks")
        if trained and hasattr(self, "factory") and trained != self._tasks():
            raise InputError(
                f"{stored.folder} knows its tasks by their places in {','.join(trained)}. Name "
                "those, in that order; the score has a line for each."
            )
        whole, self._model = stored.trained_weights is None, replace(stored, trained_weights=None)
        tensors = stored.trained_weights or load_file(stored.folder / _WEIGHTS)
        store.copy_weights(store.weights(policy, frozen=whole), tensors, str(stored.folder))

    def save_policy(self, policy: ControlPolicy, folder: Path) -> None:
        tensors = {name: x.cpu().contiguous().clone() for name, x in store.weights(policy).items()}
        save_file(tensors, folder / _WEIGHTS)

    def card(self) -> dict[str, Any]:
        card = {f"{k}_space": space_to_json(getattr(self.factory, f"{k}_space")) for k in _SPACES}
        return card | {"overlap": overlap(self.recipe, self._model), "tasks": self._tasks()}

    def _tasks(self) -> list[str]:
        """Return those that a one-hot number in the state tells apart."""
        benchmark = self.factory.benchmark
        return benchmark.tasks if benchmark and len(benchmark.tasks) > 1 else []

    def is_small(self, policy: ControlPolicy) -> bool:
        images = any(map(is_image, leaves(policy.encoder.layout)))
        return not images and sum(p.numel() for p in policy.parameters()) < 500_000

    def seconds_saved_by_compiling(self) -> float:
        algorithm, train = self.recipe.algorithm, self.recipe.train
        rows = algorithm.rollout_steps * self.factory.num_envs
        iterations = train.iterations or (train.steps or 0) / rows
        # Dispatch costs about a millisecond for each update, and a tenth of that for each action.
        return float(
            iterations * (algorithm.steps_per_batch(rows) + algorithm.rollout_steps / 10) / 1e3
        )

    def _envs(self, count: int, split: Split, first: int = 0) -> Envs:
        return self.factory.vector(count, self._seeds(split, first))

    def _seeds(self, split: Split, first: int = 0) -> EpisodeSeeds:
        return EpisodeSeeds(seeds.key(self.recipe.seed, "env"), split, first)

    def _stages(self, units: range) -> list[range]:
        stages, total = self.recipe.rollout.pipeline_stages, self.factory.num_envs
        if self.factory.is_vector and (stages > 1 or len(units) < total):
            raise InputError(
                "A VectorEnv steps all its environments together. Use one rollout process and "
                "rollout.pipeline_stages=1, or pass a single environment."
            )
        if stages > len(units):
            raise InputError(
                f"rollout.pipeline_stages={stages} needs as many environments in each rollout "
                f"process, and one has {len(units)}. Lower it, or raise env.num_envs."
            )
        return partition.evenly(units, stages)

    def build_source(self, algorithm: RolloutConfig, units: range | None = None) -> EnvSource:
        return self._rollouts(algorithm.rollout_steps, units)

    def _rollouts(self, length: int, units: range | None, random_steps: int = 0) -> EnvSource:
        total, sources = self.factory.num_envs, []
        stages = self._stages(units or range(total))
        thread = ThreadPoolExecutor(1, "env") if len(stages) > 1 and not self.remote else None
        with contextlib.ExitStack() as on_failure:
            for stage in stages:
                build = functools.partial(self._envs, len(stage), "train", stage.start)
                envs = ThreadedEnvs(build, thread) if thread else build()
                on_failure.callback(envs.close)
                shape = length, self.recipe.seed, stage.start, total, random_steps
                sources.append(RolloutSource(envs, self.policy, self.runtime, *shape))
            on_failure.pop_all()
        return sources[0] if len(sources) == 1 else PipelinedSource(sources)

    def episodes(self, split: Split) -> int:
        protocol = Protocol(self.recipe, self.factory.benchmark, split)
        return protocol.episodes(len(protocol.tasks) or 1)

    def _evaluate(self, split: Split, episodes: int, key: int) -> Scores:
        acting, config = Acting(self.policy, replace(self.runtime, compile=False)), self.recipe.eval
        protocol, given = Protocol(self.recipe, self.factory.benchmark, split), self._seeds(split)
        count = self.factory.num_envs if self.factory.is_vector else min(episodes, _EVALUATION_ENVS)
        tasks = protocol.tasks
        if tasks:  # in the shares that `play` gives to the environments
            starts = protocol.starts(episodes, len(tasks), functools.partial(given, 0))
            shares = np.array_split(range(episodes), count)
            given = replace(given, plan=tuple(tuple(starts[n] for n in share) for share in shares))
        with contextlib.closing(self.factory.vector(count, given)) as envs:
            sampling = key if config.temperature else None
            scores = play(envs, acting, episodes, max_steps=config.max_steps, key=sampling)
        scores.tasks = [tasks[task] for _, task in starts] if len(tasks) > 1 else None
        scores.protocol = protocol.described(
            scores, overlap(self.recipe, self._model), config.max_steps
        )
        return scores

    def illustrate(self, folder: Path, before: list[Any], after: Scores) -> Path | None:
        if not self.recipe.eval.video:
            return None
        path, actions = folder / "episode.gif", np.array(after.first_actions[:_LONGEST_VIDEO])
        reason: str | None = "a VectorEnv can't be replayed. Pass a single environment."
        if not self.factory.is_vector:
            draw = self.remote.draw if self.remote else functools.partial(write_gif, self.factory)
            seed = ~0 if self.recipe.eval.states == "official" else self._seeds("test")(0, 0)
            reason = draw(seed, actions, path)
        if reason:
            say(f"No {path.name}: {reason}")
        return None if reason else path

    def own_code(self) -> list[Any]:
        return [] if self.remote else [self.factory.maker]


def _outline(space: Any) -> Any:
    """Describe what a network depends on: not a Box's bounds, nor the width of its floats."""

    def strip(data: Any) -> Any:
        if isinstance(data, dict):
            return {k: strip(v) for k, v in data.items() if k not in ("low", "high", "dtype")}
        return [strip(item) for item in data] if isinstance(data, list) else data

    return strip(space_to_json(space))
