"""What the inline instructions of ptx.py and hopper.py do, in NumPy, for Triton's interpreter.

A copy lands only when it is waited for, and shared memory starts out as NaN, so a kernel that reads
too early gives a wrong result. One that writes over what a product still reads raises.
"""

import ctypes
import itertools
import re

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_START = 1024
_memory = np.zeros(0, np.uint8)
_batches = [[]]
_bulk = {}  # by signal: the copies that have arrived, and the one under way
_products = []  # of each that is under way, the places that it reads


def _halves(text):
    return ml_dtypes.bfloat16 if "bf16" in text else np.float16


def _unpacked(text, pairs):
    """With a new last axis of two."""
    return np.ascontiguousarray(pairs)[..., None].view(_halves(text)).astype(np.float64)


def _packed(text, values):
    return np.ascontiguousarray(values.astype(_halves(text))).view(np.uint32)[..., 0]


def _prmt(text, first, second, selector):
    assert not (selector & 0x8888).any()
    both = first.astype(np.uint64) | second.astype(np.uint64) << np.uint64(32)
    picked = (both >> 8 * (selector >> 4 * at & 7) & 255 for at in range(4))
    return sum(byte << 8 * at for at, byte in enumerate(picked))


def _funnel(text, low, high, shift):
    return (low.astype(np.uint64) | high.astype(np.uint64) << np.uint64(32)) >> shift % 32


def _fma(text, *pairs):
    a, b, c = (_unpacked(text, pair) for pair in pairs)
    return _packed(text, a * b + c)


def _reciprocal(text, x):
    """As far off as the instruction may be, unless it is exact."""
    nearest = 1 / x
    other = np.nextafter(
        nearest, np.where(nearest > 1 / x.astype(float), 0, np.inf).astype(x.dtype)
    )
    return np.where(
        nearest < 2.0**-126, 0, np.where(nearest == 1 / x.astype(float), nearest, other)
    )


def _mma(text, *operands):
    *warps, threads = operands[0].shape
    quads = [operand.reshape(*warps, threads // 32, 8, 4) for operand in operands]
    lines = [_unpacked(text, quad).reshape(*quad.shape[:-1], 8) for quad in quads[:6]]
    right = np.concatenate(lines[4:], -1).swapaxes(-1, -2)
    upper, lower = (np.concatenate(lines[half:4:2], -1) @ right for half in range(2))
    sums = upper[..., ::2], upper[..., 1::2], lower[..., ::2], lower[..., 1::2]
    return [
        (total + c).reshape(operands[0].shape) for total, c in zip(sums, quads[6:], strict=True)
    ]


def _shuffle(text, value, thread, limits):
    if value.size == 1:
        return value
    among = int(limits.flat[0]) % 32 + 1
    assert limits.flat[0] >> 8 == 32 - among
    picked = np.take_along_axis(value.reshape(-1, among), thread.reshape(-1, among) % among, 1)
    return picked.reshape(value.shape)


def _read(address, size):
    return np.frombuffer(ctypes.string_at(int(address), int(size)), np.uint8)


def _load_global(text, address, wanted):
    size = 4 * int(re.search(r"\.v(\d)", text)[1])
    words = np.zeros((*address.shape, size // 4), np.uint32)
    assert not (address[wanted != 0] % size).any()
    unique, places = np.unique(address[wanted != 0], return_inverse=True)
    if len(unique):
        words[wanted != 0] = np.stack([_read(address, size).view(np.uint32) for address in unique])[
            places
        ]
    return list(np.moveaxis(words, -1, 0))


def _start_program(text):
    global _memory
    _memory = np.full(shared_bytes, 0xFF, np.uint8)
    _batches[:] = [[]]
    _bulk.clear()
    return np.array([_START - 16])


def _places(address, size):
    assert not (address % size).any() and (address >= _START).all()
    return (address - _START)[..., None] + np.arange(size)


def _load_shared(text, address):
    size = int(re.search(r"\.u(\d+)", text)[1]) // 8
    return _memory[_places(address, size)].view(f"u{size}")[..., 0]


def _load_transposed(text, address):
    squares = _memory[_places(address, 16)].view(np.uint16).reshape(-1, 4, 8, 8)
    words = np.ascontiguousarray(squares.swapaxes(2, 3)).view(np.uint32)
    return [words[:, at].reshape(address.shape) for at in range(4)]


def _store_shared(text, address, value):
    _memory[_places(address, 4)] = np.ascontiguousarray(value)[..., None].view(np.uint8)
    for places, _ in itertools.chain(*_batches):  # such a copy may yet land on what was stored
        _memory[places] = 0xFF
    return address


def _copy_byte(text, target, source, wanted):
    for place, address in zip(target[wanted != 0], source[wanted != 0], strict=True):
        (_memory[place - _START],) = _read(address, 1)
    return target


def _copy(text, target, source, exists, wanted):
    sizes = 16 * exists
    data = np.zeros((np.count_nonzero(wanted), 16), np.uint8)
    for row, address, count in zip(data, source[wanted != 0], sizes[wanted != 0], strict=True):
        assert address % 16 == 0
        row[:count] = _read(address, count)
    places = _places(target[wanted != 0], 16)
    _memory[places] = 0xFF
    _batches[-1].append((places, data))
    return target


def _end_batch(text, address):
    _batches.append([])
    return address


def _wait(text, address):
    left = int(re.search(r"wait_group (\d)", text)[1])
    while len(_batches) > left + 1:
        for places, data in _batches.pop(0):
            _memory[places] = data
    return address


def _set_up(text, signal, wanted):
    assert np.count_nonzero(wanted) == 1 and signal.flat[0] % 8 == 0
    _bulk[signal.flat[0]] = [0, None]
    return signal


def _bulk_copy(text, target, source, size, signal, wanted):
    if wanted.any():
        state, address, count = _bulk[signal.flat[0]], source.flat[0], int(size.flat[0])
        assert np.count_nonzero(wanted) == 1 and state[1] is None
        assert address % 16 == 0 and target.flat[0] % 16 == 0 and count % 16 == 0
        places = int(target.flat[0]) - _START + np.arange(count)
        assert not any(np.isin(pending, places).any() for pending in _products)
        _memory[places] = 0xFF
        state[1] = places, _read(address, count)
    return target


def _wait_for_bulk(text, signal, parity):
    state = _bulk[signal.flat[0]]
    if (parity == state[0] % 2).all():  # otherwise it asks for the copy before, and returns at once
        places, data = state[1]
        _memory[places], state[:] = data, [state[0] + 1, None]
    return signal


def _wait_for_products(text, *sums):
    del _products[: len(_products) - int(re.search(r"wait_group\S* (\d)", text)[1])]
    return sums


def _wait_for_last_products(text, *sums):
    assert all(copy is None for _, copy in _bulk.values()), "a copy would outlive its program"
    return _wait_for_products(text, *sums)


def _group_products(text, *operands):
    """By the registers that the text names, and the layout that each descriptor gives."""
    sums, read = operands[: -4 - 16], []
    by_number = dict(enumerate(operands, len(sums)))
    for tokens, left, right in re.findall(r"m64n(\d+)k16\S+ {.*?}, {(.*?)}, \$(\d+)", text):
        (descriptor,) = map(int, np.unique(by_number[int(right)]))
        start, along_k, along_n = (16 * (descriptor >> at & 0x3FFF) for at in (0, 16, 32))
        a = [by_number[int(number)] for number in re.findall(r"\d+", left)]
        lane, added = np.arange(a[0].shape[-1]) % 32, []
        for eight in range(int(tokens) // 8):
            first = start + eight * along_n + 4 * lane
            read += [_places(first + half * along_k, 4) for half in range(2)]
            b = [
                np.broadcast_to(_memory[address].view("u4")[..., 0], a[0].shape)
                for address in read[-2:]
            ]
            added += _mma(text, *a, *b, *sums[4 * eight : 4 * eight + 4])
        sums = [total.astype(np.float32) for total in added]
    # Threads run in step here, so the products of all sixteens of rows count as one.
    _products.append(np.concatenate(read))
    return _wait_for_products(text, *sums)


_EMULATIONS = {
    "prmt": _prmt,
    "lop3": lambda text, word, mask, bits: word & mask | bits,
    "shf.r": _funnel,
    "fma.rn": _fma,
    "cvt.rn": lambda text, low, high: _packed(text, np.stack([low, high], -1)),
    "rcp.approx": _reciprocal,
    "mma.sync": _mma,
    "shfl": _shuffle,
    "ld.global.u8": _copy_byte,
    "ld.global.v": _load_global,
    ".shared .align": _start_program,
    "ld.shared": _load_shared,
    "ldmatrix": _load_transposed,
    "st.shared.f32": _store_shared,
    "cp.async.cg": _copy,
    "cp.async.commit_group": _end_batch,
    "cp.async.wait_group": _wait,
    "mbarrier.init": _set_up,
    "cp.async.bulk": _bulk_copy,
    "mbarrier.try_wait": _wait_for_bulk,
    "wgmma.mma_async": _group_products,
    "wgmma.wait_group.sync.aligned 0": _wait_for_last_products,
    "bar.sync": lambda text, address: address,
    "bar.warp.sync": lambda text, address: address,
    "mov.u32 $0, $1": lambda text, word: word,
    "prefetch.global": lambda text, address, wanted: wanted,
    "await inputs": lambda text: np.zeros(1),
    "exit": lambda text, is_done: is_done,
}
shared_bytes = 0  # of the launch that is being interpreted


def inline_asm_elementwise(text, constraints, args, dtype, is_pure, pack, **_):
    # Threads run in step here, so a barrier that follows an instruction adds nothing to it.
    instruction = text.removesuffix(" bar.warp.sync -1;")
    (emulation,) = (emulation for name, emulation in _EMULATIONS.items() if name in instruction)
    results = emulation(text, *np.broadcast_arrays(*(argument.handle.data for argument in args)))
    is_scalar = not any(argument.type.is_block() for argument in args)

    def tensor(values, element):
        data = np.asarray(values).astype(interpreter._get_np_dtype(element))
        kind = element if is_scalar else tl.block_type(element, list(data.shape))
        return tl.tensor(interpreter.TensorHandle(data, element), kind)

    return (
        tuple(map(tensor, results, dtype)) if isinstance(dtype, tuple) else tensor(results, dtype)
    )
