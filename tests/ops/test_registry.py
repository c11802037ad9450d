"""What every op in the registry owes PyTorch and its users."""

import inspect
import sys

import oracle
import pytest
import torch
from oracle import assert_same_bits
from registered import OPS, outs_for

import fusedops

every_op = pytest.mark.parametrize("op", OPS.values(), ids=list(OPS))


@every_op
@pytest.mark.parametrize("permuted", [False, True])
def test_opcheck(op, device, permuted):
    first, *rest = op.sample((6, 40), device)
    args = (first.T.contiguous().T if permuted else first, *rest)
    torch.library.opcheck(op.overloads.default, args)
    torch.library.opcheck(op.overloads.out, args, outs_for(op, op.overloads.default(*args)))


@every_op
def test_the_function_mirrors_the_schema(op):
    function = getattr(fusedops, op.name)
    assert op.name in fusedops.__all__
    assert function.__doc__
    schema = [argument.name for argument in op.overloads.out._schema.arguments]
    assert list(inspect.signature(function).parameters) == schema[: schema.index("out") + 1]
    assert op.overloads.overloads() == ["default", "out"]


@every_op
def test_the_kernel_for_other_devices(op):
    args = op.sample((6, 40), "cpu")
    expected = getattr(oracle, op.name)(*args)
    ran = fusedops.explain(op.on_other_devices, *args)
    assert ran.path == "reference"
    assert_same_bits(ran.result, expected)
    assert_same_bits(op.on_other_devices(*args, **outs_for(op, expected)), expected)
    with fusedops.force_path("portable"), pytest.raises(RuntimeError, match="forced to portable"):
        op.on_other_devices(*args)


@every_op
@torch.inference_mode()
def test_an_inference_call_runs_no_python_of_ours(op, device):
    args = op.sample((6, 40), device)
    overloads, files = op.overloads, []
    outs = outs_for(op, overloads(*args))
    sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename))
    try:
        overloads(*args)
        overloads.out(*args, **outs)
    finally:
        sys.setprofile(None)
    assert files
    assert not [file for file in files if file.startswith(fusedops.__path__[0])]


@every_op
def test_compiles_without_a_graph_break(op, device):
    args = op.sample((6, 40), device)
    expected = getattr(oracle, op.name)(*args)
    torch.compiler.reset()
    compiled = torch.compile(getattr(fusedops, op.name), fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*args), expected)
    out = oracle.each(lambda result: torch.zeros_like(result, device=device), expected)
    compiled(*args, out=out)
    assert_same_bits(out, expected)


def test_out_gives_the_default_dtype(backend):
    q, out = torch.tensor([3], dtype=torch.int8), torch.zeros(1, device=backend.device).bfloat16()
    backend.explain("dequantize_per_tensor", q, 0.5, out=out)
    assert out.item() == 1.5


def test_autograd_notices_a_write_to_out(device):
    weight = torch.ones(4, device=device, requires_grad=True)
    saved = torch.ones(4, device=device)
    loss = (weight * saved).sum()
    fusedops.scale_mul(torch.ones(4, device=device), 2.0, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_lazy_clone_is_not_written_through(device):
    x = torch.ones(4, device=device)
    assert fusedops.scale_mul(x, 2.0, out=torch._lazy_clone(x)).tolist() == [2] * 4
    assert x.tolist() == [1] * 4
