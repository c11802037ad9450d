"""AutoRound's layers, which are in the layout of GPTQ, of AWQ or of compressed-tensors."""

from __future__ import annotations

import torch

from fusedops._formats.weight import PackedWeight

from . import _floats, _gptq
from ._reading import Method, Options, Unclaimed

# By `packing_format`: the version of GPTQ's zeros.
_GPTQ_VERSIONS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), 1),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel", "auto_round:exllamav2"), 2),
}
_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_FLOATS = ("auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static")


def _packing(options: Options) -> str:
    """The first releases called it `backend`."""
    key = "packing_format" if "packing_format" in options.values else "backend"
    return options.text(key, "auto", (*_GPTQ_VERSIONS, *_AWQ, *_FLOATS))


def _checked(options: Options) -> Options:
    _packing(options)
    for key in ("rotation_config", "hadamard_config", "transform_config"):
        options.must_lack(key, "rotated weights")
    return options


def _integers(layer: str, file: Unclaimed) -> None:
    packing = _packing(file.options)
    rules = file.options.each_of("extra_config", _gptq.RULE_KEYS)
    if packing in _AWQ:
        _gptq.read_awq(layer, file, rules)
    elif packing in _GPTQ_VERSIONS:
        _gptq.read_gptq(layer, file, rules, _GPTQ_VERSIONS[packing])
    else:
        raise ValueError(f"{packing} has no qweight")


def _small_floats(layer: str, file: Unclaimed) -> None:
    name, scales = layer + ".weight", file.take(layer + ".weight_scale")
    if (packed := file.take_any(name + "_packed")) is None:
        block = [1, 32] if scales.dtype == torch.uint8 else None
        weight = _floats.scaled(_floats.fp8_codes(name, file), scales, None, block)
    elif scales.dtype == torch.uint8:
        weight = PackedWeight.mxfp4(packed, scales)
    else:
        weight = PackedWeight.nvfp4(packed, scales, file.take(name + "_global_scale"), divide=True)
    file.add(name, weight, name + "_scale")


METHOD = Method({".qweight": _integers, ".weight_scale": _small_floats}, _checked)
