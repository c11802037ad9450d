"""A bundle is some tokens that share a matrix. These find them, and store their results."""

import triton
import triton.language as tl

from ..conversions import code_of, decode, encode, width_of
from ..decode.operands import address_of, is_given, load_bits, load_if, row_of, store_bits
from ..facts.arguments import Dense, Member, Tokens


@triton.jit
def member_of(members: tl.tuple, program: tl.tensor) -> Member:
    member = members[0]
    for at in tl.static_range(1, len(members)):
        if program >= members[at].first_program:
            member = members[at]
    return member


@triton.jit
def matrix_of(tokens: Tokens, bundle: tl.tensor) -> tl.tuple:
    """The matrix to read, whether its id is in the stack, and whether routing left it no token."""
    chosen = tl.full((), 0, tl.int64)
    if tokens.experts_dtype == code_of("int64"):
        chosen = tl.load(tokens.experts.to(tl.pointer_type(tl.int64)) + bundle)
    elif tokens.experts_dtype == code_of("int32"):
        chosen = tl.load(tokens.experts.to(tl.pointer_type(tl.int32)) + bundle).to(tl.int64)
    is_known = (chosen >= 0) & (chosen < tokens.matrices)
    return tl.where(is_known, chosen, 0), is_known, (chosen < 0) & (tokens.order.to(tl.uint64) != 0)


@triton.jit
def token_at(tokens: Tokens, bundle: tl.tensor, place: tl.tensor) -> tl.tensor:
    """The row of the result that a place of a bundle stands for, or -1."""
    token = (bundle * tokens.per_bundle + place).to(tl.int32)
    if tokens.order.to(tl.uint64) != 0:
        token = load_bits(tokens.order + 4 * token.to(tl.int64), 4).to(tl.int32, bitcast=True)
    return tl.where((place < tokens.per_bundle) & (token < tokens.count), token, -1)


@triton.jit
def bias_of(
    bias: Dense, wanted: tl.tensor, matrix: tl.tensor, row: tl.tensor, X: tl.constexpr
) -> tl.tensor:
    bits = load_if(is_given(bias) & wanted, row_of(bias, matrix, row), width_of(X))
    return decode(bits, X, 80).to(tl.float32)


@triton.jit
def store_results(
    out: Dense,
    bias: Dense,
    sums: tl.tuple,
    tokens: tl.tuple,
    rows: tl.tuple,
    end: tl.tensor,
    is_known: tl.tensor,
    matrix: tl.tensor,
    X: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A thread's sums of two tokens, for its upper and its lower row, if that is before `end`."""
    biases = [bias_of(bias, is_known & (row < end), matrix, row, X) for row in rows]
    for at in tl.static_range(4):
        row, token = rows[at // 2], tokens[at % 2]
        bits = encode(sums[at] + biases[at // 2], X, ARCH)
        store_bits(address_of(out, 0, token.to(tl.uint32), row), bits, (row < end) & (token >= 0))
