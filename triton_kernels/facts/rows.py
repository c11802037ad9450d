"""What a row of formats.py is made of.

A formula is a function of `w`, which has the weight's options and earlier `Let`s by name, and
`w.size(slot, dim)`, `w.rank(slot)`, `w.has(slot)` and `w.itemsize`, that of the
codes. Python calls it on numbers, and headers.py on objects that write C++. So it may use only
arithmetic, comparisons, `&`, `|` and the functions here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

Formula = Callable[[Any], Any]
MOST_ELEMENTS = 2**33  # of one matrix: kernels count groups of eight in 32 bits


class Written:
    """Stands in for a number while headers.py turns a formula into C++."""

    up: Any
    pick: Any


def up(size: Any, step: Any) -> Any:
    """How many steps cover a size."""
    return size.up(step) if isinstance(size, Written) else (size + step - 1) // step


def pick(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if isinstance(condition, Written):
        return condition.pick(chosen, otherwise)
    return chosen if condition else otherwise


class Let(NamedTuple):
    """Gives a number a name. Decoders see those that csrc/core/weight.h has a field for."""

    name: str
    formula: Formula


class Rule(NamedTuple):
    holds: Formula
    otherwise: str  # the error, with names in braces


class Part(NamedTuple):
    """One tensor of a format."""

    slot: int
    name: str
    dtypes: tuple[str, ...]
    # What its last dimensions run along, such as "KN". Those before them are the weight's stack.
    # With none, any dense shape will do that has the right number of elements for each matrix.
    axes: str
    sizes: Formula  # a tuple: one per axis, or that number
    optional: bool = False
    when: Formula = lambda w: True  # of two parts in one slot, which applies
    shared: bool = False  # one copy may serve the whole stack, and a single value lie on the CPU
    stream: str = ""  # the axis along which its words are one stream of `bits`-bit fields


class Product(NamedTuple):
    """Weights that a GPU multiplies by without dequantizing them. The first that fits is taken."""

    group: int  # the weight's groups are multiples of this many columns
    bits: int = 0  # per code, or 0 for any
    down: bool = False  # the codes are contiguous along N
    nested: bool = False
    fp8: bool = False
    indexed: bool = False  # a table gives each column's group
    is_common: bool = False  # it also has a kernel for 32 tokens


class Row(NamedTuple):
    """A format. The fields after `parts` describe its decoders."""

    name: str
    family: str  # formats of one family share their decoders
    options: tuple[str, ...]
    steps: tuple[Let | Rule, ...]  # they must name N and K
    parts: tuple[Part, ...]  # the codes come first
    least_rank: int = 2  # of the codes
    # The weight's shape follows the options, and every part runs over its flattened elements.
    flat: bool = False
    block_axis: int = 0  # the codes may have a last axis of this many bytes, one block's
    packs_rows: bool = False  # a word holds neighbours along N, not along K
    has_biases: bool = False  # a value is `code * scale + bias`
    alignment: int = 4  # of the codes, for a GPU's quick kernels
    # What a GPU thread can decode at once: one row, or eight that it stores across or down.
    cells: tuple[str, ...] = ("one",)
    read_by_eight: tuple[int, ...] = ()  # for eight rows, these must be dense along N
    products: tuple[Product, ...] = ()  # others are dequantized first
    block: Block | None = None

    @property
    def decoder(self) -> str:
        return self.name if self.block else self.family


class Block(NamedTuple):
    """A GGUF type: rows are blocks that hold their own scales."""

    number: int  # in GGUF files
    elements: int
    fields: dict[str, int]  # in order, with their bytes
    group: int = 32  # elements that share a scale, or 32 if more do
    codebook: bool = False
    dtype: str | None = None  # if the type is an ordinary float

    @property
    def size(self) -> int:
        return sum(self.fields.values())

    @property
    def offsets(self) -> dict[str, int]:
        sizes = list(self.fields.values())
        return {name: sum(sizes[:at]) for at, name in enumerate(self.fields)}
