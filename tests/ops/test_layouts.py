"""Shapes, strides and alignment."""

import ctypes
import math
import mmap

import oracle
import pytest
import torch
from backends import TRITON, move
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same_bits, random_bits, random_values
from registered import OPS, layouts_of
from strategies import calls, shapes, tensors, whole_storage

import fusedops
from fusedops._ops.registry import ELEMENTWISE_OPS
from fusedops._triton_kernels.facts import variants


@pytest.mark.parametrize("name", ELEMENTWISE_OPS)
@given(data=st.data())
def test_any_layout(backend, name, data):
    backend.check(name, *data.draw(calls(name)))


@pytest.mark.parametrize("name", ELEMENTWISE_OPS)
@given(data=st.data())
def test_out_of_any_layout_is_written_and_nothing_beside_it(backend, name, data):
    args = data.draw(calls(name))
    if name == "cast_floordiv":
        expected, specified = oracle.cast_floordiv_where_specified(*args)
    else:
        expected, specified = getattr(oracle, name)(*args), True
    layout = data.draw(tensors(list(expected.shape), [expected.dtype], may_expand=False))
    out = move(layout, backend.device)
    around = whole_storage(layout).clone()

    assert backend.explain(name, *args, out=out).result is out
    assert_same_bits(out, expected, specified)
    around.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(out)
    assert_same_bits(whole_storage(out), around)


@given(data=st.data())
def test_result_strides_are_eagers(device, data):
    shape = data.draw(shapes().filter(math.prod))
    x = move(data.draw(tensors(shape, [torch.float32])), device)
    assert fusedops.scale_mul(x, 3.0).stride() == (x * 3.0).stride()

    scale_shape = [data.draw(st.sampled_from([size, 1])) for size in shape]
    scale = move(data.draw(tensors(scale_shape, [torch.float32])), device)
    ours, eager = fusedops.scale_mul_tensor(x, scale), x * scale
    # Along an axis of size 1, eager's stride depends on a shortcut, and means nothing.
    assert ours.squeeze().stride() == eager.squeeze().stride()


@pytest.mark.parametrize("name", ELEMENTWISE_OPS)
@given(data=st.data())
def test_the_fake_kernel_describes_the_real_result(name, data):
    args = data.draw(calls(name))
    op = getattr(torch.ops.fusedops, name)
    real, fake = op(*args), op(*(move(value, "meta") for value in args))
    assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)


def plain(tensor):
    return tensor


def transposed(tensor):
    return tensor.mT.contiguous().mT


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def in_wider_rows(tensor):
    return torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]]


def stepped(tensor):
    return torch.stack([tensor, tensor.flip(0)], -1)[..., 0]


def one_element_in(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


# Large enough for several tiles, threads and bands. The last column is the GPU kernels that run.
BLOCKED_CASES = [
    ((70, 4160), (1, 4160), plain, "runs"),
    ((70, 4160), (70, 1), plain, "columns"),
    ((70, 4160), (1, 128), plain, "runs"),
    ((300, 520), (128, 128), plain, "runs"),
    ((304, 520), (128, 128), transposed, "runs"),
    ((300, 520), (128, 128), transposed, "straddling"),
    ((264, 520), (1, 128), transposed, "columns"),
    ((264, 520), (1, 520), transposed, "columns"),
    ((70, 1040), (1, 32), in_wider_rows, "runs"),
    ((70, 1040), (70, 1), in_wider_rows, "columns"),
    ((70, 1040), (5, 1), in_wider_rows, "columns"),
    ((383, 511), (1, 511), plain, "straddling strided"),
    ((383, 511), (383, 1), plain, "columns strided"),
    ((383, 511), (1, 128), plain, "straddling strided"),
    ((383, 511), (1, 128), transposed, "columns strided"),
    ((383, 511), (128, 128), plain, "straddling strided"),
    ((383, 513), (128, 128), plain, "columns strided"),
    ((383, 511), (3, 20), plain, "straddling strided"),
    ((40, 520), (1, 1), plain, "strided"),
    ((5, 24, 40, 40), (5, 1, 40, 40), plain, "runs"),
    ((5, 3, 64, 65), (5, 1, 64, 65), channels_last, "columns"),
    ((4, 72, 256), (1, 16, 1), plain, "columns"),
    ((4, 72, 256), (1, 72, 1), plain, "columns"),
    ((16, 600, 3), (16, 1, 3), plain, "columns"),
    ((3000, 12), (6, 5), plain, "columns"),
    ((3000, 12), (7, 5), plain, "strided"),
    ((20, 8200), (8, 3), plain, "columns"),
    ((40, 520), (1, 100), one_element_in, "strided"),
    ((40, 520), (1, 128), one_element_in, "gathered"),
    ((383, 511), (383, 511), stepped, "gathered strided"),
    ((70, 1040), (70, 1), stepped, "gathered_columns"),
    ((4, 4, 4, 4, 4, 16), (2, 2, 2, 2, 2, 8), plain, "strided"),
]


@pytest.mark.parametrize(("shape", "block", "arrange", "kernels"), BLOCKED_CASES)
def test_blocked_layouts(backend, shape, block, arrange, kernels):
    counts = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    q = arrange(random_bits(shape, torch.int8))
    scales, zeros = random_values(counts, torch.float32), random_bits(counts, torch.int8, seed=1)
    ran = backend.check("dequantize_per_block", q, scales, zeros, block, torch.float16)
    if backend.runs_triton:
        assert layouts_of(ran) == kernels


@pytest.mark.parametrize(
    ("shape", "block", "arrange", "kernels"),
    [
        ((70, 4160), (1, 128), plain, "runs"),
        ((70, 1040), (1, 32), plain, "runs"),
        *(BLOCKED_CASES[at] for at in (3, 6, 13, 14, 27, 28, 30)),
    ],
)
def test_quantize_has_the_same_layouts(backend, shape, block, arrange, kernels):
    counts = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    x, scales = arrange(random_values(shape, torch.float16)), random_values(counts, torch.float32)
    zeros = random_bits(counts, torch.int8) // 2
    ran = backend.check("quantize_per_block", x, scales / 32, zeros, block, torch.int8)
    if backend.runs_triton:
        assert layouts_of(ran) == kernels


def in_odd_rows(tensor):
    return torch.cat([tensor, tensor[..., :1]], -1)[..., :-1]


@pytest.mark.parametrize("zero_dtype", [torch.int8, torch.int32], ids=oracle.name)
@pytest.mark.parametrize(
    ("name", "shape", "arrange", "layout"),
    [
        ("dequantize", (5, 4104), plain, "runs"),
        ("dequantize", (1001, 3), plain, "strided"),
        ("quantize", (5, 4112), plain, "runs"),
        ("quantize", (8, 2051), plain, "straddling"),
        ("quantize", (3, 4104), in_odd_rows, "gathered"),
        ("quantize", (3, 4104), stepped, "gathered"),
    ],
)
def test_the_usual_dtypes_have_kernels_of_their_own(name, shape, arrange, layout, zero_dtype):
    source, result = (torch.int8, torch.float16)[:: 1 if name == "dequantize" else -1]
    x, scales = arrange(random_values(shape, source)), random_values(shape[:1], torch.float32) / 32
    zeros = (random_bits(shape[:1], torch.int8) // 2).to(zero_dtype)
    ran = TRITON.check(f"{name}_per_channel", x, scales, zeros, 0, result)
    assert layouts_of(ran) == layout
    assert (variants.parse(ran.variant).zero == "int8") == (
        zero_dtype == torch.int8 and layout == "runs"
    )
    assert variants.parse(ran.variant) in variants.PRECOMPILED


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.float32], ids=oracle.name)
@pytest.mark.parametrize(
    ("shape", "arrange", "kernels"),
    [
        ((64, 520), plain, "paired"),
        ((64, 520), in_wider_rows, "paired"),
        ((383, 511), plain, "paired strided"),
        ((64, 520), transposed, "strided"),
        ((64, 520), one_element_in, "strided"),
    ],
)
def test_a_scale_as_large_as_x(backend, shape, arrange, kernels, scale_dtype):
    x, scale = random_values(shape, torch.float16), random_values(shape, scale_dtype, seed=1)
    ran = backend.check("scale_mul_tensor", x, arrange(scale))
    if backend.runs_triton:
        assert layouts_of(ran) == kernels


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16], ids=oracle.name)
@pytest.mark.parametrize(
    ("shape", "arrange", "kernels"),
    [
        ((383, 511), transposed, "vector strided"),
        ((70, 1040), in_wider_rows, "vector"),
        ((40, 520), one_element_in, "gathered"),
    ],
)
def test_chain_layouts(backend, dtype, shape, arrange, kernels):
    x = arrange(random_bits(shape, dtype))
    ran = backend.check("cast_floordiv", x, [3, -7], ["int16", "uint8"])
    if backend.runs_triton:
        only_bytes_gather = kernels == "gathered" and dtype != torch.int8
        assert layouts_of(ran) == ("strided" if only_bytes_gather else kernels)


def before_a_forbidden_page(value):
    """A copy whose last byte is followed by memory that faults when touched."""
    if not isinstance(value, torch.Tensor):
        return value
    end = -(-value.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), dtype=torch.uint8)
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + end), mmap.PAGESIZE, 0) == 0
    )
    return memory[end - value.nbytes : end].view(value.dtype).view(value.shape).copy_(value)


@pytest.mark.parametrize("shape", [(3, 5), (7, 67), (16, 100), (5, 4112)])
@pytest.mark.parametrize("name", OPS)
def test_nothing_past_the_end_is_touched(backend, name, shape):
    if backend.device != "cpu":
        pytest.skip("guard pages are host memory")
    args = OPS[name].sample(shape, "cpu")
    expected = getattr(oracle, name)(*args)
    out = oracle.each(lambda result: before_a_forbidden_page(torch.zeros_like(result)), expected)
    backend.explain(name, *map(before_a_forbidden_page, args), out=out)
    assert_same_bits(out, expected)
