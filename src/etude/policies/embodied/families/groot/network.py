"""GR00T N1.5 and N1.6 (arXiv:2503.14734), on the release branches of NVIDIA/Isaac-GR00T.

An Eagle model reads the images and the prompt, and a diffusion transformer attends to what it
makes of them. Upstream's time runs the other way, from 0 (noise) to 1.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from etude.core.embodiment import Normalization, Observation
from etude.core.errors import InputError, suggest
from etude.policies.embodied.families.groot import processor as groot_processor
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
    RobotFlow,
    stated_config,
    summary,
    upstream,
)
from etude.policies.embodied.network import Features, Percept

_NEW, _HORIZON = "new_embodiment", 16  # of upstream's own recipes for a new robot


class GrootConfig(RobotConfig):
    prompt_tokens: PositiveInt = 96
    """Room for the prompt and its template, besides the images. A longer one is an error."""


class GrootN15Config(GrootConfig):
    data_config: str | None = None
    """The transforms of policy.robot: one of upstream's names, or module:Class."""


class Groot(RobotFamily):
    """What the two share."""

    model_type: ClassVar[str]
    eagle_path: ClassVar[str]
    robot: Chain | groot_processor.Processor
    untrained = ("vision_model.head.",)

    @classmethod
    def stated_keys(cls, folder: Path) -> dict[str, Any] | None:
        config = stated_config(folder)
        if config.get("model_type") != cls.model_type:
            return None
        steps = config.get("action_head_cfg", config).get("num_inference_timesteps")
        return {"flow_steps": steps} | cls.noted_keys(folder)

    def _build(self, make: Callable[[], Any], steps: int | None = None) -> None:
        # N1.6 fails to draw its own first weights, and a checkpoint's replace them.
        with upstream("transformers.modeling_utils", "NVIDIA/Isaac-GR00T").no_init_weights():
            self.model = make()
        self._eagle.language_model.lm_head = nn.Identity()  # nothing reads its logits
        expert = self.model.action_head
        self.require_room(expert.config.max_state_dim, expert.action_dim)
        self.width = expert.config.backbone_embedding_dim + self.embodiment.state_size
        self.head = RobotFlow(self, (steps or expert.action_horizon, expert.action_dim))

    def _tensors(self, folder: Path) -> dict[str, Tensor]:
        tensors = super()._tensors(folder)
        tensors.pop(f"{self.eagle_path}.language_model.lm_head.weight", None)
        return tensors

    @property
    def backbone(self) -> Any:
        return self.model.backbone

    @property
    def _eagle(self) -> Any:
        return self.model.get_submodule(self.eagle_path)

    def _prompts(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Move the padding to the right, where it changes nothing before it, and fix its end."""
        pictured = int((ids[0] == self._eagle.image_token_index).sum())
        if (longest := ids.shape[1] - pictured) > (room := self.config.prompt_tokens):
            raise InputError(
                f"A prompt takes {longest} tokens, and policy.prompt_tokens={room}. Raise it."
            )
        order = mask.argsort(dim=1, descending=True, stable=True)
        ids, mask = (
            nn.functional.pad(x.gather(1, order), (0, room - longest)) for x in (ids, mask)
        )
        return ids, mask.bool()

    def _encoded(self, inputs: dict[str, Any], prefix: str) -> Features:
        keys = f"{prefix}input_ids", f"{prefix}attention_mask"
        ids, mask = self._prompts(*(inputs[key] for key in keys))
        seen = self.backbone(inputs | {keys[0]: ids, keys[1]: torch.ones_like(ids)})
        return {
            "tokens": seen["backbone_features"].float(),
            "mask": mask,
            "pictured": ids == self._eagle.image_token_index,
            "state": inputs["state"].float(),
            "slot": inputs["embodiment_id"],
        }

    def think(self, features: Features, obs: Observation) -> Percept:
        expert = self.model.action_head
        tokens, before = self._context(features)
        rows = tokens, before, features["mask"], features["pictured"], features["slot"]

        def velocity(x: Tensor, t: Tensor) -> Tensor:
            tokens, before, mask, pictured, slot = (
                y.repeat_interleave(t.shape[1], 0) for y in rows
            )
            # Without the 0.001, a time on the grid can round to the bucket below its own.
            bucket = ((1 - t.flatten()) * expert.num_timestep_buckets + 0.001).long()
            actions = expert.action_encoder(x.flatten(0, 1), bucket, slot)
            if expert.config.add_pos_embed:
                actions = actions + expert.position_embedding(torch.arange(x.shape[2]).to(slot))
            hidden = torch.cat([before, actions], 1)
            if getattr(expert.config, "use_alternate_vl_dit", False):
                masks = {"image_mask": pictured, "backbone_attention_mask": mask}
                hidden = expert.model(hidden, tokens, bucket, **masks)
            else:
                hidden = _masked(expert.model, hidden, tokens, bucket, mask)
            return -expert.action_decoder(hidden, slot)[:, -x.shape[2] :].view(x.shape)

        seen = summary(tokens, features["mask"])
        return Percept(torch.cat([seen, obs["state"].float()], 1), velocity)

    def _context(self, features: Features) -> tuple[Tensor, Tensor]:
        """Return the tokens that the actions attend to, and those that stand before them."""
        expert = self.model.action_head
        state = expert.state_encoder(features["state"], features["slot"])
        return expert.vlln(features["tokens"]), state

    def adaptable(self) -> nn.Module:
        """Each robot's own layers, into and out of the transformer, are trained as they are."""
        names = "model", "vl_self_attention"
        parts = [part for name, part in self.model.action_head.named_children() if name in names]
        return nn.ModuleList([self.backbone, *parts])

    def blocks(self) -> list[nn.Module]:
        vision, text = self._eagle.vision_model.vision_model, self._eagle.language_model.model
        expert = self.model.action_head.model
        return [*vision.encoder.layers, *text.layers, *expert.transformer_blocks]

    def export(self, weights: dict[str, Tensor], scale: Normalization, folder: Path) -> None:
        text = f"model.{self.eagle_path}.language_model"
        tied = {f"{text}.lm_head.weight": weights[f"{text}.model.embed_tokens.weight"]}
        super().export(weights | tied, scale, folder)

    def _write(self, folder: Path, files: Files, **more: Any) -> None:
        config, steps = files["config.json"], {"num_inference_timesteps": self.config.flow_steps}
        if "action_head_cfg" in config:
            steps = {"action_head_cfg": config["action_head_cfg"] | steps}
        super()._write(folder, files | {"config.json": config | steps}, **more)


class GrootN15(Groot):
    Config = GrootN15Config
    kind, model_type, eagle_path = "groot-n1.5", "gr00t_n1_5", "backbone.eagle_model"
    paths, noted = ("config.json", METADATA), ("robot", "data_config")

    @classmethod
    def robots(cls, files: Files) -> list[str]:
        return list(files.get(METADATA, ()))

    def _described(self, scale: Normalization) -> Files:
        return self.files | {METADATA: {_NEW: plain_metadata(_NEW, self.embodiment, scale)}}

    def _open(self, folder: Path, files: Files) -> None:
        metadata = files.get(METADATA, {}).get(self.known_robot(files, _NEW))
        chain = self._named_chain() if self.config.robot else self._plain_chain()
        self.robot = Chain(self, chain, _n15("data.schema").DatasetMetadata, metadata, [])
        module = _n15("model.gr00t_n1")
        config = module.GR00T_N1_5_Config(**files["config.json"])
        self._build(lambda: module.GR00T_N1_5(config, ""), self.robot.horizon)

    def _named_chain(self) -> Any:
        name = self.config.data_config or ""
        if ":" in name:
            self.require_remote_code(self.config, f"policy.data_config={name}")
        module = _n15("experiment.data_config")
        try:
            described = module.load_data_config(name)
        except (ModuleNotFoundError, AttributeError, ValueError):
            raise InputError(
                f"An N1.5 checkpoint does not hold its transforms, and policy.data_config="
                f"{name or 'null'} names none. Set it to those that it was trained with: "
                f"module:Class, or a name. {suggest(name, module.DATA_CONFIG_MAP)}"
            ) from None
        return described.transform()

    def _plain_chain(self) -> Any:
        module, sizes = _n15("data.transform"), self.files["config.json"]["action_head_cfg"]
        steps = plain_steps(self.embodiment, (224, 224), "min_max")
        last = _n15("model.transforms").GR00TTransform(
            state_horizon=1,
            action_horizon=sizes["action_horizon"],
            max_state_dim=sizes["max_state_dim"],
            max_action_dim=sizes["action_dim"],
        )
        made = [getattr(module, name)(**arguments) for name, arguments in steps]
        return module.ComposedModalityTransform(transforms=[*made, last])

    def perceive(self, obs: Observation) -> Features:
        return self._encoded(self.robot.inputs(obs), "eagle_")

    def _context(self, features: Features) -> tuple[Tensor, Tensor]:
        expert, (tokens, state) = self.model.action_head, super()._context(features)
        for block in getattr(expert.vl_self_attention, "transformer_blocks", ()):
            tokens = block(tokens, attention_mask=features["mask"])
        future = expert.future_tokens.weight.expand(len(state), -1, -1)
        return tokens, torch.cat([state, future], 1)


class GrootN16(Groot):
    Config = GrootConfig
    kind, model_type, eagle_path = "groot-n1.6", "Gr00tN1d6", "backbone.model"
    paths = (
        "config.json",
        *(groot_processor.SETTINGS, groot_processor.STATISTICS, groot_processor.SLOTS),
    )

    @classmethod
    def robots(cls, files: Files) -> list[str]:
        return list(files.get(groot_processor.STATISTICS, ()))

    def _described(self, scale: Normalization) -> Files:
        steps = min(_HORIZON, self.files["config.json"].get("action_horizon", _HORIZON))
        return groot_processor.plain_files(self.files, _NEW, self.embodiment, scale, steps)

    def _open(self, folder: Path, files: Files) -> None:
        self.robot = groot_processor.Processor(self, files, self.known_robot(files, _NEW))
        module = upstream("gr00t.model.gr00t_n1d6.gr00t_n1d6", groot_processor.SOURCE)
        self._build(lambda: module.Gr00tN1d6(module.Gr00tN1d6Config(**files["config.json"])))

    def perceive(self, obs: Observation) -> Features:
        return self._encoded(self.robot.inputs(obs), "")


def _n15(module: str) -> Any:
    source = "NVIDIA/Isaac-GR00T at n1.5-release"
    upstream("gr00t.model.gr00t_n1", source)  # N1.6 has some of the other modules too
    return upstream(f"gr00t.{module}", source)


def _masked(dit: Any, hidden: Tensor, tokens: Tensor, bucket: Tensor, mask: Tensor) -> Tensor:
    """Call the blocks of upstream's plain transformer, which itself would attend to padding."""
    time = dit.timestep_encoder(bucket)
    for index, block in enumerate(dit.transformer_blocks):
        crosses = not (index % 2 and dit.config.interleave_self_attention)
        hidden = block(hidden, *((mask, tokens, mask) if crosses else ()), temb=time)
    shift, scale = dit.proj_out_1(nn.functional.silu(time))[:, None].chunk(2, 2)
    return dit.proj_out_2(dit.norm_out(hidden) * (1 + scale) + shift)
