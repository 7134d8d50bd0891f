"""All that differs between a robot and a language model, seen from a run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from etude.core import interfaces, seeds, timeline
from etude.core.batch import Batch
from etude.core.config import Config
from etude.core.devices import Runtime
from etude.core.errors import InputError
from etude.core.interfaces import AlgorithmConfig, Policy
from etude.core.ranks import Ranks
from etude.core.recipe import Draft
from etude.core.rng import seed_globals
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.run.settings import Recipe
from etude.run.stored import Stored
from etude.sources.divisible import Divisible


class Task(ABC):
    """Supplies the policy, the source and the evaluation. Building one touches nothing.

    Args:
        policy_part: The class or object that `policy.name` stands for.
        given: Python objects that take the place of names in the recipe.
    """

    Recipe: ClassVar[type[Recipe]]
    PolicyConfig: ClassVar[type[Config]]
    AlgorithmConfig: ClassVar[type[AlgorithmConfig]]
    """What an algorithm's `Config` derives from if it can learn from this task."""
    Source: ClassVar[type[Divisible]]
    defaults: ClassVar[dict[str, str]]
    variants: ClassVar[dict[str, str]] = {}
    """The classes that names of algorithms stand for in this task, where they differ."""
    helper: str
    """The component that serves its rollouts: `env`, `reward`, or none."""
    units_key: str
    """The key that says how many units a batch has."""
    usual_epochs: ClassVar[int] = 20
    is_embodied: ClassVar[bool] = False
    is_language: ClassVar[bool] = False
    is_server: ClassVar[bool] = False
    """Whether it learns from clients, and so may have no budget."""
    is_on_robot: ClassVar[bool] = False
    has_epochs = False
    """Whether it learns from a data set, and so can turn `train.epochs` into steps."""

    @classmethod  # noqa: B027 - most have nothing to add
    def complete(cls, draft: Draft, given: dict[str, Any]) -> None:
        """Fill in the keys that follow from others, before they are validated."""

    def __init__(self, recipe: Any, policy_part: Any, given: dict[str, Any]) -> None:
        self.recipe, self.policy_part, self.given = recipe, policy_part, given
        self.remote: Any = None
        """Set before `open`, it stands in for a helper that lives in other processes."""
        self.supplies: Any = None
        """Set before `open`, it stands in for `read_files`, on a machine that lacks them."""
        self.stored: Stored | None = None
        """Set before `open`, it is the model that is going to be evaluated."""
        self.is_stopping: Callable[[], bool] = bool
        """Says whether a signal has come or the time is up, for what can't finish an iteration."""
        self.off_limits: set[str] = set()
        """The signatures of recorded episodes that a model to compare with was trained on."""

    def require_coherent(self) -> None:  # noqa: B027
        """Refuse keys that are missing or contradict each other, before anything is opened."""

    def read_files(self) -> Any:
        """Return what the task needs from the user's files."""
        return None

    def absolute_paths(self) -> dict[str, Any]:
        """Return the keys that name the user's files, spelt so that they hold in any folder."""
        named = {
            "policy.model": self.recipe.policy.model,
            "algorithm.teacher": getattr(self.recipe.algorithm, "teacher", None),
        }
        folders = {key: Path(name).expanduser() for key, name in named.items() if name}
        return {key: str(path.resolve()) for key, path in folders.items() if path.is_dir()}

    def units(self) -> int:
        section, name = self.units_key.split(".")
        return int(getattr(getattr(self.recipe, section), name))

    def require_units_for(self, processes: dict[str, int]) -> None:
        for component in ("actor", "rollout"):
            if processes[component] > self.units():
                raise InputError(
                    f"{component} has {processes[component]} processes, and {self.units_key}="
                    f"{self.units()} leaves some of them nothing. Raise it, or place fewer."
                )

    @abstractmethod
    def facts(self) -> Any:
        """Return what `adopt` needs."""

    @abstractmethod
    def adopt(self, facts: Any) -> None:
        """Take another process's word for what is open there, in order to build its policy."""

    @abstractmethod
    def open(self) -> dict[str, Any]:
        """Check the environment or the data. Return the keys that were left to it to decide."""

    @abstractmethod
    def build_policy(self, stored: Stored | None = None) -> Policy:
        """Return the policy that training starts from, or else the stored one."""

    @abstractmethod
    def build_skeleton(self) -> Policy:
        """Return the policy that training starts from, without reading any weights."""

    def open_model(self, name: str | None, key: str) -> Policy:
        """Return another model that can score the policy's actions, such as a teacher."""
        raise InputError(f"{key} is for a language model, or a policy with a head of tokens.")

    @abstractmethod
    def save_policy(self, policy: Any, folder: Path) -> None: ...

    def export(self, form: str, folder: Path) -> None:
        """Write the policy in another project's format."""
        raise InputError(
            f"--format {form} is not there for this model. Its model/ folder holds safetensors, "
            "which etude.load opens."
        )

    def card(self) -> dict[str, Any]:
        """Return what `build_policy` needs of a stored policy besides its recipe and weights."""
        return {}

    def is_small(self, policy: Any) -> bool:
        """Say whether the policy's time goes into dispatch rather than arithmetic."""
        return False

    def seconds_saved_by_compiling(self) -> float:
        return 0.0

    def connect(self, policy: Any, runtime: Runtime) -> None:
        """Take the policy, now on its device, for all that follows."""
        self.policy, self.runtime = policy, runtime

    def disconnect(self) -> None:  # noqa: B027
        """Stop what acting with that policy has started."""

    @abstractmethod
    def build_source(self, algorithm: Any, units: range | None = None) -> Divisible:
        """Return the source of whole batches, or of some units of each."""

    def layered(self, source: interfaces.Source, ranks: Ranks) -> interfaces.Source:
        """Return what a rank learns from, given its share of what is collected."""
        return source

    @abstractmethod
    def episodes(self, split: Split) -> int:
        """Return how many episodes an evaluation on `split` runs."""

    def evaluation_sizes(self) -> dict[str, int]:
        sizes = {"eval.episodes": self.episodes("test")}
        if self.recipe.eval.every:
            sizes["eval.validation_episodes"] = self.episodes("validation")
        return sizes

    @timeline.span("evaluate")
    def evaluate(self, split: Split) -> Scores:
        """Score the policy on the same episodes every time, without changing it."""
        key = seeds.key(self.recipe.seed, split)
        seed_globals(key, self.runtime.device)
        return self._evaluate(split, self.episodes(split), key)

    @abstractmethod
    def _evaluate(self, split: Split, episodes: int, key: int) -> Scores: ...

    @abstractmethod
    def illustrate(self, folder: Path, before: list[Any], after: Scores) -> Path | None:
        """Write something to look at. `before` holds the samples of the first evaluation."""

    def shown(self, prepared: Batch) -> list[dict[str, Any]]:
        """Return episodes for the trace viewer, from a batch that is about to be learned from."""
        return []

    @abstractmethod
    def own_code(self) -> list[Any]:
        """Return the environment or the reward, in case the user wrote it."""

    def data_fingerprints(self) -> dict[str, str]:
        return {}

    def close(self) -> None:  # noqa: B027 - not every task holds anything
        """Release what `open` took."""
