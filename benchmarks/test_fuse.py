"""`fusedops.fuse` on the reference workloads, two longer graphs, and functions of real models."""

from functools import partial

import cases
import model_functions
import pytest
import timing
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import fusedops
from fusedops._cli import workloads
from fusedops._cli.workloads import Workload
from fusedops._ops.registry import bytes_moved


def eight_steps(x, y):
    return (((x * 2.0 + y) * x - 3.0).abs() * y + 1.0) / 7.0


def swiglu(gate, up):
    return F.silu(gate) * up


def of_two(function, dtype, device):
    args = tuple(torch.randn(cases.large_shape(device), dtype=dtype, device=device) for _ in "xy")
    return Workload(None, args, function)


LARGE = {
    "graph": lambda device: workloads.graph(workloads.large_graph_shape(device), device),
    **{
        name: partial(cases.large, name, "dense")
        for name in ("scale", "chain_1_2", "first_axis", "last_axis")
    },
    "last_axis_odd": partial(cases.large, "last_axis", "odd"),
    "eight_steps": partial(of_two, eight_steps, torch.float32),
    "swiglu": partial(of_two, swiglu, torch.bfloat16),
}


def numexpr_call(work):
    if work.eager is not eight_steps or work.args[0].is_cuda:
        pytest.skip("numexpr is timed on the float32 chain, on the CPU")
    numexpr = pytest.importorskip("numexpr")
    numexpr.set_num_threads(torch.get_num_threads())
    names = dict(zip("xy", (value.numpy() for value in work.args), strict=True))
    # Integer constants keep it in float32.
    return partial(numexpr.evaluate, "(abs((x * 2 + y) * x - 3) * y + 1) / 7", names)


CONTENDERS = {
    "fusedops": lambda work: partial(fusedops.fuse(work.eager), *work.args),
    "eager": cases.CONTENDERS["eager"],
    "compile": cases.CONTENDERS["compile"],
    "numexpr": numexpr_call,
    # A function that reads a global or a closure is recorded again on every call.
    "fusedops_closure": lambda work: partial(
        fusedops.fuse(lambda *args: work.eager(*args)), *work.args
    ),
}


def prepare(work, contender):
    ran = fusedops.explain(CONTENDERS["fusedops"](work))
    assert [path != "reference" for path, _ in ran.kernels] == [True]
    torch.testing.assert_close(ran.result, work.eager(*work.args))
    return CONTENDERS[contender](work), bytes_moved(work.args, ran.result)


@pytest.mark.parametrize("contender", ["fusedops", "eager", "compile", "numexpr"])
@pytest.mark.parametrize("name", LARGE)
def test_bandwidth(report, device, name, contender):
    call, moved = prepare(LARGE[name](device), contender)
    report(f"fuse {name}", contender, timing.kernel_time(call, device), moved)


@pytest.mark.parametrize("contender", ["fusedops", "fusedops_closure", "eager", "compile"])
def test_call_cost(report, device, contender):
    call, moved = prepare(workloads.graph((6, 14, 20, 2), device), contender)
    report("fuse graph call cost", contender, timing.wall_time(call, device, 1000), moved)


def of_a_model(name, tokens, device, contender):
    function, args = model_functions.make(name, tokens, 4096, torch.bfloat16, device)
    ran = fusedops.explain(fused := fusedops.fuse(function), *args)
    assert [path != "reference" for path, _ in ran.kernels] == [True]
    model_functions.assert_like_eager(ran.result, function(*args))
    torch.compiler.reset()
    call = {"fusedops": fused, "eager": function, "compile": torch.compile(function)}[contender]
    return partial(call, *args), bytes_moved(tree_leaves(args), ran.result)


@pytest.mark.parametrize("contender", ["fusedops", "eager", "compile"])
@pytest.mark.parametrize("name", model_functions.FUNCTIONS)
def test_model_functions(report, device, name, contender):
    call, moved = of_a_model(name, 8192 if device == "cuda" else 1024, device, contender)
    report(f"fuse model {name}", contender, timing.kernel_time(call, device), moved)


@pytest.mark.parametrize("contender", ["fusedops", "eager", "compile"])
def test_call_cost_of_a_norm(report, device, contender):
    call, moved = of_a_model("add_norm_fp8", 1, device, contender)
    report("fuse norm call cost", contender, timing.wall_time(call, device, 1000), moved)
