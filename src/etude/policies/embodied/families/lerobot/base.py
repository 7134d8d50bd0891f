"""A policy of lerobot's as a network: built, fed and written back by lerobot's own code."""

import contextlib
import importlib
import io
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Self

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from etude.core.console import warn
from etude.core.embodiment import Embodiment, Normalization, Observation, unpack_texts
from etude.core.errors import DamagedError, InputError, first_line
from etude.policies import checkpoints
from etude.policies.embodied.families.base import Family, FamilyConfig
from etude.policies.embodied.families.lerobot.layout import ACTION, IMAGES, STATE, Layout, unscaled
from etude.policies.embodied.network import Features, Origin

Batch = dict[str, Any]
"""What lerobot's preprocessor returns."""


class LerobotConfig(FamilyConfig):
    conventions: bool = True
    """Keep a checkpoint's gripper rule, relative actions or joint offsets. Not in fine-tuning."""
    prompt_tokens: PositiveInt = 64
    """Room for the instruction, in the families whose checkpoints set no limit."""


class Lerobot(Family):
    """Etude shifts and scales states and actions, so lerobot's steps get statistics that do not.

    Only a checkpoint with conventions keeps its own statistics, and then Etude's do nothing.

    Attributes:
        model: The policy of lerobot, whose weights keep their names.
        types: What its config.json may give as `type`.
        extra: The extra of lerobot that it needs.
        layers: The classes of its layers that are entered only by calling them.
        refused: Switches of its config.json that Etude does not follow.
        makers_type: The `model_type` of its makers' own layout, if lerobot opens that too.
        makers_prefix: What lerobot puts before the names of the tensors in that layout.
    """

    Config = LerobotConfig
    formats = ("lerobot",)
    types: ClassVar[tuple[str, ...]]
    extra: ClassVar[str]
    layers: ClassVar[tuple[str, ...]] = ()
    refused: ClassVar[tuple[str, ...]] = ()
    makers_type: ClassVar[str] = ""
    makers_prefix: ClassVar[str] = ""

    def __init__(self, embodiment: Embodiment, config: Any, origin: Origin) -> None:
        super().__init__()
        folder, self.embodiment, self.config = self.source(config, origin), embodiment, config
        self.layout = self._read(folder, config)
        self.conventions = self.layout.conventions() if config.conventions else []
        if origin.folder and self.conventions != self.layout.conventions():
            raise InputError(
                f"{folder} was trained with its checkpoint's conventions, and has no statistics "
                "without them. Export it, and start from the export."
            )
        if self.layout.names_code():
            self.require_remote_code(config, f"policy.model={config.model}")
        try:
            self._require_fit()
            self.layout = self._fitted(self.layout.with_cameras(embodiment))
        except KeyError as key:
            raise DamagedError(f"The config.json of {folder} lacks {key}. Copy it again.") from None
        if not self.conventions:
            self.layout = self.layout.scaled(unscaled(embodiment))
        self._build()
        self._equip()
        if config.chunk > self.horizon:
            raise InputError(
                f"policy.chunk={config.chunk}, but this {self.kind} model predicts {self.horizon} "
                f"actions at a time. Set policy.chunk to {self.horizon} or less."
            )
        if origin.weights and not origin.folder:
            prefix = self.makers_prefix if self._is_makers(folder) else ""
            tensors = {prefix + name: x for name, x in checkpoints.read_model(folder).items()}
            what = f"policy.model={config.model}"
            checkpoints.load_exactly(self.model, self._renamed(tensors), what)

    @classmethod
    def stated_keys(cls, folder: Path) -> dict[str, Any] | None:
        try:
            stated = checkpoints.read_json(folder / "config.json")
            mine = stated.get("type") in cls.types or cls._is_makers(folder)
            return cls._stated(stated) if mine else None
        except (OSError, DamagedError):
            return None

    @classmethod
    def _is_makers(cls, folder: Path) -> bool:
        found = checkpoints.read_json(folder / "config.json").get("model_type")
        return bool(cls.makers_type) and found == cls.makers_type

    @classmethod
    def _from_makers(cls, folder: Path, config: Any) -> Any:
        """Return the config with which lerobot opens a checkpoint in its makers' layout."""
        raise NotImplementedError

    @classmethod
    def _stated(cls, stated: dict[str, Any]) -> dict[str, Any]:
        return {"chunk": stated.get("n_action_steps")}

    @classmethod
    def _read(cls, folder: Path, config: Any) -> Layout:
        if not cls._is_makers(folder):
            return Layout.read(folder)
        with cls._opening(config) as lent:
            sizes = cls._from_makers(folder.resolve(), config)
            spare = {STATE: {"min": torch.zeros(1), "max": torch.ones(1)}}  # it wants some
            factory = cls.upstream("lerobot.policies.factory")
            for part in (sizes, *factory.make_pre_post_processors(sizes, dataset_stats=spare)):
                part.save_pretrained(lent)
            layout = Layout.read(lent).with_implied_features()
        if not config.model or Path(config.model).expanduser().is_dir():
            return layout
        return layout.changed(base_model_path=config.model, checkpoint_path=config.model)

    @classmethod
    def normalization_kind(cls, config: Any) -> str:
        layout = cls._read(cls.source(config), config)
        require_no_conventions(layout.conventions() if config.conventions else [])
        mode = layout.config.get("normalization_mapping", {}).get("ACTION")
        return {"MEAN_STD": "mean_std", "QUANTILES": "quantile"}.get(mode, "min_max")

    @classmethod
    def published(cls, config: Any, embodiment: Embodiment) -> Normalization | None:
        layout = cls._read(cls.source(config), config)
        own = config.conventions and layout.conventions()
        if (scale := unscaled(embodiment) if own else layout.statistics(embodiment)) is None:
            warn(f"policy.model={config.model} has no statistics of this robot. Fine-tune it.")
        else:
            layout.require_same_robot(embodiment, config.model)
        return scale

    @classmethod
    def upstream(cls, module: str) -> ModuleType:
        try:
            return importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise InputError(
                f"policy.name={cls.kind} needs the package '{error.name}', which is missing. "
                f"Under Python 3.12 or later, run: pip install 'lerobot[{cls.extra}]==0.7.1'"
            ) from None

    @classmethod
    @contextlib.contextmanager
    def _opening(cls, config: Any) -> Iterator[Path]:
        """Lend lerobot a folder, keep it from printing or asking, and explain its failures."""
        cls.upstream("lerobot.policies")
        asking: Any = cls.upstream("transformers.dynamic_module_utils")
        patience = asking.TIME_OUT_REMOTE_CODE
        asking.TIME_OUT_REMOTE_CODE = 0  # it would offer to run a base model's code
        failures = (OSError, ValueError, KeyError, RuntimeError, ImportError)
        try:
            with tempfile.TemporaryDirectory() as lent, contextlib.redirect_stdout(io.StringIO()):
                yield Path(lent)
        except InputError:
            raise
        except (*failures, cls.upstream("draccus.utils").DraccusException) as error:
            raise InputError(
                f"lerobot can't build policy.model={config.model} ({first_line(error)}). Check "
                f"that lerobot[{cls.extra}]==0.7.1 is installed, and that the models which its "
                "config.json names can be reached."
            ) from error
        finally:
            asking.TIME_OUT_REMOTE_CODE = patience

    def _build(self) -> None:
        if nn.LayerNorm(1).weight.is_meta:  # as is every new weight that is about to be sharded
            raise InputError(
                f"lerobot builds {self.kind} whole, so it can't be sharded. Set backend.name=ddp, "
                "and save memory with policy.lora or policy.freeze=[backbone]."
            )
        layout = self.layout.changed(device="cpu", **self._while_running())
        layout = layout.configured(device="cpu", dtype="float32")
        with self._opening(self.config) as folder:
            layout.write(folder)
            factory = self.upstream("lerobot.policies.factory")
            keys = layout.config | {"trust_remote_code": self.config.remote_code}
            form = factory.PreTrainedConfig.get_choice_class(keys.pop("type"))
            self.sizes = self.upstream("draccus").decode(form, keys)
            self.model = factory.get_policy_class(self.sizes.type)(self.sizes)
            self.pre, self.post = factory.make_pre_post_processors(self.sizes, str(folder))
        self.model.float().requires_grad_(True).eval()

    def _require_fit(self) -> None:
        for key in filter(self.layout.config.get, (*self.refused, "use_peft")):
            raise InputError(
                f"policy.model={self.config.model} has {key}=true, which Etude does not support. "
                "Give a checkpoint without it."
            )
        if not self.embodiment.cameras:
            raise InputError(
                f"{self.kind} needs a camera, and there is none. Add one, or use policy.name=vla."
            )
        for part, feature, (least, most) in zip(
            ("state", "action"), (STATE, ACTION), self._limits(self.layout.config), strict=True
        ):
            if self.conventions:
                least = most = self.layout.size(feature)
            if not least <= (size := getattr(self.embodiment, f"{part}_size")) <= most:
                takes = least if least == most else f"{least} to {most}"
                raise InputError(
                    f"The robot has {part}s of size {size}, and this {self.kind} model takes "
                    f"{takes}. Use another model"
                    + (", or set policy.conventions=false." if self.conventions else ".")
                )

    def _limits(self, stated: dict[str, Any]) -> list[tuple[float, float]]:
        """Return the least and the most size of a state, and of an action."""
        return [(1, stated["max_state_dim"]), (1, stated["max_action_dim"])]

    def _fitted(self, layout: Layout) -> Layout:
        """Change what is the family's own in a layout that has the robot's cameras."""
        return layout

    def _while_running(self) -> dict[str, Any]:
        """Return settings that Etude overrides, and an export keeps."""
        return {"compile_model": False, "gradient_checkpointing": False, "rtc_config": None}

    def _renamed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give a checkpoint's tensors their present names, as lerobot does when it loads them."""
        return {k.replace("_tower.vision_model.", "_tower."): x for k, x in tensors.items()}

    @abstractmethod
    def _equip(self) -> None:
        """Set `head`, `width` and `horizon`, and freeze what is never trained."""

    @abstractmethod
    def _encode(self, batch: Batch) -> Features:
        """Run the backbone, as `perceive` does."""

    def _prepared(self, images: dict[str, Tensor], state: Tensor, texts: list[str]) -> Batch:
        batch: Batch = {IMAGES + k: x.cpu().permute(0, 3, 1, 2) / 255 for k, x in images.items()}
        batch |= {STATE: state.float().cpu()} if state.shape[1] else {}
        return {
            key: x.to(state.device) if isinstance(x, Tensor) else x
            for key, x in self.pre(batch | {"task": texts}).items()
        }

    def _blind(self, state: Tensor) -> Batch:
        """Prepare states with black images and the shortest instruction."""
        sizes = self.embodiment.cameras.items()
        images = {k: torch.zeros(len(state), *size, 3, dtype=torch.uint8) for k, size in sizes}
        return self._prepared(images, state, ["a"] * len(state))

    def _room(self) -> int:
        """Return the most tokens that a prompt of `input_ids` may have."""
        with self._opening(self.config):
            blank = self._blind(torch.zeros(1, self.embodiment.state_size))
        return blank["input_ids"].shape[1] + self.config.prompt_tokens

    def perceive(self, obs: Observation) -> Features:
        texts, index = unpack_texts(obs["instruction"].cpu().numpy())
        images = {name: obs["images"][name] for name in self.embodiment.cameras}
        return self._encode(self._prepared(images, obs["state"], [texts[i] for i in index]))

    def _finisher(self, state: Tensor) -> Callable[[Tensor], Tensor]:
        """Return lerobot's postprocessing of chunks [B, T, D] for these states."""

        def finish(chunk: Tensor) -> Tensor:
            if any("relative" in name for name in self.conventions):
                self._blind(state)  # the steps add the state that they saw last
            return self.post(chunk.float().cpu()).to(chunk.device)

        return finish

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off, as an action must score as it was drawn."""
        return super().train(False)

    def blocks(self) -> list[nn.Module]:
        return [m for m in self.model.modules() if type(m).__name__ in self.layers]

    def save_assets(self, folder: Path) -> None:
        self.layout.store(folder)

    def _exported(self) -> dict[str, Any]:
        """Return the keys of config.json that say how Etude ran the policy."""
        return {"n_action_steps": self.config.chunk}

    def export(self, weights: dict[str, Tensor], scale: Normalization, folder: Path) -> None:
        layout = self.layout if self.conventions else self.layout.scaled(scale)
        layout.configured(pretrained_path=None, **self._exported()).write(folder)
        mine = {k.removeprefix("model."): x for k, x in weights.items() if k.startswith("model.")}
        checkpoints.write_tensors(mine, folder / "model.safetensors")


def require_no_conventions(conventions: list[str]) -> None:
    if conventions:
        raise InputError(
            f"policy.model turns its actions by {' and '.join(conventions)}, which demonstrations "
            "can't be put through backwards. Set policy.conventions=false, to learn the actions "
            "as they were recorded."
        )


def padded(x: Tensor, length: int, dim: int = 1) -> Tensor:
    """Add zeros along the tokens, so that the features of any two batches have one shape."""
    if (lacking := length - x.shape[dim]) < 0:
        raise InputError(
            f"An instruction is {-lacking} tokens too long. Shorten it, or raise "
            "policy.prompt_tokens."
        )
    return torch.cat([x, x.new_zeros(*x.shape[:dim], lacking, *x.shape[dim + 1 :])], dim)


def pooled(hidden: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of [B, L, C] over the tokens of `mask` [B, L]."""
    return hidden.float().where(mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)
