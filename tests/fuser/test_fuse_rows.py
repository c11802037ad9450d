"""Reshapes, in-place operators and reductions in fused functions."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends import CPU_KERNELS, TRITON, cpu_threads
from oracle import assert_same_bits

import fusedops
from fusedops.fuser import FuseError
from fusedops.fuser._cpu.rows import join_by_rows


def integers(*shape, dtype=torch.float32):
    """Their sums are exact in any order."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(-9, 10, shape, generator=generator).to(dtype)


def in_place(x):
    y = x * 2
    y += x
    y.clamp_(min=-4).mul_(x.double())
    z = y.float()
    z -= 1
    return F.relu(z, inplace=True), z


EXACT = [
    lambda x: (x + x[:1]).reshape(16, 6, 2) * x.reshape(16, 6, 2),
    lambda x: (x * 2).view(-1, 3).T,
    lambda x: x.permute(2, 0, 1).flatten(1).unflatten(0, (2, -1)).squeeze(),
    lambda x: torch.stack(x.unbind(1)[::2], -1).flatten(-2),
    lambda x: x.split([3, 5], -1)[1].repeat_interleave(3, 1).clone().detach().to(x.device),
    lambda x: F.dropout(x, 0.5, training=False) + torch.ones_like(x),
    lambda x: torch.zeros_like(x, dtype=torch.int8),
    in_place,
    lambda x: x.sum(-1),
    lambda x: x.flatten().sum(),
    lambda x: (x.amax(-1), x - x.amin(-1, keepdim=True)),
    lambda x: x.long().sum(-1, keepdim=True) * (x > 0).sum(-1, keepdim=True),
    lambda x: x.char().amax(-1) + x.double().sum(-1),
    lambda x: x.mT.sum(-1),
    lambda x: x[..., :1].sum(-1) + x[..., :0].sum(-1),
    lambda x: torch.cat([x, -x[..., :3] * 2], -1).sum(-1),
    lambda x: torch.stack([x, x * x], -1).flatten(-2).amax(-1),
    lambda x: torch.cat([x, x[:1] + 1]).sum(-1, keepdim=True)[1:] * x,
    lambda x: (x - x.sum(-1, keepdim=True)).amax(-1).sum(-1),
    lambda x: (x - x.sum(-1, keepdim=True))[:, -1],
    lambda x: (x - x.sum(-1, keepdim=True)).permute(2, 0, 1).contiguous(),
    lambda x: (x.sum(-1)[:, :4] + x.sum(-1)[:, :4].T, x + 1, x[:2].amax(-1)),
    lambda x: (x * x.sum(-1, keepdim=True)).unflatten(-1, (2, 4)).amax(-1),
    lambda x: x[..., :1].expand(4, 6, 5).sum(-1),
]


@pytest.mark.parametrize("function", EXACT, ids=range(len(EXACT)))
def test_exactly_as_eager(backend, function):
    x = integers(4, 6, 8)
    result, expected = backend.fuse(function, x), function(x)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("shape", [(700, 3), (70, 64), (3, 1000), (3, 4099), (2, 70_000), (0, 8)])
@pytest.mark.parametrize("offset", [0, 1])
def test_rows_of_any_length_and_alignment(backend, shape, offset):
    def function(x):
        total = x.float().sum(-1, keepdim=True)
        return total, x.amax(-1), x * 2 - total

    x = integers(math.prod(shape) + offset, dtype=torch.bfloat16)[offset:].view(shape)
    x[-1:, -1] = torch.nan
    assert_same_bits(backend.fuse(function, x), function(x))


@pytest.mark.parametrize("length", [5, 4096, 100_000])
def test_a_sum_is_within_its_bound(backend, length):
    x = torch.rand(2, length, generator=torch.Generator().manual_seed(0))
    exact = x.numpy().astype(np.float64).sum(-1)
    error = np.abs(backend.fuse(lambda x: x.sum(-1), x).cpu().numpy() - exact)
    assert (error <= (length / 512 + 16) * 2**-24 * exact).all()


def test_a_row_s_bits_depend_on_neither_threads_nor_other_rows():
    x = torch.randn(64, 5000)
    fused = fusedops.fuse(lambda x: x.sum(-1))
    expected = fused(x)
    for backend, count in zip(CPU_KERNELS, (1, 3, 7), strict=False):
        with cpu_threads(count):
            assert_same_bits(backend.fuse(fused, x[5:]), expected[5:])


def centred(x):
    return x - x.sum(-1, keepdim=True)


# A function, and the loops that a CPU needs for it when a tile holds a whole row.
JOINED = [
    (centred, 1),
    (lambda x: centred(x).amax(-1), 2),  # the second copies the result out
    (lambda x: centred(x.clamp(-1, 1)).amin(-1, keepdim=True) + x * x[:, :1], 1),
    (lambda x: (centred(x), x[:1] + 1), 1),
    (lambda x: x - x.sum(-1, keepdim=True).transpose(0, 1), 2),
    (lambda x: x - x.sum(-1, keepdim=True)[:1], 2),
    (lambda x: x - torch.cat([x, x * 2], -1).sum(-1, keepdim=True), 3),
    (lambda x: centred(x)[1:], 2),
]


@pytest.mark.parametrize("backend", CPU_KERNELS, ids=lambda backend: backend.path)
@pytest.mark.parametrize("function, loops", JOINED, ids=range(len(JOINED)))
@pytest.mark.parametrize("length", [7, 64, 1100, 4096])
def test_a_cpu_loop_joins_a_reduction_of_its_own_rows_alone(backend, function, loops, length):
    x = integers(19, 19, length)
    schedule = fusedops.fuser.schedule(fusedops.fuser.trace(function, x))
    assert len(join_by_rows(schedule._loops)) == loops
    torch.testing.assert_close(backend.fuse(function, x), function(x), rtol=0, atol=0)


def holds_rows(function, *args):
    kernel = fusedops.fuser.codegen(fusedops.fuser.schedule(fusedops.fuser.trace(function, *args)))
    return any(name.startswith("resident_programs") for name in kernel.launch)


def rotated_by_halves(x):
    first, second = x.chunk(2, -1)
    return x + torch.cat([-second, first], -1)


# A function, and whether a GPU holds its rows in registers.
HELD = [
    (centred, True),
    (lambda x: rotated_by_halves(x - x.sum(-1, keepdim=True)), True),
    (lambda x: rotated_by_halves(x - x.amax(-1, keepdim=True)), False),
    (lambda x: rotated_by_halves(x - x.sum(-1, keepdim=True).transpose(0, 1)[:1, :1]), False),
    (lambda x: centred(x).amax(-1), True),
    (lambda x: centred(x[0, 0]).amin(), True),
    (lambda x: (x.sum(-1), centred(x.clamp(-1, 1)).amin(-1, keepdim=True) + x * x[:, :1]), True),
    (lambda x: (x.char() / 4 + x.char().amax(-1, keepdim=True), x[:1] + 1), True),
    (lambda x: (x.long() - 9).amax(-1) + x[..., :1].expand_as(x).sum(-1) + x[..., 0], True),
    (lambda x: centred(x.unflatten(-1, (-1, 8))).flatten(-2) * x[0, 0], True),
    (lambda x: centred(x[..., ::2] * x[..., 1::2]), True),
    (lambda x: x - x.sum(-1, keepdim=True).transpose(0, 1), True),
    (lambda x: x - x.sum(-1, keepdim=True)[:1], False),
    (lambda x: x - torch.cat([x, x * 2], -1).sum(-1, keepdim=True), False),
    (lambda x: centred(x)[1:], False),
    (lambda x: centred(x).unflatten(-1, (2, -1)).amax(-1), False),
]


@pytest.mark.parametrize("function, is_held", HELD, ids=range(len(HELD)))
@pytest.mark.parametrize("length", [16, 1200])
@pytest.mark.parametrize("offset", [0, 1])
def test_a_gpu_holds_rows_that_need_their_own_reductions_alone(function, is_held, length, offset):
    x = integers(9 * length + offset)[offset:].view(3, 3, length)
    assert holds_rows(function, x) == is_held
    result = TRITON.fuse(function, x)
    torch.testing.assert_close(result, function(x), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("length", [16384, 16392])
def test_the_longest_row_that_a_gpu_holds(length):
    x = integers(3, length, dtype=torch.bfloat16)
    x[1, -1], x[2, -2:] = torch.nan, torch.tensor([torch.inf, -torch.inf])

    def function(x):
        return x - x.amax(-1, keepdim=True), x.float().amin(-1)

    assert holds_rows(lambda x: function(x)[0], x) == (length == 16384)
    assert_same_bits(TRITON.fuse(function, x), function(x))


def turned(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("columns", [slice(32), slice(1, 33), slice(2, 34), slice(30)], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        turned,
        lambda x: x[:, ::2] + x[:, 1::2] * x[:1, ::2],
        lambda x: torch.stack([x // 3, torch.ones_like(x)], -1),
    ],
    ids=range(3),
)
def test_a_gpu_moves_interleaved_elements_together(function, columns, dtype):
    x = integers(70, 48, dtype=dtype)[:, columns]
    source = fusedops.fuser.codegen(
        fusedops.fuser.schedule(fusedops.fuser.trace(function, x))
    ).source
    assert "_pairs(" in source
    assert_same_bits(TRITON.fuse(function, x), function(x))


@pytest.mark.parametrize("backend", CPU_KERNELS, ids=lambda backend: backend.path)
@pytest.mark.parametrize("length", [64, 1000, 3000, 4096])
def test_a_sum_has_the_same_bits_whatever_reads_it(backend, length):
    x = torch.randn(9, length, generator=torch.Generator().manual_seed(0))
    total = CPU_KERNELS[-1].fuse(lambda x: x.sum(-1, keepdim=True), x)
    assert_same_bits(backend.fuse(centred, x), x - total)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("block", [32, 40, 256, 999])
def test_quantize_dynamic_keeps_its_bits(backend, block, dtype):
    x = torch.randn(2, 3, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[0, 0], x[1, 1, 7] = 0, torch.nan
    result = backend.fuse(lambda x: fusedops.quantize_dynamic(x * 3, [1, 1, block], dtype), x)
    assert_same_bits(result, fusedops.quantize_dynamic(x * 3, [1, 1, block], dtype))


def test_a_gpu_program_takes_few_rows():
    def function(x):
        return fusedops.quantize_dynamic(F.layer_norm(x, [4096]), [1, 1, 128], torch.int8)

    graph = fusedops.fuser.trace(function, torch.empty(2, 500, 4096, dtype=torch.bfloat16))
    assert fusedops.fuser.codegen(fusedops.fuser.schedule(graph)).launch["programs"] == 1000


def writes_through_a_cast(x):
    y = x.float()
    y += 1
    return y


def writes_through_a_view(x):
    return x.flatten()[2:].mul_(2)


def reads_an_older_view(x):
    y = x * 2
    row = y[0]
    y += 1
    return row + 1


def reads_the_base_of_a_view(x):
    y = x * 2
    y[0].add_(1)
    return y


def reads_an_older_transpose(x):
    y = x * 2
    turned = y.T
    before = turned + 1
    y += 1
    return before + turned


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (writes_through_a_cast, "did not make"),
        (writes_through_a_view, "did not make"),
        (reads_an_older_view, "shares its memory"),
        (reads_the_base_of_a_view, "shares its memory"),
        (reads_an_older_transpose, "shares its memory|after a view of it"),
        (lambda x: x.int().mul_(0.5), "float32 does not fit int32"),
        (lambda x: (x[0] + 1).add_(x), "does not fit"),
        (lambda x: x.sum(0), "only a reduction along the last axis"),
        (lambda x: F.softmax(x, 0), "only a reduction along the last axis"),
        (lambda x: x.to("meta"), "a move from cpu to meta"),
        (lambda x: x.view(5, -1), "does not reshape"),
        (lambda x: F.dropout(x), "random"),
        (lambda x: fusedops.quantize_dynamic(x, [2, 2], torch.int8), "only blocks along the last"),
    ],
)
def test_what_is_refused(function, message, compiles):
    x, fused = integers(4, 4), fusedops.fuse(function)
    torch.compiler.reset()
    with pytest.raises(Exception if compiles else FuseError, match=message):
        (torch.compile(fused, fullgraph=True, backend="aot_eager") if compiles else fused)(x)
    assert torch.equal(x, integers(4, 4))


def reads_a_later_transpose(x):
    y = x * 2
    y.add_(1)
    return y.T * y + y.mT


@pytest.mark.parametrize("function", [in_place, reads_a_later_transpose])
def test_in_place_operators_compiled_and_differentiated(function):
    x, fused = integers(4, 4), fusedops.fuse(function)
    torch.compiler.reset()
    assert_same_bits(torch.compile(fused, fullgraph=True, backend="aot_eager")(x), function(x))
    if function is not in_place:  # whose backward eager refuses
        x.requires_grad_()
        assert_same_bits(*(torch.autograd.grad(call(x).sum(), x) for call in (fused, function)))
