"""The packed formats in NumPy, and GGUF from the `gguf` package. They take any valid call.

test_packed_libraries.py compares with the libraries that define the other formats.
"""

import functools
import inspect
import math

import gguf
import ml_dtypes
import numpy as np
import oracle
import torch


def _rounded(function):
    """The function gives float32, and leaves `out_dtype` to this."""

    @functools.wraps(function)
    @np.errstate(all="ignore")
    def call(*args, **kwargs):
        dtype = inspect.signature(function).bind(*args, **kwargs).arguments.get("out_dtype")
        values = function(*args, **kwargs)
        assert values.dtype == np.float32
        dtype = dtype or torch.float32
        return oracle.to_torch(oracle.round_once(values.astype(np.float64), dtype), dtype)

    return call


def _floats(tensor):
    return oracle.to_numpy(tensor).astype(np.float32)


def _fields(array, bits, count=None, axis=-1):
    """The little-endian bit stream along an axis, cut into fields."""
    array = np.moveaxis(array, axis, -1)
    *rows, length = array.shape
    data = np.frombuffer(array.tobytes(), np.uint8).reshape(*rows, length * array.itemsize)
    stream = np.unpackbits(data, axis=-1, bitorder="little")
    count = stream.shape[-1] // bits if count is None else count
    digits = stream[..., : count * bits].reshape(*rows, count, bits)
    return np.moveaxis(digits @ (1 << np.arange(bits)), -1, axis)


def _nibbles(packed, high_first=False):
    codes = _fields(packed, 4)
    return codes[..., np.arange(codes.shape[-1]) ^ high_first]


def _e2m1(codes):
    return codes.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def _groups(length, group_size):
    return np.arange(length) // group_size if group_size > 0 else np.zeros(length, int)


def _turned(values, transpose):
    return np.swapaxes(values, -1, -2) if transpose else values


# What the `gguf` package cannot decode: a type's number, elements and bytes. ONNX can.
NEWER_GGUF_TYPES = {"Q1_0": (41, 128, 18), "Q2_0": (42, 64, 18)}


def _by_onnx(data, qtype):
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    _, elements, size = NEWER_GGUF_TYPES[qtype]
    shape = [*data.shape[:-1], data.shape[-1] // size * elements]
    if data.size == 0:
        return np.zeros(shape, np.float32)
    options = {"format": f"gguf:{qtype.lower()}", "shape": [math.prod(shape)]}
    node = helper.make_node("DequantizePacked", ["x"], ["y"], **options)
    return ReferenceEvaluator(node).run(None, {"x": data.ravel()})[0].reshape(shape)


@_rounded
def dequantize_gguf(data, qtype, out_dtype=None):
    if data.dtype != torch.uint8:
        return _floats(data)
    if qtype in NEWER_GGUF_TYPES:
        return _by_onnx(oracle.bits(data), qtype)
    kind = gguf.GGMLQuantizationType[qtype]
    shape = gguf.quant_shape_from_byte_shape(data.shape, kind)
    if data.numel() == 0:
        return np.zeros(shape, np.float32)
    return gguf.dequantize(oracle.bits(data).copy().reshape(1, -1), kind).reshape(shape)


@_rounded
def dequantize_bnb4(
    packed,
    absmax,
    code,
    blocksize,
    shape,
    nested_absmax=None,
    nested_code=None,
    nested_offset=None,
    out_dtype=None,
):
    count, scales = math.prod(shape), _floats(absmax).ravel()
    if nested_absmax is not None:
        outer = _floats(nested_absmax).ravel()[_groups(len(scales), 256)]
        scales = _floats(nested_code).ravel()[scales.astype(int)] * outer
        scales = scales + _floats(nested_offset).ravel()
    codes = _nibbles(oracle.bits(packed).ravel(), high_first=True)[:count]
    return (_floats(code).ravel()[codes] * scales[_groups(count, blocksize)]).reshape(shape)


@_rounded
def dequantize_mxfp4(packed, scales, out_dtype=None, transpose=False):
    factors = oracle.bits(scales).view(ml_dtypes.float8_e8m0fnu).astype(np.float32).repeat(32, -1)
    return _turned(_e2m1(_nibbles(oracle.bits(packed))).reshape(factors.shape) * factors, transpose)


@_rounded
def dequantize_nvfp4(
    packed,
    scales,
    global_scale=None,
    out_dtype=None,
    divide=False,
    high_first=False,
    swizzled=False,
):
    values = np.atleast_2d(_e2m1(_nibbles(oracle.bits(packed), high_first)))
    *stack, rows, columns = values.shape
    factors = oracle.bits(scales).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    if swizzled:
        row, block = np.indices((rows, columns // 16))
        down, across = -(-rows // 128), -(-columns // 64)
        tiles = factors.reshape(*stack, down, across, 32, 4, 4)
        factors = tiles[..., row // 128, block // 4, row % 32, row % 128 // 32, block % 4]
    if global_scale is not None:
        outer = _floats(global_scale).reshape(() if global_scale.numel() == 1 else (*stack, 1, 1))
        factors = factors / outer if divide else factors * outer
    return (values * factors.repeat(16, -1)).reshape(*packed.shape[:-1], columns)


@_rounded
def dequantize_gptq(
    qweight, scales, qzeros, g_idx, bits, group_size, out_dtype=None, version=1, transpose=False
):
    codes, factors = _fields(oracle.bits(qweight), bits, axis=-2), _floats(scales)
    zeros = np.full(factors.shape, 2 ** (bits - 1))
    if qzeros is not None:
        zeros = (_fields(oracle.bits(qzeros), bits, codes.shape[-1]) + 2 - version) % 2**bits
    groups = _groups(codes.shape[-2], group_size) if g_idx is None else oracle.bits(g_idx)
    groups = np.broadcast_to(groups.clip(0, factors.shape[-2] - 1)[..., None], codes.shape)
    zeros, factors = (np.take_along_axis(array, groups, -2) for array in (zeros, factors))
    return _turned((codes - zeros).astype(np.float32) * factors, transpose)


@_rounded
def dequantize_awq(qweight, scales, qzeros, group_size, out_dtype=None, transpose=False):
    column = np.arange(scales.shape[-1])
    order = column // 8 * 8 + np.array([0, 4, 1, 5, 2, 6, 3, 7])[column % 8]
    groups = _groups(qweight.shape[-2], group_size)
    zeros = 8 if qzeros is None else _fields(oracle.bits(qzeros), 4)[..., groups, :][..., order]
    centred = _fields(oracle.bits(qweight), 4)[..., order] - zeros
    return _turned(centred.astype(np.float32) * _floats(scales)[..., groups, :], transpose)


@_rounded
def dequantize_packed(packed, scales, zero_points, bits, group_size, columns, out_dtype=None):
    groups, zeros = _groups(columns, group_size), 2 ** (bits - 1)
    if zero_points is not None:
        zeros = _fields(oracle.bits(zero_points), bits, packed.shape[-2], axis=-2)[..., groups]
    centred = _fields(oracle.bits(packed), bits, columns) - zeros
    return centred.astype(np.float32) * _floats(scales)[..., groups]


@_rounded
def dequantize_mlx(packed, scales, biases, bits, group_size, out_dtype=None):
    codes = _fields(oracle.bits(packed), bits).astype(np.float32)
    groups = _groups(codes.shape[-1], group_size)
    return codes * _floats(scales)[..., groups] + _floats(biases)[..., groups]


def dequantize_weight(codes, scales, zeros, table, outer, scale_table, format, options, out_dtype):
    """For the one format that has no op to itself."""
    assert format == "mlx"
    return dequantize_mlx(codes, scales, zeros, *options, out_dtype)
