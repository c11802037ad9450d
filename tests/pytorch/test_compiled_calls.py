"""Compiled calls whose numbers change, whose sizes depend on data, or that run from C++."""

import pytest
import torch
from backends import needs_gpu
from oracle import assert_same_bits, random_bits, random_values
from registered import OPS
from torch._dynamo.testing import CompileCounterWithBackend

import fusedops
from fusedops import fuse
from fusedops._ops.registry import ELEMENTWISE_OPS

pytestmark = pytest.mark.filterwarnings("error:fusedops does not recognise")

REALS = [0.1 * step for step in range(1, 7)] + [-0.0, 1e39]
INTEGERS = range(2, 10)


def bounded(x, k):
    return torch.where(x > k, k, x * k).clamp(-k, 3.0) + fusedops.scale_mul(x, k)


WITH_A_NUMBER = {
    "scale": (fusedops.scale_mul, torch.float16, REALS),
    "float64_scale": (fusedops.scale_mul, torch.float64, REALS),
    "dequantize": (lambda q, k: fusedops.dequantize_per_tensor(q, k, k), torch.int8, REALS),
    "zero_point": (lambda q, k: fusedops.dequantize_per_tensor(q, 0.5, k), torch.int8, INTEGERS),
    "quantize": (lambda x, k: fusedops.quantize_per_tensor(x, k, 3, torch.int8), torch.half, REALS),
    "divisor": (lambda q, k: fusedops.cast_floordiv(q, [k], ["int16"]), torch.int8, INTEGERS),
    "fuse": (fuse(bounded), torch.bfloat16, REALS),
    "fuse_promotes": (fuse(lambda q, k: (q * k, q[0] + k)), torch.int8, REALS),
    "fuse_integer": (fuse(lambda q, k: q // k + k), torch.int8, INTEGERS),
    "fuse_compares": (fuse(lambda q, k: q * (q != k) + ~(q <= k) + (k == q)), torch.int8, INTEGERS),
    "fuse_of_op": (fuse(lambda q, k: -fusedops.dequantize_per_tensor(q, k)), torch.int8, REALS),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_changing_number_does_not_recompile(device, name, dynamic):
    call, dtype, numbers = WITH_A_NUMBER[name]
    counter, x = CompileCounterWithBackend("aot_eager"), random_values((64,), dtype).to(device)
    compiled = torch.compile(
        lambda x, k: call(x, k), backend=counter, fullgraph=True, dynamic=dynamic
    )
    for number in numbers:
        assert_same_bits(compiled(x, number), call(x, number))
    assert counter.frame_count == (1 if dynamic else 2)


def with_every_number(inputs, real, integer):
    return [
        call(x + 1, real if numbers is REALS else integer)
        for x, (call, _, numbers) in zip(inputs, WITH_A_NUMBER.values(), strict=True)
    ]


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=needs_gpu)])
def test_inductor_passes_on_each_changing_number(device, mode):
    inputs = [random_values((64,), dtype).to(device) for _, dtype, _ in WITH_A_NUMBER.values()]
    compiled = torch.compile(with_every_number, fullgraph=True, dynamic=True, mode=mode)
    compiled(inputs, 0.7, 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        for numbers in [(0.1, 3), (0.3, 3), (1 / 3, 3), (0.9, 3), (0.9, 5)]:
            torch.compiler.cudagraph_mark_step_begin()
            results = compiled(inputs, *numbers)
            for result, expected in zip(results, with_every_number(inputs, *numbers), strict=True):
                assert_same_bits(result, expected)


def test_a_compiled_function_is_still_one_kernel(device):
    inner = fuse(lambda x: 2 - x.half())
    fused = fuse(lambda x, y: {"z": torch.cat((inner(x.T) / y.T, 1 / y.T.float())).to(y)})
    args = [random_values((8, 8), torch.half, seed).to(device) for seed in (0, 1)]
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    compiled(*args)
    ran = fusedops.explain(compiled, *args)
    assert len(ran.kernels) == 1
    assert_same_bits(ran.result["z"], fused(*args)["z"])


def test_a_changing_number_in_a_gradient(device):
    x = random_values((64,), torch.float32).to(device).requires_grad_()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(fuse(bounded), backend=counter, fullgraph=True, dynamic=True)
    for number in REALS[:4]:
        gradients = [torch.autograd.grad(call(x, number).sum(), x) for call in (compiled, bounded)]
        torch.testing.assert_close(*gradients)
    assert counter.frame_count == 1


def views(x, y):
    return (
        torch.cat([x[:, 1:], y[:, :1]], 1) * x[:, :1],
        (x + y).T.unsqueeze(0).expand(2, -1, -1),
        x[1:],
    )


def selected(name, device):
    """A call on the rows that a mask selects, and its tensors that have such rows."""
    if name == "fuse":
        return fuse(views), [random_values((8, 32), torch.half, seed).to(device) for seed in (0, 1)]
    args = OPS[name].sample((8, 256), device)
    count = sum(torch.is_tensor(argument) and argument.shape[:1] == (8,) for argument in args)
    return (lambda *rows: getattr(fusedops, name)(*rows, *args[count:])), args[:count]


@pytest.mark.parametrize(
    "name", ["fuse", *ELEMENTWISE_OPS, "quantize_dynamic", "dequantize_gguf", "dequantize_mxfp4"]
)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_sizes_that_depend_on_data(device, name):
    call, tensors = selected(name, device)

    def function(mask):
        return call(*(tensor[mask] for tensor in tensors))

    backend = "inductor" if name in ("fuse", "dequantize_per_channel") else "aot_eager"
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for count in (5, 1, 0):
        mask = torch.arange(8, device=device) < count
        assert_same_bits(compiled(mask), function(mask))


class Fused(torch.nn.Module):
    """One result and two, with each kind of number and with none."""

    def __init__(self):
        super().__init__()
        self.square = fuse(lambda x: x * x)
        self.two = fuse(lambda x, k: (x.T * k, x.int() // 3))

    def forward(self, x):
        return self.square(x), *self.two(x, 0.3), x.neg()


def test_fuse_in_an_aot_inductor_package(device, tmp_path):
    x = random_values((4, 8), torch.half).to(device)
    program = torch.export.export(Fused(), (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    ran = fusedops.explain(torch._inductor.aoti_load_package(path), x[1:])
    assert len(ran.kernels) == 2
    assert_same_bits(tuple(ran.result), Fused()(x[1:]))


def test_fuse_under_the_cpp_wrapper(device):
    x = random_values((4, 8), torch.half).to(device)
    assert_same_bits(torch.compile(Fused(), options={"cpp_wrapper": True})(x), Fused()(x))


def test_requantizing_gives_no_warning(device, monkeypatch):
    def requantize(q, scales):
        weight = fusedops.dequantize_per_channel(q, scales, None, 0)
        return fusedops.quantize_dynamic(weight, [1, 128], torch.float8_e4m3fn)

    monkeypatch.setattr("fusedops._torch.inductor._warned", False)  # it comes once per process
    args = random_bits((512, 512), torch.int8).to(device), torch.rand(512, device=device)
    compiled = torch.compile(requantize, options={"fx_graph_cache": False})
    assert_same_bits(compiled(*args), requantize(*args))
