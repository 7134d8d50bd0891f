"""Prompts and completions as a batch holds them, and as a model reads them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from etude.core.batch import Shared
from etude.policies.packing import Tokens


def table(rows: Sequence[Sequence[float]]) -> tuple[Tensor, Tensor]:
    """Return rows that are padded with 0, and their lengths."""
    values = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return values, torch.tensor([len(row) for row in rows])


def shared_prompts(prompts: Sequence[Tokens], images: Sequence[Sequence[bytes]]) -> Shared:
    """Return a row for each prompt. Its `images` are their files, end to end."""
    tokens, length = table(prompts)
    files = torch.zeros(len(images), max(sum(map(len, some)) for some in images), dtype=torch.uint8)
    sizes = torch.zeros(len(images), max(map(len, images)), dtype=torch.long)
    for row, some in enumerate(images):
        if joined := bytearray().join(some):
            files[row, : len(joined)] = torch.frombuffer(joined, dtype=torch.uint8)
            sizes[row, : len(some)] = torch.tensor([len(file) for file in some])
    return Shared(tokens=tokens, length=length, images=files, image_sizes=sizes)


def _images(prompts: Shared, row: int) -> tuple[bytes, ...]:
    if "images" not in prompts:
        return ()
    sizes = [size for size in prompts["image_sizes"][row].tolist() if size]
    files = prompts["images"][row, : sum(sizes)].cpu().split(sizes)
    return tuple(file.numpy().tobytes() for file in files)


class Passage:
    """The rows of one forward pass.

    Attributes:
        sequences: Each prompt with its completion, less the last token, which nothing reads.
        starts: How long each prompt is.
        scored: [B, T], true at the tokens whose probability is wanted.
        targets: Those tokens.
    """

    def __init__(self, obs: Any, action: Tensor) -> None:
        shared, index = obs["prompts"], obs["prompt"].tolist()
        prompts = {i: shared["tokens"][i, : shared["length"][i]].tolist() for i in set(index)}
        images = {i: _images(shared, i) for i in prompts}
        rows = zip(index, action.tolist(), obs["length"].tolist(), strict=True)
        self.sequences = [prompts[i] + tokens[: n - 1] for i, tokens, n in rows]
        self.starts = [len(prompts[i]) for i in index]
        self.images = [images[i] for i in index]
        real = torch.arange(action.shape[1], device=action.device) < obs["length"][:, None]
        self.scored = real & (obs["mask"] > 0) if "mask" in obs else real
        self.targets, self._real = action[self.scored], real

    def places(self, paths: Sequence[Sequence[int]]) -> Tensor:
        """Return where each target is predicted, given where each sequence's tokens lie."""
        places = [i for path, n in zip(paths, self.starts, strict=True) for i in path[n - 1 :]]
        return self.targets.new_tensor(places)[self.scored[self._real]]

    def spread(self, values: Tensor) -> Tensor:
        """Return [B, T] from a value for each target, with 0 elsewhere."""
        return values.new_zeros(self.scored.shape).masked_scatter(self.scored, values)
