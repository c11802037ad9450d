"""Calling a fused function: spellings, arguments, captured values and errors."""

import collections
import operator
import re
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends import needs_gpu, run_python
from oracle import assert_same_bits, random_values

import fusedops
from fusedops import fuse
from fusedops.fuser import FuseError
from fusedops.fuser._recording.bytecode import is_sealed

X, Y = (random_values((6, 8), torch.float32, seed) for seed in (1, 2))
N = random_values((6, 8), torch.int16)
FACTOR = 2.0

SPELLINGS = [
    lambda x, y, n: [
        2 - x,
        2 / x,
        7 // (n | 1),
        7 % (n | 1),
        3 & n,
        1 << (n & 7),
        -x,
        +x,
        abs(n),
        ~n,
        x**2,
    ],
    lambda x, y, n: [
        x.clamp(-1, 2),
        n.clamp(max=0.5),
        torch.clip(x, min=y),
        x.clamp_min(0),
        torch.max(x, y),
    ],
    lambda x, y, n: [
        x.where(n > 0, 0),
        torch.where(x < y, 1, 2.5),
        F.relu(x),
        torch.nn.ReLU()(y),
        x.isnan(),
    ],
    lambda x, y, n: [
        ~(x > 0),
        (x > 0) + (y > 0),
        x.logical_and(n),
        torch.logical_not(n),
        (x > 0) ^ True,
    ],
    lambda x, y, n: [
        x.div(4, rounding_mode="floor"),
        torch.sub(input=x, other=y),
        np.float32(2) * x,
    ],
    lambda x, y, n: [
        x.T,
        x.t() * 2,
        x.mT,
        x[1],
        x[..., None, 1:7:2],
        x[-1, -3:],
        x[4:2],
        x.permute((1, 0)),
    ],
    lambda x, y, n: [
        x[0].expand(2, -1),
        x[:1].expand_as(y),
        torch.unsqueeze(x, -1),
        x.T.contiguous(),
    ],
    lambda x, y, n: [torch.cat([-x[:, 4:], x[:, :4]], dim=-1) * y, torch.cat((n, x[:0], y[:1]))],
    lambda x, y, n: [
        x.to(n),
        n.type_as(x),
        n.to(dtype=torch.uint8),
        n.bool(),
        (x * y).to((x + n).dtype),
    ],
    lambda x, y, n: [x * (x + y).shape[0], x * (x.dim() + len(y) + (-n).size(1) + x.numel())],
    lambda x, y, n: [
        Y * x,
        x / Y,
        x - Y,
        x < Y,
        n & N,
        Y - x,
        Y / x,
        Y // x,
        x < Y,
        Y.where(x > 0, y),
        Y.maximum(x),
        x * Y.half(),
    ],
    lambda x, y, n: [x[0, 0].double() * y.half().float(), x[0, 0] * n, n[0, 0].long() + n, x],
]


@pytest.mark.parametrize("function", SPELLINGS, ids=range(len(SPELLINGS)))
def test_spellings_mean_what_they_do_in_eager(function):
    ran = fusedops.explain(fuse(function), X, Y, N)
    assert ran.variant == "fused-steps"
    for result, expected in zip(ran.result, function(X, Y, N), strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("function", SPELLINGS, ids=range(len(SPELLINGS)))
def test_spellings_under_dynamo(function):
    torch.compiler.reset()
    # Before 2.14, Dynamo breaks the graph at `~` on anything but a tensor.
    whole = torch.__version__ >= "2.14" or function not in (SPELLINGS[0], SPELLINGS[3])
    results = torch.compile(fuse(function), backend="eager", fullgraph=whole)(X, Y, N)
    for result, expected in zip(results, function(X, Y, N), strict=True):
        assert_same_bits(result, expected)


def test_powers_under_dynamo():
    def powers(x):
        doubled = x * 2
        doubled **= 2
        return x**2, torch.pow(x, 2), x.pow(2), (x + 1).pow_(2), doubled

    torch.compiler.reset()
    assert_same_bits(torch.compile(fuse(powers), backend="eager", fullgraph=True)(X), powers(X))


def test_results_are_new_and_have_eagers_strides(device):
    x = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    same, doubled, spread = fuse(lambda x: (x, x * 2, x[0, 0].expand(3, 4, 5)))(x)
    assert same.data_ptr() != x.data_ptr()
    assert (doubled.stride(), spread.stride()) == (x.stride(), (20, 5, 1))


def test_structures_keywords_and_methods():
    Pair = collections.namedtuple("Pair", "first second")

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(Y, requires_grad=False)

        @fuse
        def forward(self, pair, *, extra, unused=None):
            """Documented."""
            return {
                "sum": Pair(pair.first * self.weight, [pair.second + extra["x"]]),
                "note": "kept",
            }

    returned = Layer()(Pair(X, Y), extra={"x": X}, unused=X.cfloat())
    assert_same_bits(returned["sum"].first, X * Y)
    assert_same_bits(returned["sum"].second[0], Y + X)
    assert (returned["note"], Layer.forward.__doc__) == ("kept", "Documented.")


def test_a_fused_function_inside_another_is_one_kernel():
    inner = fuse(lambda x: x * 2)
    inner(X)
    ran = fusedops.explain(fuse(lambda x: inner(x) + inner(x.abs())), X)
    assert len(ran.kernels) == 1
    assert_same_bits(ran.result, X * 2 + X.abs() * 2)


def test_nothing_that_the_function_reads_goes_stale(backend, monkeypatch):
    x, offsets = X.to(backend.device), [1.0]
    options = types.SimpleNamespace(negate=False, bias=Y[0, 0].to(backend.device))

    def helper(value):
        return value * FACTOR

    def function(x, axis, alpha):
        value = helper(x.transpose(0, axis)) * alpha + offsets[0] - shift + options.bias
        return -value if options.negate else value

    fused = fuse(function)
    for axis, alpha, shift in [  # noqa: B007
        (0, 1, 2),
        (1, 1, 2),
        (1, 0.5, 2),
        (1, 0.5, 3),
        (0, -0.0, 0),
        (0, 0.0, 0),
    ]:
        for change in (
            lambda: None,
            lambda: monkeypatch.setitem(globals(), "FACTOR", FACTOR + 1),
            lambda: offsets.insert(0, offsets[0] * 2),
            lambda: vars(options).update(negate=not options.negate, bias=options.bias + 1),
        ):
            change()
            assert_same_bits(
                backend.explain(fused, x, axis, alpha).result, function(x, axis, alpha)
            )


def test_only_functions_that_read_nothing_are_not_run_again():
    sealed = [
        lambda x: x.abs(),
        lambda x: F.gelu(torch.exp(x.to(torch.half))),
        lambda x: fusedops.scale_mul(x, 2),
    ]
    others = [
        lambda x: x * FACTOR,
        lambda x: sealed[0](x),
        lambda x, options=[1]: x * options[0],
        lambda x: x * torch.rand(1),
        lambda x: x * torch.get_num_threads(),
        lambda x: (lambda: x * FACTOR)(),
        lambda x: x * torch.pi,
        lambda x: x * torch,
        operator.neg,
    ]
    assert [is_sealed(function) for function in sealed + others] == [True] * 3 + [False] * len(
        others
    )


def test_a_sealed_function_follows_layouts_and_the_default_dtype():
    fused = fuse(lambda x: x * x.shape[0] / 2 if x.dim() == 2 else x + 1)
    for x in (N, N.T, N[:3], N[0], N.int(), N):
        for _ in range(2):
            assert_same_bits(fused(x), fused.__wrapped__(x))
    torch.set_default_dtype(torch.float64)
    try:
        assert fused(N).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_cpu_scalar_tensor_goes_with_any_device(device):
    fused = fuse(lambda x, scale, shift: x * scale + shift)
    for scale in (2.5, 3.5):
        args = (X.to(device), torch.tensor(scale, dtype=torch.float64), torch.tensor(3))
        assert_same_bits(fused(*args), X * scale + 3)


def test_meta_tensors():
    result = fuse(lambda x, n: x.T * n[:, 0])(X.to("meta"), N.to("meta"))
    assert (result.device.type, result.shape, result.stride()) == ("meta", (8, 6), (1, 8))


def in_place(x):
    x += 1
    return x


def assign(x):
    x[0] = 1


BAD_FUNCTIONS = [
    (lambda x: x.cumsum(1), "cumsum is not supported"),
    (lambda x: torch.digamma(x), "digamma is not supported"),
    (lambda x: x @ x.T, "matmul is not supported"),
    (lambda x: x.max(), "max: only its form for two tensors"),
    (lambda x: x.max(1), "max: only its form for two tensors"),
    (lambda x: x.add_(1), "add_ mutates a tensor in place"),
    (lambda x: Y.clone().mul_(x), "mul_ mutates a tensor in place"),
    (lambda x: F.relu(x, inplace=True), "relu with inplace=True mutates"),
    (lambda x: torch.neg(x, out=Y), "neg: out= mutates"),
    (lambda x: fusedops.scale_mul(x, 2.0, out=Y), "out= mutates"),
    (in_place, "+= mutates a tensor in place"),
    (assign, "item assignment mutates"),
    (lambda x: x if x[0, 0] > 0 else -x, "a branch on a tensor depends on its data"),
    (lambda x: x * x[0, 0].item(), "item() depends on its data"),
    (lambda x: x[x > 0], "getitem: only integers, slices"),
    (lambda x: x[6], "getitem: index 6 is out of range"),
    (lambda x: x.add(x, beta=2), "add: these arguments are not supported"),
    (lambda x: x.to("meta"), "to: a move from cpu to meta"),
    (lambda x: x.int() ** -3, "pow: an integer has no negative power"),
    (lambda x: x * 1j, "mul: an argument of type complex"),
    (lambda x: x + x.T, "add: shapes [6, 8] and [8, 6] do not broadcast"),
    (lambda x: (x + x.T).shape and x, "add: shapes [6, 8] and [8, 6] do not broadcast"),
    (lambda x: x.expand(7, 8), "expand: shape [6, 8] does not expand to [7, 8]"),
    (lambda x: x.transpose(0, 2), "transpose: axis 2 is out of range"),
    (lambda x: x.permute(0, 0), "permute: [0, 0] is no permutation"),
    (lambda x: torch.cat([x, x.T]), "cat: shapes [6, 8] and [8, 6] do not join"),
    (lambda x: x & 1, "bitwise_and: float32 has no bitwise_and"),
    (lambda x: x.to(torch.float8_e5m2) * 2, "mul: float8_e5m2 has no arithmetic"),
    (lambda x: x.to(torch.complex64), "to: cannot cast to torch.complex64"),
    (lambda x: torch.where(x, x, x), "where: the condition is float32"),
    (lambda x: x.char() // 256, "floor_divide: a divisor is 256, which divides int8 by zero"),
    (lambda x: x.byte().clamp(min=-1), "clamp: a scalar is -1, which does not fit uint8"),
    (lambda x: x + Y.to("meta"), "add: tensors are on both cpu and meta"),
    (lambda x: fusedops.dequantize_per_channel(x.char(), x[0], None, 0), "did you mean axis=1?"),
]


@pytest.mark.parametrize(("function", "message"), BAD_FUNCTIONS, ids=range(len(BAD_FUNCTIONS)))
@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_error_names_the_cause_and_the_line(function, message, requires_grad):
    with pytest.raises(FuseError, match=re.escape(message)) as caught:
        fuse(function)(X.clone().requires_grad_(requires_grad))
    line = function.__code__.co_firstlineno + (function.__name__ != "<lambda>")
    assert f'"{__file__}", line {line},' in str(caught.value)


def test_other_bad_calls():
    kept = []
    fuse(lambda x: kept.append(x) or -x)(X)
    for function, argument, message in [
        (lambda x: None, X, "must return a tensor"),
        (lambda x: x + kept[0], X, "escaped from another call"),
        (lambda x: -x, X.to_sparse(), "tensor 0 must be dense"),
        (lambda x: -x, X.cfloat(), "an input is complex64"),
    ]:
        with pytest.raises(FuseError, match=message):
            fuse(function)(argument)
    with pytest.raises(TypeError, match="must be callable"):
        fuse(3)
    freed = X.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="its storage has 0"):
        fuse(lambda x: -x)(freed)


def test_a_scalar_is_checked_on_every_call(backend):
    def function(n, divisor, limit):
        return (n % divisor).clamp(max=limit)

    assert_same_bits(backend.fuse(function, N, 5, 3), function(N, 5, 3))
    with pytest.raises(RuntimeError, match="fuse: a divisor is 65536, which divides int16 by zero"):
        backend.fuse(function, N, 65536, 3)
    with pytest.raises(RuntimeError, match="fuse: a scalar is 40000, which does not fit int16"):
        backend.fuse(function, N, 5, 40000)


def test_a_graph_past_the_limits_is_refused():
    def endless(x):
        while True:
            x = x + 1

    def doubling(x):
        for _ in range(40):
            x = torch.cat([x, x])
        return x

    def unrolling(x):
        for _ in range(60):
            x = x[1:] + x[:-1] * 2
        return x

    for function, message in [
        (endless, "256 calls"),
        (doubling, "64 pieces"),
        (unrolling, "4096 values"),
    ]:
        with pytest.raises(FuseError, match=f"more than {message}"):
            fuse(function)(torch.ones(100))


def test_the_longest_chain_runs(backend):
    def function(x):
        for _ in range(128):
            x = x * 3 + 1
        return x

    assert_same_bits(backend.fuse(function, N), function(N))


@pytest.mark.parametrize("shape", [(5, 70, 1031), (40, 3000, 3), (3, 2, 40000)])
def test_many_tiles_on_many_threads(device, shape):
    def function(x, rows, columns):
        weights = rows.abs() * columns.half().float()
        return x * weights + rows, weights, columns * 2

    args = [
        random_values(sizes, torch.float32, len(sizes))
        for sizes in (shape, (shape[1], 1), shape[2:])
    ]
    results = fuse(function)(*(value.to(device) for value in args))
    for result, expected in zip(results, function(*args), strict=True):
        assert_same_bits(result, expected)


def test_fusing_imports_no_compiler_and_leaks_nothing():
    code = """
        import sys, torch, fusedops
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096
        x, fused = torch.ones(8), fusedops.fuse(lambda x: (x * x.shape[0] / 2, -x))
        [fused(x) and None for _ in range(1000)]
        before = resident()
        for _ in range(50_000):
            fused(x)
        heavy = {"triton", "torch._dynamo", "sympy"} & set(sys.modules)
        print(resident() - before < 500_000, heavy)
    """
    assert run_python(code) == "True set()"


@needs_gpu
def test_mixed_devices():
    with pytest.raises(FuseError, match="tensors are on both cuda:0 and cpu"):
        fuse(torch.add)(X.cuda(), Y)
