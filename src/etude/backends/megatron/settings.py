"""Describes a model in Megatron's terms, or says why Megatron can't hold it."""

from typing import Any

import torch
from torch import Tensor, nn

from etude.backends.config import BackendConfig
from etude.backends.megatron import rules
from etude.core import partition
from etude.core.errors import InputError
from etude.policies.critic import TokenCritic
from etude.policies.language import LanguagePolicy


class Blueprint:
    """One of an algorithm's models, of which only the shapes are read.

    Attributes:
        body: The language policy that it is, or that it was made from.
        decoder: The `transformers` module that has the layers.
        rules: For each tensor of `module`, by its name there.
    """

    def __init__(self, name: str, module: Any, layout: BackendConfig) -> None:
        self.name, self.module, self.layout = name, module, layout
        self.values = isinstance(module, TokenCritic)
        self.body: Any = module.body if self.values else module
        kind: Any = TokenCritic if self.values else LanguagePolicy
        methods = ("evaluate", "states", "scores")
        if any(getattr(type(module), m, None) is not getattr(kind, m, None) for m in methods):
            raise self._refusal("it is no language policy or critic with Etude's own evaluate()")
        model = self.body.model
        self.family = model.config.model_type
        if self.family not in rules.FAMILIES:
            known = ", ".join(rules.FAMILIES)
            raise self._refusal(f"it is a '{self.family}', and there are rules for {known}")
        self.config, self.decoder = model.config.get_text_config(), model.get_decoder()
        self.sparse = [int(hasattr(layer.mlp, "experts")) for layer in self.decoder.layers]
        self.latent = self.family == "deepseek_v3"
        self.tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        self.rules = self._rules()
        self._require_same_function()
        self._require_divisible()

    def _refusal(self, reason: str, fix: str = "Use backend.name=fsdp") -> InputError:
        return InputError(f"Megatron can't hold the {self.name} model, as {reason}. {fix}.")

    def tensors(self) -> dict[str, Tensor]:
        return dict(self.module.state_dict(keep_vars=True))

    def _rules(self) -> dict[str, rules.Rule]:
        table = (rules.VALUE_HEAD if self.values else ()) + rules.FAMILIES[self.family]
        prefix, found = "body.model." if self.values else "model.", {}
        first: dict[str, tuple[str, bool]] = {}
        for name, tensor in self.tensors().items():
            rule = rules.find(table, name.removeprefix(prefix))
            if rule is None or not name.startswith(prefix):
                raise self._refusal(f"the rules for {self.family} have no place for '{name}'")
            other, learns = first.setdefault(rule.megatron, (name, tensor.requires_grad))
            if learns != tensor.requires_grad:
                reason = f"it fuses '{other}' and '{name}', of which policy.freeze names one"
                raise self._refusal(reason, "Freeze all of a fused weight, or none")
            found[name] = rule
        return found

    def _require_same_function(self) -> None:
        config = self.config
        if self.body.shared_up_to < (self.body.max_length or 1):
            raise self._refusal("its attention or its positions change with a sequence's length")
        if config.hidden_act != "silu":
            raise self._refusal(f"its activation is {config.hidden_act}, and not silu")
        if not any(self.sparse):
            return
        chosen = config.num_experts_per_tok
        if chosen == 1 if config.norm_topk_prob else self.latent:
            raise self._refusal("Megatron would normalise its experts' weights differently")
        if self.latent and self._limits_groups() and chosen // config.topk_group != 2:
            raise self._refusal("Megatron would rank its groups of experts differently")

    def _limits_groups(self) -> bool:
        return bool(self.config.topk_group < self.config.n_group)

    def _require_divisible(self) -> None:
        layout, tensors = self.layout, self.tensors()
        sizes = {"key-value heads": self.config.num_key_value_heads}
        for name, rule in self.rules.items():
            if rule.axis is not None and rule.megatron not in (rules.EMBEDDINGS, rules.OUTPUT):
                size = tensors[name].shape[rule.axis + ("#" in rule.megatron)]
                sizes[f"features in '{name}'"] = size // (1 + (rule.part == "gated"))
        for what, size in sizes.items():
            if size % layout.tensor_parallel:
                reason = f"backend.tensor_parallel={layout.tensor_parallel} does not divide its"
                raise self._refusal(f"{reason} {size} {what}", "Choose a number that does")
        if layout.pipeline_parallel > len(self.sparse):
            reason = f"backend.pipeline_parallel exceeds its {len(self.sparse)} layers"
            raise self._refusal(reason, "Lower it")
        if self.experts % layout.expert_parallel or (
            self.name == "policy" and layout.expert_parallel > max(1, self.experts)
        ):
            reason = f"it has {self.experts} experts for backend.expert_parallel"
            raise self._refusal(f"{reason}={layout.expert_parallel}", "Give each rank as many")

    @property
    def experts(self) -> int:
        mlps = (layer.mlp for layer in self.decoder.layers)
        return next((mlp.experts.num_experts for mlp in mlps if hasattr(mlp, "experts")), 0)

    @property
    def heads(self) -> rules.Heads:
        attention = self.decoder.layers[0].self_attn
        width = attention.v_head_dim if self.latent else attention.head_dim
        return rules.Heads(attention.num_key_value_groups, width)

    @property
    def vocabulary(self) -> int:
        return int(self.decoder.embed_tokens.weight.shape[0])

    def _has(self, ending: str) -> bool:
        return any(rule.megatron.endswith(ending) for rule in self.rules.values())

    def settings(self) -> dict[str, Any]:
        """Return the fields of Megatron's `TransformerConfig`."""
        config, layout = self.config, self.layout
        layers = partition.evenly(range(len(self.sparse)), layout.pipeline_parallel)
        stages = [["decoder"] * len(some) for some in layers]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        settings = {
            "num_layers": len(self.sparse),
            "hidden_size": config.hidden_size,
            "ffn_hidden_size": config.intermediate_size,
            "num_attention_heads": config.num_attention_heads,
            "num_query_groups": config.num_key_value_heads,
            "kv_channels": self.heads.width,
            "normalization": "RMSNorm",
            "layernorm_epsilon": config.rms_norm_eps,
            "qk_layernorm": self.latent or self._has("k_layernorm.weight"),
            "gated_linear_unit": True,
            "activation_func": nn.functional.silu,
            "add_bias_linear": False,
            "add_qkv_bias": self._has("linear_qkv.bias"),
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "tensor_model_parallel_size": layout.tensor_parallel,
            "expert_tensor_parallel_size": layout.tensor_parallel,
            "pipeline_model_parallel_size": layout.pipeline_parallel,
            "pipeline_model_parallel_layout": stages if len(stages) > 1 else None,
            "bf16": False,  # autocast does that, as on every backend
            "fp16": False,
            "params_dtype": torch.float32,
            "pipeline_dtype": torch.float32,
            "variable_seq_lengths": True,
            "moe_token_dispatcher_type": "alltoall",
            "perform_initialization": False,
            "calculate_per_token_loss": True,  # so that gradients are added up, not averaged
        }
        return settings | self._latent_settings() | self._expert_settings()

    def _latent_settings(self) -> dict[str, Any]:
        if not self.latent:
            return {}
        return {
            "q_lora_rank": self.config.q_lora_rank,
            "kv_lora_rank": self.config.kv_lora_rank,
            "qk_head_dim": self.config.qk_nope_head_dim,
            "qk_pos_emb_head_dim": self.config.qk_rope_head_dim,
            "v_head_dim": self.config.v_head_dim,
            "rope_type": "rope",
            "rotary_percent": 0.0,  # `TreeAttention` rotates, as it knows the positions
        }

    def _expert_settings(self) -> dict[str, Any]:
        if not self.experts:
            return {}
        config = self.config
        settings = {
            "num_moe_experts": self.experts,
            "expert_model_parallel_size": self.layout.expert_parallel,
            "moe_layer_freq": self.sparse,
            "moe_ffn_hidden_size": config.moe_intermediate_size,
            "moe_router_topk": config.num_experts_per_tok,
            "moe_router_dtype": "fp32",
            "moe_router_pre_softmax": self.latent or not config.norm_topk_prob,
            "moe_router_load_balancing_type": "none",  # the loss is the algorithm's alone
            "moe_aux_loss_coeff": 0.0,
            "moe_grouped_gemm": False,
            "moe_shared_expert_overlap": False,
        }
        if not self.latent:
            return settings
        shared = config.n_shared_experts * config.moe_intermediate_size
        return settings | {
            "moe_shared_expert_intermediate_size": shared or None,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_bias_update_rate": 0.0,
            "moe_router_topk_scaling_factor": config.routed_scaling_factor,
            "moe_router_num_groups": config.n_group if self._limits_groups() else None,
            "moe_router_group_topk": config.topk_group if self._limits_groups() else None,
        }
