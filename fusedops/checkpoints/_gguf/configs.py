"""From a file's metadata to transformers' config, a function for each family of models.

What a file leaves out is what llama.cpp assumes for its architecture.
"""

from __future__ import annotations

from typing import Any

from .._limits import MOST_EXPERTS, MOST_LAYERS
from . import rope
from .metadata import MOST_HEADS, Metadata

Config = dict[str, Any]
_SOFTMAX, _SIGMOID = 1, 2  # as `expert_gating_func` has them


def _sizes(file: Metadata) -> Config:
    return {
        "hidden_size": file.size("embedding_length"),
        "num_hidden_layers": file.layers,
        "num_attention_heads": file.size("attention.head_count", most=MOST_HEADS),
        "max_position_embeddings": file.size("context_length"),
    }


def _head_width(file: Metadata, key: str = "attention.key_length") -> int:
    usual = file.size("embedding_length") // file.size("attention.head_count")
    return file.size(key, usual or 1, most=2**14)


def _kv_heads(file: Metadata) -> int:
    return file.size("attention.head_count_kv", file.size("attention.head_count"))


def _transformer(file: Metadata, epsilon: str = "rms_norm_eps", **rope_options: bool) -> Config:
    norm = "layer_norm_rms" if epsilon == "rms_norm_eps" else "layer_norm"
    return _sizes(file) | {
        "num_key_value_heads": _kv_heads(file),
        "head_dim": _head_width(file),
        "intermediate_size": file.size("feed_forward_length", 0, least=0),
        "rope_parameters": rope.parameters(file, _head_width(file), **rope_options),
        epsilon: file.number(f"attention.{norm}_epsilon"),
    }


def _attention_bias(file: Metadata) -> Config:
    return {"attention_bias": file.has("blk.attn_q.bias") or file.has("blk.attn_qkv.bias")}


def _biases(file: Metadata) -> Config:
    return _attention_bias(file) | {"mlp_bias": file.has("blk.ffn_down.bias")}


def _experts(file: Metadata, count: str = "num_local_experts") -> Config:
    experts = file.size("expert_count", most=MOST_EXPERTS)
    return {count: experts, "num_experts_per_tok": file.size("expert_used_count", most=experts)}


def _expert_width(file: Metadata) -> int:
    """Older files do not state it."""
    stacks = (name for name in file.contents.entries if name.endswith("ffn_down_exps.weight"))
    return file.shape_of(next(stacks, "blk.0.ffn_down_exps.weight"), 3)[-1]


def _layer_types(is_special: list[Any], special: str) -> list[str]:
    return [special if flag else "full_attention" for flag in is_special]


def _pattern(file: Metadata, key: str, period: int) -> list[int]:
    """A flag for each layer. Unless the file lists them, the last of each period has none."""
    if file.is_list(key):
        return file.per_layer(key)
    period = file.size(key, period)
    return [int((layer + 1) % period != 0) for layer in range(file.layers)]


def _windows(file: Metadata, period: int, usual: int = 0) -> Config:
    window = file.size("attention.sliding_window", usual, least=0)
    slides = _pattern(file, "attention.sliding_window_pattern", period if window else 1)
    return {
        "sliding_window": window or file.size("context_length"),
        "layer_types": _layer_types([window and flag for flag in slides], "sliding_attention"),
    }


def llama(file: Metadata) -> Config:
    if file.has("blk.ffn_gate_inp.weight"):
        return _transformer(file) | _experts(file) | {"model_type": "mixtral"}
    return _transformer(file) | _biases(file)


def llama4(file: Metadata) -> Config:
    config, step = _transformer(file), file.size("interleave_moe_layer_step", least=0)
    is_chunked = file.size("attention.sliding_window", 8192, least=0) > 0
    rotates = _pattern(file, "attention.rope_pattern", 4 if is_chunked else file.layers + 1)
    if file.has("blk.ffn_gate_inp.weight"):
        config |= _experts(file) | {"intermediate_size": _expert_width(file)}
    return config | {
        "intermediate_size_mlp": file.size("feed_forward_length"),
        "moe_layers": [*range(step - 1, file.layers, step)] if step else [],
        "no_rope_layers": rotates,
        "layer_types": _layer_types([is_chunked and flag for flag in rotates], "chunked_attention"),
        "attention_chunk_size": file.size("attention.sliding_window", 8192, least=0) or None,
        "use_qk_norm": config.get("num_local_experts") != 128,  # only Maverick has none
    }


def mistral3(file: Metadata) -> Config:
    config = _transformer(file) | {"sliding_window": None}
    parameters: Any = config["rope_parameters"]
    if multiplier := file.number("rope.scaling.yarn_log_multiplier", 0):
        parameters |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    if not (beta := file.number("attention.temperature_scale", 0)):
        return config | {"model_type": "mistral"}
    context = file.size("rope.scaling.original_context_length", file.size("context_length"))
    parameters |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": context}
    return config


def smollm3(file: Metadata) -> Config:
    rotates = _pattern(file, "attention.rope_pattern", 4)
    return _transformer(file) | _biases(file) | {"no_rope_layers": rotates}


def granite(file: Metadata) -> Config:
    file.expect("rope.scaling.finetuned", True)  # here it says whether there is RoPE at all
    multipliers = {
        "logits_scaling": file.number("logit_scale"),
        "residual_multiplier": file.number("residual_scale", 0) or 1.0,
        "embedding_multiplier": file.number("embedding_scale", 0) or 1.0,
        "attention_multiplier": file.number("attention.scale", 0) or _head_width(file) ** -0.5,
    }
    return _transformer(file) | _biases(file) | multipliers


def olmo2(file: Metadata) -> Config:
    config = _transformer(file) | _attention_bias(file)
    if not file.size("attention.sliding_window", 0, least=0):
        return config
    full = config["rope_parameters"]
    sliding = rope.unscaled(file, "rope.freq_base_swa", full["rope_theta"])
    by_type = {"full_attention": full, "sliding_attention": sliding}
    return config | _windows(file, 4) | {"model_type": "olmo3", "rope_parameters": by_type}


def qwen(file: Metadata) -> Config:
    return _transformer(file) | _attention_bias(file)


def _qwen_experts(file: Metadata, has_shared: bool = True) -> Config:
    config = _experts(file, "num_experts") | {"moe_intermediate_size": _expert_width(file)}
    if has_shared:
        config["shared_expert_intermediate_size"] = file.shape_of("blk.0.ffn_down_shexp.weight")[1]
    return config


def qwen2_moe(file: Metadata) -> Config:
    return _transformer(file) | _qwen_experts(file) | {"qkv_bias": file.has("blk.attn_q.bias")}


def qwen3_moe(file: Metadata) -> Config:
    return qwen(file) | _qwen_experts(file, has_shared=False) | {"norm_topk_prob": True}


def _delta_net(file: Metadata) -> Config:
    period = file.size("full_attention_interval", 4)
    is_linear = _pattern(file, "attention.recurrent_layers", period)
    value_heads = file.size("ssm.time_step_rank", most=MOST_HEADS)
    return _transformer(file, is_partial=True) | {
        "layer_types": _layer_types(is_linear, "linear_attention"),
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_num_key_heads": file.size("ssm.group_count", most=value_heads),
        "linear_value_head_dim": file.size("ssm.inner_size") // value_heads,
        "linear_num_value_heads": value_heads,
    }


def qwen3_next(file: Metadata) -> Config:
    return _delta_net(file) | _qwen_experts(file) | {"norm_topk_prob": True}


def qwen3_5(file: Metadata) -> Config:
    config, sections = _delta_net(file), file.items("rope.dimension_sections", (int,))
    config["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    return config


def qwen3_5_moe(file: Metadata) -> Config:
    return qwen3_5(file) | _qwen_experts(file)


def gemma(file: Metadata) -> Config:
    return _transformer(file)


def _gemma_scaling(file: Metadata, layers_at_27b: int) -> Config:
    """No key says that this one size scales its queries in another way."""
    by_heads = file.size("embedding_length") // file.size("attention.head_count")
    is_27b = file.layers == layers_at_27b
    return {"query_pre_attn_scalar": by_heads if is_27b else _head_width(file)}


def gemma2(file: Metadata) -> Config:
    caps = {
        "attn_logit_softcapping": file.number("attn_logit_softcapping", 50) or None,
        "final_logit_softcapping": file.number("final_logit_softcapping", 30) or None,
    }
    return _transformer(file) | _windows(file, 2, 4096) | _gemma_scaling(file, 46) | caps


def _by_layer_type(file: Metadata, full: rope.Rope) -> Config:
    sliding = rope.unscaled(file, "rope.freq_base_swa")
    # llama.cpp's tools state no window for a model that has none. Other writers mean the usual one.
    is_from_llama_cpp = "general.quantization_version" in file.contents.metadata
    return _windows(file, 6, 0 if is_from_llama_cpp else 4096) | {
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "final_logit_softcapping": file.number("final_logit_softcapping", 0) or None,
    }


def gemma3(file: Metadata) -> Config:
    config = _transformer(file) | _gemma_scaling(file, 62)
    return config | _by_layer_type(file, config["rope_parameters"])


def _gemma4_attention(file: Metadata) -> Config:
    width = _head_width(file, "attention.key_length_swa")
    file.expect("rope.dimension_count_swa", width)
    config = _by_layer_type(file, rope.proportional(file, _head_width(file)))
    kinds = config["layer_types"]
    if kinds[-1] != "full_attention":  # transformers would make it so
        raise file.refusal("attention.sliding_window_pattern", "must end with a layer of no window")
    heads = dict(zip(kinds, file.per_layer("attention.head_count_kv"), strict=True))
    first = f"blk.{kinds.index('full_attention')}"
    has_values = file.has(f"{first}.attn_v.weight") or file.has(f"{first}.attn_qkv.weight")
    return config | {
        "head_dim": width,
        "global_head_dim": _head_width(file),
        "num_key_value_heads": heads.get("sliding_attention", heads["full_attention"]),
        "num_global_key_value_heads": heads["full_attention"],
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": file.size("attention.shared_kv_layers", 0, 0, file.layers - 1),
    }


def gemma4(file: Metadata) -> Config:
    widths = file.per_layer("feed_forward_length")
    per_layer = file.size("embedding_length_per_layer_input", least=0)
    table = "per_layer_token_embd.weight" if per_layer else "token_embd.weight"
    config = _sizes(file) | _gemma4_attention(file)
    if file.has("blk.ffn_gate_inp.weight"):
        config |= _experts(file, "num_experts") | {"moe_intermediate_size": _expert_width(file)}
        config |= {"enable_moe_block": True, "top_k_experts": config.pop("num_experts_per_tok")}
    return config | {
        "rms_norm_eps": file.number("attention.layer_norm_rms_epsilon"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": per_layer,
        "vocab_size_per_layer_input": file.shape_of(table)[0],
    }


def phi3(file: Metadata) -> Config:
    context = file.size("context_length")
    window = file.size("attention.sliding_window", 0, least=0)
    original = file.size("rope.scaling.original_context_length", context)
    return _transformer(file, is_partial=True) | {
        "original_max_position_embeddings": original,
        "sliding_window": window if 0 < window < context else None,
    }


def gpt_oss(file: Metadata) -> Config:
    config = _transformer(file, truncates=False) | _windows(file, 2) | _experts(file)
    return config | {"intermediate_size": _expert_width(file)}


def glm4(file: Metadata) -> Config:
    return _transformer(file, is_partial=True) | _attention_bias(file)


def _grouped_experts(file: Metadata) -> Config:
    """As DeepSeek and GLM route."""
    if not file.has("blk.ffn_gate_inp.weight"):
        file.size("leading_dense_block_count", 0, least=0)
        return {"first_k_dense_replace": file.layers, "num_nextn_predict_layers": 0}
    config, groups = _experts(file, "n_routed_experts"), file.size("expert_group_count", 1, 0) or 1
    if config["n_routed_experts"] % groups:
        raise file.refusal("expert_group_count", "must divide expert_count")
    return config | {
        "moe_intermediate_size": _expert_width(file),
        "n_shared_experts": file.size("expert_shared_count", least=0),
        "first_k_dense_replace": file.size("leading_dense_block_count", 0, least=0),
        "routed_scaling_factor": file.number("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": file.flag("expert_weights_norm", False),
        "n_group": groups,
        "topk_group": file.size("expert_group_used_count", groups, 0, groups) or groups,
        "num_nextn_predict_layers": 0,
    }


def glm4_moe(file: Metadata) -> Config:
    file.expect("expert_gating_func", _SIGMOID)
    return glm4(file) | _grouped_experts(file) | {"use_qk_norm": file.has("blk.attn_q_norm.weight")}


def _latent_attention(file: Metadata) -> Config:
    suffix = "_mla" if file.states("attention.key_length_mla") else ""
    rotated = file.size("rope.dimension_count", most=2**14)
    parameters = rope.parameters(file, rotated)
    if multiplier := file.number("rope.scaling.yarn_log_multiplier", 0):
        parameters |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * multiplier, 6))
    return {
        "num_key_value_heads": file.size("attention.head_count"),
        "q_lora_rank": file.size("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": file.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": file.size(f"attention.key_length{suffix}", least=rotated) - rotated,
        "v_head_dim": file.size(f"attention.value_length{suffix}"),
        "rope_parameters": parameters,
    }


def deepseek(file: Metadata) -> Config:
    config = _sizes(file) | _latent_attention(file) | _grouped_experts(file)
    config["intermediate_size"] = file.size("feed_forward_length")
    config["rms_norm_eps"] = file.number("attention.layer_norm_rms_epsilon")
    if file.has("blk.exp_probs_b.bias"):
        file.expect("expert_gating_func", _SIGMOID)
        return config | {"model_type": "deepseek_v3"}
    file.expect("expert_gating_func", _SOFTMAX)
    file.expect("expert_weights_norm", False)
    is_grouped = config.get("n_group", 1) > 1
    return config | {"topk_method": "group_limited_greedy" if is_grouped else "greedy"}


def minimax_m2(file: Metadata) -> Config:
    file.expect("expert_gating_func", _SIGMOID)
    config = _transformer(file, is_partial=True) | _experts(file)
    return config | {"intermediate_size": _expert_width(file)}


def lfm2(file: Metadata) -> Config:
    heads = file.per_layer("attention.head_count_kv")
    return _sizes(file) | {
        "num_key_value_heads": max(*heads, 1),
        "layer_types": _layer_types([not count for count in heads], "conv"),
        "intermediate_size": file.size("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": file.number("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": file.size("shortconv.l_cache"),
        "conv_bias": file.has("blk.shortconv.in_proj.bias"),
        "rope_parameters": rope.parameters(file, _head_width(file)),
    }


def starcoder2(file: Metadata) -> Config:
    return _transformer(file, "norm_epsilon") | {"use_bias": file.has("blk.ffn_up.bias")}


def stablelm(file: Metadata) -> Config:
    file.flag("use_parallel_residual", False)  # often wrong, so llama.cpp goes by the norms too
    return _transformer(file, "layer_norm_eps", is_partial=True) | {
        "use_parallel_residual": not file.has("blk.ffn_norm.weight"),
        "use_qkv_bias": _attention_bias(file)["attention_bias"],
    }


def nemotron(file: Metadata) -> Config:
    return _transformer(file, "norm_eps", is_partial=True) | _biases(file)


def _with_layer_norm(file: Metadata) -> Config:
    return _sizes(file) | {"layer_norm_epsilon": file.number("attention.layer_norm_epsilon", 1e-5)}


def falcon(file: Metadata) -> Config:
    has_two_norms = file.has("blk.attn_norm_2.weight")
    return _with_layer_norm(file) | {
        "num_kv_heads": _kv_heads(file),
        "new_decoder_architecture": has_two_norms or _kv_heads(file) > 1,
        "num_ln_in_parallel_attn": 2 if has_two_norms else 1,
        "ffn_hidden_size": file.shape_of("blk.0.ffn_up.weight")[0],
        "rope_parameters": rope.parameters(file, _head_width(file)),
    }


def bloom(file: Metadata) -> Config:
    config = _with_layer_norm(file)
    del config["max_position_embeddings"]  # the converter writes the width there
    return config


def gpt2(file: Metadata) -> Config:
    return _with_layer_norm(file) | {
        "max_position_embeddings": file.shape_of("position_embd.weight")[0],
        "n_inner": file.shape_of("blk.0.ffn_up.weight")[0],
    }


def mamba(file: Metadata) -> Config:
    file.expect("attention.head_count", 0)
    width, has_norms = file.size("embedding_length"), file.flag("ssm.dt_b_c_rms", False)
    return {
        "model_type": "falcon_mamba" if has_norms else "mamba",
        "hidden_size": width,
        "num_hidden_layers": file.layers,
        "expand": file.size("ssm.inner_size") // width,
        "conv_kernel": file.size("ssm.conv_kernel"),
        "state_size": file.size("ssm.state_size"),
        "time_step_rank": file.size("ssm.time_step_rank"),
        "layer_norm_epsilon": file.number("attention.layer_norm_rms_epsilon"),
    }


def t5(file: Metadata) -> Config:
    is_gated = file.has("enc.blk.ffn_gate.weight")
    return {
        "model_type": "umt5" if file.has("enc.blk.1.attn_rel_b.weight") else "t5",
        "d_model": file.size("embedding_length"),
        "d_ff": file.size("feed_forward_length"),
        "d_kv": _head_width(file),
        "num_heads": file.size("attention.head_count", most=MOST_HEADS),
        "num_layers": file.layers,
        "num_decoder_layers": file.size("decoder_block_count", file.layers, most=MOST_LAYERS),
        "relative_attention_num_buckets": file.size("attention.relative_buckets_count"),
        "layer_norm_epsilon": file.number("attention.layer_norm_rms_epsilon"),
        "decoder_start_token_id": file.size("decoder_start_token_id", 0, least=0),
        "feed_forward_proj": "gated-gelu" if is_gated else "relu",
        # The first T5, which has no gate, may store its tied head. It scales the head's input.
        "tie_word_embeddings": not (is_gated and file.has("output.weight")),
    }
