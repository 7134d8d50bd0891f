"""Tiny checkpoints that GR00T's own code writes, and its own policies on them, on a CPU."""

import inspect
import json
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from etude.core.embodiment import Embodiment

SIZES = {"arm": 2, "gripper": 1}
LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
DIT = {"num_attention_heads": 2, "attention_head_dim": 16, "dropout": 0.2}
DIT |= {"positional_embeddings": None, "output_dim": 32, "interleave_self_attention": True}
HEAD = {"hidden_size": 32, "input_embedding_dim": 32, "backbone_embedding_dim": 16}
HEAD |= {"max_state_dim": 8, "max_seq_len": 16, "num_inference_timesteps": 5}


class Exact(TorchFunctionMode):
    """What asks for CUDA gets the CPU, and what asks for bfloat16 gets float32."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def plain(x):
            cuda = isinstance(x, str) and x == "cuda"
            return "cpu" if cuda else torch.float32 if x is torch.bfloat16 else x

        return func(*map(plain, args), **{k: plain(x) for k, x in (kwargs or {}).items()})


def body(*cameras):
    return Embodiment({name: [20, 24] for name in sorted(cameras)}, 3, 3)


def shake(model):
    """Upstream starts some layers at 0 or near it, which would hide what goes into them."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        fan = weight[0].numel() if weight.ndim in (2, 4, 5) else 32
        weight.data += torch.randn(weight.shape, generator=generator) * 0.5 / fan**0.5
    return model


def made_up(*shape, seed=0):
    low, width = np.random.default_rng(seed).uniform(0.5, 1.5, (2, *shape))
    values = {"min": -low, "max": width, "q01": -0.9 * low, "q99": 0.8 * width}
    return {k: x.tolist() for k, x in (values | {"mean": width - low, "std": width}).items()}


def grouped():
    return {
        part: {name: made_up(size, seed=seed + size) for name, size in SIZES.items()}
        for part, seed in (("state", 0), ("action", 10))
    }


def metadata(tag, cameras):
    groups = {k: {"absolute": True, "shape": [n], "continuous": True} for k, n in SIZES.items()}
    videos = {name: {"resolution": [24, 20], "channels": 3, "fps": 10} for name in cameras}
    modalities = {"video": videos, "state": groups, "action": groups}
    return {tag: {"embodiment_tag": tag, "statistics": grouped(), "modalities": modalities}}


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def flat(obs, new):
    """Return one observation with a step of time, as N1.5 and DreamZero take it."""
    state = obs["state"][None]
    states = {"all": state} if new else {"arm": state[:, :2], "gripper": state[:, 2:]}
    given = {f"video.{name}": x[None] for name, x in obs["images"].items()}
    return given | {f"state.{name}": x for name, x in states.items()}


def joined(groups, prefix=""):
    names = ["all"] if f"{prefix}all" in groups else SIZES
    return np.concatenate([np.asarray(groups[prefix + name]) for name in names], -1)


def _packed_attention(q, k, v, cu_seqlens_q, softmax_scale, **_):
    parts = (x.transpose(0, 1).split(cu_seqlens_q.diff().tolist(), 1) for x in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    each = [attend(*x, scale=softmax_scale) for x in zip(*parts, strict=True)]
    return torch.cat(each, 1).transpose(0, 1)


def _attention(module, q, k, v, mask, **rest):
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    assert mask is None, "nothing here is padded on the left"
    rest["is_causal"] = getattr(module, "is_causal", False)
    return sdpa_attention_forward(module, q, k, v, None, **rest)


class Groot:
    body = body("front", "wrist")

    def prepare(self, patch):
        """Put this release first, shrink the Eagle that it ships, and stand in for flash-attn."""
        import transformers
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        roots = [root for root in sys.path if Path(root, "gr00t/model", self.mark).exists()]
        assert roots, f"Put Isaac-GR00T for {self.name} on PYTHONPATH: docs/families-groot.md"
        for name in [name for name in sys.modules if name.partition(".")[0] == "gr00t"]:
            del sys.modules[name]
            inspect._filesbymodname.pop(name, None)
        patch.syspath_prepend(roots[0])
        for name in ("", ".bert_padding", ".flash_attn_interface"):
            module = types.ModuleType(f"flash_attn{name}")
            module.__spec__ = ModuleSpec(module.__name__, None)
            module.pad_input = module.unpad_input = module.flash_attn_unpadded_qkvpacked_func = None
            patch.setitem(sys.modules, module.__name__, module)
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
        allow = classmethod(lambda _, config, **__: config)
        patch.setattr(transformers.PreTrainedModel, "_check_and_enable_flash_attn_2", allow)
        patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_2", _attention)
        read = transformers.AutoConfig.from_pretrained

        def tiny(path, **options):
            config = read(path, **options)
            if str(getattr(config, "model_type", "")).startswith("eagle"):
                text, vision = config.text_config, config.vision_config
                text.update(LAYERS | {"num_hidden_layers": 3, "num_key_value_heads": 1})
                text.head_dim = 8
                vision.update(LAYERS | {"num_hidden_layers": 1})
                config.torch_dtype = text.torch_dtype = vision.torch_dtype = torch.float32
                siglip = vars(sys.modules[type(vision).__module__])
                if "flash_attention_forward_for_packing" in siglip:
                    siglip["flash_attn_varlen_func"] = _packed_attention
                    siglip["_flash_supports_window_size"] = False
            return config

        patch.setattr(transformers.AutoConfig, "from_pretrained", tiny)


def _n15_transform(cameras, groups, horizon, special):
    from gr00t.data import transform as t
    from gr00t.model.transforms import GR00TTransform

    videos = [f"video.{name}" for name in cameras]
    states, actions = ([f"{part}.{name}" for name in groups] for part in ("state", "action"))
    modes = dict.fromkeys(states + actions, "min_max") | special
    steps = [
        t.VideoToTensor(apply_to=videos),
        t.VideoCrop(apply_to=videos, scale=0.95),
        t.VideoResize(apply_to=videos, height=224, width=224, interpolation="linear"),
        t.VideoColorJitter(apply_to=videos, brightness=0.3, contrast=0.4, saturation=0.5, hue=0.1),
        t.VideoToNumpy(apply_to=videos),
        t.StateActionToTensor(apply_to=states + actions),
        t.StateActionSinCosTransform(apply_to=states)
        if special
        else t.StateActionTransform(
            apply_to=states, normalization_modes={k: modes[k] for k in states}
        ),
        t.StateActionTransform(
            apply_to=actions, normalization_modes={k: modes[k] for k in actions}
        ),
        t.ConcatTransform(
            video_concat_order=videos, state_concat_order=states, action_concat_order=actions
        ),
        GR00TTransform(state_horizon=1, action_horizon=horizon, max_state_dim=8, max_action_dim=5),
    ]
    return t.ComposedModalityTransform(transforms=steps)


class ArmData:
    """A data config, with encoded angles and a shorter chunk than the model's."""

    cameras, groups, horizon, special = ["wrist", "front"], SIZES, 5, {"action.arm": "mean_std"}

    def modality_config(self):
        steps = {"video": [0], "state": [0], "action": list(range(self.horizon))}
        return {part: types.SimpleNamespace(delta_indices=x) for part, x in steps.items()}

    def transform(self):
        return _n15_transform(self.cameras, self.groups, self.horizon, self.special)


class PointData(ArmData):
    cameras, groups, horizon, special = ["front"], ["all"], 6, {}


class N15(Groot):
    name, mark = "groot-n1.5", "gr00t_n1.py"
    own = {"robot": "gr1", "data_config": f"{__name__}:ArmData", "remote_code": True}
    exported = own | {"robot": "new_embodiment", "data_config": f"{__name__}:PointData"}

    def write(self, folder):
        from gr00t.model.gr00t_n1 import GR00T_N1_5, GR00T_N1_5_Config

        sizes = {"action_dim": 5, "action_horizon": 6}
        head = HEAD | sizes | {"num_target_vision_tokens": 2}
        head["diffusion_model_cfg"] = DIT | {"num_layers": 2, "cross_attention_dim": 16}
        head["vl_self_attention_cfg"] = DIT | {"num_layers": 1, "attention_head_dim": 8}
        backbone = {"select_layer": 2, "project_to_dim": None}
        config = GR00T_N1_5_Config(backbone_cfg=backbone, action_head_cfg=head, **sizes)
        shake(GR00T_N1_5(config, "")).save_pretrained(folder)
        write_json(folder / "experiment_cfg/metadata.json", metadata("gr1", self.body.cameras))

    def policy(self, folder, new):
        from gr00t.model import policy

        data, tag = (PointData(), "new_embodiment") if new else (ArmData(), "gr1")
        policy.COMPUTE_DTYPE = torch.float32
        made = policy.Gr00tPolicy(str(folder), tag, data.modality_config(), data.transform())
        made.model.eval()  # the head that it makes anew for a shorter chunk would drop out

        def act(obs):
            # As a batch of one: otherwise upstream puts brackets and quotes around the prompt.
            given = {key: x[None] for key, x in flat(obs, new).items()}
            given["annotation.task"] = [obs["instruction"]]
            return joined(made.get_action(given), "action.")[0]

        return act


class N16(Groot):
    name, mark = "groot-n1.6", "gr00t_n1d6"
    own, exported = {"robot": "gr1"}, {"robot": "new_embodiment"}

    def write(self, folder):
        """Its arm has encoded angles, and relative actions with statistics for each step."""
        from gr00t.model.gr00t_n1d6.gr00t_n1d6 import Gr00tN1d6, Gr00tN1d6Config
        from gr00t.model.gr00t_n1d6.processing_gr00t_n1d6 import Gr00tN1d6Processor

        config = Gr00tN1d6Config(
            **HEAD,
            max_action_dim=5,
            action_horizon=6,
            select_layer=2,
            diffusion_model_cfg=DIT | {"num_layers": 4},
        )
        with mock.patch("transformers.PreTrainedModel._initialize_weights"):  # it has a NameError
            model = Gr00tN1d6(config)
        shake(model).save_pretrained(folder, max_shard_size="1MB")
        keys = {"video": ["wrist", "front"], "state": [*SIZES], "action": [*SIZES]}
        keys["language"] = ["task"]
        parts = {part: {"delta_indices": [0], "modality_keys": x} for part, x in keys.items()}
        parts["state"]["sin_cos_embedding_keys"] = ["arm"]
        parts["action"]["delta_indices"] = list(range(5))
        parts["action"]["action_configs"] = [
            {"rep": rep, "type": "NON_EEF", "format": "DEFAULT"} for rep in ("RELATIVE", "ABSOLUTE")
        ]
        Gr00tN1d6Processor(
            {"gr1": parts},
            {"gr1": grouped() | {"relative_action": {"arm": made_up(5, 2)}}},
            shortest_image_edge=56,
            max_state_dim=8,
            max_action_dim=5,
            max_action_horizon=6,
            apply_sincos_state_encoding=True,
            use_albumentations=True,
            use_relative_action=True,
        ).save_pretrained(folder)

    def policy(self, folder, new):
        from gr00t.data.embodiment_tags import EmbodimentTag
        from gr00t.policy.gr00t_policy import Gr00tPolicy

        made = Gr00tPolicy(EmbodimentTag("new_embodiment" if new else "gr1"), folder, device="cpu")

        def act(obs):
            given = {"video": {}, "state": {}, "language": {"task": [[obs["instruction"]]]}}
            for key, x in flat(obs, new).items():
                part, name = key.split(".")
                given[part][name] = x[None]
            return joined(made.get_action(given)[0])[0]

        return act
