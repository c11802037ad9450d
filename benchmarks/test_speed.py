"""`pytest benchmarks`: one table per problem, with fusedops, its peers and the floor."""

from functools import partial

import cases
import pytest
import timing
import torch
from skipping import call_or_skip

import fusedops
from fusedops._ops.registry import OPS, bytes_moved


def prepare(work, contender):
    """The call to time. It is checked first, so that a wrong or absent kernel cannot win."""
    ran = fusedops.explain(work.op, *work.args)
    assert ran.path != "reference"
    moved = bytes_moved(work.args, ran.result)
    if contender == "floor":
        return None, moved
    call = call_or_skip(cases.CONTENDERS, contender, work)
    tolerance = 0 if contender in ("fusedops_out", "eager") else 2**-6  # peers round elsewhere
    try:
        torch.testing.assert_close(call(), ran.result, rtol=tolerance, atol=0)
    except AssertionError:
        is_ragged = work.eager is cases.eager_blocked and cases.whole_blocks(work) is None
        if contender == "compile" and is_ragged and ran.result.is_cpu:
            pytest.xfail("Inductor's CPU back end drops the end of a ragged block")
        raise
    return call, moved


@pytest.mark.parametrize("contender", [*cases.CONTENDERS, "floor"])
@pytest.mark.parametrize("layout", cases.LAYOUTS)
@pytest.mark.parametrize("name", cases.LARGE)
def test_bandwidth(report, device, name, layout, contender):
    call, moved = prepare(cases.large(name, layout, device), contender)
    measure = timing.kernel_time(call, device) if call else lambda: moved / timing.copy_rate(device)
    report(f"{name} {layout}", contender, measure, moved)


@pytest.mark.parametrize("contender", cases.CONTENDERS)
@pytest.mark.parametrize("name", cases.SMALL)
def test_call_cost(report, device, name, contender):
    call, moved = prepare(cases.SMALL[name](device), contender)
    measure = timing.wall_time(call, device, 1000 if device == "cuda" else 50)
    report(f"{name} call cost", contender, measure, moved)


@pytest.mark.parametrize("contender", ["fusedops", "grad_mode"])
@pytest.mark.parametrize("name", cases.SMALL)
def test_cost_of_autograd(report, device, name, contender):
    """Outside inference mode, with no input that requires a gradient."""
    with torch.inference_mode(contender == "fusedops"):
        call, moved = prepare(cases.SMALL[name](device), "fusedops")
        report(f"{name} autograd cost", contender, timing.wall_time(call, device, 1000), moved)


@pytest.mark.parametrize("path", ["auto", "reference"])
@pytest.mark.parametrize("name", [name for name in OPS if name in fusedops.__all__])
def test_every_op(report, device, name, path):
    args = OPS[name].sample(cases.large_shape(device), device)
    call = partial(OPS[name].overloads, *args)
    with fusedops.force_path(path):
        contender = "fusedops" if path == "auto" else path
        report(
            f"{name} sample",
            contender,
            timing.kernel_time(call, device),
            bytes_moved(args, call()),
            5,
        )
