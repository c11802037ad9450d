"""Conversions between stored bits and numbers.

Kernels move unsigned integers and convert here. Where the architecture ARCH has no instruction for
a conversion, integer arithmetic gives the same bits.
"""

import triton
import triton.language as tl

from .facts import dtypes
from .ptx import pair_of

_NAN = tl.constexpr(0x7FC00000)


@triton.constexpr_function
def code_of(dtype: str) -> int:
    return dtypes.CODES[dtype]


@triton.constexpr_function
def width_of(dtype: str) -> int:
    return dtypes.WIDTHS[dtype]


@triton.constexpr_function
def count_of(names: tuple[str, ...]) -> int:
    """The interpreter has no `len` for a global constant."""
    return len(names)


@triton.constexpr_function
def unsigned_type(width: int) -> tl.dtype:
    return tl.dtype(f"uint{8 * width}")


@triton.constexpr_function
def bits_type(dtype: str) -> tl.dtype:
    return tl.dtype(f"uint{8 * dtypes.WIDTHS[dtype]}")


@triton.constexpr_function
def _builtin_type(dtype: str) -> tl.dtype:
    return tl.dtype(dtype.replace("float", "fp").replace("bool", "uint8"))


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def floats(codes: tl.tensor, MINUS: tl.constexpr = 0) -> tl.tensor:
    """`codes - MINUS`, through the mantissa of 2^23: a conversion runs at an eighth of the rate."""
    return from_bits(codes | 0x4B000000) - (2.0**23 + MINUS)


@triton.jit
def _finite_float8(bits: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    """Drop the fields into a float32; one multiplication fixes the bias and the subnormals."""
    fields = bits.to(tl.int8, bitcast=True).to(tl.int32) << (23 - MANTISSA)
    return from_bits(fields & (-(2**31) + (0x7F << (23 - MANTISSA)))) * 2.0 ** (127 - BIAS)


@triton.jit
def decode(bits: tl.tensor, DTYPE: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """The exact value of `bits`, in a type that Triton can compute with."""
    if DTYPE == "bfloat16":
        value = from_bits(bits.to(tl.uint32) << 16)
    elif DTYPE == "float8_e5m2":
        value = (bits.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif DTYPE == "float8_e4m3fn" and ARCH >= 89:
        value = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif DTYPE == "float8_e4m3fn":
        value = _finite_float8(bits, 3, 7)
        value = tl.where(tl.abs(value) > 448.0, float("nan"), value)
    elif DTYPE == "float8_e4m3fnuz":
        value = tl.where(bits == 0x80, float("nan"), _finite_float8(bits, 3, 8))
    elif DTYPE == "float8_e5m2fnuz":
        value = tl.where(bits == 0x80, float("nan"), _finite_float8(bits, 2, 16))
    elif DTYPE == "float8_e8m0fnu":
        power = tl.maximum(bits.to(tl.int32) << 23, 1 << 22)  # byte 0 is the subnormal 2^-127
        value = from_bits(tl.where(bits == 0xFF, _NAN, power))
    else:
        value = bits.to(_builtin_type(DTYPE), bitcast=True)
    return value


@triton.jit
def widened(bits: tl.tensor, dtype: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Any float as float32. The width of `bits` tells its dtype, or else the code `dtype` does."""
    if bits.dtype == tl.uint64:
        values = decode(bits, "float64", ARCH).to(tl.float32)
    elif bits.dtype == tl.uint32:
        values = from_bits(bits)
    elif dtype == code_of("float16"):
        values = decode(bits, "float16", ARCH).to(tl.float32)
    else:
        values = decode(bits, "bfloat16", ARCH)
    return values


@triton.jit
def decode_as(
    bits: tl.tensor, DTYPE: tl.constexpr, FLOAT: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    if DTYPE == "int8" or DTYPE == "uint8":
        BIAS: tl.constexpr = 128 if DTYPE == "int8" else 0
        # As `floats`, but one instruction also flips the sign bit.
        value = from_bits(bits.to(tl.uint32) ^ (0x4B000000 + BIAS)) - (2.0**23 + BIAS)
    else:
        value = decode(bits, DTYPE, ARCH)
    return value.to(FLOAT)


@triton.jit
def _round_off(bits: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    return (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED


@triton.jit
def _encode_float8(
    value: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr
) -> tl.tensor:
    size = tl.minimum(tl.abs(value), LARGEST)
    normal = _round_off(size.to(tl.int32, bitcast=True) - ((127 - BIAS) << 23), 23 - MANTISSA)
    # Adding a number whose last place is one subnormal step makes the adder do the rounding.
    subnormal = (size + 2.0 ** (24 - BIAS - MANTISSA)).to(tl.int32, bitcast=True) & 0x7F
    fields = tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal)
    sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(value == value, fields, 0x7F) | sign).to(tl.uint8)


@triton.jit
def _narrow_to_odd(value: tl.tensor) -> tl.tensor:
    """float64 to float32 such that a second rounding gives what a single one would."""
    nearest = value.to(tl.float32)
    back = nearest.to(tl.float64)
    bits = nearest.to(tl.int32, bitcast=True) - (tl.abs(back) > tl.abs(value)).to(tl.int32)
    return from_bits(bits | (back != value).to(tl.int32))


@triton.jit
def encode(value: tl.tensor, DTYPE: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """The bits of a float32 or float64 `value`, rounded once to the float type DTYPE."""
    if value.dtype == tl.float64 and DTYPE != "float64" and DTYPE != "float32":
        value = _narrow_to_odd(value)
    if ARCH >= 90 and (DTYPE == "float8_e4m3fn" or DTYPE == "float8_e5m2"):
        # On sm_89 Triton would round to float16 first.
        FLOAT8: tl.constexpr = tl.float8e5 if DTYPE == "float8_e5m2" else tl.float8e4nv
        bits = value.to(FLOAT8).to(tl.uint8, bitcast=True)
    elif DTYPE == "float8_e4m3fn":
        bits = _encode_float8(value, 3, 7, 448.0)
    elif DTYPE == "float8_e5m2":
        bits = _encode_float8(value, 2, 15, 57344.0)
    elif DTYPE == "bfloat16":
        if ARCH >= 80:
            bits = value.to(tl.bfloat16).to(tl.uint16, bitcast=True)
        else:
            rounded = _round_off(value.to(tl.uint32, bitcast=True), 16)
            bits = tl.where(value == value, rounded, _NAN >> 16).to(tl.uint16)
    else:
        bits = value.to(_builtin_type(DTYPE)).to(bits_type(DTYPE), bitcast=True)
    return bits


@triton.jit
def round_to_bfloat16(value: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """From float32 to float32. Converting a pair is four times as fast as converting one number."""
    if ARCH >= 80:
        rounded = from_bits(pair_of(tl.full(value.shape, 0.0, tl.float32), value, "bfloat16"))
    else:
        rounded = decode(encode(value, "bfloat16", ARCH), "bfloat16", ARCH)
    return rounded
