"""Remakes tests/data/gguf: tiny models with unusual settings, converted by llama.cpp.

    python scripts/make_gguf_samples.py LLAMA_CPP_SOURCE [NAME ...]

The converter needs `sentencepiece`. The weights are multiples of a power of two, which Q8_0 holds
exactly, so `logits.safetensors` has the logits of the very models that were converted.
"""

from __future__ import annotations

import copy
import importlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

TARGET = Path(__file__).parents[1] / "tests/data/gguf"
VOCABULARY = 32
IDS = (torch.arange(48) * 37 % 29 + 3)[None]  # three times the original context of the models
POSITIONS = [0, 7, 15, 31, 47]  # whose logits are kept

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_NARROW = {"intermediate_size": 64, "num_key_value_heads": 2, "rms_norm_eps": 1e-2}
_WIDE = _NARROW | {"head_dim": 16}
_LOCAL = {"num_local_experts": 3, "num_experts_per_tok": 2}
_QWEN = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _QWEN | {"shared_expert_intermediate_size": 96}
_GROUPED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
}
_LATENT = {
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "intermediate_size": 64,
    "num_key_value_heads": 4,
}
_DELTA_NET = _WIDE | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
_GEMMA4 = _WIDE | {
    "global_head_dim": 32,
    "sliding_window": 5,
    "final_logit_softcapping": 4.0,
    "vocab_size_per_layer_input": VOCABULARY,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
}
_T5 = {
    "d_kv": 16,
    "d_ff": 64,
    "num_hidden_layers": 2,
    "num_decoder_layers": 2,
    "decoder_start_token_id": 0,
}


def _rope(kind: str = "default", **fields: Any) -> dict[str, Any]:
    if kind in ("yarn", "longrope", "llama3"):
        fields = {"original_max_position_embeddings": 16, "factor": 4.0} | fields
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0} | fields}


def _by_layer_type(kind: str, **fields: Any) -> dict[str, Any]:
    full, sliding = _rope(kind, **fields), _rope(rope_theta=50.0)
    both = {"full_attention": full, "sliding_attention": sliding}
    return {"rope_parameters": {name: rope["rope_parameters"] for name, rope in both.items()}}


_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_1 = _LLAMA3 | {"original_max_position_embeddings": 8192, "rope_theta": 5e5, "factor": 32.0}
_LONG = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
_MSCALE = {"mscale": 0.707, "mscale_all_dim": 0.707}
_MINISTRAL = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_MROPE = _rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True)
_BIASES = {"attention_bias": True, "mlp_bias": True}

# By name: transformers' model type, its settings, and those of the converter.
CASES: dict[str, tuple[Any, ...]] = {
    "bloom": ("bloom", {"layer_norm_epsilon": 1e-2}),
    "deepseek_v2": (
        "deepseek_v2",
        _LATENT
        | _GROUPED
        | _rope("yarn", **_MSCALE)
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _LATENT
        | _GROUPED
        | _rope("yarn", mscale=1.0, mscale_all_dim=1.0)
        | {"q_lora_rank": 32, "scoring_func": "sigmoid"},
    ),
    "falcon": ("falcon", {"num_kv_heads": 1}),
    "falcon_40b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon_mamba": ("falcon_mamba", {"state_size": 4}),
    "gemma": ("gemma", _WIDE),
    "gemma2": (
        "gemma2",
        _WIDE
        | {"num_hidden_layers": 2, "sliding_window": 5, "query_pre_attn_scalar": 16}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    ),
    "gemma3": (
        "gemma3_text",
        _WIDE
        | _by_layer_type("linear", factor=8.0)
        | {"num_hidden_layers": 6, "sliding_window": 5, "query_pre_attn_scalar": 16},
    ),
    "gemma3_no_window": (
        "gemma3_text",
        _WIDE | _by_layer_type("yarn") | {"sliding_window_pattern": 1, "query_pre_attn_scalar": 16},
    ),
    "gemma4_e2b": (
        "gemma4_text",
        _GEMMA4
        | {
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        }
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    ),
    "gemma4_experts": (
        "gemma4_text",
        _GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        }
        | {
            "enable_moe_block": True,
            "num_experts": 3,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "glm4": ("glm4", _WIDE | _rope(partial_rotary_factor=0.5)),
    "glm4_moe": (
        "glm4_moe",
        _WIDE
        | _GROUPED
        | _rope(partial_rotary_factor=0.5)
        | {"use_qk_norm": True, "attention_bias": True},
    ),
    "gpt2": ("gpt2", {"n_ctx": 64, "layer_norm_epsilon": 1e-2}),
    "gpt_oss": (
        "gpt_oss",
        _WIDE
        | _LOCAL
        | _rope("yarn", truncate=False)
        | {"num_hidden_layers": 2, "sliding_window": 5},
    ),
    "granite": ("granite", _NARROW | _BIASES | _GRANITE | {"attention_multiplier": 0.2}),
    "lfm2": (
        "lfm2",
        {
            "intermediate_size": 64,
            "num_key_value_heads": 2,
            "norm_eps": 1e-2,
            "block_auto_adjust_ff_dim": False,
        }
        | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    ),
    "llama_3_1": (
        "llama",
        _WIDE | _rope("llama3", **_LLAMA3_1) | {"max_position_embeddings": 2**17},
    ),
    "llama_other_divisors": ("llama", _WIDE | _rope("llama3", **_LLAMA3)),
    "llama_linear": (
        "llama",
        _WIDE | _BIASES | _rope("linear", factor=4.0) | {"tie_word_embeddings": True},
    ),
    "llama4": (
        "llama4_text",
        _WIDE
        | _LOCAL
        | _rope()
        | {"num_hidden_layers": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 96},
    ),
    "mamba": ("mamba", {"state_size": 4, "conv_kernel": 3}),
    "minimax_m2": (
        "minimax_m2",
        _WIDE | _LOCAL | _rope(partial_rotary_factor=0.5) | {"rotary_dim": 8},
    ),
    "ministral3": ("ministral3", _WIDE | _rope("yarn", beta_fast=4.0, **_MINISTRAL)),
    "mixtral": ("mixtral", _WIDE | _LOCAL | _rope()),
    "nemotron": (
        "nemotron",
        {"intermediate_size": 64, "num_key_value_heads": 2, "norm_eps": 1e-2}
        | _rope(partial_rotary_factor=0.5),
    ),
    "olmo2": ("olmo2", _NARROW | _rope()),
    "olmo3": (
        "olmo3",
        _NARROW
        | _by_layer_type("yarn", attention_factor=1.3)
        | {"num_hidden_layers": 4, "sliding_window": 5},
    ),
    "phi3": (
        "phi3",
        _NARROW
        | _rope("longrope", partial_rotary_factor=0.75, **_LONG)
        | {"original_max_position_embeddings": 16, "sliding_window": 20},
    ),
    "qwen2": ("qwen2", _NARROW | _rope("yarn", beta_slow=0.5)),
    "qwen2_moe": ("qwen2_moe", _NARROW | _SHARED),
    "qwen3": ("qwen3", _WIDE | _rope()),
    "qwen2_fused": ("qwen2", _NARROW, {"fuse_qkv": True}),
    "qwen3_moe": ("qwen3_moe", _WIDE | _QWEN | _rope("yarn") | {"norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _SHARED | _rope(partial_rotary_factor=0.25)),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET | _MROPE),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _SHARED | _MROPE),
    "qwen3_5_moe_fused": (
        "qwen3_5_moe_text",
        _DELTA_NET | _SHARED | _MROPE,
        {"fuse_qkv": True, "fuse_gate_up_exps": True},
    ),
    "smollm3": ("smollm3", _NARROW | _rope() | {"num_hidden_layers": 4}),
    "stablelm": (
        "stablelm",
        {"intermediate_size": 64, "num_key_value_heads": 2, "use_qkv_bias": True}
        | _rope(rope_theta=1e4, partial_rotary_factor=0.5),
    ),
    "starcoder2": ("starcoder2", {"intermediate_size": 64, "num_key_value_heads": 2} | _rope()),
    "t5": ("t5", _T5),
    "t5_gated": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "umt5": ("umt5", _T5 | {"tie_word_embeddings": False}),
}


def _exact_in_q8_0(shape: torch.Size) -> Tensor:
    """Every run of 8 along either axis has the largest code. Few values keep the files small."""
    codes = torch.tensor([-127.0, -60, -20, 30, 70, 127])[torch.randint(6, shape)]
    diagonals = (torch.arange(shape[-2])[:, None] + torch.arange(shape[-1])) % 8 == 0
    return torch.where(diagonals, 127 * codes.sign(), codes) / 512


def _dense_model(model_type: str, settings: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_SIZES | settings))
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(config, attn_implementation="eager").eval()
    if config.is_encoder_decoder and settings.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for name, tensor in model.state_dict().items():
        if tensor.dim() > 1 and not name.endswith("A_log"):
            tensor.copy_(_exact_in_q8_0(tensor.shape))
        else:
            tensor.add_(0.2 * torch.randn(tensor.shape))
    return model


def _write_vocabulary(converter: Any) -> None:
    """In place of the converter's own, which takes only the tokenizers of real models."""
    writer = converter.gguf_writer
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(["<pad>", "<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz\u0120", "ab", "cd"])
    writer.add_token_types([3] * 3 + [1] * (VOCABULARY - 3))
    writer.add_token_merges(["a b", "c d"])
    writer.add_pad_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def _convert(folder: Path, file: Path, options: dict[str, Any]) -> None:
    conversion, gguf = map(importlib.import_module, ("conversion", "gguf"))
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    kind = conversion.get_model_class(name)
    kind.no_mtp = name.startswith(("Qwen3Next", "Qwen3_5"))  # it would insist on layers that draft
    words = {"model": {"vocab": [*range(VOCABULARY)]}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(words))  # Gemma's converter counts them
    converter = kind(folder, gguf.LlamaFileType.MOSTLY_Q8_0, file, model_name="tiny", **options)
    converter = getattr(converter, "impl", converter)
    converter.set_vocab = lambda: _write_vocabulary(converter)
    converter.write()


@torch.no_grad()
def make(name: str) -> Tensor:
    model_type, settings, *options = CASES[name]
    model = _dense_model(model_type, settings)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        _convert(Path(folder), TARGET / f"{name}.gguf", dict(*options))
    inputs = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(IDS, use_cache=False, **inputs).logits[0, POSITIONS]


def main(source: str, *names: str) -> None:
    sys.path[:0] = [source, str(Path(source, "gguf-py"))]
    TARGET.mkdir(exist_ok=True)
    file = TARGET / "logits.safetensors"
    kept = {name: tensor.clone() for name, tensor in load_file(file).items()} if names else {}
    made = {name: make(name) for name in names or CASES}
    save_file(kept | made | {"ids": IDS, "positions": torch.tensor(POSITIONS)}, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
