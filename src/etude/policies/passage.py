"""Prompts and completions as a batch holds them, and as a model reads them."""

from collections.abc import Sequence
from itertools import pairwise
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

    A row of an agent may hold several sequences, end to end. Each but the first begins where
    `opens` is true, and does not follow the row's prompt.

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
        real = torch.arange(action.shape[1], device=action.device) < obs["length"][:, None]
        self.scored = real & (obs["mask"] > 0) if "mask" in obs else real
        self.targets, self._real = action[self.scored], real
        self.sequences: list[list[int]] = []
        self.starts: list[int] = []
        self.images: list[tuple[bytes, ...]] = []
        self._counts: list[int] = []
        rows = zip(index, action.tolist(), obs["length"].tolist(), strict=True)
        for row, (i, tokens, length) in enumerate(rows):
            opens = obs["opens"][row].nonzero()[:, 0].tolist() if "opens" in obs else []
            for start, stop in pairwise(sorted({0, *opens, length})):
                prompt = [] if start in opens else prompts[i]
                self.sequences.append(prompt + tokens[start : stop - 1])
                self.starts.append(len(prompt) or int(self.scored[row, start:].int().argmax()))
                self.images.append(images[i] if prompt else ())
                self._counts.append(stop - start)

    def places(self, paths: Sequence[Sequence[int]]) -> Tensor:
        """Return where each target is predicted, given where each sequence's tokens lie."""
        # Nothing predicts a sequence's first token, which is never a target.
        places = [i for path, n in zip(paths, self._counts, strict=True) for i in [0, *path][-n:]]
        return self.targets.new_tensor(places)[self.scored[self._real]]

    def spread(self, values: Tensor) -> Tensor:
        """Return [B, T] from a value for each target, with 0 elsewhere."""
        return values.new_zeros(self.scored.shape).masked_scatter(self.scored, values)
