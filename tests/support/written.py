"""Small checkpoints of random models. Each writer returns the dense model that its file stands for.

The formats' own libraries write and decode them, where those install.
"""

import copy
import json
import re

import gguf
import numpy as np
import oracle
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

IDS = torch.tensor([[1, 5, 9, 3, 20, 7]])
_SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": _SIZES | {"attention_bias": True},
    "gemma3_text": _SIZES | {"tie_word_embeddings": True},
    "gpt2": {"vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "falcon": {
        "vocab_size": 96,
        "hidden_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    },
    "qwen3_moe": _SIZES | _EXPERTS | {"moe_intermediate_size": 64, "norm_topk_prob": True},
    "mixtral": _SIZES | _EXPERTS,
    "llama4_text": _SIZES | _EXPERTS | {"intermediate_size_mlp": 128},
    "gemma3n_text": _SIZES
    | {
        "vocab_size_per_layer_input": 96,
        "hidden_size_per_layer_input": 32,
        "num_kv_shared_layers": 0,
    }
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "activation_sparsity_pattern": [0.0] * 2,
    },
    "gpt_oss": _SIZES | _EXPERTS | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
}
_LAYER = re.compile(r".*(_proj|\.w[123]|query_key_value|dense\w*)\.weight")


def model_of(architecture, **changes):
    torch.manual_seed(0)
    settings = {
        "bos_token_id": 0,
        "eos_token_id": None,
        "pad_token_id": 0,
        "initializer_range": 0.1,
    }
    config = AutoConfig.for_model(architecture, **CONFIGS[architecture] | settings | changes)
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | options)


@torch.no_grad()
def logits(model):
    return model(
        IDS.to(model.get_input_embeddings().weight.device if model.device.type == "cuda" else "cpu")
    ).logits.cpu()


def assert_same_model(model, dense, tolerance=2e-5):
    expected = logits(dense)
    assert (logits(model) - expected).norm() <= tolerance * expected.norm()


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def edit_tensors(folder, edit):
    tensors = {
        key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()
    }
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _by_layer(folder, architecture, config, encode):
    """`encode` gives a layer's tensors, and the weight that they stand for."""
    model_of(architecture).save_pretrained(folder)
    packed = {}

    def round_weights(tensors):
        for key in filter(_LAYER.fullmatch, sorted(tensors)):
            packed[key], tensors[key] = encode(tensors[key])
            tensors[key] = tensors[key].contiguous()

    def pack_weights(tensors):
        for key, parts in packed.items():
            del tensors[key]
            layer = key.removesuffix("weight")
            tensors.update({layer + name: tensor.contiguous() for name, tensor in parts.items()})

    edit_tensors(folder, round_weights)
    dense = copy.deepcopy(load(folder))
    edit_tensors(folder, pack_weights)
    edit_config(folder, quantization_config=config)
    return dense


def bitsandbytes(folder, architecture, **options):
    from bitsandbytes import functional, nn

    dense = model_of(architecture)
    dense.save_pretrained(folder / "dense")
    config = transformers.BitsAndBytesConfig(**options)
    model = load(folder / "dense", quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear4bit):
            weight = functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        elif isinstance(layer, nn.Linear8bitLt):
            weight = functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
        else:
            continue
        dense.get_submodule(path).weight.data = weight.T if architecture == "gpt2" else weight
    return dense


def compressed_layer(weight, format, **arguments):
    """By the library's compressor, with its min-max scales."""
    from compressed_tensors import quantization as api
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = api.QuantizationScheme(targets=["Linear"], weights=api.QuantizationArgs(**arguments))
    args, (rows, columns) = scheme.weights, weight.shape
    whole = [rows, columns] if args.strategy == "tensor" else [1, args.group_size or columns]
    high, wide = args.block_structure or whole
    blocks = weight.view(rows // high, high, columns // wide, wide)
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    ranges = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, zero = calculate_qparams(*ranges, args, state.get("weight_global_scale"))
    state |= {"weight_scale": scale, "weight_zero_point": zero}
    compressor = BaseCompressor.get_value_from_registry(format)
    packed = compressor.compress(state, scheme)
    return packed, compressor.decompress(packed, scheme)["weight"].float()


def compressed_tensors(folder, architecture, format, **arguments):
    config = {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": arguments}},
        "ignore": ["lm_head"],
    }
    return _by_layer(
        folder, architecture, config, lambda weight: compressed_layer(weight, format, **arguments)
    )


def _words(fields, bits):
    """Along the last axis, by way of single bits."""
    stream = (fields.numpy().astype(np.uint8)[..., None] >> np.arange(bits)) & 1
    packed = np.packbits(stream.reshape(*fields.shape[:-1], -1), axis=-1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def _rounded(weight, bits, groups, least_zero=0):
    """Codes `[K, N]`, scales and zeros `[groups, N]`, and their weight."""
    count = int(groups.max()) + 1
    zeros = torch.randint(least_zero, 2**bits, (count, len(weight)))
    zeros = torch.where(torch.rand(zeros.shape) < 0.9, 2 ** (bits - 1), zeros)
    scales = ((torch.rand(zeros.shape) + 2) * weight.std() / 2 ** (bits - 1)).half()
    codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, ((codes - zeros[groups]) * scales[groups].float()).T


def gptq(folder, architecture, bits=4, desc_act=False, checkpoint_format="gptq"):
    def encode(weight):
        groups = torch.arange(weight.shape[1]) // 32
        groups = groups[torch.randperm(len(groups))] if desc_act else groups
        codes, scales, zeros, dense = _rounded(weight, bits, groups, least_zero=int(bits == 3))
        qzeros = _words(zeros, bits)
        if checkpoint_format == "gptq":  # as GPTQModel writes it, borrowing from the next field
            qzeros = _words(zeros - 1, 3) if bits == 3 else qzeros - _words(zeros * 0 + 1, bits)
        parts = {"qweight": _words(codes.T, bits).T, "qzeros": qzeros, "scales": scales}
        return parts | {"g_idx": groups.int()}, dense

    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": desc_act}
    return _by_layer(
        folder, architecture, config | {"checkpoint_format": checkpoint_format}, encode
    )


def awq(folder, architecture):
    def interleaved(fields):
        return _words(fields.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def encode(weight):
        codes, scales, zeros, dense = _rounded(weight, 4, torch.arange(weight.shape[1]) // 32)
        return {
            "qweight": interleaved(codes),
            "qzeros": interleaved(zeros),
            "scales": scales,
        }, dense

    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    return _by_layer(folder, architecture, config, encode)


def fp8(folder, architecture, block=(48, 48)):
    def encode(weight):
        scales = torch.rand(-(-len(weight) // block[0]), -(-weight.shape[1] // block[1])) + 0.5
        spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        spread = spread[: len(weight), : weight.shape[1]]
        q = (weight / spread).to(torch.float8_e4m3fn)
        return {
            "weight": q,
            "weight_scale_inv": scales,
            "input_scale": torch.ones(1),
        }, q.float() * spread

    return _by_layer(
        folder, architecture, {"quant_method": "fp8", "weight_block_size": block}, encode
    )


def modelopt(folder, architecture):
    from diffusers.quantizers.bfl.utils import quantize_nvfp4

    def encode(weight):
        packed, scales, outer = quantize_nvfp4(weight)
        parts = {"weight": packed, "weight_scale": scales, "weight_scale_2": outer}
        return parts, oracle.dequantize_nvfp4(packed, scales, outer)

    dense = _by_layer(folder, architecture, None, encode)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    return dense


def mxfp4(folder, architecture="gpt_oss"):
    def pack_experts(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, columns, rows = tensors.pop(key).shape
            shape = (experts, rows, columns // 32)
            tensors[key + "_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[key + "_scales"] = torch.randint(120, 123, shape, dtype=torch.uint8)

    model_of(architecture).save_pretrained(folder)
    edit_tensors(folder, pack_experts)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return load(folder, quantization_config=transformers.Mxfp4Config(dequantize=True)).to(
        torch.float32
    )


def _gguf_tensors(architecture):
    """By llama.cpp's names, with random values."""
    shapes = {"token_embd": (96, 64), "output_norm": (64,)}
    block = {"attn_norm": (64,), "attn_output": (64, 64), "ffn_norm": (64,)}
    dense = {"ffn_up": (128, 64), "ffn_down": (64, 128)}
    heads = {"attn_q": (64, 64), "attn_k": (32, 64), "attn_v": (32, 64)}
    norms = {"attn_q_norm": (16,), "attn_k_norm": (16,)}
    if architecture == "gpt2":
        shapes["position_embd"] = (1024, 64)
        block |= {"attn_qkv": (192, 64), "ffn_up": (256, 64), "ffn_down": (64, 256)}
    elif architecture == "qwen3moe":
        experts = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (4, 768, 64))
        experts["ffn_down_exps"] = (4, 64, 768)  # transformers assumes this width
        shapes["output"], block = (
            (96, 64),
            block | heads | norms | experts | {"ffn_gate_inp": (4, 64)},
        )
    else:
        block |= heads | dense | {"ffn_gate": (128, 64)}
    if architecture == "gemma2":
        block |= {"post_attention_norm": (64,), "post_ffw_norm": (64,)}
    shapes |= {f"blk.{at}.{name}": shape for at in range(2) for name, shape in block.items()}
    generator = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = generator.normal(len(shape) == 1, 0.1, shape).astype(np.float32)
        yield f"{name}.weight", values
        if architecture == "gpt2" and "embd" not in name:
            yield f"{name}.bias", generator.normal(0, 0.1, shape[:1]).astype(np.float32)


def write_gguf(path, architecture, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_name(architecture)
    for add, value in [
        (writer.add_context_length, 64),
        (writer.add_embedding_length, 64),
        (writer.add_feed_forward_length, 128),
        (writer.add_expert_feed_forward_length, 768),
        (writer.add_block_count, 2),
        (writer.add_head_count, 4),
        (writer.add_head_count_kv, 2),
        (writer.add_key_length, 16),
        (writer.add_expert_count, 4),
        (writer.add_expert_used_count, 2),
        (writer.add_layer_norm_rms_eps, 1e-5),
        (writer.add_tokenizer_model, "gpt2"),
        (writer.add_token_list, [*map(chr, range(33, 126)), "ab", "de", "<s>"]),
        (writer.add_token_scores, [0.0] * 96),
        (writer.add_token_types, [1] * 95 + [3]),
        (writer.add_token_merges, ["a b", "d e"]),
        (writer.add_bos_token_id, 95),
        (writer.add_eos_token_id, 95),
    ]:
        add(value)
    for at, (name, values) in enumerate(_gguf_tensors(architecture)):
        is_plain = values.ndim == 1 or "position" in name or "gate_inp" in name
        qtype = gguf.GGMLQuantizationType["F32" if is_plain else ("Q8_0", "Q4_0", "Q5_1")[at % 3]]
        writer.add_tensor(name, gguf.quantize(values, qtype), raw_dtype=qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(folder, architecture):
    write_gguf(folder / "model.gguf", architecture)
    # transformers' own reader keeps the default that suits the real models' heads.
    fixed = {"query_pre_attn_scalar": 16} if architecture == "gemma2" else {}
    return load(folder, gguf_file="model.gguf", **fixed)
