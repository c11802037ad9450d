"""Compiled graphs: each op alone, and followed by `relu(y + bias)`."""

from functools import partial

import cases
import pytest
import timing
import torch

from fusedops._ops.registry import bytes_moved

CONTENDERS = {
    # name: (whether the graph calls our op, the backend)
    "fusedops": (True, None),
    "op_compiled": (True, "inductor"),
    "plain_rewritten": (False, "fusedops"),
    "plain_compiled": (False, "inductor"),
}


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("neighbours", ["alone", "relu_bias"])
@pytest.mark.parametrize("name", cases.LARGE)
def test_graph(report, device, name, neighbours, contender):
    work = cases.large(name, "dense", device)
    bias = torch.randint_like(work.op(*work.args)[0], 8)
    uses_op, backend = CONTENDERS[contender]

    def graph(first_step, *args):
        result = first_step(*args)
        return result if neighbours == "alone" else torch.relu(result + bias)

    torch.compiler.reset()
    runner = torch.compile(graph, backend=backend, dynamic=False) if backend else graph
    call = partial(runner, work.op if uses_op else work.eager, *work.args)
    result = call()
    if uses_op:
        assert torch.equal(result, graph(work.op, *work.args))
    measure = timing.kernel_time(call, device)
    report(f"{name} {neighbours}", contender, measure, bytes_moved(work.args, result))
