"""π0 (arXiv:2410.24164) and π0.5 (arXiv:2504.16054), on their classes in `transformers`.

A vision-language model reads the prefix: the images and the prompt. An action expert, layer by
layer, attends to the prefix's keys and values while it denoises a chunk.
"""

import copy
from abc import abstractmethod
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from etude.core import store
from etude.core.embodiment import Embodiment, Normalization, Observation
from etude.core.errors import InputError, require
from etude.policies import checkpoints
from etude.policies.embodied.config import ChunkConfig
from etude.policies.embodied.families.base import Family
from etude.policies.embodied.families.pi0.statistics import read_statistics, write_statistics
from etude.policies.embodied.flow import Flow
from etude.policies.embodied.network import Features, Origin, Percept

_PROJECTIONS = ["embed_action_time", "action_out_proj"]  # outside of what LoRA adapts


class Pi0Config(ChunkConfig):
    name: str = "pi0"
    """vla (a backbone and a head), pi0, pi05, a registered name, or module:Class."""
    chunk: PositiveInt = 10
    """Actions that are executed for each observation, of the chunk_size that the model predicts."""
    flow_steps: PositiveInt = 10
    """Denoising steps."""
    prompt_tokens: PositiveInt = 48
    """Room for the prompt, besides the images. A longer one is an error."""


class Pi05Config(Pi0Config):
    added_keys = (*Pi0Config.added_keys, "state_in_prompt")

    name: str = "pi05"
    """vla (a backbone and a head), pi0, pi05, a registered name, or module:Class."""
    prompt_tokens: PositiveInt = 200
    """Room for the prompt, which holds the state, besides the images. A longer one is an error."""
    state_in_prompt: bool = True
    """Write the state into the prompt. A model that was trained without it reads the task alone."""


class _Recorder:
    """A cache that only takes notes. A real one would grow again when a layer is recomputed."""

    def __init__(self) -> None:
        self.seen: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int, **_: Any) -> tuple[Tensor, Tensor]:
        self.seen.setdefault(layer, (keys, values))
        return keys, values


class _Prefix:
    """A cache that never changes. Each of its rows serves several rows of the expert."""

    def __init__(self, features: Features) -> None:
        pairs = zip(features["keys"].unbind(1), features["values"].unbind(1), strict=True)
        self.layers = [SimpleNamespace(keys=keys, values=values) for keys, values in pairs]

    def update(self, keys: Tensor, values: Tensor, layer: int, **_: Any) -> tuple[Tensor, Tensor]:
        def joined(old: Tensor, new: Tensor) -> Tensor:
            return torch.cat([old.to(new.dtype).repeat_interleave(len(new) // len(old), 0), new], 2)

        return joined(self.layers[layer].keys, keys), joined(self.layers[layer].values, values)


class PiNetwork(Family):
    """What the two share.

    Attributes:
        model: The model of `transformers`, whose weights keep their names.
    """

    formats = ("hf", "adapter")
    quantiles: ClassVar[bool]

    def __init__(self, embodiment: Embodiment, config: Pi0Config, origin: Origin) -> None:
        super().__init__()
        transformers = require("transformers", "vla")
        from etude.policies.embodied.families.pi0.inputs import Inputs
        from etude.policies.embodied.loading import load_model
        from etude.policies.pretrained import Files, locate

        def read(files: Files) -> tuple[Inputs, Any]:
            inputs = Inputs(files, self.kind)
            _require_fit(inputs.config, embodiment, config)
            auto = transformers.AutoModelForImageTextToText
            return inputs, load_model(files, auto, inputs.config, f"{self.kind} model", origin)

        self.inputs, self.model = locate(str(origin.folder or self.model_name(config)), read)
        self.cameras, self.config = list(embodiment.cameras), config
        sizes = self.model.config
        self.horizon = sizes.chunk_size
        self.width = sizes.vlm_config.text_config.hidden_size + embodiment.state_size
        shape, padded = (config.chunk, embodiment.action_size), (self.horizon, sizes.max_action_dim)
        self.head = Flow(self.width, shape, padded, config)

    @classmethod
    def stated_keys(cls, folder: Path) -> dict[str, Any] | None:
        config = checkpoints.read_json(folder / "config.json")
        mine = config.get("model_type") == cls.kind
        return {"flow_steps": config.get("num_inference_steps")} if mine else None

    @classmethod
    def locate(cls, name: str) -> Path:
        """A hub name stays one, as `transformers` downloads only the files that it reads."""
        return Path(name)

    @classmethod
    def normalization_kind(cls, config: ChunkConfig) -> str:
        return "quantile" if cls.quantiles else "mean_std"

    @classmethod
    def published(cls, config: ChunkConfig, embodiment: Embodiment) -> Normalization | None:
        require("transformers", "vla")
        from etude.policies.embodied.families.pi0.inputs import Inputs
        from etude.policies.pretrained import locate

        inputs = locate(cls.model_name(config), lambda files: Inputs(files, cls.kind))
        return read_statistics(inputs.settings, embodiment, quantiles=cls.quantiles)

    @property
    def backbone(self) -> Any:
        return self.model.model.vlm

    def perceive(self, obs: Observation) -> Features:
        """`keys` and `values` are [B, layers, heads, L, size], and `mask` is [B, L]."""
        pixels = self.inputs.images([obs["images"][name] for name in self.cameras])
        told = obs["state"] if getattr(self.config, "state_in_prompt", False) else None
        prompts = self.inputs.prompts(obs["instruction"], told)
        tokens = self.inputs.tokens(prompts, len(self.cameras), self.config.prompt_tokens)
        ids, mask = (x.to(pixels.device) for x in tokens)
        recorder = _Recorder()
        hidden = self.backbone.language_model(
            inputs_embeds=self.model.model.embed_prefix(
                ids, pixels, mask.new_ones(pixels.shape[:2])
            ),
            attention_mask=mask[:, None, None].expand(-1, 1, mask.shape[1], -1),
            position_ids=mask.cumsum(1) - 1,
            cache=recorder,
            use_cache=False,
        ).last_hidden_state.float()
        keys, values = (
            torch.stack(x, 1).float() for x in zip(*recorder.seen.values(), strict=True)
        )
        pooled = hidden.where(mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)
        return {"keys": keys, "values": values, "mask": mask, "pooled": pooled}

    def think(self, features: Features, obs: Observation) -> Percept:
        prefix, state = _Prefix(features), obs["state"].float()

        def velocity(x: Tensor, t: Tensor) -> Tensor:
            mask, states = (y.repeat_interleave(x.shape[1], 0) for y in (features["mask"], state))
            suffix = self._suffix(x.flatten(0, 1), t.flatten(), states)
            places = torch.arange(suffix["inputs_embeds"].shape[1], device=x.device)
            is_action = places >= len(places) - self.horizon
            among = is_action[:, None] | ~is_action  # the state does not see the actions
            allowed = [mask[:, None].expand(-1, len(places), -1), among.expand(len(mask), -1, -1)]
            hidden = self.model.model.dit(
                **suffix,
                attention_mask=torch.cat(allowed, 2)[:, None],
                position_ids=mask.sum(1, keepdim=True) + places,
                cache=prefix,
                use_cache=False,
            ).last_hidden_state
            return self.model.action_out_proj(hidden[:, -self.horizon :]).view(x.shape)

        return Percept(torch.cat([features["pooled"], state], 1), velocity)

    @abstractmethod
    def _suffix(self, x: Tensor, t: Tensor, state: Tensor) -> dict[str, Tensor]:
        """Return the expert's inputs for chunks [N, T, D], times [N] and states [N, S]."""

    def adaptable(self) -> nn.Module:
        """The small projections into and out of the expert are trained as they are."""
        return self.model.model

    def blocks(self) -> list[nn.Module]:
        vision, text = self.backbone.vision_tower, self.backbone.language_model
        # A gradient reaches the last text layer by its keys and values, and not by its output,
        # which is where FSDP waits to gather a layer's weights.
        return [*vision.encoder.layers, *text.layers[:-1], *self.model.model.dit.layers]

    def save_assets(self, folder: Path) -> None:
        self.model.config.save_pretrained(folder)
        self.inputs.save(folder)

    def export(self, weights: dict[str, Tensor], scale: Normalization, folder: Path) -> None:
        config = copy.deepcopy(self.model.config)
        config.num_inference_steps = self.config.flow_steps
        config.architectures = [type(self.model).__name__]
        config.save_pretrained(folder)
        own = {n.removeprefix("model."): x for n, x in weights.items() if n.startswith("model.")}
        checkpoints.write_tensors(own, folder / "model.safetensors")
        self.inputs.save(folder, write_statistics(scale, quantiles=self.quantiles))

    def export_adapter(self, scale: Normalization, folder: Path, base: str | None) -> None:
        tensors = {
            name.replace(".default.", "."): tensor
            for name, tensor in store.weights(self.model).items()
            if ".lora_" in name or name.partition(".")[0] in _PROJECTIONS
        }
        layers = sorted({name.partition(".lora_")[0] for name in tensors if ".lora_" in name})
        require("peft", "vla").LoraConfig(
            r=self.config.lora,
            lora_alpha=self.config.lora_alpha or self.config.lora,
            target_modules=layers,
            modules_to_save=_PROJECTIONS,
            base_model_name_or_path=base,
            inference_mode=True,
        ).save_pretrained(str(folder))
        named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
        checkpoints.write_tensors(named, folder / "adapter_model.safetensors")
        self.inputs.save(folder, write_statistics(scale, quantiles=self.quantiles))


class Pi0(PiNetwork):
    Config = Pi0Config
    kind, quantiles = "pi0", False

    def __init__(self, embodiment: Embodiment, config: Pi0Config, origin: Origin) -> None:
        super().__init__(embodiment, config, origin)
        # The expert reads no words, and this table is nearly half of its weights.
        self.model.model.dit.embed_tokens.requires_grad_(False)

    def _suffix(self, x: Tensor, t: Tensor, state: Tensor) -> dict[str, Tensor]:
        state = nn.functional.pad(state, (0, self.model.config.max_state_dim - state.shape[1]))
        return {"inputs_embeds": self.model.embed_action_time(state, x, t)}


class Pi05(PiNetwork):
    Config = Pi05Config
    kind, quantiles = "pi05", True

    def _suffix(self, x: Tensor, t: Tensor, state: Tensor) -> dict[str, Tensor]:
        actions, times = self.model.embed_action_time(x, t)
        return {"inputs_embeds": actions, "timestep_embeds": times}


def _require_fit(sizes: Any, embodiment: Embodiment, config: Pi0Config) -> None:
    kind = sizes.model_type
    if not embodiment.cameras:
        raise InputError(
            f"{kind} needs a camera, and there is none. Add one, or use policy.name=vla."
        )
    if config.chunk > sizes.chunk_size:
        raise InputError(
            f"policy.chunk={config.chunk}, but this {kind} model predicts {sizes.chunk_size} "
            f"actions at a time. Set policy.chunk to {sizes.chunk_size} or less."
        )
    for part in ("state", "action") if kind == "pi0" else ("action",):
        size, most = getattr(embodiment, f"{part}_size"), getattr(sizes, f"max_{part}_dim")
        if size > most:
            raise InputError(
                f"The robot has {part}s of size {size}, and this {kind} model takes up to {most}. "
                f"Use a model with a larger max_{part}_dim, or policy.name=vla."
            )
