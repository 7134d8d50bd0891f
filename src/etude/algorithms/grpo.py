"""Group Relative Policy Optimization (arXiv:2402.03300): a group's answers replace the critic.

Here is the advantage, (reward - the group's mean) / its deviation. The clipped ratio, the KL term
and the mean over each answer's tokens are those of `TokenAlgorithm`.
"""

from pydantic import field_validator
from torch import Tensor

from etude.algorithms.advantages import all_equal_in_group, whiten_tokens
from etude.algorithms.tokens import Average, SurrogateConfig, TokenAlgorithm, TokenConfig
from etude.core import registry
from etude.core.batch import Batch, per_row
from etude.core.interfaces import Context

_SURROGATES = ("clipped", "sequence", "sequence_mean")


class ComparingConfig(SurrogateConfig):
    name: str = "grpo"
    skip_equal_groups: bool = True
    """Don't compute groups whose rewards are all equal, where their gradient is 0."""
    advantage: str = "group"
    """The estimator: group, centred, leave_one_out, by_turn, or your own by its name."""

    @field_validator("group_size")
    @classmethod
    def _has_something_to_compare(cls, size: int) -> int:
        if size < 2:
            raise ValueError(
                "GRPO scores a sample against its group's mean, so with one sample every "
                "advantage is zero. Set it to 2 or more."
            )
        return size


def equal_groups(samples: Batch, ctx: Context) -> Tensor:
    """Return [B], true in the groups whose rewards are all equal, and log their share."""
    equal = all_equal_in_group(samples)
    ctx.log("equal_groups", ctx.sum(equal.float()) / ctx.sum(equal.new_ones(equal.shape)))
    return equal


def without_advantage(batch: Batch) -> Tensor:
    advantage: Tensor = batch["advantage"]
    return (advantage == 0).reshape(len(advantage), -1).all(1)


def may_skip(config: ComparingConfig) -> bool:
    """A user's loss may have a gradient where the advantage is zero, so nothing is skipped."""
    built_in = config.loss in _SURROGATES and not registry.is_registered("loss", config.loss)
    return config.skip_equal_groups and built_in


class GRPO(TokenAlgorithm):
    class Config(TokenConfig, ComparingConfig):
        added_keys = (*TokenConfig.added_keys, "normalize_advantage")

        name: str = "grpo"
        average: Average = "sequence"
        normalize_advantage: bool = False
        """Whiten the groups' advantages once more, over the batch's tokens."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.advantage = registry.find("advantage", config.advantage, "algorithm.advantage")

    def estimate(self, batch: Batch, ctx: Context) -> Batch:
        batch["reward"] = batch["reward"] - batch["penalty"].sum(1)
        batch["advantage"] = self.advantage(batch, self.config)
        if self.config.normalize_advantage:
            weight = batch["weight"]
            spread = per_row(batch["advantage"], weight).expand_as(weight)
            batch["advantage"] = whiten_tokens(spread, weight, ctx)
        equal = equal_groups(batch, ctx)
        if may_skip(self.config) and self._loss_is_only_the_surrogate():
            batch["skip"] = equal & without_advantage(batch)
        return batch

    def _loss_is_only_the_surrogate(self) -> bool:
        return type(self).loss is GRPO.loss and not self._has_kl_in("loss")
