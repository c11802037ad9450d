"""safetensors files: their tensors, their config, and which method's readers get them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from . import _bitsandbytes, _compressed_tensors, _floats, _gptq, _own
from ._contents import CheckpointError, Contents, needed, read_json
from ._reading import Method, Options, Unclaimed

METHODS: dict[str, Method] = {
    "awq": _gptq.AWQ,
    "bitsandbytes": _bitsandbytes.METHOD,
    "compressed-tensors": _compressed_tensors.METHOD,
    "fbgemm_fp8": _floats.FP8,
    "fp8": _floats.FP8,
    "fusedops": _own.METHOD,
    "gptq": _gptq.GPTQ,
    "modelopt": _floats.MODELOPT,
    "modelopt_fp4": _floats.MODELOPT,
    "mxfp4": _floats.MXFP4,
    "mxfp8": _floats.MXFP8,
}
# Where older writers keep their settings, and the method that each implies.
SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
# Keys that say how to read a weight. None of them may be left over.
TELLTALES = (
    *(".qweight", ".qzeros", ".SCB", ".absmax", ".pre_quant_scale", "_scale_inv", "_blocks"),
    *(".weight_packed", "weight_scale", "weight_scale_2", ".weight_zero_point", ".weight_g_idx"),
    *(".weight_global_scale", ".weight_q", ".weight_data", ".weight_qweight", "_proj_scales"),
)
_OF_ACTIVATIONS = (
    *("input_scale", "input_global_scale", "input_zero_point", "input_scale_ub", "output_scale"),
    *("activation_scale", ".k_scale", ".v_scale", ".kv_scale"),
)
# Quantizers store these models' Conv1D layers as `[out, in]`, like any linear layer.
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D = ("c_attn.weight", "q_attn.weight", "c_proj.weight", "c_fc.weight")


def _map(file: Path) -> dict[str, Tensor]:
    safetensors = needed("safetensors")
    try:
        with safetensors.safe_open(file, "pt") as opened:
            return {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{file}: it is no whole safetensors file: {error}") from None


def _stated(folder: Path, config: dict[str, Any]) -> tuple[Options, str | None]:
    """The settings, and the method that their place implies."""
    for owner in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(owner, dict) and owner.get(key):
                return Options(folder / "config.json", owner[key]), None
    for name, method in SIDE_FILES.items():
        if (folder / name).is_file():
            return Options(folder / name, read_json(folder / name)), method
    return Options(folder / "config.json", {}), None


def _method_name(options: Options, implied: str | None, keys: Sequence[str]) -> str:
    if name := options.text("quant_method", implied or ""):
        return name
    # These describe themselves.
    if any(".quant_state.bitsandbytes__" in key or key.endswith(".SCB") for key in keys):
        return "bitsandbytes"
    if options.text("quant_algo", "") or any(key.endswith("weight_scale_2") for key in keys):
        return "modelopt"
    return "fusedops"


def _is_suspect(key: str, tensor: Tensor) -> bool:
    is_narrow = tensor.itemsize == 1 or not (tensor.is_floating_point() or tensor.is_complex())
    is_weight = key.endswith(("weight", "_proj")) and tensor.dim() > 1
    return key.endswith(TELLTALES) or (is_weight and is_narrow)


def _claim(
    contents: Contents, tensors: dict[str, Tensor], method: Method, options: Options
) -> None:
    unclaimed = Unclaimed(tensors, contents, options)
    for suffix, reader in method.readers.items():
        for key in [key for key in tensors if key.endswith(suffix)]:
            if key in tensors:
                with contents.noting_problems(key):
                    reader(key.removesuffix(suffix), unclaimed)
    has_problems, is_quantized = bool(contents.problems), bool(contents.entries)
    for key, tensor in tensors.items():
        if not _is_suspect(key, tensor):
            if not (is_quantized and key.endswith(_OF_ACTIVATIONS)):
                contents.entries.setdefault(key, tensor)
        elif not has_problems:  # or it may be a part of one that has been told
            stated = f"quant_method {contents.kind}" if options.values else "no quantization_config"
            contents.problems.append(
                f"{contents.files[key]}: {key}: this {tensor.dtype} tensor is part of a quantized "
                f"weight that fusedops cannot read with {stated} in {options.file}"
            )


def read(
    shards: Sequence[Path],
    folder: Path,
    index: Mapping[str, str] | None = None,
    config: dict[str, Any] | None = None,
) -> Contents:
    tensors: dict[str, Tensor] = {}
    files: dict[str, Path] = {}
    for file in shards:
        for key, tensor in _map(file).items():
            if files.setdefault(key, file) != file:
                raise CheckpointError(f"{file}: {key}: it is also in {files[key]}")
            tensors[key] = tensor
    for key, name in (index or {}).items():
        if key not in tensors:
            raise CheckpointError(
                f"{folder / name}: {key}: the index lists it, but it is not there"
            )

    if not config:
        config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    options, implied = _stated(folder, config)
    contents = Contents(_method_name(options, implied, [*tensors]), files, config=config)
    if contents.kind not in METHODS:
        raise options.refusal("quant_method", f"must be one of {', '.join(METHODS)}")
    method = METHODS[contents.kind]
    _claim(contents, tensors, method, method.checked(options))
    if config.get("model_type") in _WITH_CONV1D:
        packed = (name for name, own in contents.entries.items() if not isinstance(own, Tensor))
        contents.transposed.update(name for name in packed if name.endswith(_CONV1D))
    return contents
