"""Fused functions under compilers, autograd and CUDA, and their caches."""

import io

import pytest
import torch
import torch.nn.functional as F
from backends import needs_gpu, run_python
from compiling import compile_and_run
from oracle import assert_same_bits, random_values
from torch._dynamo.testing import CompileCounterWithBackend

import fusedops
from fusedops import fuse
from fusedops._cli import workloads
from fusedops._runtime import jit
from fusedops.fuser import FuseError


def rounding(x, y):
    product = torch.maximum(x * y, -y) * 0.3
    return F.relu(product + x).to(product.dtype), (product // 0.1).expand(2, *product.shape)


def inputs(device, rows=6, dtype=torch.float16):
    return [random_values(shape, dtype, len(shape)).to(device) for shape in [(rows, 40), (40,)]]


def assert_all_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)


def test_inductor_keeps_the_bits_with_no_graph_break(device):
    fused, args = fuse(rounding), inputs(device)
    assert_all_same(
        compile_and_run(lambda x, y: fused(-x, y), *args).result, fused(-args[0], args[1])
    )


def test_dynamic_shapes_compile_once(device):
    torch.compiler.reset()
    counter, fused = CompileCounterWithBackend("aot_eager"), fuse(rounding)
    compiled = torch.compile(fused, backend=counter, fullgraph=True, dynamic=True)
    for rows in (6, 7, 100):
        assert_all_same(compiled(*inputs(device, rows)), fused(*inputs(device, rows)))
    assert counter.frame_count == 1


def test_compiled_code_sees_changed_axes_and_captured_values(device):
    q, weight = random_values((8, 8), torch.int8).to(device), torch.rand(8, device=device)

    def function(q, axis):
        return (
            fusedops.dequantize_per_channel(q, weight, None, axis).transpose(0, axis) * factor
            + weight
        )

    torch.compiler.reset()
    compiled = torch.compile(fuse(function), backend="aot_eager", fullgraph=True)
    for axis, factor in [(0, 2.0), (1, 2.0), (1, 3.0), (1, 4.0), (0, 5)]:  # noqa: B007
        weight = weight + 1
        assert_same_bits(compiled(q, axis), function(q, axis))


def test_many_fused_functions_do_not_share_dynamos_limit():
    torch.compiler.reset()
    for count in range(10):
        fused = fuse(lambda x, count=count: x.unsqueeze(0).expand(count, -1))
        assert len(torch.compile(fused, backend="eager", fullgraph=True)(torch.ones(2))) == count


def test_an_unsupported_call_is_named_under_compile():
    torch.compiler.reset()
    with pytest.raises(FuseError, match="cumsum is not supported"):
        torch.compile(fuse(lambda x: x.cumsum(0)), backend="eager")(torch.ones(2))


@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(device, strict):
    fused = fuse(rounding)

    class Model(torch.nn.Module):
        def forward(self, x, y):
            return fused(x, y)

    rows = {0: torch.export.Dim("rows", min=2)}
    exported = torch.export.export(
        Model(), tuple(inputs(device)), dynamic_shapes=(rows, None), strict=strict
    )
    assert (
        sum("fused" in str(node.target) for node in exported.run_decompositions().graph.nodes) == 1
    )
    torch.export.save(exported, stored := io.BytesIO())
    args = inputs(device, 9)
    assert_all_same(torch.export.load(stored).module()(*args), fuse(rounding)(*args))


def test_a_stored_program_of_version_1():
    """Exported programs hold this text, so it must keep its meaning."""
    text = (
        "(1, (('getitem', (-1, ('tuple', ('ellipsis',), ('slice', ('size', 0), None, None))), ()), "
        "('mul', (0, ('real', 0)), ()), ('to', (1, ('dtype', 'int16')), ()), "
        "('clamp', (2,), (('max', ('integer', 0)),)), ('add', (3, ('float', '0.5')), ()), "
        "('cat', (('list', 4, -1),), ()), ('div', (5, ('plain', 2)), ())), (6,))"
    )
    x, run = torch.tensor([1.0, 2.0, 3.0]), torch.ops._fusedops.fused
    assert run(text, [x], [1], [7], [3.0], False)[0].tolist() == [3.25, 3.75, 0.5, 1, 1.5]
    for damaged, message in [("(2, (), ())", "newer fusedops"), ("__import__('os')", "not one")]:
        with pytest.raises(FuseError, match=message):
            run(damaged, [x], [], [], [], False)


def smooth(x, y, n):
    m = (F.silu(x) * y.exp()).clamp(max=5.0) / (n // 2 + 100)
    return torch.cat([m, x.tanh()], 1), m.T * 3, x > y


def leaves(device):
    x, y = (value.div(8).requires_grad_() for value in inputs(device, 3, torch.float64))
    return x, y, random_values((40,), torch.int8).to(device)


def test_gradients_to_second_order(device):
    def floats(*args):
        *results, flags = fuse(smooth)(*args)
        assert not flags.requires_grad
        return tuple(results)

    assert torch.autograd.gradcheck(floats, leaves(device), fast_mode=True)
    assert torch.autograd.gradgradcheck(floats, leaves(device), fast_mode=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_eagers(device, compiled):
    x, y, n = leaves(device)

    def function(x, same):
        return smooth(x, y, n)[1].T * same  # y is captured, and x is passed twice

    torch.compiler.reset()
    fused = (
        torch.compile(fuse(function), backend="aot_eager", fullgraph=True)
        if compiled
        else fuse(function)
    )
    expected = torch.autograd.grad(function(x, x).sum(), (x, y))
    torch.testing.assert_close(torch.autograd.grad(fused(x, x).sum(), (x, y)), expected)


def test_the_forward_pass_of_a_gradient_is_the_kernel(backend):
    x = torch.ones(4, device=backend.device, requires_grad=True)
    fused = fuse(lambda x: x * 3)
    with torch.no_grad():
        assert not backend.explain(fused, x).result.requires_grad
    backend.explain(fused, x).result.sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_function_transforms(device):
    x, y = inputs(device, dtype=torch.float32)
    fused = fuse(lambda x, y: x * x * y)
    assert_same_bits(torch.vmap(fused, (0, None))(x, y), x * x * y)
    torch.testing.assert_close(torch.func.grad(lambda x: fused(x, y).sum())(x), 2 * x * y)
    torch.testing.assert_close(torch.func.jvp(fused, (x, y), (x, y))[1], 3 * x * x * y)


@needs_gpu
@pytest.mark.parametrize("autotune", [False, True])
def test_graph_capture_as_the_first_call(autotune):
    x, graph = torch.zeros(1 << 21, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fuse(lambda x: x.neg().ceil() * (2 + autotune), autotune=autotune)(x)
    x.normal_()
    graph.replay()
    assert_same_bits(result, x.neg().ceil() * (2 + autotune))


@needs_gpu
def test_reduce_overhead():
    torch.compiler.reset()
    fused = fuse(rounding)
    compiled = torch.compile(fused, mode="reduce-overhead", fullgraph=True)
    for step in range(4):
        x, y = inputs("cuda")
        assert_all_same(compiled(x + step, y), fused(x + step, y))


@needs_gpu
def test_one_kernel_and_no_temporary():
    work = workloads.graph((6, 64, 512, 2), "cuda")
    work.op(*work.args)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    ran = fusedops.explain(work.op, *work.args)
    assert [path for path, _ in ran.kernels] == ["jit"]
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    assert peak - before == sum(result.nbytes for result in ran.result)


@needs_gpu
def test_new_sizes_and_scalars_compile_nothing(monkeypatch):
    fused = fuse(lambda x, y, factor: (x - y).trunc() * factor)
    fused(*inputs("cuda"), 1.0)
    monkeypatch.setattr(jit, "image_of", None)
    with fusedops.force_path("auto"):
        for rows, columns, factor in [(7, 40, 2.0), (1000, 37, 0.25), (2, 3, -1.0)]:
            x, y = torch.randn(rows, columns).half(), torch.randn(columns + 1).half().cuda()[1:]
            ran = fusedops.explain(fused, x.cuda(), y, factor)
            assert ran.path == "jit"
            assert_same_bits(ran.result, (x - y.cpu()).trunc() * factor)


@needs_gpu
def test_kernels_and_tuned_tiles_come_from_the_disk_cache(tmp_path):
    code = """
        import sys, torch, fusedops
        x = torch.randn(1 << 22, device="cuda")
        ran = fusedops.explain(fusedops.fuse(lambda x: x * 3, autotune=True), x)
        print(*ran.kernels[-1], torch.equal(ran.result, x * 3), "triton" in sys.modules)
    """
    first, second = (run_python(code, FUSEDOPS_CACHE_DIR=tmp_path).split() for _ in range(2))
    assert (first, second) == (
        ["jit", first[1], "True", "True"],
        ["jit", first[1], "True", "False"],
    )
    assert len(list(tmp_path.glob("tile-*"))) == 1


@needs_gpu
def test_without_triton_the_reference_runs(tmp_path):
    code = """
        import sys, pytest, torch, fusedops
        sys.modules["triton"] = None
        with pytest.warns(fusedops.FallbackWarning):
            ran = fusedops.explain(fusedops.fuse(lambda x: x / 4), torch.ones(1, device="cuda"))
        print(ran.path, ran.result.item())
    """
    assert run_python(code, FUSEDOPS_CACHE_DIR=tmp_path) == "reference 0.25"
