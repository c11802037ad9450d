"""Each token times its expert without tensor cores: for float32, for sm_75, and for odd layouts.

It takes its values from the decoders of `dequantize`, so it reads every format.
"""

import triton
import triton.language as tl

from ..conversions import decode, encode, width_of
from ..decode.kernel import decode_cell
from ..decode.operands import Cell, address_of, columns_of, lanes, load_bits, store_bits
from ..facts.arguments import Dense, Divisor, PackedWeight, Tokens
from ..indexing import quotient
from .bundles import bias_of, matrix_of


@triton.jit
def _sums_by_octets(
    x: tl.tensor,
    weight: PackedWeight,
    matrix: tl.tensor,
    top: tl.tensor,
    DECODE: tl.constexpr,
    FIELDS: tl.constexpr,
    FORM: tl.constexpr,
    FLAT: tl.constexpr,
    X: tl.constexpr,
    THREADS: tl.constexpr,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """The THREADS of a row take its octets in turn."""
    WIDTH: tl.constexpr = width_of(X)
    thread = tl.arange(0, ROWS * THREADS).to(tl.uint32)
    row = tl.minimum(top + thread // THREADS, weight.rows - 1)
    if FLAT:  # its blocks run on from matrix to matrix
        row += matrix * weight.rows
    octets = ((weight.columns + 7) // 8).to(tl.uint32)
    sums = tl.zeros([8, ROWS * THREADS], tl.float32)
    for first in range(0, octets.to(tl.int32), THREADS):
        wanted = first + thread % THREADS
        octet = tl.minimum(wanted, octets - 1)
        if FORM.aligned:
            bits, inside = load_bits(x + octet * 8 * WIDTH, WIDTH, "row"), wanted < octets
        else:
            bits = load_bits(x + columns_of(octet, weight) * WIDTH, WIDTH)
            inside = wanted * 8 + lanes() < weight.columns
        values = decode_cell(weight, Cell(matrix, row, row, octet), DECODE, FIELDS, FORM, ARCH)
        factors = decode(bits, X, ARCH).to(tl.float32)
        sums = tl.where(inside, tl.fma(values.to(tl.float32), factors, sums), sums)
    return tl.sum(tl.reshape(tl.sum(sums, 0), (ROWS, THREADS)), 1)


@triton.jit
def _sums_by_words(
    x: tl.tensor,
    transposed: PackedWeight,
    matrix: tl.tensor,
    top: tl.tensor,
    DECODE: tl.constexpr,
    FORM: tl.constexpr,
    X: tl.constexpr,
    THREADS: tl.constexpr,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """AWQ's word holds a column of eight rows. Their THREADS take the columns in turn."""
    WIDTH: tl.constexpr = width_of(X)
    WORDS: tl.constexpr = ROWS // 8
    thread = tl.arange(0, WORDS * THREADS).to(tl.uint32)
    word = tl.minimum(top // 8 + thread % WORDS, (transposed.columns // 8 - 1).to(tl.uint32))
    sums = tl.zeros([8, WORDS * THREADS], tl.float32)
    for first in range(0, transposed.rows.to(tl.int32), THREADS):
        wanted = first + thread // WORDS
        column = tl.minimum(wanted, transposed.rows - 1)
        values = DECODE(transposed, Cell(matrix, column, column, word), FORM, ARCH)
        factors = decode(load_bits(x + column * WIDTH, WIDTH), X, ARCH).to(tl.float32)
        sums = tl.where(wanted < transposed.rows, tl.fma(values, factors[None, :], sums), sums)
    totals = tl.sum(tl.reshape(sums, (8, THREADS, WORDS)), 1)
    return tl.reshape(tl.permute(totals, (1, 0)), (ROWS,))


@triton.jit
def linear_scalar(
    out: Dense,
    bias: Dense,
    tokens: Tokens,
    weight: PackedWeight,
    programs_per_token: Divisor,
    DECODE: tl.constexpr,
    FIELDS: tl.constexpr,
    FORM: tl.constexpr,
    FLAT: tl.constexpr,
    X: tl.constexpr,
    THREADS: tl.constexpr,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program has one token and ROWS rows.

    Past the last row or column, a thread decodes that one again, and its products are dropped.
    """
    program = tl.program_id(0).to(tl.uint32)
    token = quotient(program, programs_per_token)
    top = (program - token * programs_per_token.value) * ROWS
    matrix, is_known, _ = matrix_of(tokens, token)
    matrix = matrix.to(tl.uint32)
    x = tokens.x + quotient(token, tokens.per_row) * tokens.x_stride
    rows = top + tl.arange(0, ROWS).to(tl.uint32)
    if FORM.packs_rows and FORM.aligned:
        totals = _sums_by_words(x, weight, matrix, top, DECODE, FORM, X, THREADS, ROWS, ARCH)
        is_row = rows < weight.columns
    else:
        totals = _sums_by_octets(
            x, weight, matrix, top, DECODE, FIELDS, FORM, FLAT, X, THREADS, ROWS, ARCH
        )
        is_row = rows < weight.rows
    totals = tl.where(is_known, totals + bias_of(bias, is_row, matrix, rows, X), 0)
    store_bits(address_of(out, 0, token, rows), encode(totals, X, ARCH), is_row)
