"""The quantize ops beside eager, torch.compile and comfy-kitchen."""

import cases
import pytest
import quantize_cases
import timing
import torch
from skipping import call_or_skip

import fusedops
from fusedops._ops.registry import as_tuple, bytes_moved


def prepare(work, contender):
    """The call to time. It is checked first, so that a wrong or absent kernel cannot win."""
    call = call_or_skip(quantize_cases.CONTENDERS, contender, work)
    ran = fusedops.explain(work.op, *work.args)
    assert ran.path != "reference"
    # Peers multiply by a reciprocal, so a code may be the neighbouring one.
    ours, theirs = (as_tuple(q)[0][:256].view(torch.int8).int() for q in (ran.result, call()))
    assert (ours - theirs).abs().max() <= 1
    return call, bytes_moved(work.args, ran.result)


@pytest.mark.parametrize("contender", quantize_cases.CONTENDERS)
@pytest.mark.parametrize("name", quantize_cases.CASES)
def test_bandwidth(report, device, name, contender):
    call, moved = prepare(quantize_cases.CASES[name](cases.large_shape(device), device), contender)
    report(f"quantize {name}", contender, timing.kernel_time(call, device), moved)


def per_token(x):
    """As one would write it, without the reshaping that the other cases need."""
    values = x.float()
    scales = values.abs().amax(1, keepdim=True) / 127
    return (values / scales).round().clamp(-128, 127).to(torch.int8), scales


@pytest.mark.parametrize("contender", ["fusedops", "eager"])
def test_call_cost(report, device, contender):
    work = quantize_cases.CASES["dynamic_row_int8"]((16, 4096), device)
    call, moved = prepare(work, "fusedops")
    call = call if contender == "fusedops" else lambda: per_token(work.args[0])
    report("quantize per token call cost", contender, timing.wall_time(call, device, 1000), moved)
