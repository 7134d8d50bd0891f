"""A pretrained vision-language model as a backbone."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from etude.core.embodiment import Embodiment, Observation, unpack_texts
from etude.core.errors import InputError, first_line
from etude.policies.embodied.loading import load_model, repeated_layers
from etude.policies.embodied.network import Backbone, Features, Origin
from etude.policies.pretrained import Files


class Vlm(Backbone):
    """Its vector is the mean of the last hidden states, and the state of the last token.

    In a causal model only the tokens after the instruction have seen all of it.
    """

    def __init__(self, files: Files, config: Any, embodiment: Embodiment, origin: Origin) -> None:
        super().__init__()
        self.cameras, self.processor = list(embodiment.cameras), open_processor(files, config)
        blank = [np.zeros((1, *size, 3), np.uint8) for size in embodiment.cameras.values()]
        self._inputs(blank, ["look"])  # fail before a long load
        auto = transformers.AutoModelForImageTextToText
        whole = load_model(files, auto, config, "vision-language model", origin)
        if config.is_encoder_decoder or whole.base_model is whole:
            raise InputError(
                f"{files.name} is a '{config.model_type}' model, which has no single decoder to "
                "read hidden states from. Give one like PaliGemma, LLaVA, Idefics3 or Qwen2.5-VL."
            )
        self.model, self.whole_config = whole.base_model, whole.config
        self.size = 2 * config.get_text_config().hidden_size

    def train(self, mode: bool = True) -> Self:
        """With dropout, acting and learning would disagree."""
        return super().train(False)

    def _prompt(self, instruction: str) -> str:
        if not self.processor.chat_template:
            return str(getattr(self.processor, "image_token", "")) * len(self.cameras) + instruction
        content = [
            *({"type": "image"} for _ in self.cameras),
            {"type": "text", "text": instruction},
        ]
        turn = {"role": "user", "content": content}
        return self.processor.apply_chat_template([turn], add_generation_prompt=True)

    def _inputs(self, cameras: list[np.ndarray], instructions: list[str]) -> dict[str, Any]:
        tokenizer = self.processor.tokenizer
        for text in set(instructions):
            for token in self.processor.all_special_multimodal_tokens:
                if token in text:
                    raise InputError(
                        f"The instruction {text!r} holds '{token}', which the backbone keeps for "
                        "its images. Reword it."
                    )
        try:
            prompts = {text: self._prompt(text) for text in set(instructions)}
            begun = tokenizer.bos_token and prompts[instructions[0]].startswith(tokenizer.bos_token)
            inputs = self.processor(
                images=[list(map(Image.fromarray, row)) for row in zip(*cameras, strict=True)],
                text=[prompts[text] for text in instructions],
                add_special_tokens=not begun,
                padding=True,
                padding_side="right",  # so that a row's positions don't depend on the others
                return_tensors="pt",
            )
        except ValueError as error:
            raise InputError(
                f"The backbone's processor refuses {len(cameras)} camera(s) with an instruction "
                f"({first_line(error)}). Choose another policy.backbone."
            ) from None
        return {name: value for name, value in inputs.items() if name != "labels"}

    def forward(self, obs: Observation) -> Features:
        texts, index = unpack_texts(obs["instruction"].cpu().numpy())
        cameras = [obs["images"][name].cpu().numpy() for name in self.cameras]
        device = obs["instruction"].device
        inputs = {
            name: value.to(device) if isinstance(value, Tensor) else value
            for name, value in self._inputs(cameras, [texts[i] for i in index]).items()
        }
        hidden = self.model(**inputs, use_cache=False).last_hidden_state.float()
        mask = inputs["attention_mask"].bool()
        lengths = mask.sum(1)
        mean = hidden.where(mask[..., None], 0).sum(1) / lengths[:, None]
        return {"vector": torch.cat([mean, hidden[range(len(hidden)), lengths - 1]], 1)}

    def blocks(self) -> list[nn.Module]:
        return repeated_layers(self.model)

    def save_assets(self, folder: Path) -> None:
        self.whole_config.save_pretrained(folder)
        self.processor.save_pretrained(folder)


class _NoVideo(dict):
    """Stands in for a video processor, which needs torchvision and would never be called."""

    _auto_class = num_frames = fps = None
    model_input_names = ()


class _ForStills:
    def check_argument_for_proper_class(self, name: str, argument: Any) -> None:
        if not isinstance(argument, _NoVideo):
            transformers.ProcessorMixin.check_argument_for_proper_class(self, name, argument)


def open_processor(files: Files, config: Any) -> Any:
    """Return a vision-language model's processor, for still images only."""
    base = transformers.ProcessorMixin
    named = base.get_processor_dict(files.name, **files.options)[0].get("processor_class")
    kind: Any = getattr(transformers, named or "", None)
    kind = kind or transformers.PROCESSOR_MAPPING.get(type(config), None)
    if not (isinstance(kind, type) and hasattr(kind, "get_attributes")):
        raise InputError(f"transformers has no processor for {files.name}. Choose another model.")
    parts: dict[str, Any] = {"tokenizer": files.tokenizer()}
    factory: Any = kind
    if "video_processor" in factory.get_attributes():
        factory, parts["video_processor"] = type(kind.__name__, (_ForStills, kind), {}), _NoVideo()
    processor = factory.from_pretrained(files.name, **parts, **files.options)
    tokenizer = processor.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for owner in (processor, tokenizer):
        if isinstance(owner.chat_template, dict):  # the others would be saved in a subfolder
            owner.chat_template = owner.chat_template.get("default")
    return processor
