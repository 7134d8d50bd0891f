"""DreamZero, a world action model, on dreamzero0/dreamzero at ab790c1.

A causal Wan transformer sees one frame, in which the cameras are tiled, and denoises the frames to
come together with the actions. Its parts are built one by one here: upstream's whole would first
download Wan's own weights, and unpickle them.
"""

from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from etude.core.embodiment import Normalization, Observation
from etude.core.errors import InputError, first_line
from etude.policies.embodied.families.dreamzero.flow import JointFlow
from etude.policies.embodied.families.groot.transforms import (
    METADATA,
    Chain,
    plain_metadata,
    plain_steps,
)
from etude.policies.embodied.families.robots import (
    Files,
    RobotConfig,
    RobotFamily,
    needed,
    stated_config,
    summary,
    upstream,
)
from etude.policies.embodied.network import Features, Percept

_SOURCE, _RECIPE = "dreamzero0/dreamzero", "experiment_cfg/conf.yaml"
_NEW, _GUIDANCE = "xdof", 5.0  # a tag whose prompt and tiling suit any robot
_DATA, _MODEL = "groot.vla.data.transform", "groot.vla.model.dreamzero"
_CLASSES = {
    _DATA: (
        *("ComposedModalityTransform", "ConcatTransform", "StateActionToTensor"),
        *("StateActionTransform", "VideoColorJitter", "VideoCrop", "VideoResize"),
        *("VideoToNumpy", "VideoToTensor"),
    ),
    f"{_MODEL}.transform.dreamzero_cotrain": ("DreamTransform",),
    f"{_MODEL}.modules.wan_video_dit_action_casual_chunk": ("CausalWanModel",),
    f"{_MODEL}.modules.wan_video_image_encoder": ("WanImageEncoder",),
    f"{_MODEL}.modules.wan_video_text_encoder": ("WanTextEncoder",),
    f"{_MODEL}.modules.wan_video_vae": ("WanVideoVAE", "WanVideoVAE38"),
}
"""A checkpoint names each class that it is built from. Any but these is its own code."""


class DreamZeroConfig(RobotConfig):
    flow_steps: PositiveInt = 8
    """Denoising steps while it explores. Otherwise it takes upstream's."""


class DreamZero(RobotFamily):
    Config = DreamZeroConfig
    kind, paths, statistics = "dreamzero", ("config.json", _RECIPE, METADATA), "quantile"
    untrained = (".text_encoder.", ".image_encoder.", ".vae.")
    robot: Chain
    head: JointFlow

    @classmethod
    def stated_keys(cls, folder: Path) -> dict[str, Any] | None:
        head = stated_config(folder).get("action_head_cfg")
        mine = isinstance(head, dict) and str(head.get("_target_")).startswith(f"{_MODEL}.")
        return cls.noted_keys(folder) if mine else None

    @classmethod
    def robots(cls, files: Files) -> list[str]:
        return list(files.get(METADATA, ()))

    def _described(self, scale: Normalization) -> Files:
        body, recipe = self.embodiment, needed(self.files, _RECIPE)
        self.require_at_most("The number of cameras", len(body.cameras), 3)
        tag = next(iter(needed(self.files, METADATA)))
        *steps, last = recipe["transforms"][tag]["transforms"]
        resize = next(step for step in steps if step["_target_"].endswith("VideoResize"))
        # The frame keeps its size, and several cameras make one of two by two.
        factor = (2 if len(resize["apply_to"]) > 1 else 1) / (2 if len(body.cameras) > 1 else 1)
        size = int(resize["height"] * factor), int(resize["width"] * factor)
        made = [{"_target_": f"{_DATA}.{name}", **x} for name, x in plain_steps(body, size, "q99")]
        chain = {"_target_": f"{_DATA}.ComposedModalityTransform", "transforms": [*made, last]}
        parts = {
            part: {
                "_target_": "groot.vla.data.dataset.ModalityConfig",
                "delta_indices": list(range(last["action_horizon"] if part == "action" else 1)),
                "eval_delta_indices": [0],
                "modality_keys": made[-1].get(f"{part}_concat_order", ["annotation.task"]),
            }
            for part in ("video", "state", "action", "language")
        }
        new: Files = {"transforms": {_NEW: chain}, "modality_configs": {_NEW: parts}}
        new |= {"relative_action": False, "relative_action_per_horizon": False}
        metadata = {_NEW: plain_metadata(_NEW, body, scale)}
        return self.files | {_RECIPE: recipe | new, METADATA: metadata}

    def _made(self, described: dict[str, Any], **changes: Any) -> Any:
        module, _, name = (target := described["_target_"]).rpartition(".")
        if name not in _CLASSES.get(module, ()):
            self.require_remote_code(self.config, f"the checkpoint, which names {target}")
        arguments = {key: value for key, value in described.items() if not key.startswith("_")}
        return getattr(upstream(module, _SOURCE), name)(**arguments | changes)

    def _open(self, folder: Path, files: Files) -> None:
        self.sizes = sizes = files["config.json"]["action_head_cfg"]["config"]
        recipe, tag = needed(files, _RECIPE), self.known_robot(files, _NEW)
        for key, refused in {
            "train_architecture": sizes.get("train_architecture") == "lora",
            "decouple_inference_noise": sizes.get("decouple_inference_noise"),
            "relative_action_per_horizon": recipe.get("relative_action_per_horizon"),
        }.items():
            if refused:
                raise InputError(
                    f"{folder} has {key}={(recipe | sizes)[key]}, which Etude does not follow. "
                    "Give a whole checkpoint that was trained without it."
                )
        *steps, last = (chain := recipe["transforms"][tag])["transforms"]
        made = [self._made(step) for step in steps]
        made.append(self._made(last, tokenizer_path=self._tokenizer(folder, last)))
        relative = recipe.get("relative_action") and recipe.get("relative_action_keys")
        schema = upstream("groot.vla.data.schema", _SOURCE).DatasetMetadata
        chain = self._made(chain, transforms=made)
        self.robot = Chain(self, chain, schema, files[METADATA][tag], relative or [])
        parts = {name: name for name in ("text_encoder", "image_encoder", "vae")}
        parts["model"] = "diffusion_model"
        wan = nn.ModuleDict({name: self._made(sizes[f"{x}_cfg"]) for name, x in parts.items()})
        self.model = nn.ModuleDict({"action_head": wan})
        self._add_head(steps)

    def _tokenizer(self, folder: Path, last: dict[str, Any]) -> str:
        """Return where the tokenizer is, which a published checkpoint only names."""
        kept = (folder / "tokenizer_config.json").is_file()
        name = str(folder) if kept else last.get("tokenizer_path", "google/umt5-xxl")
        auto = upstream("transformers", _SOURCE).AutoTokenizer
        try:
            self.tokenizer = auto.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"The tokenizer {name} can't be opened ({first_line(error)}). Copy the tokenizer "
                f"files of google/umt5-xxl into {folder}."
            ) from None
        return name

    def _add_head(self, steps: list[dict[str, Any]]) -> None:
        dit, vae = self._wan.model, self._wan.vae
        self.require_room(dit.max_state_dim, dit.action_dim)
        resize = next(step for step in steps if step["_target_"].endswith("VideoResize"))
        tiles = 2 if len(self.embodiment.cameras) > 1 else 1
        usual = resize["height"] * tiles, resize["width"] * tiles
        stated = self.sizes.get("target_video_height"), self.sizes.get("target_video_width")
        self.frame = stated if all(stated) else usual
        latents = (size // vae.upsampling_factor for size in self.frame)
        video = vae.z_dim, self.sizes["num_frame_per_block"], *latents
        if video[2] * video[3] != 4 * dit.frame_seqlen:
            raise InputError(
                f"The checkpoint's frames of {self.frame} pixels are not of its frame_seqlen="
                f"{dit.frame_seqlen}. Set target_video_height and _width in its config.json."
            )
        solvers = upstream(f"{_MODEL}.modules.flow_unipc_multistep_scheduler", _SOURCE)
        self.width = dit.text_dim + vae.z_dim * 16 + self.embodiment.state_size
        actions = self.robot.horizon, dit.action_dim
        self.head = JointFlow(self, actions, video, solvers.FlowUniPCMultistepScheduler)

    @property
    def _wan(self) -> Any:
        return self.model.action_head

    @property
    def backbone(self) -> Any:
        """The encoders, which are never trained."""
        return nn.ModuleList([self._wan.text_encoder, self._wan.image_encoder, self._wan.vae])

    def perceive(self, obs: Observation) -> Features:
        """`told` and `plain` encode the prompt, and the negative one that guides the video."""
        inputs, wan = self.robot.inputs(obs), self._wan
        frame = inputs["images"][:, 0].permute(0, 3, 1, 2) / 127.5 - 1
        frame = nn.functional.interpolate(frame, self.frame, mode="bilinear")
        # Wan's encoder is causal, so the blank frames after the first block can be left out.
        blank = nn.functional.pad(frame[:, :, None], (0, 0, 0, 0, 0, 4 * self.head.video[1]))
        features = {
            "latents": wan.vae.encode(blank).float(),
            "clip": wan.image_encoder.encode_image(frame[:, None]).float(),
            "state": inputs["state"].float(),
        }
        for name, suffix in (("plain", "_negative"), ("told", "")):
            mask = inputs[f"text_attention_mask{suffix}"]
            words = wan.text_encoder(inputs[f"text{suffix}"], mask)
            features[name] = (words * mask[..., None]).float()
        return features | {"pooled": summary(words, mask.bool())}

    def think(self, features: Features, obs: Observation) -> Percept:
        dit, latents = self._wan.model, features["latents"]
        given = torch.zeros_like(latents[:, :4])
        given[:, :, 0] = 1
        hints, clip = torch.cat([given, latents], 1), features["clip"]

        def run(video: Tensor, times: Tensor, start: int, **rest: Any) -> Any:
            tokens = video.shape[2] * (video.shape[3] // 2) * (video.shape[4] // 2)
            place = {"seq_len": tokens, "current_start_frame": start, "crossattn_cache": None}
            return dit(video, times.expand(-1, video.shape[2]), **place, **rest)

        def remembered(text: Tensor) -> list[Tensor]:
            empty = [text.new_zeros(2, len(text), 0, dit.num_heads, dit.dim // dit.num_heads)]
            seen = {"context": text, "y": hints[:, :, :1], "clip_feature": clip}
            now = text.new_zeros(len(text), 1)
            return run(latents[:, :, :1], now, 0, kv_cache=empty * dit.num_layers, **seen)[2]

        def step(x: Tensor, t: Tensor, text: Tensor, cache: list[Tensor]) -> Any:
            def each(y: Tensor, axis: int = 0) -> Tensor:
                return y.repeat_interleave(t.shape[1], axis)

            (actions, video), times = self.head.parted(x.flatten(0, 1)), 1000 * t.reshape(-1, 1)
            return run(
                video,
                times,
                1,
                action=actions,
                timestep_action=times.expand(-1, actions.shape[1]),
                state=each(features["state"]),
                context=each(text),
                y=each(hints[:, :, 1:]),
                clip_feature=each(clip),
                kv_cache=[each(layer, 1) for layer in cache],
            )

        told = features["told"], remembered(features["told"])
        with torch.no_grad():  # it moves only the video, and no loss looks at that
            plain = features["plain"], remembered(features["plain"])

        def velocity(x: Tensor, t: Tensor) -> Tensor:
            video, actions, _ = step(x, t, *told)
            with torch.no_grad():
                video = step(x, t, *plain)[0].float().lerp(video.float(), _GUIDANCE)
            return self.head.joined(actions, video).view(x.shape)

        scene = nn.functional.adaptive_avg_pool2d(latents[:, :, 0], 4).flatten(1)
        return Percept(torch.cat([features["pooled"], scene, obs["state"].float()], 1), velocity)

    def adaptable(self) -> nn.Module:
        """As upstream, the layers of states and actions are trained as they are."""
        own = ("state_encoder", "action_encoder", "action_decoder")
        return nn.ModuleList(x for name, x in self._wan.model.named_children() if name not in own)

    def blocks(self) -> list[nn.Module]:
        return list(self._wan.model.blocks)

    def _write(self, folder: Path, files: Files, **more: Any) -> None:
        super()._write(folder, files, **more)
        self.tokenizer.save_pretrained(folder)
