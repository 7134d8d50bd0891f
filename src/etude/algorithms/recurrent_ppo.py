"""PPO for a network with a memory. A row of a minibatch is a sequence of consecutive steps."""

from typing import Any, Self

from pydantic import Field, PositiveInt, model_validator

from etude.algorithms.ppo import PPO
from etude.core.batch import Batch, Shared
from etude.core.interfaces import Context
from etude.core.tree import tree_map


class RecurrentPPO(PPO):
    class Config(PPO.Config):
        name: str = "recurrent-ppo"
        epochs: int = Field(4, ge=1)
        minibatch_size: int | None = Field(256, ge=1)
        sequence_length: PositiveInt = 16
        """Steps through which a gradient flows. A sequence starts from the state that acted."""

        @model_validator(mode="after")
        def _has_whole_sequences(self) -> Self:
            for key in ("rollout_steps", "minibatch_size"):
                if (getattr(self, key) or 0) % self.sequence_length:
                    raise ValueError(
                        f"algorithm.{key}={getattr(self, key)} is not a whole number of sequences. "
                        f"Make it a multiple of algorithm.sequence_length={self.sequence_length}."
                    )
            return self

    policy_keys = {"name": "lstm"}  # noqa: RUF012
    carries_state = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.steps_in_a_row = config.sequence_length

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        final = {"seen": batch["final"]["obs"], "state": batch["next_state"][batch["last"]]}
        obs = {"seen": batch["obs"], "state": batch["state"]}
        batch = super().prepare(batch | {"obs": obs, "final": Shared(obs=final)}, ctx)
        batch["obs"] = obs | {"restart": batch["last"].roll(1)}

        def in_sequences(x: Any) -> Any:
            return x.unflatten(0, (-1, self.config.sequence_length)) if x.ndim else x

        sequences: Batch = tree_map(in_sequences, {k: v for k, v in batch.items() if k != "final"})
        return sequences | {"group": sequences["group"][:, 0]}
