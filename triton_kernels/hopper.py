"""Instructions that only sm_90 has. Like those of ptx.py, each is emulated in the tests."""

import triton
import triton.language as tl

from .ptx import constant, for_dtype


@triton.jit
def set_up(signal: tl.tensor, wanted: tl.tensor) -> None:
    """Eight bytes of shared memory, which tell when a bulk copy has arrived. One thread does it."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p mbarrier.init.shared::cta.b64 [$1], 1; "
        "@p fence.proxy.async.shared::cta; }",
        "=r,r,r,~{memory}",
        [signal, wanted.to(tl.uint32)],
        tl.uint32,
        False,
        1,
    )


@triton.jit
def start_bulk_copy(
    target: tl.tensor, source: tl.tensor, SIZE: tl.constexpr, signal: tl.tensor, wanted: tl.tensor
) -> None:
    """To shared memory. One thread starts it, after all have waited for the signal's last copy."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $5, 0; "
        "@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$4], $3; "
        "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[$1], [$2], $3, [$4]; }",
        "=r,r,l,r,r,r,~{memory}",
        [target, source.to(tl.uint64), constant(SIZE), signal, wanted.to(tl.uint32)],
        tl.uint32,
        False,
        1,
    )


@triton.jit
def wait_for(signal: tl.tensor, parity: tl.tensor) -> None:
    """The last bulk copy. `parity` is that of the number of copies before it."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; "
        "@!p bra again; }",
        "=r,r,r,~{memory}",
        [signal, parity],
        tl.uint32,
        False,
        1,
    )


@triton.constexpr_function
def _four_products(sums: int) -> str:
    """The operands are the new sums, the old ones, 16 pairs of `left` and 4 descriptors."""

    def listed(first: int, count: int) -> str:
        return "{" + ", ".join(f"${first + at}" for at in range(count)) + "}"

    products = "".join(
        f"wgmma.mma_async.sync.aligned.m64n{2 * sums}k16.f32.HALF.HALF {listed(0, sums)}, "
        f"{listed(2 * sums + 4 * at, 4)}, ${2 * sums + 16 + at}, 1, 1, 1, 0; "
        for at in range(4)
    )
    return (
        f"wgmma.fence.sync.aligned; {products}"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;"
    )


@triton.constexpr_function
def _in_place(sums: int, others: str = "") -> str:
    return "=f," * sums + "".join(f"{at}," for at in range(sums)) + others + "~{memory}"


@triton.constexpr_function
def _floats(count: int) -> tuple[tl.dtype, ...]:
    return (tl.float32,) * count


@triton.jit
def start_products(left: tl.tuple, right: tl.tensor, sums: tl.tuple, X: tl.constexpr) -> tl.tuple:
    """Starts `left @ right + sums` over 64 columns, and waits for the call before this one.

    `left` is four of `ptx.mma`'s `a`, and `sums` one of its `c` for each eight tokens. `right` is
    in shared memory, as [8 octets, tokens, 8]. Only this and `after_products` may touch the result.
    """
    TOKENS: tl.constexpr = 2 * len(sums)
    operands = sums + left
    for octet in tl.static_range(0, 8, 2):
        # In units of 16 bytes: the start, the way to the next octet, and to the next eight tokens.
        descriptor = right // 16 % 0x4000 + (octet * TOKENS + (TOKENS << 16))
        operands += (descriptor.to(tl.uint64) | 8 << 32,)
    TEXT: tl.constexpr = for_dtype(_four_products(len(sums)), X)
    KINDS: tl.constexpr = _in_place(len(sums), "r," * 16 + "l," * 4)
    return tl.inline_asm_elementwise(TEXT, KINDS, operands, _floats(len(sums)), False, 1)


@triton.jit
def after_products(sums: tl.tuple) -> tl.tuple:
    TEXT: tl.constexpr = "wgmma.wait_group.sync.aligned 0;"
    return tl.inline_asm_elementwise(TEXT, _in_place(len(sums)), sums, _floats(len(sums)), False, 1)
