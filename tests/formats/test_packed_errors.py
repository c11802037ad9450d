"""Tensors from a damaged file: a quick error that names the cause, the same on every device."""

import re

import pytest
import torch
from backends import DEVICES, move

ones = torch.ones


def u8(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


def i32(*shape):
    return torch.zeros(shape, dtype=torch.int32)


BNB = (u8(64), ones(2), ones(16), 64, [2, 64])
NESTED = (u8(64), u8(2), ones(16), 64, [128], ones(1), ones(256), ones(()))
GPTQ = (i32(8, 16), ones(2, 16), i32(2, 2), None, 4, 32)
AWQ = (i32(64, 2), ones(2, 16), i32(2, 2), 32)
PACKED = (i32(16, 8), ones(16, 2), i32(2, 2), 4, 32, 64)


def changed(args, position, value):
    return (*args[:position], value, *args[position + 1 :])


BAD_CALLS = {
    "gguf": [
        ((u8(2, 144), "Q9_K"), "qtype is 'Q9_K', but must be one of Q4_0, Q4_1,"),
        ((u8(2, 143), "Q4_K"), "data has rows of 143 bytes, which is no multiple of the 144 bytes"),
        ((u8(2, 3), "F16"), "data has rows of 3 bytes, which is no multiple of the 2 bytes"),
        ((ones(2, 144), "Q4_K"), "data is float32, but must be one of uint8"),
        ((ones(2, 144), "F16"), "data is float32, but must be one of uint8, float16"),
        ((u8(), "Q4_K"), "data has shape [], but needs at least 1 dimensions"),
        ((u8(144), "Q4_K", torch.int8), "out_dtype is int8, but must be one of"),
        ((u8(144).expand(2**40, 144), "Q4_K"), "a matrix of 1099511627776 x 256 is too large"),
    ],
    "bnb4": [
        (changed(BNB, 0, u8(63)), "packed has 63 bytes, but shape [2, 64] needs 64"),
        (changed(BNB, 0, u8(128)[::2]), "packed must be contiguous"),
        (changed(BNB, 1, ones(1)), "absmax has 1 elements, but needs 2"),
        (changed(BNB, 1, u8(2)), "absmax is uint8, but must be one of float16,"),
        (changed(BNB, 2, ones(15)), "code has 15 elements, but needs 16"),
        (changed(BNB, 3, 0), "blocksize is 0, but must be a positive multiple of 8"),
        (changed(BNB, 4, [-2, -64]), "shape is [-2, -64], but needs sizes from 0 up"),
        (changed(BNB, 4, [2**62, 4]), "shape is [4611686018427387904, 4], but needs sizes"),
        (changed(BNB, 4, [0, 2**62, 4]), "shape is [0, 4611686018427387904, 4], but needs"),
        (NESTED[:6], "nested_absmax, nested_code and nested_offset must be given together"),
        (changed(NESTED, 5, ones(0)), "nested_absmax has 0 elements, but needs 1"),
        (changed(NESTED, 6, ones(255)), "nested_code has 255 elements, but needs 256"),
        (changed(NESTED, 7, ones(0)), "nested_offset has 0 elements, but needs 1"),
    ],
    "mxfp4": [
        ((u8(2, 24), u8(2, 1)), "packed has rows of 24 bytes, which is no multiple of the 16"),
        ((u8(2, 32), u8(2, 1)), "scales has shape [2, 1], but packed (shape [2, 32]) needs [2, 2]"),
        ((u8(2, 3, 16), u8(2, 2)), "scales has shape [2, 2], but packed (shape [2, 3, 16]) needs"),
        ((u8(2, 32), ones(2, 2)), "scales is float32, but must be one of uint8, float8_e8m0fnu"),
        ((u8(32), u8(2), None, True), "packed has shape [32], but needs at least 2 dimensions"),
    ],
    "nvfp4": [
        ((u8(2, 12), u8(2, 1)), "packed has rows of 12 bytes, which is no multiple of the 8"),
        ((u8(2, 16), u8(2, 1)), "scales has shape [2, 1], but packed (shape [2, 16]) needs [2, 2]"),
        (
            (u8(2, 16), u8(2, 2), None, None, False, False, True),
            "scales has 4 elements, but needs 512",
        ),
        ((u8(3, 2, 16), u8(3, 2, 2), ones(2)), "global_scale has 2 elements, but needs 3"),
    ],
    "gptq": [
        (changed(GPTQ, 0, i32(8)), "qweight has shape [8], but needs at least 2 dimensions"),
        (changed(GPTQ, 1, ones(1, 16)), "scales has shape [1, 16], but qweight (shape [8, 16])"),
        (changed(GPTQ, 1, None), "scales must be a tensor, but is None"),
        (changed(GPTQ, 2, i32(2, 1)), "qzeros has shape [2, 1], but qweight (shape [8, 16]) needs"),
        (changed(GPTQ, 3, i32(63)), "g_idx has shape [63], but qweight (shape [8, 16]) needs [64]"),
        (changed(GPTQ, 3, ones(64)), "g_idx is float32, but must be one of int32, int64"),
        (changed(GPTQ, 4, 5), "bits is 5, but must be 2, 3, 4 or 8"),
        (changed(GPTQ, 4, 3), "qweight has 8 rows, but 3-bit values need a multiple of 3"),
        (changed(GPTQ, 5, 0), "group_size is 0, but must be positive, or -1 for one group"),
        ((*GPTQ, None, 3), "version is 3, but must be 1 or 2"),
    ],
    "awq": [
        (changed(AWQ, 0, u8(64, 2)), "qweight is uint8, but must be one of int32"),
        (changed(AWQ, 1, ones(2, 8)), "scales has shape [2, 8], but qweight (shape [64, 2]) needs"),
        (changed(AWQ, 2, i32(1, 2)), "qzeros has shape [1, 2], but qweight (shape [64, 2]) needs"),
        (changed(AWQ, 3, -2), "group_size is -2, but must be positive"),
    ],
    "packed": [
        (changed(PACKED, 1, ones(16, 1)), "scales has shape [16, 1], but packed (shape [16, 8])"),
        (changed(PACKED, 2, i32(16, 2)), "zero_points has shape [16, 2], but packed (shape"),
        (changed(PACKED, 3, 9), "bits is 9, but must be from 1 to 8"),
        (changed(PACKED, 5, 65), "columns is 65, which at 4 bits does not fill rows of 8 words"),
        (changed(PACKED, 5, 2**62), "columns is 4611686018427387904, which at 4 bits does not"),
        (changed(PACKED, 5, -1), "columns is -1, which at 4 bits does not fill rows of 8 words"),
    ],
}


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [(f"dequantize_{name}", *case) for name, cases in BAD_CALLS.items() for case in cases],
)
def test_a_bad_argument_is_named(name, args, message):
    texts = set()
    for device in [*DEVICES, "meta"]:
        with pytest.raises(RuntimeError, match=re.escape(f"{name}: {message}")) as caught:
            getattr(torch.ops.fusedops, name)(*(move(value, device) for value in args))
        texts.add(str(caught.value))
    assert len(texts) == 1


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_bnb4_needs_a_contiguous_out(device):
    out = torch.zeros(64, 2, device=device).T
    with pytest.raises(RuntimeError, match="dequantize_bnb4: out must be contiguous"):
        torch.ops.fusedops.dequantize_bnb4(*(move(value, device) for value in BNB), out=out)
