"""safetensors files: their tensors, their config, and which method's readers get them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from fusedops._formats.weight import PackedWeight

from . import _auto_round, _bitsandbytes, _compressed_tensors, _floats, _fusedops, _gptq, _mlx
from ._contents import CheckpointError, Contents, needed, read_json
from ._limits import check_counts
from ._mapping import MappedFile
from ._reading import Method, Options, Unclaimed

METHODS: dict[str, Method] = {
    "auto-round": _auto_round.METHOD,
    "awq": _gptq.AWQ,
    "bitsandbytes": _bitsandbytes.METHOD,
    "compressed-tensors": _compressed_tensors.METHOD,
    "fbgemm_fp8": _floats.FP8,
    "fp8": _floats.FP8,
    "fusedops": _fusedops.METHOD,
    "gptq": _gptq.GPTQ,
    "mlx": _mlx.METHOD,
    "modelopt": _floats.MODELOPT,
    "modelopt_fp4": _floats.MODELOPT,
    "mxfp4": _floats.MXFP4,
    "mxfp8": _floats.MXFP8,
}
CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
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
    *("_data_0", "_q_0", "_packed_0", "_qweight_0"),
)
# Scales of a packed layer's activations, and of the cache. fusedops quantizes neither.
_OF_ACTIVATIONS = re.compile(
    r"(.*)[._](input_(global_scale|scale|scale_ub|zero_point)|output_scale|activation_scale)"
)
_OF_CACHE = re.compile(r".*(attn|attention|_proj)\.(k|v|kv)_scale")
# Quantizers store these models' Conv1D layers as `[out, in]`, like any linear layer.
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D = ("c_attn.weight", "q_attn.weight", "c_proj.weight", "c_fc.weight")


def _map(file: Path) -> tuple[dict[str, Tensor], MappedFile]:
    """The library checks the file and describes its tensors, which fill it to its end."""
    safetensors = needed("safetensors")
    try:
        with safetensors.safe_open(file, "pt") as opened:
            tensors = {key: opened.get_tensor(key) for key in opened.offset_keys()}
    except (safetensors.SafetensorError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{file}: it is no whole safetensors file: {error}") from None
    mapped = MappedFile(file)
    start = len(mapped.data) - sum(tensor.nbytes for tensor in tensors.values())
    for key, tensor in tensors.items():
        data = mapped.tensor(start, tensor.nbytes)
        data = data.clone() if start % tensor.itemsize else data
        tensors[key] = data.view(tensor.dtype).view(tensor.shape) if len(data) else tensor.clone()
        start += tensor.nbytes
    return dict(sorted(tensors.items())), mapped


def stated_in(config: Any) -> Any:
    """A config's settings for quantization, if it has any."""
    for owner in (config, config.get("text_config")):
        for key in CONFIG_KEYS if isinstance(owner, dict) else ():
            if owner.get(key) and (key != "quantization" or isinstance(owner[key], dict)):
                return owner[key]
    return None


def method_named_in(stated: dict[str, Any]) -> str:
    """Or implied: some writers name none. Empty if it is not known."""
    if method := stated.get("quant_method"):
        method = str(getattr(method, "value", method)).lower()
        return "auto-round" if method in ("intel/auto-round", "auto_round") else method
    if "quant_algo" in stated:
        return "modelopt"
    if stated.get("load_in_4bit") or stated.get("load_in_8bit"):
        return "bitsandbytes"
    return "mlx" if stated.keys() >= {"bits", "group_size"} and "desc_act" not in stated else ""


def _with_side_file(options: Options) -> Options:
    """GPTQ's writers put some settings only there."""
    if not (file := options.file.with_name("quantize_config.json")).is_file():
        return options
    side = Options(file, read_json(file))
    layouts = [
        {
            str(settings.values[key]).lower()
            for key in ("checkpoint_format", "format")
            if key in settings.values
        }
        for settings in (options, side)
    ]
    if all(layouts) and layouts[0] != layouts[1]:
        raise options.refusal("checkpoint_format", f"{file.name} says otherwise")
    return Options(options.file, side.values | options.values)


def _stated(folder: Path, config: dict[str, Any]) -> tuple[Options, str]:
    """The settings, and the method that they or their place name."""
    if stated := stated_in(config):
        options = Options(folder / "config.json", stated)
        options.text("quant_method", "")
        method = method_named_in(options.values)
        return _with_side_file(options) if method == "gptq" else options, method
    for name, method in SIDE_FILES.items():
        if (folder / name).is_file():
            options = Options(folder / name, read_json(folder / name))
            return options, method_named_in({"quant_method": options.text("quant_method", method)})
    return Options(folder / "config.json", {}), ""


def _method_shown_by(keys: Sequence[str]) -> str:
    if any(".quant_state.bitsandbytes__" in key or key.endswith(".SCB") for key in keys):
        return "bitsandbytes"
    return "modelopt" if any(key.endswith("weight_scale_2") for key in keys) else "fusedops"


def _is_of_activations(key: str, contents: Contents) -> bool:
    """By its name alone, Gemma 3n's parameter `correct_output_scale` would seem to be."""
    if contents.kind == "fusedops":
        return False
    if match := _OF_ACTIVATIONS.fullmatch(key):
        weights = (contents.entries.get(match[1] + suffix) for suffix in ("", ".weight", ".0"))
        return any(isinstance(weight, PackedWeight) for weight in weights)
    return bool(_OF_CACHE.fullmatch(key))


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
            if not (is_quantized and _is_of_activations(key, contents)):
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
    maps = []
    for file in shards:
        found, mapped = _map(file)
        maps.append(mapped)
        for key, tensor in found.items():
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
    check_counts(folder / "config.json", config)
    options, kind = _stated(folder, config)
    contents = Contents(kind or _method_shown_by([*tensors]), shards[0], maps, files, config=config)
    if contents.kind not in METHODS:
        raise options.refusal("quant_method", f"must be one of {', '.join(METHODS)}")
    method = METHODS[contents.kind]
    _claim(contents, tensors, method, method.checked(options))
    for parts in contents.joined.values():
        for part in parts if not contents.problems else ():
            if part not in contents.entries:
                contents.problems.append(
                    str(contents.error(part, "this part of a stack is missing"))
                )
    if config.get("model_type") in _WITH_CONV1D:
        packed = (name for name, entry in contents.entries.items() if not isinstance(entry, Tensor))
        contents.transposed.update(name for name in packed if name.endswith(_CONV1D))
    return contents
