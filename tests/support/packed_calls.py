"""Valid calls of the packed ops: for a given kernel, or drawn by Hypothesis."""

import math

import oracle
import torch
from hypothesis import strategies as st
from oracle import random_bits, random_values
from registered import GGUF_BLOCKS, GGUF_FLOATS, layout_of
from strategies import tensors

BYTES, WORDS, FLOAT32 = [torch.uint8], [torch.int32], [torch.float32]
SCALES = [torch.float16, torch.bfloat16, torch.float32]


def up(size, step):
    return -(-size // step)


def words(*shape, seed=0):
    return random_bits(shape, torch.int32, seed)


def calls_for(variant):
    """(name, arguments before out_dtype, options) that a kernel serves, over several programs."""
    decoder, general = variant.decoder, not variant.aligned
    turned = {"transpose": variant.down}

    def data(*shape, seed=0):
        return random_bits((math.prod(shape) + general,), torch.uint8, seed)[general:].view(shape)

    if decoder in GGUF_BLOCKS:
        elements, size = GGUF_BLOCKS[decoder]
        yield "dequantize_gguf", (data(5, 768 // elements * size), decoder), {}
    elif decoder == "bnb4":
        shape, code = [41 - general * 2, 64 - general], random_values((16,), torch.float32)
        packed, blocks = data(up(math.prod(shape), 2), 1), up(math.prod(shape), 8)
        nested = [random_values(size, torch.float32, 1) for size in ((2,), (256,), ())]
        if variant.nested:
            yield "dequantize_bnb4", (packed, data(blocks, seed=1), code, 8, shape, *nested), {}
            return
        for dtype in SCALES:
            absmax = random_values((up(math.prod(shape), 64),), dtype)
            yield "dequantize_bnb4", (packed, absmax, code, 64, shape, None, None, None), {}
    elif decoder == "mxfp4":
        yield "dequantize_mxfp4", (data(2, 72, 5, 16), data(2, 72, 5, seed=1)), turned
    elif decoder == "nvfp4":
        packed, outer = data(2, 131, 40), random_values((2,), torch.float32)
        yield "dequantize_nvfp4", (packed, data(2, 131, 5, seed=1), outer), {"divide": True}
        options = {"high_first": True, "swizzled": True}
        yield "dequantize_nvfp4", (packed, data(2, 256, 8, seed=1), outer[0]), options
    elif decoder == "awq":
        for dtype, zeros in zip(SCALES, [words(2, 3, 11, seed=1)] * 2 + [None], strict=True):
            scales = random_values((2, 3, 88), dtype)
            yield "dequantize_awq", (words(2, 72, 11), scales, zeros, 32 - general), turned
    elif decoder == "mlx":
        for bits in [4] * 3 if variant.bits else [2, 3, 5, 6, 8]:
            packed = words(2, 40, 5 * bits)
            scales, biases = (
                random_values((2, 40, 3), SCALES[(bits + at) % 3], at) for at in (0, 1)
            )
            yield (
                "dequantize_weight",
                (packed, scales, biases, None, None, None, "mlx", [bits, 64]),
                {},
            )
    else:
        yield from _stream_calls(variant)


def _stream_calls(variant):
    general, n = layout_of(variant) == "general", 40
    widths = [4] * 3 if variant.bits else [2, 3, 8] + [4] * general
    if not variant.indexed:
        # Only a transposed view of these has its words down the columns.
        for bits in widths if len(set(widths)) == 1 else [1, 2, 3, 5, 6, 7, 8]:
            k = 104 - general
            packed, scales = (
                words(2, n, up(k * bits, 32)),
                random_values((2, n, 4), SCALES[bits % 3]),
            )
            if layout_of(variant) == "bands":
                packed, scales = packed.mT.contiguous().mT, scales.mT.contiguous().mT
            if layout_of(variant) != "columns":
                zeros = words(2, up(n * bits, 32), 4, seed=1)
                yield "dequantize_packed", (packed, scales, zeros, bits, 32, k), {}
    if layout_of(variant) == "rows" and not variant.indexed:
        return
    n -= variant.rows == 1
    for at, bits in enumerate(widths):
        zeros = None if at == 2 else words(2, 3, up(n * bits, 32), seed=1)
        g_idx = None
        if variant.indexed:
            g_idx = random_bits((2, 160), [torch.int32, torch.int64][at % 2]) % 3
        dtype = SCALES[at % 3] if g_idx is None or variant.rows == 1 else torch.float16
        args = (words(2, 5 * bits, n), random_values((2, 3, n), dtype), zeros, g_idx)
        options = {"version": 1 + at % 2, "transpose": layout_of(variant) in ("bands", "rows")}
        yield "dequantize_gptq", (*args, bits, 64), options


def _optional(draw, shape, dtypes):
    return draw(st.one_of(tensors(shape, dtypes), st.none()))


def _flat(draw, count, dtypes):
    return draw(tensors([count], dtypes))


@st.composite
def calls(draw, name):
    """The arguments of a valid call, with any layouts that the op takes."""
    stack = draw(st.lists(st.sampled_from([2, 1, 3, 0]), max_size=2))
    rows = draw(st.sampled_from([8, 1, 3, 16, 24, 65, 0]))
    blocks = draw(st.sampled_from([2, 1, 3, 5, 0]))
    group = draw(st.sampled_from([32, 8, 128, -1, 1, 20, 2**62]))
    out_dtype = draw(st.sampled_from([None, *SCALES, *oracle.FLOATS]))
    flag = st.booleans()

    def groups(length):
        return 1 if group == -1 else up(length, group)

    if name == "dequantize_gguf":
        qtype, leading = draw(st.sampled_from(list(GGUF_BLOCKS))), [*stack, rows][:2]
        size, dtypes = GGUF_BLOCKS[qtype][1], BYTES
        if qtype in GGUF_FLOATS and draw(flag):
            size, dtypes = draw(st.sampled_from([1, 8])), [getattr(torch, GGUF_FLOATS[qtype])]
        shape = [*leading[draw(st.integers(0, 1)) :], blocks * size]
        return draw(tensors(shape, dtypes)), qtype, out_dtype
    if name == "dequantize_bnb4":
        shape, size = (
            [*stack, rows, blocks][draw(st.integers(0, 2)) :],
            min(abs(group) * 8, 2**62),
        )
        count, storage = math.prod(shape), draw(st.sampled_from([torch.uint8, *SCALES]))
        packed = random_bits((up(count, 2 * storage.itemsize) + 1,), storage)[1:]
        is_nested = draw(flag)
        nested = [None] * 3
        if is_nested:
            nested = [_flat(draw, length, FLOAT32) for length in (up(count, size * 256), 256)]
            nested.append(draw(tensors([], oracle.FLOATS[2:])))
        absmax = _flat(draw, up(count, size), BYTES if is_nested else SCALES)
        return packed, absmax, _flat(draw, 16, FLOAT32), size, shape, *nested, out_dtype
    if name == "dequantize_mxfp4":
        shape = [*stack, rows, *([blocks, 16] if draw(flag) else [blocks * 16])]
        scales = draw(tensors([*stack, rows, blocks], [torch.uint8, torch.float8_e8m0fnu]))
        return draw(tensors(shape, BYTES)), scales, out_dtype, draw(flag)
    if name == "dequantize_nvfp4":
        swizzled, matrices = draw(flag), math.prod(stack)
        shape = (
            [matrices * up(rows, 128) * up(blocks, 4) * 512] if swizzled else [*stack, rows, blocks]
        )
        scales = draw(tensors(shape, [torch.uint8, torch.float8_e4m3fn]))
        outer = _optional(draw, draw(st.sampled_from([[], [1], [matrices]])), oracle.FLOATS[2:])
        packed = draw(tensors([*stack, rows, blocks * 8], BYTES))
        return packed, scales, outer, out_dtype, draw(flag), draw(flag), swizzled
    if name == "dequantize_awq":
        scales = draw(tensors([*stack, groups(rows), blocks * 8], SCALES))
        zeros = _optional(draw, [*stack, groups(rows), blocks], WORDS)
        return (
            draw(tensors([*stack, rows, blocks], WORDS)),
            scales,
            zeros,
            group,
            out_dtype,
            draw(flag),
        )
    if name == "dequantize_gptq":
        bits, k = draw(st.sampled_from([4, 2, 3, 8])), 32 * blocks
        g_idx = _optional(draw, [*stack, k] if draw(flag) else [k], [torch.int32, torch.int64])
        if g_idx is not None and k:  # by its storage, which keeps the layout
            g_idx.new_empty(0).set_(g_idx.untyped_storage()).remainder_(groups(k))
        return (
            draw(tensors([*stack, blocks * bits, rows], WORDS)),
            draw(tensors([*stack, groups(k), rows], SCALES)),
            _optional(draw, [*stack, groups(k), up(rows * bits, 32)], WORDS),
            g_idx,
            *(bits, group, out_dtype, draw(st.sampled_from([1, 2])), draw(flag)),
        )
    assert name == "dequantize_packed", "a new op needs a strategy"
    bits, k = draw(st.integers(1, 8)), blocks * draw(st.sampled_from([32, 8, 13]))
    return (
        draw(tensors([*stack, rows, up(k * bits, 32)], WORDS)),
        draw(tensors([*stack, rows, groups(k)], SCALES)),
        _optional(draw, [*stack, up(rows * bits, 32), groups(k)], WORDS),
        *(bits, group, k, out_dtype),
    )
