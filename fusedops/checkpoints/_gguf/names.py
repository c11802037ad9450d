"""transformers' name for each of llama.cpp's tensors, by family. `{}` is the layer's number."""

from __future__ import annotations

# A key without a suffix stands for a weight and its bias.
Names = dict[str, str]


def _in_layers(path: str, names: Names, theirs: str = "blk") -> Names:
    return {f"{theirs}.{stored}": f"{path}.{{}}.{name}" for stored, name in names.items()}


def _layers(names: Names) -> Names:
    return _in_layers("model.layers", names)


def _mlp(path: str, suffix: str = "") -> Names:
    return _layers(
        {f"ffn_{part}{suffix}": f"{path}.{part}_proj" for part in ("gate", "up", "down")}
    )


def _experts(path: str, router: str) -> Names:
    stacks = {
        f"ffn_{part}_exps.{kind}": f"{path}.{part}_proj{suffix}"
        for part in ("gate_up", "down")
        for kind, suffix in (("weight", ""), ("bias", "_bias"))
    }
    return _layers(stacks | {"ffn_gate_inp": router})


_HEAD = {"output": "lm_head"}
_ATTENTION = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"} | {
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}
_BASE = _HEAD | {"token_embd": "model.embed_tokens", "output_norm": "model.norm"}
_BASE |= _layers(_ATTENTION | {"attn_norm": "input_layernorm"})
_FFN_NORM = _layers({"ffn_norm": "post_attention_layernorm"})
_POST_NORM = _layers({"post_attention_norm": "post_attention_layernorm"})
_MIXTURE = _experts("mlp.experts", "mlp.gate")
_QWEN_SHARED = _mlp("mlp.shared_expert", "_shexp")
_QWEN_SHARED |= _layers({"ffn_gate_inp_shexp": "mlp.shared_expert_gate"})
_GROUPED = _MIXTURE | _mlp("mlp.shared_experts", "_shexp")
_GROUPED |= _layers({"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"})

LLAMA = _BASE | _FFN_NORM | _mlp("mlp") | _MIXTURE
LLAMA4 = (
    (_BASE | _FFN_NORM | _mlp("feed_forward"))
    | _experts("feed_forward.experts", "feed_forward.router")
    | _mlp("feed_forward.shared_expert", "_shexp")
)
QWEN2_MOE = LLAMA | _QWEN_SHARED
QWEN3_NEXT = (_BASE | _POST_NORM | _mlp("mlp") | _MIXTURE | _QWEN_SHARED) | _layers(
    {
        "ssm_in": "linear_attn.in_proj_qkvz",
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
)
QWEN3_5 = QWEN3_NEXT | _layers(
    {
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
    }
)
OLMO2 = _BASE | _POST_NORM | _mlp("mlp") | _layers({"post_ffw_norm": "post_feedforward_layernorm"})
GEMMA2 = OLMO2 | _layers({"ffn_norm": "pre_feedforward_layernorm"})
GEMMA4 = (GEMMA2 | _experts("experts", "router.proj")) | _layers(
    {
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    }
)
GEMMA4 |= {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
PHI3 = LLAMA | _layers({"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"})
GPT_OSS = _BASE | _POST_NORM | _experts("mlp.experts", "mlp.router")
GPT_OSS |= _layers(dict.fromkeys(("attn_sinks", "attn_sinks.weight"), "self_attn.sinks"))
GLM4 = LLAMA | _layers(
    {
        "ffn_up": "mlp.gate_up_proj",
        "post_attention_norm": "post_self_attn_layernorm",
        "post_ffw_norm": "post_mlp_layernorm",
    }
)
GLM4_MOE = _BASE | _POST_NORM | _mlp("mlp") | _GROUPED
DEEPSEEK = (LLAMA | _GROUPED) | _layers(
    {
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
    }
)
MINIMAX_M2 = LLAMA | _layers({"exp_probs_b.bias": "mlp.e_score_correction_bias"})
LFM2 = (_BASE | {"token_embd_norm": "model.embedding_norm"}) | _layers(
    {
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_down": "feed_forward.w2",
        "ffn_up": "feed_forward.w3",
    }
)
STARCODER2 = LLAMA | _layers({"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"})
BLOOM = _in_layers(
    "transformer.h",
    {
        "attn_norm": "input_layernorm",
        "attn_qkv": "self_attention.query_key_value",
        "attn_output": "self_attention.dense",
        "ffn_norm": "post_attention_layernorm",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    },
)
BLOOM |= _HEAD | {
    "token_embd": "transformer.word_embeddings",
    "token_embd_norm": "transformer.word_embeddings_layernorm",
    "output_norm": "transformer.ln_f",
}
FALCON = BLOOM | _in_layers("transformer.h", {"attn_norm_1": "ln_mlp", "attn_norm_2": "ln_attn"})
GPT2 = _in_layers(
    "transformer.h",
    {
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
)
GPT2 |= _HEAD | {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
}
MAMBA = _in_layers(
    "backbone.layers",
    {
        "attn_norm": "norm",
        **{f"ssm_{part}": f"mixer.{part}_proj" for part in ("in", "x", "dt", "out")},
        "ssm_conv1d": "mixer.conv1d",
        "ssm_a": "mixer.A_log",
        "ssm_d": "mixer.D",
    },
)
MAMBA |= _HEAD | {"token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f"}


def _t5_stack(path: str, attentions: Names) -> Names:
    names = {}
    for at, (stored, name) in enumerate(attentions.items()):
        names[f"{stored}_norm"] = f"layer.{at}.layer_norm"
        names |= {f"{stored}_{part}": f"layer.{at}.{name}.{part}" for part in "qkvo"}
    last = f"layer.{len(attentions)}"
    names["attn_rel_b"] = "layer.0.SelfAttention.relative_attention_bias"
    names["ffn_norm"] = f"{last}.layer_norm"
    for stored, name in {"gate": "wi_0", "up": "wi_1", "only": "wi", "down": "wo"}.items():
        names[f"ffn_{stored}"] = f"{last}.DenseReluDense.{name}"
    final = {f"{path[:3]}.output_norm": f"{path}.final_layer_norm"}
    return final | _in_layers(f"{path}.block", names, f"{path[:3]}.blk")


T5 = _HEAD | {"token_embd": "shared"} | _t5_stack("encoder", {"attn": "SelfAttention"})
T5 |= _t5_stack("decoder", {"attn": "SelfAttention", "cross_attn": "EncDecAttention"})
