"""What the driver tells every worker. Reading it imports neither torch nor the user's code."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cloudpickle
import gymnasium as gym

from etude.cluster.code import Code
from etude.core import registry
from etude.core.errors import InputError, first_line
from etude.core.recipe import Draft, escape
from etude.run import named

if TYPE_CHECKING:
    from etude.run.job import Job

HELPERS = ("env", "reward")


def named_interface() -> str | None:
    return os.environ.get("ETUDE_COMM_NET_DEVICES") or os.environ.get("RLINF_COMM_NET_DEVICES")


def _packed(what: str, part: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(part))
    except Exception as error:
        raise InputError(
            f"{what} can't be sent to the cluster ({first_line(error)}). Pass its class, or put it "
            "in a module and name it as MODULE:NAME."
        ) from None


@dataclass(frozen=True)
class Brief:
    settings: dict[str, Any]
    sizes: dict[str, int]
    """How many processes each component has."""
    offload: bool
    code: Code
    given: dict[str, bytes]
    registered: dict[str, dict[str, bytes]]
    gym_spec: bytes | None
    extensions: dict[str, str]
    interface: str | None
    """The driver's choice, for the nodes that have none of their own."""

    @classmethod
    def of(cls, job: "Job", sizes: dict[str, int], offload: bool) -> "Brief":
        settings = job.settings()
        spec = named.gym_spec(settings)
        return cls(
            settings,
            sizes,
            offload,
            Code.gather(named.modules(settings)),
            {kind: _packed(f"{kind}=", part) for kind, part in job.task.given.items()},
            {
                kind: {name: _packed(f"The {kind} '{name}'", p) for name, p in parts.items()}
                for kind, parts in named.registered(settings).items()
            },
            _packed(f"The environment {spec.id}", spec) if spec else None,
            {name: os.environ[name] for name in registry.EXTENSIONS if name in os.environ},
            named_interface(),
        )

    def unpack(self, kinds: Iterable[str]) -> dict[str, Any]:
        """Register the parts of these kinds, and return those that were given as objects."""
        kinds = set(kinds)
        for kind in kinds & self.registered.keys():
            for name, part in self.registered[kind].items():
                registry.register(kind, name, cloudpickle.loads(part))
        if "env" in kinds and self.gym_spec:
            spec = cloudpickle.loads(self.gym_spec)
            gym.registry.setdefault(spec.id, spec)
        return {kind: cloudpickle.loads(self.given[kind]) for kind in kinds & self.given.keys()}

    def job(self, helpers: Iterable[str]) -> "Job":
        """Rebuild the driver's job, with the environment or the reward if they run here."""
        from etude.run.job import Job

        kinds = ["policy", "model", "algorithm", "advantage", "loss", "agent"]
        given = self.unpack([*kinds, *helpers])
        draft = Draft("")
        draft.update(escape(self.settings))
        return Job(draft, given)
