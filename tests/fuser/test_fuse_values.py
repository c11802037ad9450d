"""Fused functions against the oracle: each operation, the workloads, and random graphs."""

import math
import os

import fuse_oracle
import numpy as np
import oracle
import pytest
import strategies
import torch
import torch.nn.functional as F
from backends import CPU_KERNELS, HAS_GPU
from fuse_oracle import ARITHMETIC, BINARY, DTYPES, UNARY, accepts
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from oracle import assert_same_bits, every_value, random_bits, random_values

import fusedops
from fusedops._cli import workloads
from fusedops._ops.registry import ELEMENTWISE_OPS


def corners(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        sizes = [0, 0.1, 0.2, 0.5, 1, 1.5, 2, 2.5, 7, 2049, math.inf, math.nan]
        sizes += [limits.max, limits.tiny, limits.tiny * limits.eps]
        known = torch.tensor([*sizes, *(-float(size) for size in sizes)], dtype=torch.float64)
    else:
        limits = torch.iinfo(dtype)
        known = torch.tensor(
            [0, 1, -1, 2, -4, 7, 8, -9, 16, 31, 32, 63, 64, limits.min, limits.max]
        )
    return torch.cat([known.to(dtype), random_bits((7,), dtype), random_values((7,), dtype)])


def check(backend, function, args, expected):
    results = backend.fuse(function, *args)
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.parametrize("dtype", ARITHMETIC, ids=oracle.name)
def test_binary_operations_on_every_pair_of_corners(backend, dtype):
    a, b = corners(dtype)[:, None], corners(dtype)
    names = [name for name in BINARY if accepts(name, a, b)]
    expected = [fuse_oracle.apply(name, a, b) for name in names]
    check(backend, lambda a, b: [getattr(torch, name)(a, b) for name in names], (a, b), expected)


@pytest.mark.parametrize("dtype", ARITHMETIC, ids=oracle.name)
def test_unary_operations(backend, dtype):
    is_swept = dtype.itemsize <= 2 and dtype != torch.bool and backend.path != "interpreter"
    x = every_value(dtype) if is_swept else corners(dtype)
    names = [name for name in UNARY if accepts(name, x) and (name, dtype) != ("square", torch.bool)]
    expected = [fuse_oracle.apply(name, x) for name in names]
    check(backend, lambda x: [getattr(torch, name)(x) for name in names], (x,), expected)


@pytest.mark.parametrize("dtype", ARITHMETIC[1:], ids=oracle.name)
def test_scalar_operands(backend, dtype):
    x = corners(dtype)
    names = ["add", "mul", "div", "floor_divide", "remainder", "lt", "eq", "bitwise_right_shift"]
    for scalar in (3, -1, 300, -(2**40) - 7, 0.1, 1e5):
        usable = [name for name in names if accepts(name, x, type(scalar)(1))]
        expected = [fuse_oracle.apply(name, x, scalar) for name in usable]
        check(
            backend,
            lambda x, scalar, usable: [getattr(torch, name)(x, scalar) for name in usable],
            (x, scalar, usable),
            expected,
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=oracle.name)
def test_casts(backend, dtype):
    x = every_value(dtype) if dtype.itemsize == 1 and dtype != torch.bool else corners(dtype)
    fits = (
        np.abs(oracle.to_numpy(x).astype(np.float64)) < 2**31 if dtype.is_floating_point else True
    )
    results = backend.fuse(lambda x: [x.to(target) for target in DTYPES], x)
    for result, target in zip(results, DTYPES, strict=True):
        is_integer = not target.is_floating_point and target != torch.bool
        assert_same_bits(result, fuse_oracle.cast(x, target), fits if is_integer else True)


def test_rounding_survives_the_next_step(backend):
    def function(x, y):
        return x.half().float(), x.bfloat16() * 1e5, x * x - y, (x.char() // -1) // 2

    x = torch.tensor([2049, 0.5, 1 + 2**-12, -128])
    results = backend.fuse(function, x, torch.full((4,), 1 + 2**-11))
    assert [result[at].item() for at, result in enumerate(results)] == [2048, 49920, 0, -64]


def sigmoid(x):
    return np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))


# name: (in torch, in NumPy, the bound for float32)
TRANSCENDENTALS = {
    "exp": (torch.exp, np.exp, 4),
    "log": (torch.log, np.log, 4),
    "rsqrt": (torch.rsqrt, lambda x: 1 / np.sqrt(x), 4),
    "tanh": (torch.tanh, np.tanh, 4),
    "sigmoid": (torch.sigmoid, sigmoid, 4),
    "silu": (F.silu, lambda x: x * sigmoid(x), 4),
    "gelu": (F.gelu, lambda x: x * fuse_oracle.normal_cdf(x), 8),
    **{
        name: (getattr(torch, name), function, 5 if name == "erfc" else 4)
        for name, function in fuse_oracle.LIBRARY.items()
        if name not in ("atan2", "hypot", "pow", "copysign")
    },
    "gelu_tanh": (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
        4,
    ),
}


@pytest.mark.parametrize("dtype", oracle.FLOATS[2:], ids=oracle.name)
def test_transcendentals_are_within_their_bounds(backend, dtype):
    count = 500 if backend.path == "interpreter" or dtype == torch.float64 else 50_000
    spread = torch.linspace(-110, 110, count, dtype=torch.float64).to(dtype)
    x = torch.cat(
        [corners(dtype), random_bits((count,), dtype), random_values((count,), dtype) / 4, spread]
    )
    precise, tail = (np.longdouble, 2.0**-1012) if dtype == torch.float64 else (float, 2.0**-119)
    results = backend.fuse(lambda x: [row[0](x) for row in TRANSCENDENTALS.values()], x)
    for (name, (_, exact_of, bound)), result in zip(TRANSCENDENTALS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            values = oracle.to_numpy(x).astype(precise)
            exact = exact_of(values)
        errors = fuse_oracle.ulps(result, exact, values if name == "gelu_tanh" else None)
        if name in ("sigmoid", "silu", "gelu", "gelu_tanh"):  # tails may reach zero early
            errors[
                (np.abs(exact) < tail) & (np.abs(oracle.to_numpy(result).astype(float)) < tail)
            ] = 0
        assert errors.max() <= (bound if dtype.itemsize > 2 else 1), (name, values[errors.argmax()])


@pytest.mark.parametrize("backend", CPU_KERNELS, ids=lambda backend: backend.path)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=oracle.name)
def test_a_silu_in_16_bits_is_float32_s_rounded(backend, dtype):
    x = every_value(dtype)
    wide = backend.fuse(lambda x: F.silu(x), x.float())
    assert_same_bits(backend.fuse(lambda x: F.silu(x), x), wide.to(dtype))


WORKLOADS = {
    "dequantize_first_axis": lambda: workloads.dequantize((24, 520), "cpu", axis=0),
    "dequantize_last_axis": lambda: workloads.dequantize((3, 5, 264), "cpu", axis=2),
    "dequantize_odd_rows": lambda: workloads.dequantize((23, 131), "cpu", axis=1),
    "scale": lambda: workloads.scale((33, 127), "cpu"),
    "chain": lambda: workloads.chain((67, 129), "cpu"),
    "chain_3_7": lambda: workloads.chain((67, 129), "cpu", (3, -7)),
    "graph": lambda: workloads.graph((6, 14, 20, 2), "cpu"),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_reference_workloads(backend, name):
    work = WORKLOADS[name]()
    results, expected = backend.fuse(work.eager, *work.args), work.eager(*work.args)
    for result, wanted in zip(*map(workloads.as_tuple, (results, expected)), strict=True):
        assert_same_bits(result, wanted)
        assert result.is_contiguous() == wanted.is_contiguous()


def examples(backend, on_cpu):
    """A GPU compiles each graph, and the interpreter is slower still."""
    count = int(os.environ.get("FUSEDOPS_TEST_EXAMPLES", on_cpu))
    return settings(max_examples=count // {"interpreter": 4, "auto": 2}.get(backend.path, 1))


@pytest.mark.parametrize("name", ELEMENTWISE_OPS)
def test_our_own_ops_inside(backend, name):
    @examples(backend, 24)
    @given(strategies.calls(name))
    def run(args):
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        if any(value.dtype in (torch.uint32, torch.uint64) for value in tensors):
            return
        result = backend.fuse(getattr(fusedops, name), *args)
        if name == "cast_floordiv":
            assert_same_bits(result, *oracle.cast_floordiv_where_specified(*args))
        else:
            assert_same_bits(result, getattr(oracle, name)(*args))

    run()


def draw_view(draw, value):
    axes = st.integers(0, max(value.dim() - 1, 0))
    first, second, order = draw(axes), draw(axes), draw(st.permutations(range(value.dim())))
    views = [
        lambda x: x.unsqueeze(first),
        lambda x: x.expand(2, *x.shape),
        lambda x: x.contiguous(),
    ]
    if value.dim():
        index = (
            *[slice(None)] * first,
            slice(draw(st.integers(-3, 2)), None, draw(st.integers(1, 2))),
        )
        views += [
            lambda x: x.transpose(first, second),
            lambda x: x.permute(order),
            lambda x: x[index],
        ]
    return draw(st.sampled_from(views))


def draw_step(draw, values):
    """A function of all values so far, and what it must give. None if the draw makes no sense."""
    at = [len(values) - 1 - draw(st.integers(0, len(values) - 1)) for _ in range(3)]
    a, b, c = (values[index] for index in at)
    kind = draw(
        st.sampled_from(["binary", "binary", "scalar", "unary", "cast", "view", "cat", "where"])
    )
    if kind == "view":
        view = draw_view(draw, a)
        return (lambda v: view(v[at[0]])), view(a)
    if kind == "cast":
        is_specified = not a.is_floating_point() or (a.double().abs() < 2**31).all()
        dtype = draw(st.sampled_from(DTYPES if is_specified else [torch.bool, *oracle.FLOATS]))
        return (lambda v: v[at[0]].to(dtype)), fuse_oracle.cast(a, dtype)
    if kind == "unary":
        name = draw(st.sampled_from(UNARY))
        if accepts(name, a) and (name, a.dtype) != ("square", torch.bool):
            return (lambda v: getattr(torch, name)(v[at[0]])), fuse_oracle.apply(name, a)
    elif kind == "scalar":
        name, scalar = draw(st.sampled_from(BINARY)), draw(st.sampled_from([1, 3, -7, 0.1, -2.5]))
        if accepts(name, a, scalar):
            return (lambda v: getattr(torch, name)(v[at[0]], scalar)), fuse_oracle.apply(
                name, a, scalar
            )
    elif kind == "binary":
        name = draw(st.sampled_from(BINARY))
        if accepts(name, a, b):
            return (lambda v: getattr(torch, name)(v[at[0]], v[at[1]])), fuse_oracle.apply(
                name, a, b
            )
    elif kind == "where":
        if accepts("add", a, b) and accepts("add", a, c) and accepts("add", b, c):
            expected = fuse_oracle.where(fuse_oracle.apply("gt", c, 0), a, b)
            return (lambda v: torch.where(v[at[2]] > 0, v[at[0]], v[at[1]])), expected
    elif a.dim() and a.shape == b.shape and accepts("add", a, b):
        axis, dtype = draw(st.integers(0, a.dim() - 1)), torch.result_type(a, b)
        expected = torch.cat([fuse_oracle.cast(a, dtype), fuse_oracle.cast(b, dtype)], axis)
        return (lambda v: torch.cat([v[at[0]], v[at[1]]], axis)), expected
    return None


@st.composite
def graphs(draw):
    shape = draw(strategies.shapes())
    inputs = []
    for _ in range(draw(st.integers(1, 4))):
        input_sizes = [
            draw(st.sampled_from([size, size, size, 1]))
            for size in shape[draw(st.integers(0, 1)) :]
        ]
        inputs.append(draw(strategies.tensors(input_sizes, [*ARITHMETIC, *DTYPES])))
    values, steps = list(inputs), []
    for _ in range(draw(st.integers(3, 12))):
        drawn = draw_step(draw, values)
        if drawn and drawn[1].numel() <= 12000:
            steps.append(drawn[0])
            values.append(drawn[1])
    returned = [len(values) - 1, *draw(st.lists(st.integers(0, len(values) - 1), max_size=2))]

    def function(*values):
        values = list(values)
        for step in steps:
            values.append(step(values))
        return [values[at] for at in returned]

    return function, inputs, [values[at] for at in returned]


@pytest.mark.parametrize("batch", range(8 if HAS_GPU else 2))
def test_random_graphs(backend, batch):
    @seed(batch)
    @examples(backend, 80)
    @given(graphs())
    def run(graph):
        check(backend, *graph)

    run()
