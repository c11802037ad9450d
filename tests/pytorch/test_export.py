"""torch.export and AOTInductor."""

import torch
from oracle import assert_same_bits, random_bits, random_values

import fusedops
from fusedops._ops.registry import ELEMENTWISE_OPS


class Model(torch.nn.Module):
    """Every op, both alone and beside something to fuse with."""

    def __init__(self):
        super().__init__()
        self.scales = torch.nn.Buffer(random_values((64,), torch.float32))
        self.zeros = torch.nn.Buffer(random_bits((64,), torch.int8))

    def every_op(self, q, x):
        groups = self.scales[None, :2].expand(q.shape[0], 2)
        return [
            fusedops.scale_mul(q, 0.3, torch.bfloat16),
            fusedops.scale_mul_tensor(q, self.scales),
            fusedops.cast_floordiv(q, [1, 2], [torch.int16, torch.uint8]),
            fusedops.dequantize_per_tensor(q, self.scales[0]),
            fusedops.dequantize_per_channel(q, self.scales, self.zeros, 1, torch.float16),
            fusedops.dequantize_per_block(q, groups, None, [1, 32], torch.float16),
            fusedops.quantize_per_tensor(x, self.scales[0], None, torch.int16),
            fusedops.quantize_per_channel(x, self.scales, self.zeros, 1, torch.int8, -8, 7),
            fusedops.quantize_per_block(x, groups, None, [1, 32], torch.uint8),
            *fusedops.quantize_dynamic(x, [1, 32], torch.int8),
        ]

    def forward(self, q, x, other_q, other_x):
        return self.every_op(q, x) + [result + 1 for result in self.every_op(other_q, other_x)]


def inputs(rows, device):
    dtypes = enumerate([torch.int8, torch.float16] * 2)
    return tuple(random_values((rows, 64), dtype, seed).to(device) for seed, dtype in dtypes)


def export(device):
    rows = {0: torch.export.Dim("rows")}
    return torch.export.export(Model().to(device), inputs(8, device), dynamic_shapes=(rows,) * 4)


def assert_equals_eager(runner, device):
    args = inputs(21, device)
    for result, expected in zip(runner(*args), Model().to(device)(*args), strict=True):
        assert_same_bits(result, expected)


def test_save_and_load(device, tmp_path):
    torch.export.save(export(device), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    targets = {node.target for node in program.run_decompositions().graph.nodes}
    assert {op.overloads.default for op in ELEMENTWISE_OPS.values()} <= targets
    assert_equals_eager(program.module(), device)


def test_aot_inductor(device, tmp_path):
    path = str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(export(device), package_path=path)
    runner = torch._inductor.aoti_load_package(path)
    assert_equals_eager(runner, device)
    lone_ops = fusedops.explain(runner, *inputs(32, device)).kernels
    assert len(lone_ops) == len(ELEMENTWISE_OPS) + 2  # quantize_dynamic fuses with a producer only
