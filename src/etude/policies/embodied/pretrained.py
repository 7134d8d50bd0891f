"""Opens a `transformers` model as a backbone."""

import transformers

from etude.core.embodiment import Embodiment
from etude.core.errors import InputError
from etude.policies.embodied.encoder import ENCODERS, Encoder
from etude.policies.embodied.network import Backbone, Origin
from etude.policies.embodied.vlm import Vlm
from etude.policies.pretrained import Files, locate


def open_backbone(
    name: str, embodiment: Embodiment, image_size: int | None, origin: Origin
) -> Backbone:
    """Return the vision encoder or the vision-language model of a hub name or a folder."""

    def read(files: Files) -> Backbone:
        config = files.config()
        kind = config.model_type
        if kind in ("clip", "siglip"):
            return Encoder(files, config.vision_config, image_size, origin)
        if kind in ENCODERS:
            return Encoder(files, config, image_size, origin)
        if kind in ("pi0", "pi05"):
            raise InputError(f"{name} is a whole policy. Set policy.name={kind} and policy.model.")
        if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise InputError(
                f"policy.backbone={name} is a '{kind}' model. Give a vision-language model, or a "
                f"vision encoder of one of these kinds: {', '.join(ENCODERS)}."
            )
        if image_size is not None:
            raise InputError(
                f"policy.image_size={image_size} is for vision encoders, and {name} is a "
                "vision-language model, whose processor chooses the size. Set it to null."
            )
        return Vlm(files, config, embodiment, origin)

    return locate(str(origin.folder or name), read)
