"""The run-time arguments of each kernel. Each class becomes a C++ struct with the same names.

A field's default is its Triton type. A name in braces is a type that the variant chooses, and a
list repeats. Kernels read the fields by name, and C++ must set them all by name and in order.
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

    dims: Any = [Axis()]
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


class RunsArguments(NamedTuple):
    out: Any = "*{out}"
    x: Any = "*{x}"
    space: Any = Space()
    scale: Any = Parameter()
    zero: Any = Parameter()
    target: Any = Target()


class ColumnsArguments(NamedTuple):
    out: Any = "*{out}"
    x: Any = "*{x}"
    space: Any = Space()
    scale: Any = Parameter()
    zero: Any = Parameter()
    target: Any = Target()
    period: Any = "i32"
    repeats: Any = "i32"
    out_step: Any = "i32"
    x_step: Any = "i32"


class PairedArguments(NamedTuple):
    out: Any = "*{out}"
    x: Any = "*{x}"
    space: Any = Space()
    scale: Any = "*{scale}"


class Operation(NamedTuple):
    """The header's bytes are the source dtype, the target dtype, a shift and the divisor's sign."""

    header: Any = "i32"
    operand: Any = "{word}"


class ChainArguments(NamedTuple):
    out: Any = "*{out}"
    x: Any = "*{x}"
    space: Any = Space()
    length: Any = "i32"
    program: Any = [Operation()]


class BlockAxis(NamedTuple):
    """A dimension of quantize_dynamic, in vectors."""

    blocks: Any = Divisor()
    block: Any = Divisor()
    last: Any = "u32"
    out: Any = "u32"
    x: Any = "u32"
    scale: Any = "u32"


class DynamicArguments(NamedTuple):
    out: Any = "*u8"
    x: Any = "*{x}"
    scales_out: Any = "*fp32"
    dims: Any = [BlockAxis()]
    blocks: Any = "u32"
    places: Any = "u32"
    target: Any = Target()
    share: Any = "u32"
    finishes: Any = "i32"


class SettleArguments(NamedTuple):
    scales: Any = "*fp32"
    space: Any = Space()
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


class DecodeArguments(NamedTuple):
    result: Any = Dense()
    weight: Any = PackedWeight()
    ids: Any = Dense()  # to look up: the weight's row for each of the result's
    cells: Any = "u32"
    minors: Any = "u32"
    majors: Any = "u32"
    patches_across: Any = Divisor()
    patches_down: Any = Divisor()


class RequantizeArguments(NamedTuple):
    codes: Any = "*u8"
    scales: Any = "*fp32"
    weight: Any = PackedWeight()


class Tokens(NamedTuple):
    """The rows of a product's result, in slots that each have one matrix."""

    x: Any = "*u8"
    x_stride: Any = "i64"  # in bytes
    per_row: Any = Divisor()  # the tokens that share a row of x
    count: Any = "i32"
    per_slot: Any = "u32"
    order: Any = "*u8"  # if given, the token in each place of each slot, as int32
    experts: Any = "*u8"  # if it has a dtype, each slot's matrix
    experts_dtype: Any = "i32"
    matrices: Any = "i32"


class Member(NamedTuple):
    """One of the weights that a launch multiplies the same tokens by."""

    out: Any = Dense()
    bias: Any = Dense()
    weight: Any = PackedWeight()
    first_program: Any = "u32"  # of each slot's


class LinearArguments(NamedTuple):
    tokens: Any = Tokens()
    members: Any = [Member()]
    programs_per_slot: Any = Divisor()
    halvings: Any = "u32"
    is_settled: Any = "i32"  # the weights may be read while the kernel before still runs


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


class LinearSingleArguments(NamedTuple):
    tokens: Any = Tokens()
    members: Any = [Member()]
    programs_per_slot: Any = Divisor()
    halvings: Any = "u32"
    is_settled: Any = "i32"
    norm: Any = Norm()
    gate: Any = Gate()
    residual: Any = "*u8"  # contiguous


class ArrangeArguments(NamedTuple):
    arranged: Any = "*u32"
    tokens: Any = Tokens()
    columns: Any = "u32"
    steps: Any = Divisor()
    width: Any = "u32"  # the neighbouring elements that a thread of the product decodes at once


class LinearBatchArguments(NamedTuple):
    out: Any = Dense()  # with several parts, a stack of their float32 sums
    bias: Any = Dense()
    tokens: Any = Tokens()
    arranged: Any = "*u8"
    weight: Any = PackedWeight()
    programs_per_slot: Any = Divisor()
    parts: Any = Divisor()  # the programs that share a tile
    is_settled: Any = "i32"


class TotalArguments(NamedTuple):
    out: Any = Dense()
    bias: Any = Dense()
    sums: Any = "*fp32"  # [parts, tokens, rows]
    parts: Any = "i32"
    count: Any = "u32"  # of one part's sums
    rows: Any = Divisor()


class RouteArguments(NamedTuple):
    order: Any = "*i32"
    experts: Any = "*i32"
    ids: Any = "*u8"
    dtype: Any = "i32"
    count: Any = "i32"
    matrices: Any = "i32"
    per_slot: Any = "i32"


class FetchArguments(NamedTuple):
    target: Any = "*u32"
    source: Any = "*u32"
    words: Any = "i32"
    ids: Any = "*u8"
    dtype: Any = "i32"
    count: Any = "i32"
    matrices: Any = "i32"


class EncodeArguments(NamedTuple):
    out: Any = "*u8"
    x: Any = "*{x}"
    scales: Any = "*u8"
    zero_points: Any = "*u8"
    global_scales: Any = "*fp32"
    groups: Any = "i64"
    groups_per_matrix: Any = "i64"
    group: Any = "i32"
    dtype: Any = "i32"
    symmetric: Any = "i32"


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


class AttendArguments(NamedTuple):
    result: Any = Heads()
    q: Any = Heads()
    k: Any = Heads()
    v: Any = Heads()
    ring: Any = Ring()
    scoring: Any = Scoring()
    rotation: Any = Rotation()
    query_norm: Any = Norm()
    key_norm: Any = Norm()
    lengths: Any = "*i64"
    length_stride: Any = "i64"
    tokens: Any = "i32"
    key_heads: Any = "i32"
    group: Any = "i32"
    key_width: Any = "i32"
    value_width: Any = "i32"
    most_parts: Any = "i32"
    workspace: Any = "*fp32"
    arrivals: Any = "*i32"


class ChooseExpertsArguments(NamedTuple):
    scores: Any = "*u8"  # float32 after a softmax, else of the dtype of the logits
    ids: Any = "*i64"
    tokens: Any = "*u16"
    weight: Any = "*u16"
    bias: Any = "*u16"
    logits: Any = "*u16"
    arrivals: Any = "*i32"
    experts: Any = "i32"
    columns: Any = "i32"
    chosen: Any = "i32"
    takes_softmax: Any = "i32"


class TruncateArguments(NamedTuple):
    result: Any = "*fp32"
    scores: Any = "*fp32"
    row_stride: Any = "i64"
    length: Any = "i32"
    count: Any = "i32"
    dropped_share: Any = "fp32"
    round: Any = "i32"
    tops: Any = "*fp32"
    findings: Any = "*i64"


def types_of(fields: Any, repeats: dict[str, int], **choices: str) -> Any:
    """With every choice made, and each list as a tuple of as many as `repeats` says."""
    if isinstance(fields, str):
        return fields.format(**choices)
    return fields._make(
        (types_of(field[0], repeats, **choices),) * repeats[name]
        if isinstance(field, list)
        else types_of(field, repeats, **choices)
        for name, field in fields._asdict().items()
    )
