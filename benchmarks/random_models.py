"""Models of real shapes with random weights, made in memory."""

from typing import Any

import torch
import transformers

import fusedops
from fusedops._formats import samples
from fusedops.nn._pretrained import note_packing

SHAPES = {
    "llama-3-8b": lambda: transformers.LlamaConfig(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_key_value_heads=8
    ),
    "gemma-3-12b": lambda: transformers.Gemma3TextConfig(
        hidden_size=3840,
        intermediate_size=15360,
        num_hidden_layers=48,
        num_attention_heads=16,
        num_key_value_heads=8,
        sliding_window=1024,
    ),
    "gpt-oss-20b": lambda: transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32),
    "qwen3.5-9b": lambda: transformers.Qwen3_5TextConfig(),
}


def _as_bitsandbytes(dense: torch.nn.Linear) -> torch.nn.Module:
    from bitsandbytes.nn import LinearNF4, Params4bit

    layer = LinearNF4(
        dense.in_features, dense.out_features, False, dense.weight.dtype, device="meta"
    )
    layer.weight = Params4bit(dense.weight.data, False, quant_type="nf4", module=layer)
    return layer.to(dense.weight.device)


def _as_awq(dense: torch.nn.Linear) -> torch.nn.Module:
    """`pack` does not write it, so the codes are random."""
    weight = samples.WEIGHTS["awq"](dense.weight.shape, str(dense.weight.device))
    weight.tensors["scales"].fill_(float(dense.weight.detach().std()) / 6)
    return fusedops.nn.QuantizedLinear.from_weight(weight, dtype=dense.weight.dtype)


def random_model(shape: str, format: str, layers: int | None, stock: bool, device: str) -> Any:
    """Quantized as such checkpoints are: GGUF's whole, gpt-oss's experts, else all but the head."""
    config: Any = SHAPES[shape]()
    config.initializer_range = 0.005  # or the sums of so many layers would be noise
    config.num_hidden_layers = layers or config.num_hidden_layers
    if hasattr(config, "layer_types"):
        config.layer_types = config.layer_types[:layers]
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if "gemma" not in shape:  # it scales its embedding up
        model.get_input_embeddings().weight.data.normal_()
    linear = [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]
    if (stock and format == "nf4") or format == "awq":
        for name in linear[:-1]:
            model.set_submodule(
                name, (_as_bitsandbytes if stock else _as_awq)(model.get_submodule(name))
            )
        model.is_loaded_in_4bit = stock  # by which PEFT knows bitsandbytes' layers
        if not stock:
            note_packing(model, linear)
    elif "gpt-oss" in shape:
        fusedops.nn.quantize_model(model, format, skip=linear, experts=True)
    elif format != "dense":
        is_gguf = format[0].isupper()
        fusedops.nn.quantize_model(
            model, format, skip=linear[-1:] * (not is_gguf), embeddings=is_gguf
        )
    return model
