"""Any architecture of transformers, small and with random weights; and a check of its replay."""

import copy
import dataclasses
import warnings

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

import fusedops

VOCABULARY, WINDOW = 128, 8
# Each value, with the names that configs have for it.
_SIZES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size d_model n_embd n_embed emb_dim embed_dim embedding_size embedding_dim"),
    (64, "word_embed_proj_dim lru_width mamba_d_ssm attention_hidden_size out_hidden_size"),
    (128, "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size decoder_ffn_dim dff"),
    (128, "encoder_ffn_dim n_inner d_inner d_ff dense_intermediate_size"),
    (64, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (64, "expert_ffn_hidden_size moe_shared_expert_intermediate_size"),
    (4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads"),
    (4, "encoder_attention_heads linear_num_value_heads"),
    (2, "num_key_value_heads linear_num_key_heads"),
    (16, "head_dim linear_key_head_dim linear_value_head_dim v_head_dim global_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (32, "kv_lora_rank q_lora_rank hidden_size_per_layer_input"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts num_kv_shared_layers"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace"),
    (16, "mamba_d_state state_size ssm_state_size mamba_d_head mamba_head_dim"),
    (16, "mamba_chunk_size chunk_size"),
    (8, "mamba_n_heads mamba_num_heads"),
    (WINDOW, "sliding_window attention_window_size"),
    (1024, "max_position_embeddings n_positions"),
    (0, "pad_token_id"),
    (1, "bos_token_id eos_token_id"),
    (0.1, "initializer_range"),
    (True, "is_decoder use_cache"),
]
_BY_NAME = {name: value for value, names in _SIZES for name in names.split()}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"] * 2}
# What those sizes leave inconsistent.
_SPECIAL = {
    "bailing_hybrid": _HYBRID,
    "bamba": {"attn_layer_indices": [1, 3]},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": WINDOW},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 0},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
_MOST_PARAMETERS = 50_000_000


def _small_settings(kind):
    default, settings = kind(), {}
    for name in (field.name for field in dataclasses.fields(kind)):
        if name in kind.sub_configs and (part := getattr(default, name)) is not None:
            settings[name] = _small_settings(type(part)) | {"model_type": part.model_type}
        elif name in _BY_NAME:
            settings[name] = _BY_NAME[name]
    if "kv_lora_rank" in settings:  # such attention has no groups, and derives its heads' width
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    return settings | _SPECIAL.get(kind.model_type, {})


def config_of(architecture, **changes):
    kind = CONFIG_MAPPING[architecture]
    return kind(**_small_settings(kind) | changes)


def dense_model(config, kind=AutoModelForCausalLM):
    with torch.device("meta"):
        if kind.from_config(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it does not get small")
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "sinks")) or not parameter.any():
            parameter.data.normal_(std=0.1)
    model.generation_config.update(eos_token_id=None, pad_token_id=0, do_sample=False)
    return model


def quantized(model, format=torch.int8):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of layers that stay dense
        return fusedops.nn.quantize_model(model, format, experts=True)


def model_of(architecture="llama", device="cpu", dtype=torch.float32, **changes):
    return quantized(dense_model(config_of(architecture, **changes)).to(device, dtype))


def prompts(*lengths, device="cpu"):
    """Padded on the left."""
    width, generator = max(lengths), torch.Generator().manual_seed(sum(lengths))
    mask = torch.arange(width) >= width - torch.tensor(lengths)[:, None]
    ids = torch.randint(2, VOCABULARY - 16, mask.shape, generator=generator) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def generate(model, inputs, tokens=6, **options):
    """An Explanation, whose result has each step's logits."""
    options = {"return_dict_in_generate": True, "output_logits": True} | options
    return fusedops.explain(model.generate, **inputs, max_new_tokens=tokens, **options)


def error_between(logits, expected):
    """The largest relative one, over steps and rows."""
    logits, expected = (
        torch.stack(tuple(steps)).float().clamp(min=-1e4) for steps in (logits, expected)
    )
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def plain_logits(model, inputs, sequences, **options):
    """Those of transformers' own steps, made to follow these tokens."""

    def follow(ids, scores):
        return scores.scatter(1, sequences[:, ids.shape[1], None], torch.inf)

    tokens = sequences.shape[1] - inputs["input_ids"].shape[1]
    options |= {"disable_compile": True, "logits_processor": [follow], "do_sample": False}
    ran = generate(model, inputs, tokens, **options)
    assert not ran.replayed
    return ran.result.logits


def check(model, inputs, tokens=6, refusal=None, **options):
    """Compares each step's logits. All steps must be replayed, or none for the reason given."""
    ran = generate(model, inputs, tokens, **options)
    if refusal:
        assert not ran.replayed and refusal in ran.not_replayed, str(ran)
    else:
        assert (ran.replayed, ran.not_replayed) == (tokens - 1, None), str(ran)
    error = error_between(ran.result.logits, plain_logits(model, inputs, ran.result.sequences))
    assert error < (1e-4 if model.dtype == torch.float32 else 0.06)
    return ran.result
