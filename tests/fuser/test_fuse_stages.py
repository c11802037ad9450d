"""`trace`, `schedule` and `codegen`, and what the generated source may depend on."""

import pytest
import torch
from backends import TRITON, run_python
from oracle import assert_same_bits, random_values

from fusedops import fuser
from fusedops._cli import workloads
from fusedops.fuser import FuseError


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def kernel_of(function, *args):
    return fuser.codegen(fuser.schedule(fuser.trace(function, *args)))


def steps_of(function, *args):
    text = str(fuser.schedule(fuser.trace(function, *args)))
    return [line.split()[3].partition("(")[0] for line in text.splitlines() if " = " in line]


def test_each_stage_of_the_graph_workload_is_printable():
    work = workloads.graph((6, 14, 20, 2), "cpu")
    graph = fuser.trace(work.op, *work.args)
    assert [(node.dtype, node.sizes, node.strides) for node in graph.outputs] == [
        (result.dtype, result.shape, result.stride()) for result in work.eager(*work.args)
    ]
    assert "float32[i0=1, i1=14, i2=20, i3=2] strides [280, 20, 1, 0] = broadcast(" in str(graph)
    scheduled = fuser.schedule(graph)
    assert str(scheduled).count("loop over") == 1
    assert "loop over [2, 280, 6]" in str(scheduled)
    assert "output 1, float32, offset 0, strides [1, 2, 0], stored once" in str(scheduled)
    kernel = fuser.codegen(scheduled)
    assert kernel.launch["programs"] > 0
    assert kernel.tile == scheduled.tile
    assert kernel.source in str(kernel)
    for result, expected in zip(kernel(*work.args), work.eager(*work.args), strict=True):
        assert_same_bits(result, expected)


def test_a_graph_built_by_hand(backend):
    graph = fuser.Graph()
    x = graph.input(torch.int8, (3, 40), (1, 3), backend.device)
    step, bias = graph.scalar(float), graph.input(torch.float16, (40,), device=backend.device)
    y = graph.apply("add", graph.apply("mul", graph.cast(x, torch.float16), step), bias)
    graph.output(graph.cat([y, graph.broadcast(bias, (2, 40))]), graph.permute(y, [1, None, 0]))
    kernel = fuser.codegen(fuser.schedule(graph, fuser.Tile(8, 1)))

    x, bias = random_values((40, 3), torch.int8).T, random_values((40,), torch.float16)
    joined, turned = backend.explain(kernel, x, 0.25, bias).result
    y = x.half() * 0.25 + bias
    assert_same_bits(joined, torch.cat([y, bias.expand(2, 40)]))
    assert_same_bits(turned, y.T[:, None])
    for args, message in [
        ((x.contiguous(), 0.25, bias), r"argument 0 is int8\[3, 40\] with strides \[40, 1\]"),
        ((x, bias, bias), "argument 1 is .* but the graph has a Python float"),
        ((x,), "takes 3 arguments, but got 1"),
    ]:
        with pytest.raises(FuseError, match=message):
            backend.explain(kernel, *args)


def test_a_graph_refuses_what_is_not_its_own():
    graph, other = fuser.Graph(), fuser.Graph()
    x = graph.input(torch.float32, (4,))
    for build, message in [
        (lambda: graph.apply("add", x, other.input(torch.float32, (4,))), "another graph"),
        (lambda: graph.apply("digamma", x), "no operation 'digamma'"),
        (lambda: graph.apply("add", x, "1"), "must be a tensor or a number"),
        (lambda: graph.input(torch.float32, (4,), (-1,)), "are no tensor's"),
        (lambda: fuser.schedule(graph), "no output"),
    ]:
        with pytest.raises(FuseError, match=message):
            build()


def test_only_exact_simplifications_are_made():
    real, integer = meta(8), meta(8, dtype=torch.int32)
    assert steps_of(lambda x: x.abs().abs().abs(), real) == ["load", "abs", "store"]
    assert steps_of(lambda x: x.abs().abs(), integer.char()).count("abs") == 1
    assert steps_of(lambda x: x // 1, integer) == ["load", "store"]
    assert "floor_divide" in steps_of(lambda x: x // 1, real)
    assert steps_of(lambda x: (x.exp(), x + x)[1], real) == ["load", "add", "store"]
    assert steps_of(lambda x: (x * 2.5) + (x * 2.5), real).count("mul") == 1
    assert steps_of(lambda x: (x * 0.0) + (x * -0.0), real).count("mul") == 2
    assert steps_of(lambda x: x.half().float(), real).count("convert") == 2


def test_axes_are_merged_in_memory_order():
    x = meta(2, 3, 4, 5).permute(2, 0, 3, 1)
    assert "loop over [120]" in str(fuser.schedule(fuser.trace(lambda x: -x, x)))


def test_source_does_not_depend_on_sizes_or_numbers():
    def function(q, scales, divisor, factor):
        return (q // divisor) * scales * factor + 1.5

    sources = {
        kernel_of(function, meta(rows, columns, dtype=torch.int8), meta(columns), *numbers).source
        for rows, columns, numbers in [
            (4, 64, (2, 0.5)),
            (1001, 37, (1, 1.5)),
            (2, 2, (-3, float("nan"))),
            (14336, 8192, (100, 1e300)),
        ]
    }
    assert len(sources) == 1
    assert len({kernel_of(lambda x: x * 2, meta(size)).source for size in (1, 3, 4096, 2**30)}) == 1


def test_no_name_or_number_of_the_user_reaches_the_source():
    def function(secret_argument):
        return secret_argument * 1234567.0 + 7654321

    function.__name__ = function.__qualname__ = "f():\n    import secret_module"
    source = kernel_of(function, meta(8)).source
    assert not [text for text in ("secret", "1234567", "7654321") if text in source]


def test_a_large_reread_operand_is_interleaved_and_right(monkeypatch):
    from fusedops.fuser._gpu import loops as triton_source

    monkeypatch.setattr(triton_source, "_REREAD_ELEMENTS", 1000)
    work = workloads.graph((3, 7, 401, 2), TRITON.device)
    kernel = kernel_of(work.eager, *work.args)
    assert kernel.launch["lanes_ways"] == 3
    results = TRITON.explain(kernel, *work.args).result
    for result, expected in zip(results, work.eager(*work.args), strict=True):
        assert_same_bits(result, expected)


def test_64_bit_indices(monkeypatch):
    from fusedops.fuser._gpu import loops as triton_source

    monkeypatch.setattr(triton_source, "_MOST_32_BIT_ELEMENTS", 100)
    for columns in (64, 67):
        args = [
            random_values(shape, torch.float32).to(TRITON.device)
            for shape in [(9, columns), (9, 1)]
        ]
        kernel = kernel_of(torch.mul, *args)
        assert "program.to(tl.int64)" in kernel.source
        assert_same_bits(TRITON.explain(kernel, *args).result[0], torch.mul(*args))


def test_every_operation_compiles_for_old_and_new_gpus_without_contraction():
    code = """
        import re, torch, fusedops
        from fusedops import fuser
        from fusedops.fuser._graph.operations import OPERATIONS
        from fusedops._runtime import jit
        from fusedops._triton_kernels import compiler

        def ptx_of(graph, architecture):
            fuser.codegen(fuser.schedule(graph))._triton_bytecode
            name = list(jit._generated)[-1]
            signature = jit.signature_of(name, architecture)
            tile = jit.tile_of(name, architecture)
            return compiler.compile_kernel(signature, tile, architecture).asm["ptx"]

        targets = {75: (torch.bfloat16, torch.int64), 120: (torch.float32, torch.int8)}
        for architecture, dtypes in targets.items():
            for dtype in dtypes:
                graph = fuser.Graph()
                a, b = graph.input(dtype, (9,), (2,)), graph.input(dtype, (9,), (2,))
                skipped = ("bits", "integers") if dtype.is_floating_point else ("real",)
                for name, row in OPERATIONS.items():
                    if row.takes not in skipped:
                        operands = [graph.apply("lt", a, b), a, b][-row.arity:]
                        graph.output(graph.apply(name, *operands))
                ptx_of(graph, architecture)
            x = torch.empty(5, 40, dtype=dtypes[0])
            rows = lambda x: (x.softmax(-1) ** 1.5, x.long().amin(-1), 2 ** x.sum(-1).double())
            ptx_of(fuser.trace(rows, x), architecture)
        for dtype in (torch.float32, torch.float16):
            x = torch.empty(64, dtype=dtype)
            ptx = ptx_of(fuser.trace(lambda a, b: (a * b + a).floor() / b, x, x), 90)
            loose = re.findall(r"\\bfma\\.|\\.ftz\\.|approx|\\b(?:mul|add)\\.f", ptx)
            print("st.global.v4" in ptx, loose)
    """
    assert run_python(code).splitlines() == ["True []"] * 2
