"""Checks for fake tensors and other devices. The messages are those of csrc/ops/packed.cpp."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops.triton_kernels.formats import GGUF_BLOCKS, GGUF_FLOATS

from ..checks import (
    BadArgument,
    Result,
    check_contiguous,
    check_device,
    check_dtype,
    check_tensor,
    is_host_scalar,
)
from ..dtypes import RESULTS, WIDE_FLOATS, ZERO_POINTS
from ..symbolic import agree

DType = torch.dtype | None
_BYTES, _WORDS, _FLOAT32 = (torch.uint8,), (torch.int32,), (torch.float32,)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_MOST_ELEMENTS = 2**33


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


class _Codes:
    """The first argument, against which the others are checked."""

    def __init__(self, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
        check_tensor(name, tensor, dtypes)
        self.name, self.tensor, self.shape = name, tensor, list(tensor.shape)

    def needs_rank(self, rank: int) -> None:
        if len(self.shape) < rank:
            raise BadArgument(
                f"{self.name} has shape {self.shape}, but needs at least {rank} dimensions"
            )

    def admit(self, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
        check_tensor(name, tensor, dtypes)
        check_device(name, tensor, self.name, self.tensor)

    def admit_scalar(self, name: str, tensor: Tensor) -> None:
        check_tensor(name, tensor, WIDE_FLOATS)
        if not is_host_scalar(tensor):
            check_device(name, tensor, self.name, self.tensor)

    def needs_shape(self, name: str, tensor: Tensor, shape: list[int]) -> None:
        if not agree(tensor.shape, shape):
            raise BadArgument(
                f"{name} has shape {list(tensor.shape)}, but {self.name} (shape {self.shape}) "
                f"needs {shape}"
            )

    def admit_matrices(
        self, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], *sizes: int
    ) -> None:
        self.admit(name, tensor, dtypes)
        self.needs_shape(name, tensor, [*self.shape[:-2], *sizes])

    def blocks_per_row(self, size: int, of: str = "") -> int:
        self.needs_rank(1)
        if self.shape[-1] % size:
            raise BadArgument(
                f"{self.name} has rows of {self.shape[-1]} bytes, which is no multiple of the "
                f"{size} bytes in a block{of}"
            )
        return self.shape[-1] // size


def _check_flat(name: str, tensor: Tensor, count: int) -> None:
    if tensor.numel() != count:
        raise BadArgument(f"{name} has {tensor.numel()} elements, but needs {count}")
    if tensor.dim() != 1:
        check_contiguous(name, tensor)


def _result(shape: list[int], out_dtype: DType, transposed: bool = False) -> Result:
    check_dtype("out_dtype", out_dtype or torch.float32, RESULTS)
    rows, columns = [1, 1, *shape][-2:]
    # A symbolic size is left to the real call, as a guard would limit the range of an export.
    if type(rows * columns) is int and rows * columns > _MOST_ELEMENTS:
        raise BadArgument(
            f"a matrix of {rows} x {columns} is too large; the limit is 2^33 elements"
        )
    if transposed:
        shape = [*shape[:-2], columns, rows]
    return Result(shape, out_dtype or torch.float32, ())


def _groups(group_size: int, length: int) -> int:
    if group_size < 1 and group_size != -1:
        raise BadArgument(f"group_size is {group_size}, but must be positive, or -1 for one group")
    return 1 if group_size == -1 else ceil_div(length, group_size)


def gguf(data: Tensor, qtype: str, out_dtype: DType) -> Result:
    if qtype not in GGUF_BLOCKS:
        raise BadArgument(f"qtype is '{qtype}', but must be one of {', '.join(GGUF_BLOCKS)}")
    plain = [getattr(torch, GGUF_FLOATS[qtype])] if qtype in GGUF_FLOATS else []
    codes = _Codes("data", data, [torch.uint8, *plain])
    elements, size = GGUF_BLOCKS[qtype]
    blocks = codes.blocks_per_row(size // data.itemsize, f" of {qtype}")
    return _result([*codes.shape[:-1], blocks * elements], out_dtype)


def bnb4(
    packed: Tensor,
    absmax: Tensor,
    code: Tensor,
    blocksize: int,
    shape: list[int],
    nested_absmax: Tensor | None,
    nested_code: Tensor | None,
    nested_offset: Tensor | None,
    out_dtype: DType,
) -> Result:
    codes = _Codes("packed", packed, ZERO_POINTS)
    if len({value is None for value in (nested_absmax, nested_code, nested_offset)}) > 1:
        raise BadArgument("nested_absmax, nested_code and nested_offset must be given together")
    codes.admit("absmax", absmax, _FLOATS if nested_absmax is None else _BYTES)
    codes.admit("code", code, _FLOAT32)
    if blocksize < 8 or blocksize % 8:
        raise BadArgument(f"blocksize is {blocksize}, but must be a positive multiple of 8")
    known = [size for size in shape if type(size) is int]
    if any(size < 0 for size in known) or math.prod(filter(None, known)) > _MOST_ELEMENTS:
        raise BadArgument(f"shape is {shape}, but needs sizes from 0 up and at most 2^33 elements")
    count = math.prod(shape)
    if packed.numel() != ceil_div(count, 2 * packed.itemsize):
        raise BadArgument(
            f"packed has {packed.numel() * packed.itemsize} bytes, but shape {shape} needs "
            f"{ceil_div(count, 2)}"
        )
    check_contiguous("packed", packed)
    blocks = ceil_div(count, blocksize)
    _check_flat("absmax", absmax, blocks)
    _check_flat("code", code, 16)
    if nested_absmax is not None and nested_code is not None and nested_offset is not None:
        codes.admit("nested_absmax", nested_absmax, _FLOAT32)
        codes.admit("nested_code", nested_code, _FLOAT32)
        codes.admit_scalar("nested_offset", nested_offset)
        _check_flat("nested_absmax", nested_absmax, ceil_div(blocks, 256))
        _check_flat("nested_code", nested_code, 256)
        _check_flat("nested_offset", nested_offset, 1)
    return _result(list(shape), out_dtype)._replace(is_flat=True)


def is_in_blocks(packed: Tensor, scales: Tensor) -> bool:
    """Whether MXFP4 comes as gpt-oss has it: [..., K / 32, 16]."""
    return packed.dim() == scales.dim() + 1 and packed.dim() > 1 and bool(packed.shape[-1] == 16)


def mxfp4(packed: Tensor, scales: Tensor, out_dtype: DType, transpose: bool) -> Result:
    codes = _Codes("packed", packed, _BYTES)
    codes.admit("scales", scales, (torch.uint8, torch.float8_e8m0fnu))
    in_blocks = is_in_blocks(packed, scales)
    if transpose:
        codes.needs_rank(2 + in_blocks)
    blocks = codes.shape[:-1] if in_blocks else [*codes.shape[:-1], codes.blocks_per_row(16)]
    codes.needs_shape("scales", scales, blocks)
    return _result([*blocks[:-1], blocks[-1] * 32], out_dtype, transpose)


def nvfp4(
    packed: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    out_dtype: DType,
    divide: bool,
    high_first: bool,
    swizzled: bool,
) -> Result:
    codes = _Codes("packed", packed, _BYTES)
    codes.admit("scales", scales, (torch.uint8, torch.float8_e4m3fn))
    blocks, matrices = codes.blocks_per_row(8), math.prod(codes.shape[:-2])
    if swizzled:
        tiles = ceil_div([1, *codes.shape][-2], 128) * ceil_div(blocks, 4)
        _check_flat("scales", scales, matrices * tiles * 512)
    else:
        codes.needs_shape("scales", scales, [*codes.shape[:-1], blocks])
    if global_scale is not None:
        codes.admit_scalar("global_scale", global_scale)
        if global_scale.numel() != 1:
            _check_flat("global_scale", global_scale, matrices)
    return _result([*codes.shape[:-1], blocks * 16], out_dtype)


def gptq(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor | None,
    g_idx: Tensor | None,
    bits: int,
    group_size: int,
    out_dtype: DType,
    version: int,
    transpose: bool,
) -> Result:
    codes = _Codes("qweight", qweight, _WORDS)
    codes.needs_rank(2)
    if bits not in (2, 3, 4, 8):
        raise BadArgument(f"bits is {bits}, but must be 2, 3, 4 or 8")
    if version not in (1, 2):
        raise BadArgument(f"version is {version}, but must be 1 or 2")
    *stack, words, n = codes.shape
    if bits == 3 and words % 3:
        raise BadArgument(f"qweight has {words} rows, but 3-bit values need a multiple of 3")
    k = words * 32 // bits
    groups = _groups(group_size, k)
    codes.admit_matrices("scales", scales, _FLOATS, groups, n)
    if qzeros is not None:
        codes.admit_matrices("qzeros", qzeros, _WORDS, groups, ceil_div(n * bits, 32))
    if g_idx is not None:
        codes.admit("g_idx", g_idx, (torch.int32, torch.int64))
        codes.needs_shape("g_idx", g_idx, [k] if g_idx.dim() == 1 else [*stack, k])
    return _result([*stack, n, k], out_dtype, not transpose)


def awq(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor | None,
    group_size: int,
    out_dtype: DType,
    transpose: bool,
) -> Result:
    codes = _Codes("qweight", qweight, _WORDS)
    codes.needs_rank(2)
    *stack, k, words = codes.shape
    groups = _groups(group_size, k)
    codes.admit_matrices("scales", scales, _FLOATS, groups, words * 8)
    if qzeros is not None:
        codes.admit_matrices("qzeros", qzeros, _WORDS, groups, words)
    return _result([*stack, k, words * 8], out_dtype, transpose)


def pack_quantized(
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    bits: int,
    group_size: int,
    columns: int,
    out_dtype: DType,
) -> Result:
    codes = _Codes("packed", packed, _WORDS)
    codes.needs_rank(2)
    if not 1 <= bits <= 8:
        raise BadArgument(f"bits is {bits}, but must be from 1 to 8")
    *stack, n, words = codes.shape
    if columns < 0 or ceil_div(columns * bits, 32) != words:
        raise BadArgument(
            f"columns is {columns}, which at {bits} bits does not fill rows of {words} words"
        )
    groups = _groups(group_size, columns)
    codes.admit_matrices("scales", scales, _FLOATS, n, groups)
    if zero_points is not None:
        codes.admit_matrices("zero_points", zero_points, _WORDS, ceil_div(n * bits, 32), groups)
    return _result([*stack, n, columns], out_dtype)
