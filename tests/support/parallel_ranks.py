"""What each rank of test_layers.py runs: quantized layers under `parallelize_module`."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import weights
from torch import nn
from torch.distributed.tensor import Replicate, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusedops
from fusedops.nn import QuantizedEmbedding, QuantizedLinear, dequantize_model


def stored_bytes(model):
    return sum(own.untyped_storage().nbytes() for own in model.buffers())


def assert_close(actual, expected):
    assert (actual - expected).norm() <= 1e-5 * expected.norm()


def check(name, mesh):
    torch.manual_seed(0)
    first, second = (
        QuantizedLinear.from_weight(weights.make(name, *shape), torch.randn(shape[0]))
        for shape in ((512, 256), (256, 512))
    )
    model = nn.Sequential(first, nn.ReLU(), second)
    dense, whole = dequantize_model(copy.deepcopy(model)), stored_bytes(model)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert [own.packed_weight.shape for own in (first, second)] == [(256, 256)] * 2
    assert stored_bytes(model) < 0.6 * whole, name

    x = torch.randn(3, 256, requires_grad=True)
    ran, expected = fusedops.explain(model, x), dense(x)
    assert len(ran.kernels) == 2 and ran.path != "reference"
    assert_close(ran.result, expected)
    ours = torch.autograd.grad(ran.result.sum(), (x, first.bias, second.bias))
    theirs = torch.autograd.grad(expected.sum(), (x, dense[0].bias, dense[2].bias))
    for pair in zip((ours[0], ours[1].full_tensor(), ours[2].full_tensor()), theirs, strict=True):
        assert_close(*pair)
    return model


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for name in ("Q4_K", "nf4", "awq", "gptq4", "gptq4_g_idx", "nvfp4", "int8", "fp8"):
        model = check(name, mesh)
    states = [None, None]
    dist.all_gather_object(states, {"0._extra_state": model[0].get_extra_state()})
    with pytest.raises(RuntimeError, match=f"saved as shard {1 - rank} of 2"):
        model.load_state_dict(states[1 - rank], strict=False)

    torch.manual_seed(0)
    odd, x, ids = weights.make("Q4_K", 7, 256), torch.randn(2, 256), torch.tensor([[0, 6, 3, 4]])
    head = parallelize_module(
        QuantizedLinear.from_weight(odd), mesh, ColwiseParallel(output_layouts=Replicate())
    )
    assert_close(head(x), x @ odd.dequantize().T)
    table = parallelize_module(
        QuantizedEmbedding(odd), mesh, RowwiseParallel(input_layouts=Replicate())
    )
    assert len(table.weight_data) == 4 - rank
    assert torch.equal(table(ids), odd.dequantize()[ids])
    with pytest.raises(ValueError, match="in_features is 256, which 2 ranks cannot share"):
        parallelize_module(QuantizedLinear.from_weight(odd), mesh, RowwiseParallel())
    dist.destroy_process_group()
    print("done")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
