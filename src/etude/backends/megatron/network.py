"""Builds this rank's part of a `GPTModel`, without values: by Megatron-Bridge, or else here."""

import copy
import importlib
import importlib.util
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import (
    MLATransformerConfig,
    TransformerConfig,
    multi_latent_attention,
)
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import Router
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from torch import nn

from etude.backends.megatron.attention import TreeAttention
from etude.backends.megatron.settings import Blueprint
from etude.core.errors import InputError, first_line

if not gpt_layer_specs.HAVE_TE:  # these two count on Transformer Engine even where it is missing
    multi_latent_attention.HAVE_TE, moe_utils.te_general_gemm = False, None


def _layers(config: Any, engine: bool) -> Any:
    """Return the spec of this stage's layers, with or without Transformer Engine."""
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, engine, "RMSNorm")
    for layer in spec.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = TreeAttention
    if not engine:
        spec.layer_norm = WrappedTorchNorm  # Apex has no RMSNorm
    return spec


def _from_bridge(plan: Blueprint, model: dict[str, Any], ends: dict[str, bool]) -> Any:
    """Follows Megatron-Bridge 0.4.0, which chooses the kernels. The maths is the blueprint's."""
    config = copy.deepcopy(plan.body.model.config)
    config.architectures = [type(plan.body.model).__name__]
    try:
        bridge = importlib.import_module("megatron.bridge").AutoBridge.from_hf_config(config)
        provider = bridge.to_megatron_provider(load_weights=False)
    except (ImportError, ValueError, AttributeError) as error:
        raise InputError(
            f"Megatron-Bridge can't supply the {plan.name} model ({first_line(error)}). Set "
            "backend.bridge=false to build it without."
        ) from None
    engine = gpt_layer_specs.HAVE_TE
    changes = {
        "transformer_layer_spec": lambda config: _layers(config, engine),
        "should_pad_vocab": False,
        "mtp_num_layers": None,
        "apply_rope_fusion": False,
        "deallocate_pipeline_outputs": False,
        "gradient_accumulation_fusion": False,  # it takes no float32 weights under autocast
        "_pg_collection": ProcessGroupCollection.use_mpu_process_groups(),
    }
    for name, value in (plan.settings() | model | changes).items():
        setattr(provider, name, value)
    provider.finalize()
    return getattr(provider, "provide_language_model", provider.provide)(**ends)


def build(plan: Blueprint, device: torch.device) -> Any:
    ranks = plan.layout.tensor_parallel
    model = {
        "vocab_size": -(-plan.vocabulary // ranks) * ranks,
        "share_embeddings_and_output_weights": plan.tied,
        "position_embedding_type": "none",
    }
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    if plan.layout.bridge and importlib.util.find_spec("megatron.bridge"):
        network = _from_bridge(plan, model, ends)
    else:
        config = (MLATransformerConfig if plan.latent else TransformerConfig)(**plan.settings())
        length = plan.config.max_position_embeddings
        spec = _layers(config, engine=False)
        network = GPTModel(config, spec, max_sequence_length=length, **model, **ends)
    if plan.values and network.post_process:
        network.output_layer = nn.Linear(plan.config.hidden_size, 1)
    if plan.body.sight and network.pre_process:
        network.visual = _unfilled(plan.body.model.base_model.visual)
    _match(network, plan, device)
    return network.to(device).eval()


def _unfilled(tower: nn.Module) -> nn.Module:
    fresh = {id(p): nn.Parameter(torch.empty(p.shape)) for p in tower.parameters()}
    return copy.deepcopy(tower, fresh)


def _match(network: Any, plan: Blueprint, device: torch.device) -> None:
    """Mend where Megatron's layers would give other values or gradients than `transformers`."""
    ranks = plan.layout.tensor_parallel
    if plan.latent:
        # Megatron sums a q_layernorm's gradient over ranks, and here each has all of it already.
        network.config.qk_layernorm = False
        eps = plan.decoder.layers[0].self_attn.kv_a_layernorm.variance_epsilon
        for name, module in network.named_modules():
            # Transformer Engine fuses these norms into the projections after them.
            if name.endswith(("q_layernorm", "kv_layernorm", "_up_proj")):
                module.eps = eps
    for layer in network.decoder.layers:  # or autocast would round the residual stream too
        for branch in (layer.self_attention, layer.mlp):
            branch.register_forward_hook(lambda _, __, out: (out[0].float(), out[1]))
    for router in (module for module in network.modules() if isinstance(module, Router)):
        router.forward = torch.autocast(device.type, enabled=False)(router.forward)
    for name, parameter in network.named_parameters():
        if ".local_experts." in name and ranks > 1:  # each of the ranks sends them every token
            parameter.register_hook(lambda grad: grad / ranks)
