"""Bad arguments: a clear error, the same on every device, with nothing written."""

import re

import pytest
import torch
from backends import DEVICES, move, needs_gpu
from oracle import assert_same_bits, random_values
from registered import OPS

import fusedops
from fusedops._ops.registry import ELEMENTWISE_OPS

Q = torch.zeros(8, 4, dtype=torch.int8)
X = torch.zeros(8, 4)
I8 = torch.int8
ones = torch.ones

BAD_CALLS = [
    ("scale_mul", (X.cfloat(), 2.0), "x is a complex, quantized or packed dtype, but must be"),
    ("scale_mul", (X, 2.0, torch.int32), "out_dtype is int32, but must be one of float8_e4m3fn,"),
    ("scale_mul", (X, 2.0, torch.complex64), "out_dtype is a complex"),
    ("scale_mul_tensor", (X, ones(8)), "scale has shape [8], which does not broadcast with x"),
    ("scale_mul_tensor", (X, ones(4).int()), "scale is int32, but must be one of"),
    ("scale_mul_tensor", (X, None), "scale must be a tensor, but is None"),
    ("dequantize_per_tensor", (X, ones(1)), "q is float32, but must be one of uint8, int8,"),
    ("dequantize_per_tensor", (Q, ones(2)), "scale must have one element, but has shape [2]"),
    ("dequantize_per_tensor", (Q, ones(1), ones(0)), "zero_point must have one element"),
    ("dequantize_per_tensor", (Q, ones(1), ones(1).bool()), "zero_point is bool, but must be"),
    ("dequantize_per_tensor", (Q, ones(1), None, torch.int8), "out_dtype is int8"),
    (
        "dequantize_per_channel",
        (Q, ones(4), None, 0),
        "scales has 4 elements, but q has 8 along axis 0 (shape [8, 4]); did you mean axis=1?",
    ),
    (
        "dequantize_per_channel",
        (Q, ones(8), ones(7), -2),
        "zero_points has 7 elements, but q has 8",
    ),
    ("dequantize_per_channel", (Q, ones(2, 4), None, 0), "scales must be a vector"),
    (
        "dequantize_per_channel",
        (Q, ones(8), None, 2),
        "axis 2 is out of range for q (shape [8, 4])",
    ),
    ("dequantize_per_channel", (Q, ones(8), None, -3), "axis -3 is out of range"),
    ("dequantize_per_channel", (Q, ones(8), None, -(2**63)), "axis -9223372036854775808 is out"),
    ("dequantize_per_channel", (Q[0, 0], ones(1), None, 0), "axis 0 is out of range"),
    ("dequantize_per_channel", (Q, ones(8).long(), None, 0), "scales is int64, but must be one of"),
    ("dequantize_per_block", (Q, ones(8, 1), None, [4]), "block_size is [4], but needs one"),
    ("dequantize_per_block", (Q, ones(8, 1), None, [1, 0]), "block_size is [1, 0], but needs one"),
    ("dequantize_per_block", (Q, ones(8, 1), None, [1, -1]), "block_size is [1, -1], but needs"),
    (
        "dequantize_per_block",
        (Q, ones(2, 1), None, [3, 4]),
        "scales has shape [2, 1], but q (shape [8, 4]) in blocks of [3, 4] needs [3, 1]",
    ),
    ("dequantize_per_block", (Q, ones(8, 2), ones(8), [1, 2]), "zero_points has shape [8], but"),
    ("quantize_per_tensor", (Q, ones(1), None, I8), "x is int8, but must be one of float16,"),
    ("quantize_per_tensor", (X, ones(1), None, torch.int32), "dtype is int32, but must be one of"),
    ("quantize_per_tensor", (X, ones(2), None, I8), "scale must have one element"),
    (
        "quantize_per_tensor",
        (X, ones(1), None, I8, -129),
        "quant_min is -129 and quant_max is 127, but int8 needs "
        "-128 <= quant_min <= quant_max <= 127",
    ),
    ("quantize_per_tensor", (X, ones(1), None, torch.uint16, 5, 4), "quant_min is 5 and quant_max"),
    ("quantize_per_tensor", (X, ones(1), None, I8, None, 2**63 - 1), "quant_min is -128 and"),
    ("quantize_per_tensor", (X, ones(1), None, torch.float8_e5m2, 0), "quant_min is 0 and"),
    ("quantize_per_channel", (X, ones(4), None, 0, I8), "scales has 4 elements, but x has 8"),
    ("quantize_per_block", (X, ones(8), None, [1, 4], I8), "scales has shape [8], but x (shape"),
    ("quantize_dynamic", (X, [4], I8), "block_size is [4], but needs one positive entry"),
    ("quantize_dynamic", (X, [1, 4], torch.uint8), "dtype is uint8, but must be one of int8,"),
    (
        "quantize_dynamic",
        (X, [1, 4], I8, -8, 0),
        "quant_min is -8 and quant_max is 0, but int8 needs "
        "-128 <= quant_min < 0 < quant_max <= 127",
    ),
    ("cast_floordiv", (Q, [0], ["float32"]), "divisors[0] is 0, which divides int8 by zero"),
    ("cast_floordiv", (X, [0], ["float32"]), "divisors[0] is 0, which divides float32 by zero"),
    ("cast_floordiv", (Q[:0], [0], ["float32"]), "divisors[0] is 0"),
    ("cast_floordiv", (Q, [256], ["float32"]), "divisors[0] is 256, which divides int8 by zero"),
    ("cast_floordiv", (Q, [1, 65536], ["int16", "float32"]), "divisors[1] is 65536, which divides"),
    ("cast_floordiv", (Q, [1, 2], ["float32"]), "divisors has 2 entries and dtypes has 1"),
    ("cast_floordiv", (Q, [], []), "divisors has 0 entries"),
    ("cast_floordiv", (Q, [1], ["int4"]), "dtypes[0] is int4, but must be one of uint8,"),
    ("cast_floordiv", (Q.bool(), [1], ["float32"]), "x is bool, but must be one of"),
]


def refused(name, message):
    return pytest.raises(RuntimeError, match=re.escape(f"{name}: {message}"))


@pytest.mark.parametrize(("name", "args", "message"), BAD_CALLS)
def test_a_bad_argument_is_named(name, args, message):
    op = getattr(torch.ops.fusedops, name)
    texts = set()
    for device in [*DEVICES, "meta"]:
        moved = [move(value, device) for value in args]
        out = torch.full((8, 4), 7.0, device=device)
        for extra in ({}, dict.fromkeys(OPS[name].outs, out)):
            with refused(name, message) as caught:
                op(*moved, **extra)
            texts.add(str(caught.value))
        assert device == "meta" or (out == 7).all()
    assert len(texts) == 1


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
@pytest.mark.parametrize("name", ELEMENTWISE_OPS)
def test_a_bad_out(name, device):
    op, args = getattr(fusedops, name), OPS[name].sample((8, 4), device)
    dtype = op(*args).dtype
    for out, message in [
        (torch.empty(4, 8, dtype=dtype, device=device), "out has shape [4, 8], but the result has"),
        (torch.empty(0, dtype=dtype, device=device), "out has shape [0], but the result has"),
        (torch.empty(8, 4, dtype=torch.int64, device=device), "out is int64, but"),
        (torch.empty(4, dtype=dtype, device=device).expand(8, 4), "out overlaps itself"),
        (
            torch.empty(32, dtype=dtype, device=device).as_strided((8, 4), (2, 1)),
            "out overlaps itself",
        ),
    ]:
        with refused(name, message):
            op(*args, out=out)


@pytest.mark.parametrize("shift", [0, 1, 15, -15])
@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_out_may_not_overlap_an_input(device, shift):
    original = random_values((48,), torch.float32)
    memory = original.to(device, copy=True)
    shared, out = memory[16:32], memory[16 + shift : 32 + shift]
    q = torch.zeros(16, dtype=torch.int8, device=device)
    for name, args, argument in [
        ("scale_mul", (shared, 2.0), "x"),
        ("scale_mul_tensor", (q, shared), "scale"),
        ("cast_floordiv", (shared, [2], ["float32"]), "x"),
        (
            "dequantize_per_channel",
            (shared.view(torch.int32), ones(16, device=device), None, 0),
            "q",
        ),
        ("dequantize_per_block", (q, ones(16, device=device), shared, [1]), "zero_points"),
    ]:
        with refused(name, f"out overlaps {argument}"):
            getattr(fusedops, name)(*args, out=out)
    if device != "meta":
        assert_same_bits(memory, original)


def test_views_that_only_interleave_are_accepted(device):
    matrix = random_values((6, 8), torch.float32).to(device)
    for x, out in [
        (matrix[:, :4], matrix[:, 4:]),
        (matrix[:, 1::2], matrix[:, ::2]),
        (matrix[:3], matrix[3:]),
    ]:
        expected = x * 2
        assert_same_bits(fusedops.scale_mul(x, 2.0, out=out), expected)
    with refused("scale_mul", "out overlaps x"):
        fusedops.scale_mul(matrix[:, :4], 2.0, out=matrix[:, 3:7])


def test_a_freed_storage_is_refused(device):
    x = ones(64, device=device)
    x.untyped_storage().resize_(0)
    with refused("scale_mul", "x needs 256 bytes, but its storage has 0"):
        fusedops.scale_mul(x, 2.0)
    with refused("scale_mul", "out needs 256 bytes"):
        fusedops.scale_mul(ones(64, device=device), 2.0, out=x)


def test_a_sparse_tensor_is_refused():
    with refused("scale_mul", "x must be a dense tensor"):
        fusedops.scale_mul(X.to_sparse(), 2.0)


@pytest.mark.parametrize("other", [pytest.param("cuda", marks=needs_gpu), "meta"])
def test_mixed_devices(other):
    with refused("dequantize_per_channel", f"scales is on cpu, but q is on {other}"):
        fusedops.dequantize_per_channel(Q.to(other), ones(8), None, 0)
    with refused("dequantize_per_tensor", f"zero_point is on {other}"):
        fusedops.dequantize_per_tensor(Q, 1.0, ones((), device=other))
    with refused("scale_mul_tensor", f"scale is on cpu, but x is on {other}"):
        fusedops.scale_mul_tensor(X.to(other), ones(1))
    with refused("scale_mul", f"out is on cpu, but x is on {other}"):
        fusedops.scale_mul(X.to(other), 2.0, out=X.clone())
