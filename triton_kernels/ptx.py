"""Instructions that Triton has no word for. tests/support/instructions.py emulates each.

They work on tensors whose last axis is the program's threads. A pair is a word of two halves.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def for_dtype(template: str, x: str) -> str:
    return template.replace("HALF", {"float16": "f16", "bfloat16": "bf16"}[x])


@triton.jit
def constant(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full((), VALUE, tl.uint32)


@triton.jit
def _of_three(TEXT: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def pick_bytes(first: tl.tensor, second: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each of the selector's low four nibbles, from 0 to 7, names a byte of the two words."""
    return _of_three("prmt.b32 $0, $1, $2, $3;", first, second, selector)


@triton.jit
def masked_or(word: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """`word & MASK | BITS`, for which the assembler would take two instructions."""
    return _of_three("lop3.b32 $0, $1, $2, $3, 0xEA;", word, constant(MASK), constant(BITS))


@triton.jit
def funnel(low: tl.tensor, high: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """32 bits of two words, from bit `shift % 32` on."""
    return _of_three("shf.r.wrap.b32 $0, $1, $2, $3;", low, high, shift)


@triton.jit
def pair_fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, X: tl.constexpr) -> tl.tensor:
    return _of_three(for_dtype("fma.rn.HALFx2 $0, $1, $2, $3;", X), a, b, c)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Within 1 ULP, and zero if it would be subnormal."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def pair_of(low: tl.tensor, high: tl.tensor, X: tl.constexpr) -> tl.tensor:
    TEXT: tl.constexpr = for_dtype("cvt.rn.HALFx2.f32 $0, $2, $1;", X)
    return tl.inline_asm_elementwise(TEXT, "=r,f,f", [low, high], tl.uint32, True, 1)


@triton.jit
def mma(a: tl.tuple, b: tl.tuple, c: tl.tuple, X: tl.constexpr) -> tl.tuple:
    """`a @ b + c` for a warp: 16 x 16 times 16 x 8, summed in float32.

    Thread `t` of quad `g` gives a quarter of rows `g` and `g + 8` of a, and the same quarter of
    column `g` of b. It has columns `2t` and `2t + 1` of those rows of c.
    """
    TEXT: tl.constexpr = for_dtype(
        "mma.sync.aligned.m16n8k16.row.col.f32.HALF.HALF.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
        X,
    )
    return tl.inline_asm_elementwise(
        TEXT,
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        [a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]],
        (tl.float32, tl.float32, tl.float32, tl.float32),
        False,
        1,
    )


@triton.jit
def _shuffled(value: tl.tensor, thread: tl.tensor, AMONG: tl.constexpr) -> tl.tensor:
    bits = tl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, $3, -1;",
        "=r,r,r,r",
        [value.to(tl.uint32, bitcast=True), thread, constant(32 - AMONG << 8 | AMONG - 1)],
        tl.uint32,
        False,
        1,
    )
    return bits.to(value.dtype, bitcast=True)


@triton.jit
def from_quad(value: tl.tensor, THREAD: tl.constexpr) -> tl.tensor:
    """The value that one of four neighbouring threads has."""
    return _shuffled(value, constant(THREAD), 4)


@triton.jit
def from_lane(value: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """The value that one of the warp's threads has."""
    return _shuffled(value, lane, 32)


@triton.jit
def load_words(address: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Two or four aligned words, or zeros if they are not wanted."""
    if COUNT == 2:
        words = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.u32 p, $3, 0; mov.b32 $0, 0; mov.b32 $1, 0; "
            "@p ld.global.v2.b32 {$0, $1}, [$2]; }",
            "=&r,=&r,l,r",
            [address.to(tl.uint64), wanted.to(tl.uint32)],
            (tl.uint32, tl.uint32),
            False,
            1,
        )
    else:
        words = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.u32 p, $5, 0; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; "
            "mov.b32 $3, 0; @p ld.global.v4.b32 {$0, $1, $2, $3}, [$4]; }",
            "=&r,=&r,=&r,=&r,l,r",
            [address.to(tl.uint64), wanted.to(tl.uint32)],
            (tl.uint32, tl.uint32, tl.uint32, tl.uint32),
            False,
            1,
        )
    return words


@triton.jit
def shared_start() -> tl.tensor:
    """The address of the shared memory that the launch asks for. Call it once.

    Triton declares none for a kernel in which it uses none, so this names the bytes just before it.
    """
    TEXT: tl.constexpr = "{ .shared .align 16 .b8 before[16]; mov.u32 $0, before; }"
    return tl.inline_asm_elementwise(TEXT, "=r", [], tl.uint32, False, 1) + 16


@triton.constexpr_function
def _shared_load(width: int) -> str:
    return f"ld.shared.u{8 * width} $0, [$1];"


@triton.jit
def load_shared(address: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads of one address are merged, so it must come from `after_copies` or `after_stores`."""
    if WIDTH == 8:
        bits = tl.inline_asm_elementwise(_shared_load(8), "=l,r", [address], tl.uint64, True, 1)
    else:
        bits = tl.inline_asm_elementwise(_shared_load(WIDTH), "=r,r", [address], tl.uint32, True, 1)
    return bits


@triton.jit
def load_transposed(address: tl.tensor) -> tl.tuple:
    """A warp reads four squares of 8 x 8 halves, and each thread gives the address of one line.

    Of each square, thread `t` of quad `g` gets half `g` of lines `2t` and `2t + 1`.
    """
    return tl.inline_asm_elementwise(
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];",
        "=r,=r,=r,=r,r",
        [address],
        (tl.uint32, tl.uint32, tl.uint32, tl.uint32),
        True,
        1,
    )


@triton.jit
def store_shared(address: tl.tensor, value: tl.tensor) -> None:
    TEXT: tl.constexpr = "st.shared.f32 [$1], $2;"
    tl.inline_asm_elementwise(TEXT, "=r,r,f", [address, value], tl.uint32, False, 1)


@triton.jit
def copy_byte(target: tl.tensor, source: tl.tensor, wanted: tl.tensor) -> None:
    """To shared memory, at once."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .u32 byte; setp.ne.u32 p, $3, 0; "
        "@p ld.global.u8 byte, [$2]; @p st.shared.u8 [$1], byte; }",
        "=r,r,l,r",
        [target, source.to(tl.uint64), wanted.to(tl.uint32)],
        tl.uint32,
        False,
        1,
    )


@triton.jit
def start_copy(target: tl.tensor, source: tl.tensor, exists: tl.tensor, wanted: tl.tensor) -> None:
    """To 16 bytes of shared memory, or zeros if they do not exist. Both addresses are aligned."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p, q; setp.ne.u32 p, $4, 0; setp.eq.u32 q, $3, 0; "
        "@p cp.async.cg.shared.global.L2::128B [$1], [$2], 16, q; }",
        "=r,r,l,r,r",
        [target, source.to(tl.uint64), exists.to(tl.uint32), wanted.to(tl.uint32)],
        tl.uint32,
        False,
        1,
    )


@triton.jit
def _after(TEXT: tl.constexpr, address: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(TEXT, "=r,0,~{memory}", [address], tl.uint32, False, 1)


@triton.jit
def anew(word: tl.tensor) -> tl.tensor:
    """The same word. What follows from it is worked out here, and takes no register elsewhere."""
    return tl.inline_asm_elementwise("mov.u32 $0, $1;", "=r,r", [word], tl.uint32, False, 1)


@triton.jit
def end_batch(address: tl.tensor) -> None:
    """Of the copies that were started since the last one."""
    _after("cp.async.commit_group;", address)


@triton.constexpr_function
def _wait_for_copies(left: int) -> str:
    return f"cp.async.wait_group {left}; bar.warp.sync -1;"


@triton.jit
def after_copies(address: tl.tensor, LEFT: tl.constexpr = 1) -> tl.tensor:
    """The address, once all but the warp's last LEFT batches of copies have arrived."""
    return _after(_wait_for_copies(LEFT), address)


@triton.jit
def end_reads(address: tl.tensor) -> None:
    """Once all of the warp's threads have come here, what they read may be written over."""
    _after("bar.warp.sync -1;", address)


@triton.jit
def end_copies(address: tl.tensor) -> None:
    """Waits for all of the warp's copies, so that none lands on what is stored next."""
    _after("cp.async.wait_group 0; bar.warp.sync -1;", address)


@triton.jit
def after_stores(address: tl.tensor) -> tl.tensor:
    """The address, once all of the program's warps have come here."""
    return _after("bar.sync 0;", address)


@triton.jit
def leave_if(is_done: tl.tensor) -> None:
    """Ends whole warps early. It only saves time: what follows must still mask them."""
    TEXT: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $1, 0; @p exit; }"
    tl.inline_asm_elementwise(TEXT, "=r,r", [is_done.to(tl.uint32)], tl.uint32, False, 1)


@triton.jit
def prefetch(address: tl.tensor, wanted: tl.tensor) -> None:
    """Starts to bring a line of 128 bytes into L2. It changes no result, whatever the address."""
    TEXT: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; }"
    operands = [address.to(tl.uint64), wanted.to(tl.uint32)]
    tl.inline_asm_elementwise(TEXT, "=r,l,r", operands, tl.uint32, False, 1)


@triton.jit
def await_inputs() -> None:
    """Waits for the kernel before this one, and then lets the next one start. See compiler.py.

    Until here, a kernel may write nothing, and rely only on what no recent kernel has written.
    """
    tl.inline_asm_elementwise("/* await inputs */", "=r,~{memory}", [], tl.uint32, False, 1)
