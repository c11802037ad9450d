"""Remakes tests/data/safetensors: tiny checkpoints, each by the program that it is named for.

    pip install auto-round llmcompressor mlx[cpu] mlx-lm nvidia-modelopt
    python scripts/make_safetensors_samples.py [NAME ...]

Beside each goes `logits.safetensors`, from that program's own quantized model. Activations are left
as they are, since fusedops does not quantize them.
"""

from __future__ import annotations

import copy
import functools
import json
import shutil
import sys
import tempfile
import unittest.mock
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TARGET = Path(__file__).parents[1] / "tests/data/safetensors"
IDS = (torch.arange(12) * 37 % 29 + 3)[None]
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SETTINGS: dict[str, Any] = {"llama": {}, "qwen3_moe": _EXPERTS | {"mlp_only_layers": []}}
Writer = Callable[[Path, Path], Tensor]


def _write_dense(folder: Path, model_type: str, width: int) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": width // 2}
    others = {"vocab_size": 32, "initializer_range": 0.15, "rope_theta": 1e4}
    config = AutoConfig.for_model(model_type, **sizes, **heads, **others, **_SETTINGS[model_type])
    AutoModelForCausalLM.from_config(config).bfloat16().float().save_pretrained(folder)
    words = models.WordLevel({str(number): number for number in range(32)}, "0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0").save_pretrained(
        folder
    )


def _load(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _auto_round(dense: Path, out: Path, format: str, **options: Any) -> Tensor:
    from auto_round import AutoRound

    def rounder() -> Any:
        plainly = {"iters": 0, "amp": False, "disable_opt_rtn": True}
        calibration = {"dataset": [IDS], "nsamples": 1, "seqlen": IDS.shape[1], "batch_size": 1}
        return AutoRound(_load(dense), str(dense), **plainly, **calibration, **options)

    rounder().quantize_and_save(str(out), format=format)
    model, rounded = _load(dense), rounder().quantize()[0].state_dict()
    weights = {key.replace("orig_layer.", ""): weight for key, weight in rounded.items()}
    model.load_state_dict({key: weights[key] for key in model.state_dict()})
    return model(IDS).logits


def _llm_compressor(dense: Path, out: Path, scheme: str) -> Tensor:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = _load(dense)
    ignored = ["lm_head", "re:.*mlp.gate$"]
    oneshot(model, recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=ignored))
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            layer.quantization_scheme.input_activations = None
    logits = model(IDS).logits
    model.save_pretrained(out, save_compressed=True)
    return logits


def _modelopt_by_blocks(dense: Path, out: Path, recipe: str) -> Tensor:
    """Simulating these needs a GPU, so its classes of tensors round the weights."""
    from modelopt.torch import export, quantization
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor

    model = _load(dense)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear) and "MXFP8" in recipe:
            codes, scale = MXFP8QTensor.quantize(layer.weight)
            layer.weight.data = codes.dequantize(torch.float32, scale=scale)
        elif isinstance(layer, torch.nn.Linear):
            layer.weight.data *= 0.5 / layer.weight.abs().max()  # fused layers share one maximum
            layer.weight.data.clamp_(-0.5, 0.5)
    quantized = copy.deepcopy(model)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear) and "NVFP4" in recipe:
            codes, scale, outer = NVFP4QTensor.quantize(layer.weight, 16)
            sizes = {"scale": scale, "double_scale": outer, "block_sizes": {-1: 16}}
            layer.weight.data = codes.dequantize(torch.float32, **sizes)
    quantization.quantize(quantized, getattr(quantization, recipe), lambda m: m(IDS))
    with unittest.mock.patch.object(type(quantized), "forward"):  # it runs to find fused layers
        export.export_hf_checkpoint(quantized, export_dir=out)
    return model(IDS).logits


def _modelopt(dense: Path, out: Path, recipe: str) -> Tensor:
    from modelopt.torch import export, quantization

    model = quantization.quantize(_load(dense), getattr(quantization, recipe), lambda m: m(IDS))
    quantization.disable_quantizer(model, "*input_quantizer")
    logits = model(IDS).logits
    quantization.enable_quantizer(model, "*_proj.input_quantizer")
    export.export_hf_checkpoint(model, export_dir=out)
    return logits


def _mlx(dense: Path, out: Path, **options: Any) -> Tensor:
    import mlx.core as mx
    import mlx_lm

    config = json.loads((dense / "config.json").read_text())  # it reads transformers 4's keys
    (dense / "config.json").write_text(json.dumps(config | _EXPERTS | {"rope_theta": 1e4}))
    mlx_lm.convert(str(dense), str(out), quantize=True, dtype="bfloat16", **options)
    model, *_ = mlx_lm.load(str(out))
    model.set_dtype(mx.float32)
    return torch.tensor(model(mx.array(IDS.tolist())).tolist())


def _mixed_bits(path: str, *_: Any) -> Any:
    bits = {"q_proj": 3, "k_proj": 5, "v_proj": 6, "o_proj": 8, "up_proj": 2}
    return {"bits": bits.get(path.rpartition(".")[2], 4), "group_size": 32}


def _case(writer: Any, model_type: str = "llama", width: int = 64, **options: Any) -> Any:
    return functools.partial(writer, **options), model_type, width


_WIDER = {"model.layers.0.mlp.down_proj": {"bits": 8}, "model.layers.0.mlp.up_proj": {"bits": 16}}
CASES: dict[str, tuple[Writer, str, int]] = {
    "auto_round": _case(_auto_round, format="auto_round", group_size=32, layer_config=_WIDER),
    "auto_round_3_bits": _case(_auto_round, format="auto_round", group_size=32, bits=3),
    "auto_round_asymmetric": _case(
        _auto_round, format="auto_round", group_size=32, bits=2, sym=False
    ),
    "auto_round_awq": _case(_auto_round, format="auto_round:auto_awq", group_size=32, sym=False),
    "auto_round_gptq": _case(_auto_round, format="auto_gptq", group_size=32),
    "auto_round_mxfp4": _case(_auto_round, format="auto_round", scheme="MXFP4"),
    "auto_round_nvfp4": _case(_auto_round, format="auto_round", scheme="NVFP4"),
    "llm_compressor_int4": _case(_llm_compressor, width=128, scheme="W4A16_ASYM"),
    "llm_compressor_fp8": _case(_llm_compressor, "qwen3_moe", scheme="FP8_DYNAMIC"),
    "llm_compressor_nvfp4": _case(_llm_compressor, "qwen3_moe", scheme="NVFP4A16"),
    "modelopt_fp8": _case(_modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt_fp8_blocks": _case(_modelopt, width=256, recipe="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt_mxfp8": _case(_modelopt_by_blocks, recipe="MXFP8_DEFAULT_CFG"),
    "modelopt_nvfp4": _case(_modelopt_by_blocks, recipe="NVFP4_DEFAULT_CFG"),
    "mlx": _case(_mlx),
    "mlx_mixed": _case(_mlx, quant_predicate=_mixed_bits, q_group_size=32),
    "mlx_experts": _case(_mlx, "qwen3_moe", q_group_size=32),
    "mlx_mxfp4": _case(_mlx, q_mode="mxfp4"),
    "mlx_mxfp8": _case(_mlx, q_mode="mxfp8"),
    "mlx_nvfp4": _case(_mlx, q_mode="nvfp4"),
}


@torch.no_grad()
def make(name: str) -> None:
    write, model_type, width = CASES[name]
    with tempfile.TemporaryDirectory() as work:
        _write_dense(Path(work, "dense"), model_type, width)
        logits = write(Path(work, "dense"), Path(work, "out"))
        shutil.rmtree(TARGET / name, ignore_errors=True)
        (TARGET / name).mkdir(parents=True)
        for pattern in ("model*.safetensors*", "config.json", "*quant*config.json"):
            for file in Path(work, "out").rglob(pattern):
                shutil.copyfile(file, TARGET / name / file.name)
    save_file({"ids": IDS, "logits": logits.float()}, TARGET / name / "logits.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        make(name)
