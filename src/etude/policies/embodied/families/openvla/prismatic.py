"""What OpenVLA and OpenVLA-OFT share: upstream's model, its files, and the start of a sequence."""

import contextlib
import importlib
import importlib.util
import io
import sys
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from etude.core import store
from etude.core.embodiment import Embodiment, Normalization, Observation
from etude.core.errors import DamagedError, InputError, first_line
from etude.policies import checkpoints
from etude.policies.embodied.families.base import Family
from etude.policies.embodied.families.openvla import conventions
from etude.policies.embodied.families.openvla import inputs as openvla_inputs
from etude.policies.embodied.families.openvla.heads import ActionTokens, Gripper
from etude.policies.embodied.network import Origin

_SETTINGS = ("config.json", "preprocessor_config.json", "tokenizer_config.json")
_VOCABULARY = ("tokenizer.json", "tokenizer.model", "added_tokens.json", "special_tokens_map.json")
_PACKAGES = ("prismatic", "prismatic.models", "prismatic.training", "prismatic.vla")
_INSTALL = (
    "In an environment of its own, install peft==0.11.1 timm==0.9.10 transformers==4.40.1 "
    "diffusers==0.30.3, and github.com/moojink/openvla-oft with --no-deps. For openvla, "
    "github.com/openvla/openvla does too."
)


class PrismaticConfig(conventions.ConventionConfig):
    noted = (*conventions.ConventionConfig.noted, "center_crop", "lanczos")

    temperature: PositiveFloat = 1.0
    """At which action tokens are sampled and scored in RL."""
    center_crop: bool = True
    """Show the middle 90% of an image, as a model that was trained on random crops needs."""
    lanczos: bool = True
    """Scale images through JPEG and Lanczos, as upstream does, or else bicubically, as RLinf."""


def upstream(module: str) -> Any:
    """Import a module of `prismatic` without its packages' own code, which needs TensorFlow."""
    try:
        for name in _PACKAGES:
            if name not in sys.modules and (spec := importlib.util.find_spec(name)):
                sys.modules[name] = importlib.util.module_from_spec(spec)
        with contextlib.redirect_stdout(io.StringIO()):  # it prints constants that are not used
            return importlib.import_module(f"prismatic.{module}")
    except ModuleNotFoundError as error:
        raise InputError(f"This needs '{error.name}', which is missing. {_INSTALL}") from None


def variant(folder: Path) -> str | None:
    """Tell OpenVLA-OFT's checkpoints from OpenVLA's, which have the same config."""
    try:
        if checkpoints.read_json(folder / "config.json").get("model_type") != "openvla":
            return None
    except (OSError, DamagedError):
        return None
    if noted := conventions.read_notes(folder).get("name"):
        return str(noted)
    code = folder / "modeling_prismatic.py"  # which is read here, and never run
    chunked = code.is_file() and b"NUM_ACTIONS_CHUNK" in code.read_bytes()
    return "openvla-oft" if chunked or any(folder.glob("*--*checkpoint.pt")) else "openvla"


def statistics(folder: Path) -> dict[str, Any]:
    """A fine-tuned model's own file comes before what its config still has from pretraining."""
    own = checkpoints.read_json(folder / conventions.STATISTICS)
    return own or checkpoints.read_json(folder / "config.json").get("norm_stats") or {}


class Prismatic(Family):
    """Reads the start token, the images' patches and the prompt, in that order.

    Attributes:
        model: Upstream's `OpenVLAForActionPrediction`, from the installed package.
    """

    attention: ClassVar[str]

    def __init__(self, embodiment: Embodiment, config: PrismaticConfig, origin: Origin) -> None:
        super().__init__()
        self.config: Any = config
        self.folder = self.source(config, origin)
        self.cameras = conventions.chosen_cameras(config, embodiment)
        conventions.require_as_trained(self.folder, config)
        self.require_fit(embodiment)
        self.statistics = statistics(self.folder)
        self.settings = {name: checkpoints.read_json(self.folder / name) for name in _SETTINGS}
        for settings in self.settings.values():
            settings.pop("auto_map", None)  # the checkpoint's code, which stays behind
        files = [self.folder / name for name in _VOCABULARY]
        self.vocabulary = {file.name: file.read_bytes() for file in files if file.is_file()}
        self._open()
        self.pretrained = origin.weights and origin.folder is None
        if self.pretrained:
            tensors = checkpoints.read_model(self.folder)
            checkpoints.load_exactly(self.model, tensors, f"policy.model={config.model}")
        self.width = self.model.config.text_config.hidden_size

    def require_fit(self, embodiment: Embodiment) -> None:
        """Refuse what can be refused before the model is built."""

    def _open(self) -> None:
        code = upstream("extern.hf.modeling_prismatic")
        if not (found := code.transformers.__version__).startswith("4.40."):
            raise InputError(f"{self.kind} does not run on transformers {found}. {_INSTALL}")
        images = upstream("extern.hf.processing_prismatic").PrismaticImageProcessor
        try:
            self.tokenizer = code.transformers.AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=False
            )
            self.images = images.from_pretrained(self.folder)
            sizes = code.OpenVLAConfig.from_dict(dict(self.settings["config.json"]))
        except (OSError, ValueError, TypeError) as error:
            raise DamagedError(
                f"The config, tokenizer or image processor of {self.folder} can't be read "
                f"({first_line(error)}). Copy or download it again."
            ) from None
        sizes._attn_implementation = self.attention
        try:
            with code.transformers.modeling_utils.no_init_weights():
                self.model = code.OpenVLAForActionPrediction(sizes)
        except NotImplementedError as error:  # another version of timm
            raise InputError(f"{first_line(error)} {_INSTALL}") from None

    @classmethod
    def normalization_kind(cls, config: Any) -> str:
        return "quantile"

    @classmethod
    def published_actions(
        cls, config: PrismaticConfig, embodiment: Embodiment, size: int
    ) -> tuple[str, Any, conventions.Scaling]:
        """Return the kind of normalisation, the data set's statistics, and its actions' scaling."""
        kind = "quantile" if config.normalize == "auto" else config.normalize
        entry = conventions.chosen_statistics(statistics(cls.source(config)), config)
        scaling = conventions.action_scaling(entry, kind, size, config, embodiment)
        if config.opening and entry["action"].get("mask", [True])[-1]:
            raise InputError(
                f"The statistics of {config.model} scale its last action, so that is no gripper "
                f"from 0 to 1, and policy.gripper={config.gripper} would spoil it. Set it to as_is."
            )
        return kind, entry, scaling

    def train(self, mode: bool = True) -> Self:
        """With dropout, acting and learning would disagree."""
        return super().train(False)

    def tokens(self, shape: tuple[int, int]) -> ActionTokens:
        bins, end = self.model.config.n_action_bins, self.model.vocab_size
        return ActionTokens(shape, bins, end, self.config.temperature, Gripper(self.config.opening))

    def patches(self, obs: Observation) -> Tensor:
        """Return what the vision towers make of each camera in turn: [B, patches, channels]."""
        options = {"lanczos": self.config.lanczos, "center_crop": self.config.center_crop}
        views = (obs["images"][name] for name in self.cameras)
        pixels = (openvla_inputs.pixels(self.images, view, **options) for view in views)
        return torch.cat([self.model.vision_backbone(each) for each in pixels], 1).float()

    def embed(self, ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(ids)

    def prefix(self, seen: Tensor, obs: Observation) -> tuple[Tensor, Tensor]:
        """Put the prompt around the embeddings `seen`. Return all of them, and their mask."""
        ids, mask = openvla_inputs.prompts(self.tokenizer, obs["instruction"])
        words = self.embed(ids)
        embeddings = torch.cat([words[:, :1], seen.to(words.dtype), words[:, 1:]], 1)
        return embeddings, nn.functional.pad(mask, (seen.shape[1], 0), value=True)

    def read(self, embeddings: Tensor, mask: Tensor, *, causal: bool, cache: Any = None) -> Tensor:
        """Return the last hidden states. `mask` also covers what `cache` holds from before."""
        new, whole = embeddings.shape[1], mask.shape[1]
        allowed = mask[:, None, None].expand(-1, 1, new, -1)
        return self.model.get_decoder()(
            inputs_embeds=embeddings,
            # `transformers` sizes its own mask by this one, and then overwrites all of it.
            attention_mask=allowed.tril(whole - new) if causal else allowed,
            position_ids=mask.cumsum(1)[:, -new:] - 1,
            past_key_values=cache,
            use_cache=False,
        ).last_hidden_state

    def adaptable(self) -> nn.Module:
        return self.model

    def blocks(self) -> list[nn.Module]:
        # A tower's features are those before its last block, which no gradient reaches.
        towers = self.model.vision_backbone.children()
        vision = [block for tower in towers for block in list(tower.blocks)[:-1]]
        return [*vision, *self.model.get_decoder().layers]

    def save_assets(self, folder: Path) -> None:
        for name, settings in (self.settings | {conventions.STATISTICS: self.statistics}).items():
            store.write_json(folder / name, settings)
        for name, content in self.vocabulary.items():
            (folder / name).write_bytes(content)
        conventions.write_notes(self.config, folder)

    def export(self, weights: dict[str, Tensor], scale: Normalization, folder: Path) -> None:
        self.save_assets(folder)
        known = conventions.written_statistics(self.statistics, self.config, scale, "proprio")
        store.write_json(folder / conventions.STATISTICS, known)
        changed = {"norm_stats": known, "torch_dtype": "float32"}
        store.write_json(folder / "config.json", self.settings["config.json"] | changed)
        checkpoints.write_tensors(
            conventions.part_of(weights, "model"), folder / "model.safetensors"
        )
