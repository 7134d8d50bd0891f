"""Group Relative Policy Optimization (arXiv:2402.03300): a group's answers replace the critic."""

from pydantic import field_validator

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
        equal = all_equal_in_group(batch)
        ctx.log("equal_groups", ctx.sum(equal.float()) / ctx.sum(equal.new_ones(equal.shape)))
        if self.config.skip_equal_groups and self._loss_is_only_the_surrogate():
            batch["skip"] = equal & (batch["advantage"] == 0).reshape(len(equal), -1).all(1)
        return batch

    def _loss_is_only_the_surrogate(self) -> bool:
        """A user's loss may have a gradient where the advantage is zero, so nothing is skipped."""
        config = self.config
        built_in = config.loss in _SURROGATES and not registry.is_registered("loss", config.loss)
        has_kl = config.kl_coef and config.kl_in == "loss"
        return built_in and not has_kl and type(self).loss is GRPO.loss
