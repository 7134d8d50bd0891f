"""Stands in for Megatron-Bridge 0.4.0: its calls and defaults, over the real Megatron-Core."""

import copy
import importlib.machinery
import types
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import MLATransformerConfig, TransformerConfig


def _provider(base, config):
    @dataclass
    class Provider(base):
        vocab_size: int = 0
        should_pad_vocab: bool = True
        share_embeddings_and_output_weights: bool = True
        position_embedding_type: str = "rope"
        transformer_layer_spec: Any = None
        _pg_collection: Any = None
        finalized = False

        def __post_init__(self):
            """It is checked only once the caller has changed it."""

        def __deepcopy__(self, memo):
            twin, groups = copy.copy(self), self._pg_collection
            vars(twin).update(copy.deepcopy(vars(self), memo | {id(groups): groups}))
            return twin

        def finalize(self):
            base.__post_init__(self)
            self.finalized = True

        def provide(self, pre_process=None, post_process=None, vp_stage=None):
            assert self.finalized and self._pg_collection and not self.should_pad_vocab
            return GPTModel(
                self,
                self.transformer_layer_spec(self),
                self.vocab_size,
                4096,
                pre_process,
                post_process,
                share_embeddings_and_output_weights=self.share_embeddings_and_output_weights,
                position_embedding_type=self.position_embedding_type,
                pg_collection=self._pg_collection,
            )

    class Seeing(Provider):
        provide_language_model = Provider.provide

        def provide(self, *_, **__):
            raise AssertionError("This one builds a vision tower too.")

    # What it sets for pretraining, and would change the numbers if it stayed.
    usual = {"bf16": True, "params_dtype": torch.bfloat16, "apply_rope_fusion": True}
    usual |= {"gradient_accumulation_fusion": True, "deallocate_pipeline_outputs": True}
    if base is MLATransformerConfig:
        usual |= {"moe_grouped_gemm": True, "moe_shared_expert_overlap": True, "mtp_num_layers": 1}
        usual |= {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 1e-4}
    kind = Seeing if hasattr(config, "vision_config") else Provider
    return kind(num_layers=1, num_attention_heads=1, **usual)


class AutoBridge:
    def __init__(self, config):
        self.config = config

    @classmethod
    def from_hf_config(cls, config):
        if not config.architectures[0].endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise ValueError("Model architecture not supported by AutoBridge")
        return cls(config)

    def to_megatron_provider(self, load_weights=True, hf_path=None):
        if load_weights:
            raise ValueError("AutoBridge.from_hf_config() does not include weights.")
        latent = self.config.model_type == "deepseek_v3"
        return _provider(MLATransformerConfig if latent else TransformerConfig, self.config)


def module():
    bridge = types.ModuleType("megatron.bridge")
    bridge.__spec__ = importlib.machinery.ModuleSpec(bridge.__name__, None)
    bridge.AutoBridge = AutoBridge
    return bridge
