"""StarVLA, after starVLA/starVLA at 0ed0aad: a Qwen-VL with a regression or a flow on top."""

from pathlib import Path
from typing import Any, Self

import torch
import yaml
from omegaconf import OmegaConf
from pydantic import PositiveInt
from torch import Tensor, nn

from etude.core import store
from etude.core.embodiment import Embodiment, Normalization, Observation, unpack_texts
from etude.core.errors import InputError
from etude.core.rng import Rng
from etude.policies import checkpoints
from etude.policies.embodied.families.base import Family
from etude.policies.embodied.families.openvla import conventions
from etude.policies.embodied.families.openvla.heads import Gripper, PredictedMean, Prediction
from etude.policies.embodied.families.starvla import files as starvla_files
from etude.policies.embodied.flow import Flow
from etude.policies.embodied.network import Features, Origin, Percept

_QUERY = " Please predict the next {} robot actions: <action>{}<action>."
_IMAGE_SIZE = (224, 224)  # of upstream's data loader
# Upstream keeps each data mix's normalisation in code. These are by the start of the mix's name.
_MIXES = {"libero": "min_max", "bridge": "quantile"}


class StarVlaConfig(conventions.ExploringConfig):
    name: str = "starvla"
    """vla (a backbone and a head), or a published family such as starvla."""
    chunk: PositiveInt = 8
    """Actions that are executed for each observation, of the action_horizon that it predicts."""
    base_vlm: str | None = None
    """Where the Qwen-VL's config and processor are, if not where the checkpoint says."""
    prompt_tokens: PositiveInt = 128
    """Room for a flow's prompt, besides the images. A longer one is an error."""


class _GrippingFlow(Flow):
    gripper: Gripper

    def sample(self, percept: Percept, rng: Rng | None) -> tuple[Tensor, Tensor, Tensor]:
        drawn, chunk, logprob = super().sample(percept, rng)
        return drawn, self.gripper.to_robot(chunk), logprob

    def decode(self, percept: Percept, noise: Tensor) -> Tensor:
        return self.gripper.to_robot(super().decode(percept, noise))

    def imitate(self, percept: Percept, target: Tensor, rng: Rng) -> Tensor:
        return super().imitate(percept, self.gripper.to_model(target), rng)


def _data(settings: dict[str, Any]) -> dict[str, Any]:
    return (settings.get("datasets") or {}).get("vla_data") or {}


def _has_state(settings: dict[str, Any]) -> bool:
    return _data(settings).get("include_state") not in (None, False, "False")


class StarVla(Family):
    """Runs upstream's parts in the order of its `predict_action`, which allows no gradient.

    Attributes:
        model: Upstream's framework, whose weights keep their names.
    """

    Config = StarVlaConfig
    kind = "starvla"

    def __init__(self, embodiment: Embodiment, config: StarVlaConfig, origin: Origin) -> None:
        super().__init__()
        folder = self.source(config, origin)
        self.config, self.cameras = config, conventions.chosen_cameras(config, embodiment)
        conventions.require_as_trained(folder, config)
        self.settings = starvla_files.settings(folder) or {"framework": {}}
        self.statistics = checkpoints.read_json(folder / conventions.STATISTICS)
        named = config.base_vlm or self.settings["framework"].get("qwenvl", {}).get("base_vlm")
        base = folder if (folder / "preprocessor_config.json").is_file() else named
        self.model = starvla_files.framework(self.settings, str(base))
        self.name = starvla_files.FRAMEWORKS[self.settings["framework"]["name"]]
        self.horizon, self.width = self.model.action_horizon, self.backbone.model.config.hidden_size
        # These two write the state into the prompt, and the others have an encoder for it.
        self.tells_state = _has_state(self.settings) and self.name in ("QwenOFT", "QwenPI_v3")
        self.encodes_state = _has_state(self.settings) and not self.tells_state
        self._require_fit(embodiment)
        if origin.weights and origin.folder is None:
            file = starvla_files.weights_file(folder)
            checkpoints.load_exactly(self.model, checkpoints.read_tensors(file), str(file))
        if (words := self.backbone.model.lm_head.weight) is not self._embeddings():
            words.requires_grad_(False)  # no word is ever predicted
        shape, gripper = (config.chunk, embodiment.action_size), Gripper(config.opening)
        if self.name == "QwenOFT":
            self.head = PredictedMean(shape, config.log_std, gripper)
        else:
            self.head = flow = _GrippingFlow(self.width, shape, (self.horizon, shape[1]), config)
            flow.gripper = gripper

    def _embeddings(self) -> Tensor:
        return self.backbone.model.get_input_embeddings().weight

    def _require_fit(self, embodiment: Embodiment) -> None:
        if self.config.chunk > self.horizon:
            raise InputError(
                f"policy.chunk={self.config.chunk}, but this model predicts {self.horizon} actions "
                f"at a time. Set policy.chunk to {self.horizon} or less."
            )
        for part in ("action", "state") if self.encodes_state else ("action",):
            size = getattr(embodiment, f"{part}_size")
            if size != (own := self.model.config.framework.action_model[f"{part}_dim"]):
                raise InputError(
                    f"The robot has {part}s of size {size}, and this model has {part}_dim={own}. "
                    "Give a model of StarVLA for such a robot."
                )

    @classmethod
    def stated_keys(cls, folder: Path) -> dict[str, Any] | None:
        if (settings := starvla_files.settings(folder)) is None:
            return None
        head = settings["framework"]["action_model"]
        future = head.get("future_action_window_size")
        chunk = head.get("action_horizon") or (future + 1 if isinstance(future, int) else None)
        keys = {"chunk": chunk, "flow_steps": head.get("num_inference_timesteps")}
        return {k: v for k, v in keys.items() if v} | conventions.read_notes(folder)

    @classmethod
    def normalization_kind(cls, config: Any) -> str:
        return "min_max"

    @classmethod
    def published(cls, config: StarVlaConfig, embodiment: Embodiment) -> Normalization:
        folder, states = cls.source(config), embodiment.state_size
        settings, exported = starvla_files.settings(folder) or {}, conventions.read_notes(folder)
        mix = str(_data(settings).get("data_mix"))
        usual = "min_max" if exported else _MIXES.get(mix.partition("_")[0])
        if (kind := usual if config.normalize == "auto" else config.normalize) is None:
            raise InputError(
                f"{config.model} does not say how its data_mix={mix} was normalised. Look it up in "
                "StarVLA's data_registry, and set policy.normalize to min_max, or quantile for q99."
            )
        known = checkpoints.read_json(folder / conventions.STATISTICS)
        entry, state = conventions.chosen_statistics(known, config), conventions.unscaled(states)
        if _has_state(settings) and exported:
            state = conventions.scaling(entry, "state", kind, states, config.model)
        elif _has_state(settings) and not mix.startswith("libero"):  # which leaves it as it is
            raise InputError(
                f"{config.model} reads the state, and only StarVLA's code knows how data_mix={mix} "
                "scales it. First fine-tune it with the recipe sft."
            )
        size = embodiment.action_size
        actions = conventions.action_scaling(entry, kind, size, config, embodiment)
        return Normalization(kind, *state, *actions)

    @property
    def backbone(self) -> Any:
        return self.model.qwen_vl_interface

    def train(self, mode: bool = True) -> Self:
        """With dropout, acting and learning would disagree."""
        return super().train(False)

    def _inputs(self, obs: Observation) -> Any:
        from PIL import Image

        width, height = _data(self.settings).get("obs_image_size") or _IMAGE_SIZE
        views = zip(*(obs["images"][name].cpu().numpy() for name in self.cameras), strict=True)
        images = [
            [Image.fromarray(image).resize((width, height)) for image in row] for row in views
        ]
        distinct, index = unpack_texts(obs["instruction"].cpu().numpy())
        texts = [distinct[i] for i in index]
        if self.tells_state:
            states = obs["state"][:, None].cpu().numpy()
            texts = self.model.add_discretized_state_to_instruction(texts, states)
        if self.name == "QwenOFT":
            query = _QUERY.format(self.horizon, self.model.action_token * self.horizon)
            texts = [text + query for text in texts]
        return self.backbone.build_qwenvl_inputs(images=images, instructions=texts)

    def perceive(self, obs: Observation) -> Features:
        """`hidden` is [B, T, width] for a regression, and [B, layers, L, width] for a flow."""
        inputs, vlm = self._inputs(obs), self.backbone.model
        layers = vlm(
            **inputs, output_hidden_states=True, use_cache=False, logits_to_keep=1
        ).hidden_states
        ids, mask = inputs["input_ids"], inputs["attention_mask"].bool()
        if self.name == "QwenOFT":
            gather, token = self.model._gather_action_token_embeddings, self.model.action_token_id
            return {"hidden": gather(layers[-1], ids, token).float()}
        words = ids.shape[1] - int((ids[0] == vlm.config.image_token_id).sum())
        if (room := self.config.prompt_tokens - words) < 0:
            raise InputError(f"A prompt has {words} tokens. Raise policy.prompt_tokens to that.")
        count = 1 if self.name == "QwenGR00T" else len(self._expert_blocks())
        hidden = torch.stack(layers[-count:], 1).float().where(mask[:, None, :, None], 0)
        pad = nn.functional.pad
        return {"hidden": pad(hidden, (0, 0, room, 0)), "mask": pad(mask, (room, 0))}

    def think(self, features: Features, obs: Observation) -> Percept:
        hidden, head = features["hidden"], self.model.action_model
        if self.name == "QwenOFT":
            return Prediction(hidden[:, 0], values=head(hidden).float())
        layers = list(hidden.unbind(1))
        if self.name == "QwenPI_v3":
            layers = self.model._project_vl_hidden_for_action(layers)
        lead = head.future_tokens(
            torch.arange(len(head.future_tokens.weight), device=hidden.device)
        )
        lead = lead.expand(len(hidden), -1, -1)
        if self.encodes_state:
            lead = torch.cat([head.state_encoder(obs["state"].float()[:, None]), lead], 1)

        def velocity(x: Tensor, t: Tensor) -> Tensor:
            """Upstream's time runs from 0, noise, to 1, and is rounded down to a bucket."""
            buckets = ((1 - t.flatten()) * head.num_timestep_buckets + 1e-3).long()
            actions = head.action_encoder(x.flatten(0, 1), buckets)
            if head.config.add_pos_embed:
                actions = actions + head.position_embedding(
                    torch.arange(x.shape[2], device=x.device)
                )
            first, mask, *seen = (
                each.repeat_interleave(x.shape[1], 0) for each in (lead, features["mask"], *layers)
            )
            by_layer = self.name != "QwenGR00T"
            output = head.model(
                torch.cat([first, actions], 1),
                seen if by_layer else seen[0],
                timestep=buckets,
                encoder_attention_mask=mask,
                return_pre_output=by_layer,
            )
            return -head.action_decoder(output[:, -self.horizon :]).view(x.shape)

        return Percept(hidden[:, -1, -1], velocity)

    def _expert_blocks(self) -> list[nn.Module]:
        head = self.model.action_model
        return [] if self.name == "QwenOFT" else list(head.model.transformer_blocks)

    def adaptable(self) -> nn.Module:
        """The action model is trained as it is."""
        return self.backbone.model.model

    def blocks(self) -> list[nn.Module]:
        vlm = self.backbone.model.model
        return [*vlm.visual.blocks, *vlm.language_model.layers, *self._expert_blocks()]

    def save_assets(self, folder: Path) -> None:
        store.write_text(folder / starvla_files.SETTINGS, yaml.safe_dump(self.settings))
        store.write_json(folder / conventions.STATISTICS, self.statistics)
        self.backbone.model.config.save_pretrained(folder)
        self.backbone.processor.save_pretrained(folder)
        conventions.write_notes(self.config, folder)

    def export(self, weights: dict[str, Tensor], scale: Normalization, folder: Path) -> None:
        self.save_assets(folder)
        (folder / starvla_files.SETTINGS).unlink()
        changes: dict[str, Any] = {
            "action_model": {"num_inference_timesteps": self.config.flow_steps}
        }
        changes |= {"qwenvl": {"base_vlm": base}} if (base := self.config.base_vlm) else {}
        OmegaConf.save(
            OmegaConf.merge(self.settings, {"framework": changes}), folder / "config.yaml"
        )
        known = conventions.written_statistics(self.statistics, self.config, scale, "state")
        store.write_json(folder / conventions.STATISTICS, known)
        tensors, vlm = conventions.part_of(weights, "model"), "qwen_vl_interface.model"
        embeddings = tensors[f"{vlm}.model.language_model.embed_tokens.weight"]
        tensors.setdefault(
            f"{vlm}.lm_head.weight", embeddings
        )  # upstream wants both of a tied pair
        (folder / "final_model").mkdir()
        checkpoints.write_tensors(tensors, folder / "final_model" / "model.safetensors")
