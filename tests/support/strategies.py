"""Hypothesis strategies for tensors of any layout, and for valid calls."""

import math

import oracle
import quantize_oracle
import torch
from hypothesis import strategies as st

SIZES = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 16, 17, 24, 32, 64, 65, 129, 256, 0])
GUARD = 16


@st.composite
def shapes(draw, min_rank=0):
    shape = draw(st.lists(SIZES, min_size=min_rank, max_size=5))
    while math.prod(size or 1 for size in shape) > 6000:
        shape[shape.index(max(shape))] //= 2
    return shape


@st.composite
def tensors(draw, shape, dtypes, may_expand=True):
    """Permuted, padded, stepped, expanded or offset, with random values all around it."""
    dtype = draw(st.sampled_from(dtypes))
    dense = draw(st.booleans())
    strides, extent = [0] * len(shape), 1
    for axis in reversed(draw(st.permutations(range(len(shape))))):
        kind = (
            "dense" if dense else draw(st.sampled_from(["dense", "padded", "stepped", "expanded"]))
        )
        if kind == "expanded" and may_expand:
            continue
        strides[axis] = extent * (2 if kind == "stepped" else 1)
        padding = draw(st.sampled_from([1, 16])) if kind == "padded" and extent < 512 else 0
        extent = strides[axis] * (max(shape[axis], 1) + padding)
    offset = GUARD + draw(st.sampled_from([0, 0, 0, 1, 2, 8]))
    storage = oracle.random_values((offset + extent + GUARD,), dtype, draw(st.integers(0, 9)))
    return storage.as_strided(shape, strides, offset)


@st.composite
def chain_steps(draw, dtype):
    targets = draw(st.lists(st.sampled_from(oracle.CHAIN), min_size=1, max_size=4))
    choices = st.one_of(st.integers(-9, 9), st.integers(-(2**63), 2**63 - 1))
    divisors = []
    for divided in [dtype, *targets[:-1]]:
        divisor = draw(choices)
        divisors.append(divisor if divisor % 256**divided.itemsize else 1)
    return divisors, [oracle.name(target) for target in targets]


@st.composite
def targets(draw, dtypes):
    """A dtype, quant_min and quant_max."""
    dtype = draw(st.sampled_from(dtypes))
    lowest = draw(st.sampled_from([None, -8 if dtype.is_signed else 2]))
    return dtype, lowest, draw(st.sampled_from([None, 7]))


@st.composite
def calls(draw, name):
    """The arguments of a valid call."""
    shape = draw(shapes(min_rank=1 if name.endswith("channel") else 0))
    if name == "cast_floordiv":
        x = draw(tensors(shape, oracle.CHAIN))
        return x, *draw(chain_steps(x.dtype))

    out_dtype = draw(st.sampled_from([None, *oracle.FLOATS]))
    if name == "scale_mul":
        return draw(tensors(shape, oracle.CHAIN)), draw(st.floats(-9, 9)), out_dtype
    if name == "scale_mul_tensor":
        x_shape, scale_shape = (
            [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, 1)) :]]
            for _ in range(2)
        )
        x, scale = draw(tensors(x_shape, oracle.CHAIN)), draw(tensors(scale_shape, oracle.SCALES))
        return x, scale, out_dtype

    if name.endswith("per_tensor"):
        parameter_shape, where = [1] * draw(st.integers(0, 2)), ()
    elif name.endswith("per_channel"):
        axis = draw(st.integers(-len(shape), len(shape) - 1))
        parameter_shape, where = [shape[axis]] + [1] * draw(st.integers(0, 1)), (axis,)
    else:
        assert name.endswith(("per_block", "dynamic")), "a new op needs a strategy"
        blocks = [draw(st.sampled_from([1, 1, 2, 3, 8, 16, 20, 32, 2**62])) for _ in shape]
        parameter_shape = [-(-size // block) for size, block in zip(shape, blocks, strict=True)]
        where = (blocks,)
    if name == "quantize_dynamic":
        x = draw(tensors(shape, quantize_oracle.INPUTS))
        return x, *where, *draw(targets(quantize_oracle.SYMMETRIC_TARGETS))
    scales = draw(tensors(parameter_shape, oracle.SCALES))
    zeros = draw(st.one_of(tensors(parameter_shape, oracle.ZERO_POINTS), st.none()))
    if name.startswith("quantize"):
        x = draw(tensors(shape, quantize_oracle.INPUTS))
        return x, scales, zeros, *where, *draw(targets(quantize_oracle.TARGETS))
    return draw(tensors(shape, oracle.QUANTIZED)), scales, zeros, *where, out_dtype


def whole_storage(tensor):
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
