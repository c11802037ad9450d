"""Layers of small floats: block FP8, gpt-oss's MXFP4, and ModelOpt's NVFP4 and FP8."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from fusedops._core.dtypes import FLOAT8
from fusedops._formats.weight import PackedWeight

from ._reading import Method, Options, Unclaimed

_MODELOPT = (
    *("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8"),
    "mixed_precision",
)


def scaled(
    q: Tensor, scales: Tensor, zeros: Tensor | None, block: list[int] | None
) -> PackedWeight:
    """Without a block there is a scale per row or column, per matrix, or for the whole stack."""
    if q.dim() < 2:
        raise ValueError(f"the weight has shape {list(q.shape)}, but must be a matrix")
    *stack, rows, columns = q.shape
    if block is None and scales.numel() == 1:
        scales = scales.reshape(()).expand(stack)
    if block is None and columns > 1 and scales.shape == (*stack, 1, columns) and stack:
        block = [max(rows, 1), 1]
    elif block is None:
        is_per_row = scales.numel() > q.shape[:-2].numel()
        block = [1 if is_per_row else max(rows, 1), max(columns, 1)]
    counts = [*stack, -(-rows // block[0]), -(-columns // block[1])]

    def shaped(tensor: Any) -> Any:
        if tensor is not None and [size for size in tensor.shape if size != 1] != [
            size for size in counts if size != 1
        ]:
            raise ValueError(
                f"its scales have shape {list(tensor.shape)}, but blocks of {block} need {counts}"
            )
        return tensor if tensor is None else tensor.reshape(counts)

    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    return PackedWeight.affine(q, shaped(scales), shaped(zeros), block)


def _weight_key(stem: str, file: Unclaimed) -> str:
    """From "fc.weight" or "fc", or for a stack from "up_proj_weight" or "up_proj"."""
    keys = (stem, stem + ".weight", stem.removesuffix("_weight"))
    return next((key for key in keys if key in file.tensors), stem)


def fp8_codes(name: str, file: Unclaimed) -> Tensor:
    if (q := file.take(name)).dtype not in FLOAT8:
        raise ValueError(f"{name} is {q.dtype}, but must be FP8")
    return q


def _block_for(scales: Tensor, q: Tensor, options: Options) -> list[int] | None:
    """ModelOpt states no block. MXFP8 has byte scales, and square blocks have two more axes."""
    if options.text("quant_algo", ""):
        side = options.number("group_size", 128)
        is_square = scales.dim() == q.dim() + 2 and scales.numel() > 1
        return [1, 32] if scales.dtype == torch.uint8 else [side, side] if is_square else None
    return options.block("weight_block_size")


def _fp8(suffix: str, usual: list[int] | None, stem: str, file: Unclaimed) -> None:
    name = _weight_key(stem, file)
    codes, is_of_weight = file.tensors.get(name), stem.endswith(("weight", "_proj"))
    if not is_of_weight and (codes is None or (codes.itemsize > 1 and suffix != "_scale_inv")):
        return  # a parameter, or an activation's scale
    if suffix != "_scale_inv" and codes is not None and codes.dim() < 2:
        return
    scales = file.take(stem + suffix)
    if codes is not None and codes.dtype == torch.int8 and scales.itemsize == 1:
        # DeepSeek V4's experts
        return file.add(name, PackedWeight.mxfp4(file.take(name), scales), name)
    q = fp8_codes(name, file)
    if file.options.text("weight_scale_semantics", "", ("", "inverse")):  # GPTQModel divides
        scales = 1 / scales.float()
    file.add(name, scaled(q, scales, None, _block_for(scales, q, file.options) or usual), name)


def _fp8_method(block: list[int] | None) -> Method:
    suffixes = ("_scale_inv", "_scale", ".scale")
    return Method({suffix: functools.partial(_fp8, suffix, block) for suffix in suffixes})


def _mxfp4(name: str, file: Unclaimed) -> None:
    weight = PackedWeight.mxfp4(file.take(name + "_blocks"), file.take(name + "_scales"))
    file.add(name, weight, name + "_blocks")
    file.contents.transposed.add(name)


def _checked_modelopt(options: Options) -> Options:
    options = options.inner("quantization") if "quantization" in options.values else options
    options.text("quant_algo", "nvfp4", _MODELOPT)
    return options


def _nvfp4(stem: str, file: Unclaimed) -> None:
    name = _weight_key(stem, file)
    packed, scales, outer = map(file.take, (name, stem + "_scale", stem + "_scale_2"))
    if scales.numel() * 8 != packed.numel():
        raise ValueError(
            f"{stem}_scale has shape {list(scales.shape)}, but needs one per 16 weights"
        )
    if packed.dim() == 3 and scales.shape[::2] == packed.shape[::2]:  # `[experts, in, out]`
        packed, scales = packed.mT, scales.mT
        file.contents.transposed.add(name)
    if packed.dim() != 3 or outer.shape != (len(packed), 2) or packed.shape[1] % 2:
        return file.add(name, PackedWeight.nvfp4(packed, scales, outer), name)
    # A gate and an up projection, each with its own global scale.
    halves = PackedWeight.nvfp4(packed, scales).tensors.values()
    file.contents.joined[name] = [f"{name}.0", f"{name}.1"]
    for at, part in enumerate(file.contents.joined[name]):
        codes, inner = (tensor.chunk(2, 1)[at] for tensor in halves)
        file.add(part, PackedWeight.nvfp4(codes, inner, outer[:, at].contiguous()), name)


FP8, MXFP8 = _fp8_method(None), _fp8_method([1, 32])
MXFP4 = Method({"_blocks": _mxfp4})
MODELOPT = Method({"_scale_2": _nvfp4, "_scale": FP8.readers["_scale"]}, _checked_modelopt)
