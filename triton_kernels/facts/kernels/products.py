"""The products with a packed weight, and the small kernels around them."""

from __future__ import annotations

from itertools import product
from typing import Any, NamedTuple

from ..arguments import Dense, Divisor, Gate, Member, Norm, PackedWeight, Tokens
from ..codes import LINEAR_MEMBERS, LINEAR_WARPS
from ..formats import ROWS, row_with
from .layout import MOST_SHARED_BYTES, ProductVariant, layout_of
from .row import HALVES, Kernel, Tile, device_code, register
from .weights import row_decoder_of

_SM_90_ALONE = range(90, 91)
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each program
# The weights of popular checkpoints, each with the dtype in which those load: a decoder, a group,
# bits, and the switches that are on.
_POPULAR: dict[str, list[tuple[Any, ...]]] = {
    "bfloat16": [
        *((name, 32, 0) for name in ("Q4_0", "Q8_0", "Q4_K", "Q5_K")),
        ("Q6_K", 16, 0),
        ("bnb4", 64, 4, "nested"),
        ("mxfp4", 32, 4),
        ("stream", 128, 4),
        ("affine", 128, 8, "fp8"),
    ],
    "float16": [("awq", 128, 4, "down"), ("stream", 128, 4, "down")],
}
_USUAL_GGUF_TYPES = (
    "Q4_0",
    "Q5_0",
    "Q8_0",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
    *(f"Q{bits}_K" for bits in range(2, 7)),
)


class Linear(ProductVariant):
    """Multiplies a few tokens by a packed weight."""


class LinearBatch(ProductVariant):
    """For many tokens on sm_90. Arrange comes before it, and Total may come after."""


class LinearSingle(ProductVariant):
    """For one token."""


def _every_product() -> list[ProductVariant]:
    variants: list[ProductVariant] = []
    for row in ROWS.values():
        for form, x in product(row.products, HALVES):
            sizes: dict[type, tuple[int, ...]] = {
                Linear: (8, 16, 32) if form.is_common else (8, 16)
            }
            if not form.indexed:
                has_256 = form.is_common and not row.packs_rows
                sizes |= {LinearBatch: (64, 128, 256) if has_256 else (64, 128), LinearSingle: (1,)}
            variants += [
                kind(row.decoder, x, tokens, *form[:-1]) for kind in sizes for tokens in sizes[kind]
            ]
    return variants


def _is_shipped(variant: ProductVariant) -> bool:
    """Each takes seconds to build. So most weights have only the kernel that generates."""
    switches = [name for name, value in variant._asdict().items() if value is True]
    if (variant.decoder, variant.group, variant.bits, *switches) in _POPULAR[variant.x]:
        return True
    if variant.tokens != (8 if variant.indexed else 1):
        return False
    if row_with(variant.decoder).block:
        return variant.decoder in _USUAL_GGUF_TYPES and variant.x == "bfloat16"
    return variant.bits != 0 and (variant.x == "bfloat16" or variant.down)  # GPTQ and AWQ


PRODUCTS = _every_product()


def _shipped(kind: type) -> list[ProductVariant]:
    return [each for each in PRODUCTS if type(each) is kind and _is_shipped(each)]


def _constants(variant: ProductVariant, tile: Tile) -> dict[str, Any]:
    return device_code("decode.forms.terms_of")(variant) | {"FORM": layout_of(variant, tile)}


def _types(variant: Any) -> dict[str, str]:
    return {"index": "u32", "offset": "i64"}


def _on_small_cores(variant: ProductVariant, tile: Tile) -> Tile:
    """If the registers let two programs share a core, so must the shared memory.

    With one stage a warp waits for its own copies, but the core has twice as many others.
    """
    for choice in [tile, tile._replace(stages=1)] * (tile.registers <= 128):
        if 2 * layout_of(variant, choice).shared_bytes + _RESERVED_BYTES <= MOST_SHARED_BYTES:
            return choice
    return tile


class LinearArguments(NamedTuple):
    tokens: Any = Tokens()
    members: Any = [Member(), LINEAR_MEMBERS]
    programs_per_bundle: Any = Divisor()
    halvings: Any = "u32"
    is_settled: Any = "i32"


def _few_tokens_tiles(variant: Linear) -> list[Tile]:
    """`depth` is the quarters of a step's x that are loaded ahead."""

    def suits(tile: Tile) -> bool:
        layout = layout_of(variant, tile)
        fits = layout.shared_bytes <= MOST_SHARED_BYTES and layout.groups_ahead > 0
        sixteens = 2 if layout.packs_rows else 1 if layout.indexed else tile.repeats
        return fits and tile.repeats == sixteens

    # Fewer registers would spill, and more would only keep a second program off the core.
    tiles = [
        Tile(LINEAR_WARPS, depth, sixteens, 128 if variant.tokens * sixteens <= 16 else 255)
        for depth, sixteens in product((1, 2, 4), (1, 2))
    ]
    return [*filter(suits, tiles)]


def _few_tokens_tile(variant: Linear) -> Tile:
    depth, repeats = 4 if variant.tokens == 8 else 2, 2 if variant.tokens > 16 else 1
    return max(
        _few_tokens_tiles(variant), key=lambda tile: (tile.depth == depth, tile.repeats == repeats)
    )


register(
    Kernel(
        Linear,
        LinearArguments,
        "linear.kernel.linear",
        shipped=_shipped(Linear),
        tile=_few_tokens_tile,
        constants=_constants,
        types=_types,
        candidates=_few_tokens_tiles,
        on_small_cores=_on_small_cores,
        architectures=range(80, 1000),
        newest_ptx=80,
    )
)


class LinearSingleArguments(NamedTuple):
    tokens: Any = Tokens()
    members: Any = [Member(), LINEAR_MEMBERS]
    programs_per_bundle: Any = Divisor()
    halvings: Any = "u32"
    is_settled: Any = "i32"
    norm: Any = Norm()
    gate: Any = Gate()
    residual: Any = "*u8"


def _single_tile(variant: LinearSingle) -> Tile:
    """A third program on a core would leave other cores idle."""
    if row_with(variant.decoder).packs_rows:
        return Tile(LINEAR_WARPS, repeats=2, registers=255)
    return Tile(LINEAR_WARPS, registers=128)


register(
    Kernel(
        LinearSingle,
        LinearSingleArguments,
        "linear.single.linear_single",
        shipped=_shipped(LinearSingle),
        tile=_single_tile,
        constants=_constants,
        types=_types,
        on_small_cores=_on_small_cores,
        architectures=range(80, 1000),
        newest_ptx=80,
    )
)


class LinearBatchArguments(NamedTuple):
    out: Any = Dense()  # with several parts, a stack of their float32 sums
    bias: Any = Dense()
    tokens: Any = Tokens()
    arranged: Any = "*u8"
    weight: Any = PackedWeight()
    programs_per_bundle: Any = Divisor()
    parts: Any = Divisor()  # the programs that share a tile
    is_settled: Any = "i32"


def _batch_tile(variant: LinearBatch) -> Tile:
    """128 rows. `depth` is the chunks in which a step's x comes."""
    if row_with(variant.decoder).packs_rows:
        return Tile(4, 1, 2, 255)
    # With 64 tokens, two programs may share a core.
    return Tile(8, 4 if variant.tokens > 128 else 1, 1, 128 if variant.tokens == 64 else 255)


register(
    Kernel(
        LinearBatch,
        LinearBatchArguments,
        "linear.batch.linear_batch",
        shipped=_shipped(LinearBatch),
        tile=_batch_tile,
        constants=_constants,
        types=_types,
        architectures=_SM_90_ALONE,
    )
)


class LinearScalar(NamedTuple):
    """Multiplies by experts without tensor cores. The fields after `threads` are Decode's."""

    decoder: str
    x: str
    threads: int = 32  # that share a row. GGUF's decoders need a whole warp
    aligned: bool = True
    bits: int = 0
    indexed: bool = False
    nested: bool = False


class LinearScalarArguments(NamedTuple):
    out: Any = Dense()
    bias: Any = Dense()
    tokens: Any = Tokens()
    weight: Any = PackedWeight()
    programs_per_token: Any = Divisor()


def _scalar_constants(variant: LinearScalar, tile: Tile) -> dict[str, Any]:
    row = row_with(variant.decoder)
    rows_per_thread = 8 if row.packs_rows and variant.aligned else 1
    return row_decoder_of(variant) | {
        "FLAT": row.flat,
        "X": variant.x,
        "THREADS": variant.threads,
        "ROWS": 32 * tile.warps // variant.threads * rows_per_thread,
    }


register(
    Kernel(
        LinearScalar,
        LinearScalarArguments,
        "linear.scalar.linear_scalar",
        shipped=[],
        tile=Tile(8),
        constants=_scalar_constants,
        types=lambda variant: {"index": "u32", "offset": "u32" if variant.aligned else "i64"},
    )
)


class Arrange(NamedTuple):
    """Copies x in the order in which LinearBatch reads it."""


class ArrangeArguments(NamedTuple):
    arranged: Any = "*u32"
    tokens: Any = Tokens()
    columns: Any = "u32"
    steps: Any = Divisor()
    width: Any = "u32"


register(
    Kernel(
        Arrange,
        ArrangeArguments,
        "linear.workspace.arrange",
        shipped=[Arrange()],
        types=_types,
        architectures=_SM_90_ALONE,
    )
)


class Total(NamedTuple):
    """Adds up the sums of programs that each took a part of K."""

    dtype: str


class TotalArguments(NamedTuple):
    out: Any = Dense()
    bias: Any = Dense()
    sums: Any = "*fp32"  # [parts, tokens, rows]
    parts: Any = "i32"
    count: Any = "u32"  # of one part's sums
    rows: Any = Divisor()


register(
    Kernel(
        Total,
        TotalArguments,
        "linear.workspace.total",
        shipped=[*map(Total, HALVES)],
        constants=lambda variant, tile: {"X": variant.dtype},
        types=_types,
        architectures=_SM_90_ALONE,
    )
)


class Route(NamedTuple):
    """Sorts tokens by their expert."""


class RouteArguments(NamedTuple):
    order: Any = "*i32"
    experts: Any = "*i32"
    ids: Any = "*u8"
    dtype: Any = "i32"
    count: Any = "i32"
    matrices: Any = "i32"
    per_bundle: Any = "i32"


register(Kernel(Route, RouteArguments, "linear.routing.route", shipped=[Route()]))


class Fetch(NamedTuple):
    """Copies the chosen experts from the host's memory."""


class FetchArguments(NamedTuple):
    target: Any = "*u32"
    source: Any = "*u32"
    words: Any = "i32"
    ids: Any = "*u8"
    dtype: Any = "i32"
    count: Any = "i32"
    matrices: Any = "i32"


register(
    Kernel(
        Fetch,
        FetchArguments,
        "linear.fetching.fetch",
        shipped=[Fetch()],
        aligned=["target", "source"],
    )
)
