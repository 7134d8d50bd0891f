"""A tiny checkpoint from DreamZero's own configs and code, and its own policy on it, on a CPU."""

import contextlib
import functools
from pathlib import Path
from unittest import mock

import torch
from families.groot_upstream import body, flat, joined, metadata, shake, write_json

from etude.core.embodiment import Embodiment

CAMERAS = ["exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"]
RECIPE = [
    *("data=dreamzero/droid_relative", "model=dreamzero/vla", "train_architecture=full"),
    *("num_frames=17", "action_horizon=6", "num_action_per_block=6", "num_frame_per_block=2"),
    *("image_resolution_height=16", "image_resolution_width=16", "frame_seqlen=4"),
    *("max_state_dim=8", "max_action_dim=5", "max_length=24", "relative_action_keys=[arm]"),
    *(
        f"modality_config_oxe_droid.{part}.modality_keys=[{part}.arm,{part}.gripper]"
        for part in ("state", "action")
    ),
]


def _tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [
        "pad",
        "unknown",
        "a",
        "robot",
        "video",
        "go",
        "left",
        "right",
        "put",
        "the",
        "bowl",
        "on",
        "plate",
        "static",
    ]
    made = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "unknown"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=made, pad_token="pad").save_pretrained(folder)


class DreamZero:
    name, body = "dreamzero", body(*CAMERAS)
    own, exported = {"robot": "oxe_droid"}, {"robot": "xdof"}
    recipe, sizes, latents = RECIPE, {}, {}

    def prepare(self, patch):
        """Shrink what no config sizes, and leave out compiling, autocasting and CUDA's clocks."""
        from groot.vla.model.dreamzero.modules import attention, wan2_1_attention, wan2_1_submodule
        from groot.vla.model.dreamzero.modules import wan_video_image_encoder as clip
        from groot.vla.model.dreamzero.modules import wan_video_vae as vae

        sizes = {"image_size": 16, "patch_size": 1, "vision_layers": 1, "embed_dim": 8}
        small = functools.partial(clip.clip_xlm_roberta_vit_h_14, **sizes, vision_mlp_ratio=0.01)
        patch.setattr(clip, "clip_xlm_roberta_vit_h_14", small)
        exact = functools.partial(attention._sdpa_attention_fallback, dtype=torch.float32)
        patch.setattr(wan2_1_submodule, "flash_attention", exact)
        for made, keys in {
            vae.VideoVAE_: {"dim": 4, "num_res_blocks": 1},
            vae.VideoVAE38_: {"dec_dim": 8},
            wan2_1_attention.AttentionModule: {"dtype": torch.float32},
        }.items():
            patch.setattr(made, "__init__", functools.partialmethod(made.__init__, **keys))
        patch.setenv("ATTENTION_BACKEND", "torch")
        patch.setattr(torch, "compile", lambda function=None, **_: function or (lambda f: f))
        patch.setattr(torch.cuda, "Event", lambda **_: mock.Mock(elapsed_time=lambda _: 0))
        patch.setattr(torch.cuda, "synchronize", lambda: None)

    def write(self, folder):
        import groot
        import hydra
        from omegaconf import OmegaConf

        _tokenizer(words := folder.parent / "umt5")
        configs = str(Path(groot.__file__).parent / "vla/configs")
        with hydra.initialize_config_dir(configs, version_base=None):
            whole = hydra.compose("conf", [*self.recipe, f"tokenizer_path={words}"])
        kept = ("model", "transforms", "modality_configs")
        recipe = {key: OmegaConf.to_container(whole[key], resolve=True) for key in kept}
        recipe |= {"relative_action": True, "relative_action_keys": ["arm"]}
        for step in recipe["transforms"]["oxe_droid"]["transforms"]:
            if "normalization_modes" in step:
                step["normalization_modes"] = dict.fromkeys(step["apply_to"], "q99")
        head = recipe["model"]["config"]["action_head_cfg"]["config"]
        head |= self.sizes | {"skip_component_loading": True}
        head["vae_cfg"] |= self.latents
        head["diffusion_model_cfg"] |= {"dim": 32, "ffn_dim": 32, "num_heads": 2, "num_layers": 2}
        head["diffusion_model_cfg"] |= {"text_dim": 16, "text_len": 24, "freq_dim": 16}
        head["diffusion_model_cfg"] |= {"action_dim": 5, "max_state_dim": 8, "hidden_size": 32}
        head["text_encoder_cfg"] |= {"vocab": 16, "dim": 16, "dim_attn": 16, "dim_ffn": 16}
        head["text_encoder_cfg"] |= {"num_heads": 2, "num_layers": 1}
        for part in ("text_encoder", "image_encoder", "vae"):  # Wan's own, which it reads first
            made, path = hydra.utils.instantiate(head[f"{part}_cfg"]), folder.parent / f"{part}.pth"
            torch.save(getattr(made, "model", made).state_dict(), path)
            head[f"{part}_cfg"][f"{part}_pretrained_path"] = str(path)
        shake(hydra.utils.instantiate(recipe["model"])).save_pretrained(folder)
        write_json(folder / "experiment_cfg/metadata.json", metadata("oxe_droid", CAMERAS))
        OmegaConf.save(recipe, folder / "experiment_cfg/conf.yaml")

    def policy(self, folder, new):
        from groot.vla.data.schema import EmbodimentTag
        from groot.vla.model.n1_5.sim_policy import GrootSimPolicy
        from tianshou.data import Batch

        with mock.patch("torch.distributed.get_rank", lambda: 0):
            made = GrootSimPolicy(EmbodimentTag("xdof" if new else "oxe_droid"), str(folder), "cpu")
        head = made.trained_model.action_head
        noise = head.generate_noise
        head.generate_noise = lambda *given, **keys: noise(*given, **keys | {"device": "cpu"})
        head._device = "cpu"

        def act(obs):
            given = flat(obs, new) | {"annotation.task": obs["instruction"]}
            with mock.patch("torch.amp.autocast", lambda **_: contextlib.nullcontext()):
                chunk = made.lazy_joint_forward_causal(Batch(obs=given))[0].act
            return joined({k: x.reshape(6, -1) for k, x in chunk.items()}, "action.")

        return act


class Wan22(DreamZero):
    """Its frames are resized once more, and its first is not joined to the latents."""

    recipe = [*RECIPE, "model/dreamzero/action_head=wan_flow_matching_action_tf_wan22"]
    recipe += ["frame_seqlen=2"]
    sizes, latents = {"target_video_height": 32, "target_video_width": 64}, {"dim": 8}
    body = Embodiment({name: [32, 64] for name in CAMERAS}, 3, 3)
