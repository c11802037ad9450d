"""Sizes and layouts that are less kind: mid sizes, short rows, odd strides and 16-bit chains."""

import dataclasses
from functools import partial

import cases
import pytest
import quantize_cases
import test_quantize
import test_speed
import timing
import torch

import fusedops
from fusedops._cli.workloads import Workload, same_bits
from fusedops._ops.registry import OPS, as_tuple, bytes_moved

MAKERS = {
    **{name: cases.LARGE[name] for name in ("scale", "chain_3_7", "first_axis", "last_axis")},
    "quantize_row": quantize_cases.CASES["static_row_int8"],
    "dynamic_row": quantize_cases.CASES["dynamic_row_int8"],
}
COUNT = 2**24
# Blocks that few programs share, that run down columns, or that hold no whole vectors.
BLOCKS = [
    (quantize_cases.dynamic, (16, 4096), (16, 4096)),
    (quantize_cases.dynamic, (256, 4096), (256, 4096)),
    (quantize_cases.dynamic, (4096, 4096), (4096, 4096)),
    (quantize_cases.dynamic, (64, 65536), (1, 65536)),
    (quantize_cases.dynamic, (512, 53248), (1, 53248)),
    (quantize_cases.dynamic, (64, 4096), (64, 1)),
    (quantize_cases.dynamic, (256, 4096), (256, 1)),
    (quantize_cases.dynamic, (4096, 4096), (32, 1)),
    (quantize_cases.dynamic, (4096, 4096), (128, 1)),
    (quantize_cases.dynamic, (163840, 100), (1, 100)),
    (quantize_cases.dynamic, (16384, 1001), (1, 1001)),
    (quantize_cases.static, (256, 4096), (256, 1)),
    (quantize_cases.static, (4096, 4096), (4096, 1)),
    (quantize_cases.static, (4096, 4096), (32, 1)),
]


def unaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def padded(x):
    return x.new_empty(len(x), x.shape[1] + 1)[:, :-1].copy_(x)


def stepped(x):
    return x.new_empty(*x.shape, 2)[..., 0].copy_(x)


def arranged(make, arrange, device):
    work = make((COUNT // 4096, 4096), device)
    return dataclasses.replace(work, args=(arrange(work.args[0]), *work.args[1:]))


def chain_of(dtype, device):
    def eager(x, *_):
        return ((x // 3).to(torch.int32) // 7).to(torch.int16)

    x = (torch.randn(COUNT, device=device) * 100).to(dtype)
    return Workload(torch.ops.fusedops.cast_floordiv, (x, [3, 7], ["int32", "int16"]), eager)


CASES = {
    **{
        f"{name}_{millions}M": partial(make, (millions * 256, 4096))
        for name, make in MAKERS.items()
        for millions in (1, 4, 16)
    },
    **{
        f"{name}_rows_of_{width}": partial(MAKERS[name], (COUNT // width, width))
        for name in ("first_axis", "last_axis", "dynamic_row")
        for width in (3, 8, 24)
    },
    **{
        f"{name}_{arrange.__name__}": partial(arranged, make, arrange)
        for name, make in MAKERS.items()
        for arrange in (unaligned, padded, stepped)
    },
    **{
        "{}_{}x{}_by_{}x{}".format(make.__name__, *shape, *block): partial(
            make, shape, block=block, dtype=torch.int8
        )
        for make, shape, block in BLOCKS
    },
    "chain_int16": partial(chain_of, torch.int16),
    "chain_int32": partial(chain_of, torch.int32),
}


@pytest.mark.parametrize("contender", ["fusedops", "eager", "compile"])
@pytest.mark.parametrize("name", CASES)
def test_bandwidth(report, device, name, contender):
    is_quantize = name.startswith(("quantize", "dynamic", "static"))
    prepare = test_quantize.prepare if is_quantize else test_speed.prepare
    call, moved = prepare(CASES[name](device), contender)
    report(f"shapes {name}", contender, timing.kernel_time(call, device), moved)


@pytest.mark.parametrize("times", [1, 10])
@pytest.mark.parametrize(
    "name",
    ["scale_mul", "cast_floordiv", "dequantize_per_block", "quantize_dynamic", "dequantize_gguf"],
)
def test_ten_times_the_size(report, device, name, times):
    """Time is linear if both sizes reach the same bandwidth."""
    rows, columns = cases.large_shape(device)
    args = OPS[name].sample((times * rows, columns), device)
    call = partial(OPS[name].overloads, *args)
    ran = fusedops.explain(call)
    assert ran.path != "reference"
    for some in (slice(64), slice(-64, None)):  # an index that wrapped would spoil the last rows
        with fusedops.force_path("reference"):
            expected = OPS[name].overloads(
                *(argument[some] if torch.is_tensor(argument) else argument for argument in args)
            )
        assert same_bits([output[some] for output in as_tuple(ran.result)], expected)
    moved, calls = bytes_moved(args, ran.result), 4 if device == "cuda" else 1
    del ran
    report(f"{name} by size", f"{times} times", timing.wall_time(call, device, calls), moved, 5)
