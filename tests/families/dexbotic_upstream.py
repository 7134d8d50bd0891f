"""Tiny checkpoints that Dexbotic's own code writes, and its own servers' answers on them."""

import io
import json
import sys
from unittest import mock

import numpy as np
from families.groot_upstream import LAYERS, body, made_up, shake, write_json

TEXT = LAYERS | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 8}
EXPERT = TEXT | {"hidden_size": 32, "intermediate_size": 32}


def _tokenizer(folder, length):
    import sentencepiece
    from transformers import GemmaTokenizer

    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["go left right", "put the bowl on a plate, and wait"]),
        model_writer=pieces,
        model_type="char",
        vocab_size=300,
        hard_vocab_limit=False,
        byte_fallback=True,
        **{f"{name}_id": index for index, name in enumerate(["pad", "eos", "bos", "unk"])},
        bos_piece="<bos>",
        eos_piece="<eos>",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(pieces.getvalue())
    GemmaTokenizer(str(folder / "tokenizer.model"), model_max_length=length).save_pretrained(folder)


class Pi0:
    name, body = "dexbotic", body("front", "wrist")
    own, exported = {"robot": "own", "absolute": [2]}, {"robot": "own", "absolute": [0, 1]}

    def prepare(self, patch):
        """Only upstream's training augments images, with a newer albumentations than GR00T's."""
        patch.setitem(sys.modules, "dexbotic.data.dataset.augmentations", mock.Mock())

    def _model(self, folder):
        from dexbotic.model.pi0.pi0_arch import Pi0Config, Pi0ForCausalLM
        from transformers import SiglipImageProcessor

        # A published checkpoint names its image processor, and holds no copy.
        images = folder.parent / "siglip"
        SiglipImageProcessor(size={"height": 16, "width": 16}).save_pretrained(images)
        _tokenizer(folder, 48)
        vision = {"model_type": "siglip_vision_model", "image_size": 16, "patch_size": 8}
        gemma = {"model_type": "gemma", "vocab_size": 300}
        config = Pi0Config(
            llm_config=TEXT | gemma,
            action_config=EXPERT | gemma,
            vision_config=LAYERS | vision | {"num_hidden_layers": 1},
            processor_config=str(images),
            mm_projector_type="linear",
            action_dim=5,
            chunk_size=6,
        )
        return Pi0ForCausalLM(config)

    def write(self, folder):
        folder.mkdir()
        shake(self._model(folder)).save_pretrained(folder)
        known = {"state": made_up(5), "action": made_up(5, seed=1)}
        write_json(folder / "norm_stats.json", {"norm_stats": known})

    def _server(self):
        from dexbotic.exp.pi0_exp import Pi0InferenceConfig

        return Pi0InferenceConfig

    def policy(self, folder, new):
        from PIL import Image

        absolute = (self.exported if new else self.own)["absolute"]
        server = self._server()(str(folder), non_delta_mask=absolute, action_dim=2 if new else 3)
        server._initialize_inference()

        def act(obs):
            files = [io.BytesIO() for _ in obs["images"]]
            for file, image in zip(files, obs["images"].values(), strict=True):
                Image.fromarray(image).save(file, "png")
            state = json.dumps(obs["state"].tolist())
            answer = np.array(server._get_response(obs["instruction"], files, state))
            return answer.reshape(answer.shape[-2:])

        return act


class DM0(Pi0):
    def prepare(self, patch):
        from dexbotic.model.modules.mm_vision.pe import pe_configuration, pe_encoder

        super().prepare(patch)
        tiny = pe_configuration.PE_LANG_L14_728(image_size=112, width=16, layers=1, heads=2)
        patch.setattr(pe_encoder, "get_config", lambda _: tiny)

    def _model(self, folder):
        from dexbotic.model.dm0.dm0_arch import DM0Config, DM0ForCausalLM

        _tokenizer(folder, 240)
        qwen = {"model_type": "qwen3", "vocab_size": 300}
        config = DM0Config(
            llm_config=TEXT | qwen,
            action_config=EXPERT | qwen,
            mm_vision_tower="pe_lang_l14_728",
            mm_projector_type="linear4x",
            action_dim=5,
            chunk_size=6,
            bf16=False,
        )
        model = DM0ForCausalLM(config)
        for name, weight in model.named_parameters():
            if ".in_proj_" in name:  # upstream leaves these as it finds their memory
                weight.data.zero_()
        return model

    def _server(self):
        from dexbotic.exp.dm0_exp import DM0InferenceConfig

        return DM0InferenceConfig
