"""RLT's token (arXiv:2604.23073): one vector from which a model's embeddings can be rebuilt."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from etude.policies.embodied.network import Features, Percept

_HEADS = 4


def embeddings(features: Features, percept: Percept, most: int) -> list[Tensor]:
    """Return runs of tokens [B, N, C], standardised and cut off from the backbone's gradient.

    The summary comes first, so that the decoder has nothing but the RL token to rebuild it from.
    A run of more than `most` tokens is pooled.
    """
    runs = [percept.summary[:, None]]
    runs += [features[name][:, None] for name in ("vector", "pooled") if name in features]
    runs += [grid.flatten(1, 2) for grid in features.get("grids", {}).values()]
    if "values" in features:  # what π0's action expert reads of its last layer
        runs.append(
            features["values"][:, -1].transpose(1, 2).flatten(2) * features["mask"][..., None]
        )
    runs = [run.detach().float() for run in runs]
    runs = [functional.adaptive_avg_pool1d(x.mT, min(most, x.shape[1])).mT for x in runs]
    return [functional.layer_norm(run, run.shape[2:]) for run in runs]


def _transformer(width: int, depth: int) -> nn.ModuleList:
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    layers = (nn.TransformerEncoderLayer(width, _HEADS, 2 * width, **options) for _ in range(depth))  # type: ignore[arg-type]
    return nn.ModuleList(layers)


class RlToken(nn.Module):
    def __init__(self, examples: Sequence[Tensor], width: int, depth: int) -> None:
        super().__init__()
        self.lengths = [run.shape[1] for run in examples]
        self.into = nn.ModuleList(nn.Linear(run.shape[2], width) for run in examples)
        self.back = nn.ModuleList(nn.Linear(width, run.shape[2]) for run in examples)
        # The encoder reads the first place as the learned token.
        self.places = nn.Parameter(0.02 * torch.randn(1 + sum(self.lengths), width))
        self.encoder, self.decoder = _transformer(width, depth), _transformer(width, depth)

    def _tokens(self, runs: Sequence[Tensor]) -> Tensor:
        tokens = torch.cat([into(run) for into, run in zip(self.into, runs, strict=True)], 1)
        return functional.pad(tokens, (0, 0, 1, 0)) + self.places

    def forward(self, runs: Sequence[Tensor]) -> Tensor:
        x = self._tokens(runs)
        for layer in self.encoder:
            x = layer(x)
        return functional.layer_norm(x[:, 0], x.shape[2:]).float()

    def rebuilt(self, token: Tensor, runs: Sequence[Tensor]) -> list[Tensor]:
        """Predict each embedding from the RL token and the embeddings before it."""
        x = torch.cat([token[:, None], self._tokens(runs)[:, 1:-1]], 1)
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        for layer in self.decoder:
            x = layer(x, later)
        return [back(part) for back, part in zip(self.back, x.split(self.lengths, 1), strict=True)]

    def error(self, runs: Sequence[Tensor]) -> Tensor:
        """Return [B] mean squared errors, in which every run counts alike."""
        pairs = zip(self.rebuilt(self(runs), runs), runs, strict=True)
        return torch.stack([(guess - run).square().mean((1, 2)) for guess, run in pairs]).mean(0)
