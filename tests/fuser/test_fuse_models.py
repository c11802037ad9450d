"""Functions of transformers and diffusers, as they are written."""

import model_functions
import pytest
import torch
from backends import run_python
from model_functions import FUNCTIONS, assert_like_eager
from oracle import assert_same_bits
from torch.utils._pytree import tree_leaves, tree_map

import fusedops

pytestmark = pytest.mark.xdist_group("hosts")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_is_one_kernel(backend, name, dtype):
    function, args = model_functions.make(name, 6, 256, dtype, backend.device)
    result = backend.fuse(function, *args)
    (assert_same_bits if "rope" in name else assert_like_eager)(result, function(*args))


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "fp8" not in name])
def test_gradients_are_eager_s(name):
    function, args = model_functions.make(name, 6, 256, torch.float32, "cpu")
    inputs = tree_leaves(tree_map(torch.Tensor.requires_grad_, args))
    results = (
        sum(leaf.sum() for leaf in tree_leaves(call(*args)))
        for call in (fusedops.fuse(function), function)
    )
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs) for result in results))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_for_any_number_of_tokens(name):
    function, _ = model_functions.make(name, 6, 256, torch.bfloat16, "cpu")
    fused = fusedops.fuse(function)
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    for tokens in (6, 10, 14):
        args = model_functions.make(name, tokens, 256, torch.bfloat16, "cpu")[1]
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 14 else "default"):
            ran = fusedops.explain(compiled, *args)
        assert len(ran.kernels) == 1
        assert_same_bits(ran.result, fused(*args))


def test_each_compiles_for_a_gpu():
    program = """
import sys, torch, model_functions
from fusedops import fuser
from fusedops._triton_kernels import compiler, generated, tiles
for name in model_functions.FUNCTIONS:
    function, args = model_functions.make(name, 8, 4096, torch.bfloat16, "cpu")
    gpu = fuser.codegen(fuser.schedule(fuser.trace(function, *args)))._gpu_program
    types = {key: parameter.type for key, parameter in gpu.parameters.items()}
    signature = generated.signature_of_source(name, gpu.source, types, gpu.alignments, 90)
    kernel = compiler.compile_kernel(signature, tiles.Tile(4, 1), 90)
    print(name, "ld.global.nc" in kernel.asm["ptx"])
"""
    pytest.importorskip("triton")
    # That kind of load could miss a reduction that the same program has stored.
    assert run_python(program).splitlines() == [f"{name} False" for name in FUNCTIONS]
