"""DiffusionNFT (arXiv:2509.16117): flow matching toward good samples, and away from bad ones."""

from pydantic import Field
from torch import Tensor

from etude.algorithms.generation import GenerationAlgorithm, GenerationConfig, mean_square
from etude.core.batch import Batch, per_row
from etude.core.interfaces import Outputs


class NFT(GenerationAlgorithm):
    class Config(GenerationConfig):
        learns_from = "results"

        name: str = "nft"
        beta: float = Field(1.0, gt=0)
        """How far the two implicit policies lie from the sampling one. Less takes longer steps."""
        trail: float = Field(0.5, ge=0, lt=1)
        """The most that the sampling weights keep of themselves, as they follow the others."""
        trail_ramp: float = Field(0.001, gt=0)
        """How much more they keep with each iteration, from 0."""

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        """The action is the clean sample, and `velocity` is that of the weights that drew it."""
        config, obs, old = self.config, minibatch["obs"], minibatch["velocity"]
        change = outputs["velocity"] - old

        def error(velocity: Tensor) -> Tensor:
            """Of the clean sample that it implies, over that error's own size."""
            miss = obs["latents"] - per_row(obs["time"], old) * velocity - minibatch["action"]
            return mean_square(miss) / miss.detach().abs().flatten(2).mean(2).clamp(min=1e-5)

        good = 0.5 + minibatch["advantage"][:, None] / (2 * config.advantage_clip)
        positive, negative = error(old + config.beta * change), error(old - config.beta * change)
        loss = (good * positive + (1 - good) * negative) * config.advantage_clip / config.beta
        terms = {"loss": loss, "drift": mean_square(change)}
        if not config.kl_coef:
            return terms
        kl = mean_square(outputs["velocity"] - outputs["reference_velocity"])
        return terms | {"loss": loss + config.kl_coef * kl, "kl": kl}
