"""Dexbotic's π0 and DM0, on dexmal/dexbotic 0.2.0.

In both, an action expert attends, layer by layer, to the keys and values of the images and the
prompt. They differ in their language models, their masks and the names of their methods.
"""

import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from etude.core.embodiment import Normalization, Observation
from etude.core.errors import InputError, first_line
from etude.policies import checkpoints
from etude.policies.embodied.families.robots import (
    Files,
    Robot,
    RobotConfig,
    RobotFamily,
    RobotFlow,
    on_host,
    stated_config,
    statistics,
    summary,
    upstream,
)
from etude.policies.embodied.network import Features, Percept

_SOURCE = "dexmal/dexbotic at 0.2.0"
_PI0, _DM0, _STATISTICS, _OWN = "dexbotic_pi0", "dexbotic_dm0", "norm_stats.json", "own"


class DexboticConfig(RobotConfig):
    absolute: list[NonNegativeInt] = [6]  # noqa: RUF012 - pydantic copies it
    """With policy.robot=own, the actions that are not changes from the state: non_delta_mask."""
    quantiles: bool = False
    """Whether min and max scale states and actions, and not mean and std: use_quantiles."""


def _module(name: str) -> Any:
    return upstream(f"dexbotic.{name}", _SOURCE)


class _Robot(Robot):
    """Upstream pads states and actions to the model's width before it scales them."""

    def __init__(self, known: Any, sizes: Any, absolute: list[int], quantiles: bool) -> None:
        self.horizon, self.width, self.quantiles = sizes.chunk_size, sizes.action_dim, quantiles
        self.meta = {"non_delta_mask": absolute, "periodic_mask": None, "periodic_range": None}
        self.known = {
            part: {name: np.array(x, float) for name, x in known[part].items()}
            for part in ("state", "action")
            if part in known
        }

    def _padded(self, x: np.ndarray) -> np.ndarray:
        return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, self.width - x.shape[-1])])

    def _scaled(self, parts: dict[str, Any]) -> dict[str, Any]:
        return _module("data.dataset.transform.action").ActionNorm(
            self.known, strict=False, use_quantiles=self.quantiles
        )(parts)

    def state(self, state: np.ndarray) -> np.ndarray:
        return self._scaled({"state": self._padded(state)})["state"]

    def encode(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        parts = {"state": self._padded(state), "action": self._padded(actions)}
        delta = _module("data.dataset.transform.action").DeltaAction(enable=True)
        return self._scaled(delta(parts | {"meta_data": self.meta}))["action"]

    def decode(self, chunks: np.ndarray, state: np.ndarray) -> np.ndarray:
        module = _module("data.dataset.transform.output")
        unscale = module.ActionDenorm(self.known, strict=False, use_quantiles=self.quantiles)
        parts = unscale({"action": chunks}) | {"state": self._padded(state), "meta_data": self.meta}
        return module.AbsoluteAction()(parts)["action"]


class Dexbotic(RobotFamily):
    Config = DexboticConfig
    kind, paths = "dexbotic", ("config.json", _STATISTICS)
    noted = ("robot", "absolute", "quantiles")
    untrained = ("lm_head.", "action_expert.embed_tokens.", "vision_model.head.")
    robot: _Robot

    @classmethod
    def stated_keys(cls, folder: Path) -> dict[str, Any] | None:
        if (kind := stated_config(folder).get("model_type")) not in (_PI0, _DM0):
            return None
        return {"flow_steps": 10, "quantiles": kind == _DM0} | cls.noted_keys(folder)

    @classmethod
    def normalization_kind(cls, config: Any) -> str:
        super().normalization_kind(config)
        return "quantile" if config.quantiles else "mean_std"

    @classmethod
    def robots(cls, files: Files) -> list[str]:
        return [_OWN] if files.get(_STATISTICS) else []

    def _described(self, scale: Normalization) -> Files:
        width, known = self.files["config.json"].get("action_dim", 32), {}
        self.require_room(width, width)
        unscaled = statistics(Normalization("", [0.0], [1.0], [], []), "state")
        for part in ("state", "action"):
            found = statistics(scale, part).items()
            known[part] = {name: x + unscaled[name] * (width - len(x)) for name, x in found}
        return self.files | {_STATISTICS: {"norm_stats": known}}

    def _open(self, folder: Path, files: Files) -> None:
        self.known_robot(files, _OWN)
        config, stated = self.config, copy.deepcopy(files["config.json"])
        self.is_pi0 = stated["model_type"] == _PI0
        for key in ("llm_config", "action_config", "vision_config"):
            if isinstance(stated.get(key), str):
                self.require_remote_code(config, f"{stated[key]}, the checkpoint's {key}")
        if (folder / "preprocessor_config.json").is_file():
            stated["processor_config"] = str(folder)
        name = "Pi0" if self.is_pi0 else "DM0"
        self.model = self._made(name, stated, folder)
        tokenization = getattr(_module("tokenization.process"), f"{name}Tokenization")
        self.tokenize, sizes = tokenization(self.tokenizer), self.model.config
        self.require_room(sizes.action_dim, sizes.action_dim)
        absolute = config.absolute if config.robot else list(range(sizes.action_dim))
        self.require_at_most("policy.absolute", max(absolute, default=0), sizes.action_dim - 1)
        known = files[_STATISTICS].get("norm_stats", files[_STATISTICS])
        self.robot = _Robot(known, sizes, absolute, config.quantiles)
        self.width = sizes.llm_config.hidden_size + self.embodiment.state_size
        self.head = RobotFlow(self, (sizes.chunk_size, sizes.action_dim))

    def _made(self, name: str, stated: dict[str, Any], folder: Path) -> Any:
        if checkpoints.read_json(folder / "tokenizer_config.json").get("auto_map"):
            self.require_remote_code(self.config, "the checkpoint's tokenizer")
        made = getattr(_module(f"model.{name.lower()}.{name.lower()}_arch"), f"{name}ForCausalLM")
        auto = upstream("transformers", _SOURCE).AutoTokenizer
        precision = torch.get_float32_matmul_precision()
        try:
            trust = self.config.remote_code
            self.tokenizer = auto.from_pretrained(folder, use_fast=False, trust_remote_code=trust)
            return made(made.config_class(**stated | {"bf16": False, "init_llm_weights": False}))
        except OSError as error:
            raise InputError(
                f"{folder} lacks its tokenizer or names an image processor that can't be found "
                f"({first_line(error)}). Put their files into it."
            ) from None
        finally:
            torch.set_float32_matmul_precision(precision)  # upstream sets it for the process

    @property
    def backbone(self) -> Any:
        inner = self.model.model
        return nn.ModuleList([inner.mm_vision_tower, inner.mm_projector, inner.llm])

    def _attend(self, parts: list[Any], mask: Tensor, places: Tensor, cache: Any) -> list[Any]:
        """Pass the prefix or the suffix through its layers. Only a prefix fills `cache`."""
        inner, fills = self.model.model, parts[1] is None
        mask = _module("model.pi0.pi0_arch").make_attn_mask_4d(mask)
        if self.is_pi0:
            angles = inner.llm.rotary_emb(mask, places)
            return self.model._inner_forward_mot(
                [inner.llm, inner.action_expert], parts, mask, angles, cache, update_cache=fills
            )[0]
        return self.model._merged_attention_forward(
            [inner.llm, inner.action_expert.model], mask, places, cache, parts, use_cache=fills
        )[0]

    def perceive(self, obs: Observation) -> Features:
        """`keys` and `values` are [B, layers, heads, L, size], and `mask` is [B, L]."""
        from PIL import Image

        (images, state, texts), device = on_host(obs), obs["state"].device
        rows = zip(*(images[name] for name in self.embodiment.cameras), strict=True)
        pixels = torch.stack([self.model.process_images([*map(Image.fromarray, r)]) for r in rows])
        prompts = [self.tokenize([{"from": "human", "value": text}])["input_ids"] for text in texts]
        ids, pixels = torch.tensor(np.stack(prompts), device=device), pixels.to(device)
        embed = self.model.embed_prefix if self.is_pi0 else self.model.get_prefix_hidden_states
        words = ids != self.tokenizer.pad_token_id
        tokens, mask, blocks = embed(ids, words, pixels, words.new_ones(pixels.shape[:2]))
        allowed = _module("model.pi0.pi0_arch").make_attn_mask(mask, blocks)
        cache = upstream("transformers", _SOURCE).DynamicCache()
        hidden = self._attend([tokens, None], allowed, mask.cumsum(1) - 1, cache)[0]
        return {
            "keys": torch.stack(cache.key_cache, 1).float(),
            "values": torch.stack(cache.value_cache, 1).float(),
            "mask": mask,
            "pooled": summary(hidden, mask),
            "state": torch.tensor(self.robot.state(state), dtype=torch.float32, device=device),
        }

    def think(self, features: Features, obs: Observation) -> Percept:
        def velocity(x: Tensor, t: Tensor) -> Tensor:
            rows = {name: y.repeat_interleave(t.shape[1], 0) for name, y in features.items()}
            noisy, mask = (x.flatten(0, 1), t.flatten()), rows["mask"]
            if self.is_pi0:
                tokens, kept, blocks = self.model.embed_suffix(rows["state"], *noisy)
            else:
                tokens, kept, blocks = self.model.get_suffix_hidden_states(*noisy)
            among = _module("model.pi0.pi0_arch").make_attn_mask(kept, blocks)
            allowed = torch.cat([mask[:, None].expand(-1, kept.shape[1], -1), among], 2)
            places = mask.sum(1, keepdim=True) + kept.cumsum(1) - 1
            keys, values = rows["keys"].unbind(1), rows["values"].unbind(1)
            cache = SimpleNamespace(key_cache=keys, value_cache=values)
            hidden = self._attend([None, tokens], allowed, places, cache)[1]
            return self.model.model.action_out_proj(hidden[:, -self.horizon :]).view(x.shape)

        return Percept(torch.cat([features["pooled"], obs["state"].float()], 1), velocity)

    def adaptable(self) -> nn.Module:
        """The projections of images, states and actions are trained as they are."""
        inner = self.model.model
        expert = inner.action_expert if self.is_pi0 else inner.action_expert.model
        return nn.ModuleList([inner.mm_vision_tower, inner.llm, expert])

    def _write(self, folder: Path, files: Files, **more: Any) -> None:
        super()._write(folder, files, **more)
        self.tokenizer.save_pretrained(folder)
        self.model.model.mm_vision_tower.image_processor.save_pretrained(folder)
