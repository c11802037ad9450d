"""What each kernel is compiled for, and the flat list of the variants that ship in the wheel.

A class is a kernel, and becomes a C++ struct. A variant's name is the kernel's, then each field
that differs from its default: `runs-x=int8-out=float16-lanes=8`.
"""

from __future__ import annotations

from itertools import product
from typing import Any, NamedTuple, get_args

from . import arguments
from .dtypes import BYTES, FLOATS, WIDTHS
from .encoders import ENCODERS
from .formats import ROWS, SCALE_TABLE, TABLE, row_with
from .rows import Row

ARCHITECTURES = (75, 80, 90, 100, 120)
_USUAL_GGUF_TYPES = (
    "Q4_0",
    "Q5_0",
    "Q8_0",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
    *(f"Q{bits}_K" for bits in range(2, 7)),
)
_HALVES = ("float16", "bfloat16")


class Runs(NamedTuple):
    """Scales or quantizes, with one scale per run of neighbours."""

    x: str  # to quantize, only the width counts: uint16 stands for float16 and bfloat16
    out: str
    lanes: int  # the elements that a thread handles as one vector. One lane takes any strides
    quantizes: bool = False
    aligned: bool = True  # x is read in vectors, and not one element at a time
    straddles: bool = False  # a run may end inside a vector
    scale: str = "common"  # one dtype, or any of COMMON_SCALES
    zero: str = "common"
    rank: int = 3


class Columns(NamedTuple):
    """The same, with a scale per element that recurs over rows."""

    x: str
    out: str
    lanes: int
    quantizes: bool = False
    aligned: bool = True
    scale: str = "common"
    zero: str = "common"


class Paired(NamedTuple):
    """A product with a scale tensor as large as x."""

    x: str
    scale: str
    lanes: int


class Chain(NamedTuple):
    x: str  # only the widths count
    out: str
    lanes: int
    values: str  # what the program needs: int32, int64, any32 or any64
    aligned: bool = True
    slots: int = 16
    rank: int = 3


class Resident(NamedTuple):
    """quantize_dynamic, on blocks that wait in registers for their scale."""

    x: str
    lanes: int
    span: int  # the elements of one block that a program holds at a time
    rank: int = 4


class Looping(NamedTuple):
    """The same on blocks of any size, which it reads twice."""

    x: str
    lanes: int
    span: int
    aligned: bool = True
    across_blocks: bool = False  # neighbouring threads take neighbouring blocks
    scale_per_lane: bool = False  # the blocks run down the columns
    rank: int = 4


class Settle(NamedTuple):
    rank: int = 4


class Decode(NamedTuple):
    """Dequantizes a packed weight."""

    decoder: str
    rows: int = 1  # that a thread decodes eight neighbours of
    down: bool = False  # it stores vectors down the columns
    aligned: bool = True  # if not, it takes any strides and reads and writes single elements
    bits: int = 0  # per code, if the kernel serves one width alone
    indexed: bool = False  # a table gives each column's group
    nested: bool = False  # the scales are codes too
    looks_up: bool = False  # ids say which rows
    result: str = "common"  # one dtype, or any of FLOATS


class Requantize(NamedTuple):
    """Turns a packed weight into FP8 rows. It is only compiled when it is needed."""

    decoder: str
    parts: int  # of a row
    bits: int = 0
    indexed: bool = False
    nested: bool = False


class Linear(NamedTuple):
    """Multiplies by a packed weight. The fields from `group` on are those of a Product."""

    decoder: str
    x: str
    tokens: int  # that a program takes
    group: int
    bits: int = 0
    down: bool = False
    nested: bool = False
    fp8: bool = False
    indexed: bool = False


class LinearBatch(NamedTuple):
    """As Linear, for many tokens on sm_90. Arrange comes before it, and Total may come after."""

    decoder: str
    x: str
    tokens: int
    group: int
    bits: int = 0
    down: bool = False
    nested: bool = False
    fp8: bool = False


class LinearSingle(NamedTuple):
    """As Linear, for one token."""

    decoder: str
    x: str
    tokens: int
    group: int
    bits: int = 0
    down: bool = False
    nested: bool = False
    fp8: bool = False


class Arrange(NamedTuple):
    """Copies x in the order in which LinearBatch reads it."""

    lanes: int = 1


class Total(NamedTuple):
    """Adds up the sums of programs that each took a part of K."""

    dtype: str
    lanes: int = 1


class Route(NamedTuple):
    """Sorts tokens by their expert."""

    lanes: int = 1


class Fetch(NamedTuple):
    """Copies the chosen experts from the host's memory."""

    lanes: int = 1


class Encode(NamedTuple):
    """Packs a dense weight."""

    encoder: str
    x: str  # only the width counts
    span: int  # the elements of one group that a program holds at a time
    lanes: int = 8


class Attend(NamedTuple):
    """Attention for a few new tokens."""

    dtype: str
    width: int  # a power of two that holds a head


class ChooseExperts(NamedTuple):
    """A mixture's router."""

    dtype: str


class Truncate(NamedTuple):
    """A round of top-k or top-p."""

    lanes: int = 1


Variant = (
    Runs
    | Columns
    | Paired
    | Chain
    | Resident
    | Looping
    | Settle
    | Decode
    | Requantize
    | Linear
    | LinearBatch
    | LinearSingle
    | Arrange
    | Total
    | Route
    | Fetch
    | Encode
    | Attend
    | ChooseExperts
    | Truncate
)
ARGUMENTS: dict[type, Any] = {
    Runs: arguments.RunsArguments(),
    Columns: arguments.ColumnsArguments(),
    Paired: arguments.PairedArguments(),
    Chain: arguments.ChainArguments(),
    Resident: arguments.DynamicArguments(),
    Looping: arguments.DynamicArguments(),
    Settle: arguments.SettleArguments(),
    Decode: arguments.DecodeArguments(),
    Requantize: arguments.RequantizeArguments(),
    Linear: arguments.LinearArguments(),
    LinearBatch: arguments.LinearBatchArguments(),
    LinearSingle: arguments.LinearSingleArguments(),
    Arrange: arguments.ArrangeArguments(),
    Total: arguments.TotalArguments(),
    Route: arguments.RouteArguments(),
    Fetch: arguments.FetchArguments(),
    Encode: arguments.EncodeArguments(),
    Attend: arguments.AttendArguments(),
    ChooseExperts: arguments.ChooseExpertsArguments(),
    Truncate: arguments.TruncateArguments(),
}
_KERNELS: dict[str, Any] = {kind.__name__.lower(): kind for kind in get_args(Variant)}


def name_of(variant: Variant) -> str:
    fields = [
        f"{name}={value if isinstance(value, str) else int(value)}"
        for name, value in variant._asdict().items()
        if value != variant._field_defaults.get(name)
    ]
    return "-".join([type(variant).__name__.lower(), *fields])


def parse(name: str) -> Variant:
    kernel, *fields = name.split("-")
    pairs = (field.split("=") for field in fields)
    return _KERNELS[kernel](
        **{key: int(value) if value.isdigit() else value for key, value in pairs}
    )


def runs_on(variant: Variant, architecture: int) -> bool:
    if isinstance(variant, LinearBatch | Arrange | Total):
        return architecture == 90
    return architecture >= 80 or not isinstance(variant, Linear | LinearSingle | Attend)


def _lanes(*dtypes: str) -> int:
    return 16 // max(WIDTHS[dtype] for dtype in dtypes)


def _affine(x: str, out: str, **fields: Any) -> list[Variant]:
    lanes = _lanes(x, out)
    variants: list[Variant] = [
        Runs(x, out, lanes, **fields),
        Runs(x, out, lanes, straddles=True, **fields),
        Runs(x, out, 1, rank=4, **fields),
        Columns(x, out, lanes, **fields),
    ]
    # Between 8 and 16 bits the arithmetic limits a kernel, so there are more of them.
    if x in BYTES or (fields and (x, out) == ("uint16", "uint8")):
        variants += [
            Runs(x, out, lanes, aligned=False, **fields),
            Columns(x, out, lanes, aligned=False, **fields),
            Runs(x, out, lanes, scale="float32", zero="int8", rank=1, **fields),
        ]
    return variants


def _chain(x_bits: int, out_bits: int, values: str) -> list[Variant]:
    x, out = f"uint{x_bits}", f"uint{out_bits}"
    variants: list[Variant] = [
        Chain(x, out, _lanes(x, out), values),
        Chain(x, out, 1, values, rank=4),
    ]
    if x_bits == 8 and values == "any32":
        variants.append(Chain(x, out, min(_lanes(x, out), 8), values, aligned=False))
    return variants


def _dynamic(x: str) -> list[Variant]:
    return [
        *(Resident(x, 8, 8 << doublings) for doublings in range(13)),
        *(Resident(x, 1, 2 << doublings) for doublings in range(11)),
        Looping(x, 8, 8192),
        Looping(x, 8, 2048, aligned=False),
        *(Looping(x, 1, span) for span in (128, 1024)),
        Looping(x, 1, 16, across_blocks=True),
        *(Looping(x, 8, span, scale_per_lane=True) for span in (4, 8, 32)),
    ]


def _decode(row: Row) -> list[Decode]:
    optional = [part.slot for part in row.parts if part.optional]
    choices = {
        "indexed": (False, True) if TABLE in optional else (False,),
        "nested": (False, True) if SCALE_TABLE in optional else (False,),
    }
    variants: list[Decode] = []
    for indexed, nested in product(*choices.values()):
        plain = Decode(row.decoder, indexed=indexed, nested=nested)
        for cell, bits in product(row.cells, (0, 4) if "bits" in row.options else (0,)):
            variants.append(
                plain._replace(rows=1 if cell == "one" else 8, down=cell == "down", bits=bits)
            )
        if not row.block:  # a file's blocks are aligned
            variants.append(plain._replace(aligned=False))
    lookups = [variant._replace(looks_up=True) for variant in variants if variant.rows == 1]
    return variants + lookups if row.cells else lookups


def _linear(row: Row) -> list[Linear | LinearBatch | LinearSingle]:
    variants: list[Linear | LinearBatch | LinearSingle] = []
    for form, x in product(row.products, _HALVES):
        few = (8, 16, 32) if form.is_common else (8, 16)
        variants += [Linear(row.decoder, x, tokens, *form[:-1]) for tokens in few]
        if not form.indexed:
            many = (64, 128, 256) if form.is_common and not row.packs_rows else (64, 128)
            variants += [LinearBatch(row.decoder, x, tokens, *form[:-2]) for tokens in many]
            variants.append(LinearSingle(row.decoder, x, 1, *form[:-2]))
    return variants


def is_shipped(decoder: str, bits: int, x: str) -> bool:
    """Whether the wheel has such products. Triton compiles the others when they are first used."""
    if row_with(decoder).block:
        return decoder in _USUAL_GGUF_TYPES and x == "bfloat16"
    return bits != 0


def _encode(name: str) -> list[Variant]:
    encoder = ENCODERS[name]
    spans = [64] if encoder.family == "table" else [32, 64, 128, 1024, 4096]
    return [Encode(name, "uint16", span) for span in ([encoder.group] if encoder.group else spans)]


PRODUCTS = [variant for row in ROWS.values() for variant in _linear(row)]
_CHAINS = [
    *((8, out, "any32") for out in (8, 16, 32)),
    *product((16, 32), (8, 16, 32), ("int32", "any32")),
    *((x, out, "int64") for x, out in [(8, 8), (8, 64), (64, 32), (64, 64)]),
]
_GROUPS: list[Any] = [
    *(_affine(x, out) for x, out in product(BYTES + FLOATS, FLOATS)),
    *(
        _affine(x, out, quantizes=True)
        for x, out in product(("uint16", "uint32"), ("uint8", "uint16"))
    ),
    # From 16 bits to 8, inverting a scale of any dtype for every 8 elements would take too long.
    [Runs("uint16", "uint8", 16, quantizes=True)],
    *([Paired(x, scale, _lanes(x, scale)) for scale in (x, "float32")] for x in FLOATS),
    *(_chain(*chain) for chain in _CHAINS),
    *map(_dynamic, ("uint16", "uint32")),
    [Settle()],
    *map(_decode, ROWS.values()),
    [each for each in PRODUCTS if is_shipped(each.decoder, each.bits, each.x)],
    [Route(), Fetch(), Arrange(), *map(Total, _HALVES)],
    *map(_encode, ENCODERS),
    [Attend(*fields) for fields in product(_HALVES, (64, 128, 256, 512))],
    [*map(ChooseExperts, _HALVES), Truncate()],
]
# By name, since tuples of two classes may compare equal.
PRECOMPILED = list({name_of(variant): variant for group in _GROUPS for variant in group}.values())
