"""Prepares images and prompts for π0 and π0.5, as their processors in `transformers` do."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from etude.core import store
from etude.core.embodiment import unpack_texts
from etude.core.errors import InputError
from etude.policies.embodied.loading import image_settings
from etude.policies.embodied.pixels import Pixels
from etude.policies.pretrained import Files

_BINS = 256
_PLACES = [*(f"<loc{i:04d}>" for i in range(1024)), *(f"<seg{i:03d}>" for i in range(128))]


class Inputs:
    """What a checkpoint says of its inputs.

    Attributes:
        config: The model's config.
        settings: Its processor's config, with what it leaves out filled in.
    """

    def __init__(self, files: Files, kind: str) -> None:
        self.config = config = files.config()
        if (found := config.model_type) != kind:
            fix = f"Set policy.name={found}." if found in ("pi0", "pi05") else f"Give a {kind} one."
            raise InputError(f"policy.name={kind}, but {files.name} is a '{found}' model. {fix}")
        vision = config.vlm_config.vision_config
        self.side = side = vision.image_size
        self.image_tokens = (side // vision.patch_size) ** 2
        images = {
            "image_processor_type": "PI0ImageProcessor",
            "image_seq_length": self.image_tokens,
            "size": {"max_height": side, "max_width": side},
            "pad_size": {"height": side, "width": side},
        } | image_settings(files)
        stored = transformers.ProcessorMixin.get_processor_dict(files.name, **files.options)[0]
        self.settings = {k: v for k, v in stored.items() if k != "chat_template"} | {
            "processor_class": f"{kind.upper()}Processor",
            "image_processor": images,
            "chunk_size": config.chunk_size,
            "max_state_dim": config.max_action_dim,  # to which the processor pads actions too
        }
        self.pixels, self.size = Pixels(images), images["size"]
        sides = {key: value for key, value in self.size.items() if value}
        if sides not in ({"max_height": side, "max_width": side}, {"height": side, "width": side}):
            raise InputError(
                f"The image processor of {files.name} scales to {sides}, and its model sees "
                f"{side}×{side}. Set max_height and max_width to {side} there."
            )
        self.tokenizer = files.tokenizer()
        self.tokenizer.chat_template = None
        image = transformers.AddedToken("<image>", normalized=False, special=True)
        self.tokenizer.add_tokens([image], special_tokens=True)
        self.tokenizer.add_tokens(_PLACES)

    def images(self, cameras: Sequence[Tensor]) -> Tensor:
        """Return [B, cameras, 3, side, side]: each as large as fits, in the top left corner."""
        squares = []
        for images in cameras:
            height, width = self.side, self.side
            if self.size.get("max_height"):
                scale = self.side / max(images.shape[1:3])
                height, width = (int(length * scale) for length in images.shape[1:3])
            padding = (0, self.side - width, 0, self.side - height)
            squares.append(nn.functional.pad(self.pixels(images, (height, width)), padding))
        return torch.stack(squares, 1)

    def prompts(self, instruction: Tensor, state: Tensor | None) -> list[str]:
        texts, index = unpack_texts(instruction.cpu().numpy())
        if self.config.model_type == "pi0":
            return [f"{texts[i]}\n" for i in index]
        tasks = [text.strip().translate(str.maketrans("_\n", "  ")) for text in texts]
        if state is None:
            return [f"{tasks[i]}\n" for i in index]
        # A joint that rests at its first percentile must not be rounded out of the lowest bin.
        state = state.float().masked_fill((state + 1).abs() < 1e-5, -1)
        edges = torch.arange(_BINS, device=state.device) * (2 / _BINS) - 1
        bins = (state[..., None] >= edges).sum(2) - 1
        states = [f", State: {' '.join(map(str, row))}" if row else "" for row in bins.tolist()]
        return [f"Task: {tasks[i]}{said};\nAction: " for i, said in zip(index, states, strict=True)]

    def tokens(self, prompts: list[str], cameras: int, room: int) -> tuple[Tensor, Tensor]:
        """Return ids and their mask: the images' places, then `room` for the text."""
        vlm, start = self.config.vlm_config, cameras * self.image_tokens
        begun = [self.tokenizer.bos_token + prompt for prompt in prompts]
        rows = self.tokenizer(begun, add_special_tokens=False, truncation=False)["input_ids"]
        for prompt, row in zip(prompts, rows, strict=True):
            if len(row) > room:
                raise InputError(
                    f"The prompt {prompt!r} has {len(row)} tokens, and policy.prompt_tokens is "
                    f"{room}. Raise that, or shorten the instruction."
                )
            if vlm.image_token_id in row or max(row) >= vlm.text_config.vocab_size:
                raise InputError(
                    f"The prompt {prompt!r} holds a token that the model can't read as text. "
                    "Reword the instruction, or give the model its own tokenizer."
                )
        pad = self.tokenizer.pad_token_id or 0
        ids = [[vlm.image_token_id] * start + row + [pad] * (room - len(row)) for row in rows]
        ends = start + torch.tensor([len(row) for row in rows])
        return torch.tensor(ids), torch.arange(start + room) < ends[:, None]

    def save(self, folder: Path, statistics: dict[str, Any] | None = None) -> None:
        """Write the tokenizer and the processor's config, with other `statistics` if given."""
        self.tokenizer.save_pretrained(folder)
        store.write_json(folder / "processor_config.json", self.settings | (statistics or {}))
