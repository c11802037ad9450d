"""What each rank of test_distributed.py runs."""

import itertools
import sys

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import assert_same_bits, random_bits, random_values

import fusedops
from fusedops._ops.registry import as_tuple


def check(name, args, placements, collectives, mesh):
    """`placements` has an entry per leading argument; None leaves that one a plain tensor."""
    from torch.distributed.tensor import distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    sharded = [
        value if place is None else distribute_tensor(value, mesh, [place], src_data_rank=None)
        for value, place in itertools.zip_longest(args, placements)
    ]
    with CommDebugMode() as traffic:
        ran = fusedops.explain(name, *sharded)
    assert traffic.get_total_counts() == collectives, (name, args[0].shape, placements)
    assert ran.path != "reference"
    assert as_tuple(ran.result)[0].placements == sharded[0].placements
    whole = oracle.each(lambda result: result.full_tensor(), ran.result)
    assert_same_bits(whole, getattr(oracle, name)(*args))
    return sharded


def main(rank, store):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    rows, columns, whole = Shard(0), Shard(1), Replicate()

    def blocked(shape, block):
        counts = [-(-size // step) for size, step in zip(shape, block, strict=True)]
        parameters = random_values(counts, torch.float32), random_bits(counts, torch.int8, seed=1)
        return random_bits(shape, torch.int8), *parameters, block, torch.float16

    for mode in (torch.inference_mode, torch.enable_grad):
        with mode():
            for shape, block, placements, collectives in [
                ((16, 64), [4, 16], [rows, rows, rows], 0),
                ((16, 64), [4, 16], [columns, whole, None], 0),
                ((16, 64), [2, 32], [columns, columns, columns], 0),
                ((15, 64), [4, 16], [rows, rows, rows], 0),  # the last rank has the ragged block
                ((16, 64), [16, 16], [rows, whole, whole], 0),  # one block serves both ranks
                ((1, 64), [1, 16], [rows, whole, whole], 0),
                ((12, 64), [4, 16], [rows, whole, whole], 1),  # a block is cut in two
                ((16, 64), [4, 16], [whole, rows, whole], 1),
            ]:
                check("dequantize_per_block", blocked(shape, block), placements, collectives, mesh)
                x, parameters = random_values(shape, torch.float16), blocked(shape, block)[1:4]
                check(
                    "quantize_per_block",
                    (x, *parameters, torch.int8),
                    placements,
                    collectives,
                    mesh,
                )

            for shape, block, place, collectives in [
                ((15, 64), [4, 16], rows, 0),
                ((1, 64), [1, 64], rows, 0),
                ((16, 64), [1, 32], columns, 0),
                ((16, 64), [1, 64], columns, 1),  # a block lies on both ranks
                ((12, 64), [4, 16], rows, 1),
            ]:
                x = random_values(shape, torch.float16)
                check("quantize_dynamic", (x, block, torch.int8), [place], collectives, mesh)

            q, scales, zeros, *_ = blocked((7, 10), [1, 10])
            check("dequantize_per_channel", (q, scales, zeros[:, 0], 0), [rows] * 3, 0, mesh)
            check("dequantize_per_channel", (q.T, scales, zeros, -1), [columns, rows], 0, mesh)
            check("dequantize_per_channel", (q, scales, None, 0), [columns, whole], 0, mesh)
            check("dequantize_per_tensor", (q, scales[0, 0]), [columns], 0, mesh)
            check("scale_mul", (q, 0.3), [rows], 0, mesh)
            check("scale_mul_tensor", (q, scales), [rows, rows], 0, mesh)
            check("cast_floordiv", (q, [3], ["int32"]), [columns], 0, mesh)

    args = blocked((16, 64), [4, 16])
    expected = oracle.dequantize_per_block(*args)
    q, scales, zeros, block, dtype = check("dequantize_per_block", args, [rows] * 3, 0, mesh)

    out = distribute_tensor(torch.zeros_like(expected), mesh, [rows])
    fusedops.dequantize_per_block(q, scales, zeros, block, out=out)
    assert_same_bits(out.full_tensor(), expected)

    compiled = torch.compile(fusedops.dequantize_per_block, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(q, scales, zeros, block, dtype).full_tensor(), expected)

    with pytest.raises(RuntimeError, match=r"scales has shape \[4, 4\], but q \(shape \[16, 64\]"):
        fusedops.dequantize_per_block(q, scales, zeros, [8, 16])

    plain = args[1].clone().requires_grad_()
    fusedops.dequantize_per_block(args[0], plain, args[2], block).sum().backward()
    fusedops.dequantize_per_block(q, scales.requires_grad_(), zeros, block).sum().backward()
    assert_same_bits(scales.grad.full_tensor(), plain.grad)

    dist.barrier()
    dist.destroy_process_group()
    print("done")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
