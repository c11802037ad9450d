"""The parts of kernels' run-time arguments. Each class becomes a C++ struct with the same names.

A field's default is its Triton type. A name in braces is a type that the variant chooses. A list
has a part and how often it repeats: a number, or a field of the variant. Kernels read the fields by
name, and C++ must set them all by name and in order.
"""

from __future__ import annotations

from typing import Any, NamedTuple


class Divisor(NamedTuple):
    """What a kernel needs to divide by multiplying. See csrc/core/divider.h."""

    value: Any = "{index}"
    multiplier: Any = "{index}"
    shift: Any = "{index}"


class Axis(NamedTuple):
    """A dimension of an elementwise problem, with each operand's stride in elements."""

    size: Any = Divisor()
    block: Any = Divisor()
    out: Any = "i32"
    x: Any = "i32"
    scale: Any = "i32"
    zero: Any = "i32"


class Space(NamedTuple):
    """The elements from `begin` to `end`, counted along `dims`, innermost first."""

    dims: Any = [Axis(), "rank"]
    begin: Any = "i32"
    end: Any = "i32"


class Parameter(NamedTuple):
    """Scales or zero points. `value` stands in for a missing tensor."""

    address: Any = "*u8"
    dtype: Any = "i32"
    value: Any = "{compute}"


class Target(NamedTuple):
    """What quantizing reads and writes. Dtypes of one width share a variant."""

    source: Any = "i32"
    dtype: Any = "i32"
    lowest: Any = "fp32"
    highest: Any = "fp32"


class Matrices(NamedTuple):
    """A tensor of a packed weight. Strides are in bytes."""

    address: Any = "*u8"
    stack_stride: Any = "{offset}"
    row_stride: Any = "{offset}"
    column_stride: Any = "{offset}"
    dtype: Any = "i32"


class Dense(NamedTuple):
    """The same for a tensor that may be too large for 32 bits."""

    address: Any = "*u8"
    stack_stride: Any = "i64"
    row_stride: Any = "i64"
    column_stride: Any = "i64"
    dtype: Any = "i32"


class LongDivisor(NamedTuple):
    multiplier: Any = "u64"
    shift: Any = "u64"


class PackedWeight(NamedTuple):
    """The fields of csrc/core/weight.h. A missing tensor has the address 0."""

    codes: Any = Matrices()
    scales: Any = Matrices()
    zeros: Any = Matrices()
    table: Any = Matrices()
    outer_scales: Any = Matrices()
    scale_table: Any = Matrices()
    group: Any = Divisor()  # in the unit that the kernel counts columns in
    group_in_elements: Any = LongDivisor()
    row_group: Any = Divisor()
    rows: Any = "u32"
    columns: Any = "i64"
    row_bytes: Any = "u32"  # of the codes
    block_stride: Any = "{offset}"
    books: Any = "*u8"
    groups: Any = "u32"
    bits: Any = "u32"
    flags: Any = "u32"
    constant: Any = "fp32"


class Tokens(NamedTuple):
    """The rows of a product's result, in bundles that each have one matrix."""

    x: Any = "*u8"
    x_stride: Any = "i64"  # in bytes
    per_row: Any = Divisor()  # the tokens that share a row of x
    count: Any = "i32"
    per_bundle: Any = "u32"
    order: Any = "*u8"  # if given, the token in each place of each bundle, as int32
    experts: Any = "*u8"  # if it has a dtype, each bundle's matrix
    experts_dtype: Any = "i32"
    matrices: Any = "i32"


class Member(NamedTuple):
    """One of the weights that a launch multiplies the same tokens by."""

    out: Any = Dense()
    bias: Any = Dense()
    weight: Any = PackedWeight()
    first_program: Any = "u32"


class Norm(NamedTuple):
    """The fields of csrc/core/norm.h. Without a weight there is none."""

    weight: Any = "*u8"
    epsilon: Any = "fp32"
    added: Any = "fp32"
    rounds_first: Any = "i32"


class Gate(NamedTuple):
    """`x / (1 + 2 ** (linear * x + cubic * x ** 3)) * up`, if `up` is given."""

    up: Any = "*u8"
    up_stride: Any = "i64"  # in bytes
    linear: Any = "fp32"
    cubic: Any = "fp32"


class Heads(NamedTuple):
    """A tensor [batch, heads, tokens, width] with contiguous rows. Strides are in bytes."""

    address: Any = "*u8"
    batch_stride: Any = "i64"
    head_stride: Any = "i64"
    token_stride: Any = "i64"


class Ring(NamedTuple):
    """The fields of csrc/core/attention.h. If `place` is given, it holds the five before it."""

    key_cache: Any = "*u8"
    value_cache: Any = "*u8"
    room: Any = "i32"
    mask: Any = "*u8"
    mask_length: Any = "i32"
    place: Any = "*i64"


class Scoring(NamedTuple):
    scale: Any = "fp32"
    cap: Any = "fp32"  # 0 for none
    window: Any = "i32"
    sinks: Any = "*u8"
    sinks_dtype: Any = "i32"


class Rotation(NamedTuple):
    """The fields of csrc/core/attention.h."""

    cosines: Any = "*u8"
    sines: Any = "*u8"
    batch_stride: Any = "i64"
    token_stride: Any = "i64"
    half: Any = "i32"
    angles: Any = "i32"


def types_of(fields: Any, variant: Any, **choices: str) -> Any:
    """With every choice made, and each list as a tuple."""
    if isinstance(fields, str):
        return fields.format(**choices)
    if isinstance(fields, list):
        part, count = fields
        count = getattr(variant, count) if isinstance(count, str) else count
        return (types_of(part, variant, **choices),) * count
    return fields._make(types_of(field, variant, **choices) for field in fields)
