"""quantize_dynamic: each kernel, any layout, and blocks without an ordinary scale."""

import math
import re

import oracle
import pytest
import torch
from backends import DEVICES, HAS_GPU, TRITON, move, needs_gpu
from compiling import compile_and_run
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same_bits, every_value, random_values
from quantize_oracle import SYMMETRIC_TARGETS
from registered import layout_of, layouts_of
from strategies import calls, tensors, whole_storage
from test_layouts import in_wider_rows, one_element_in, plain, stepped, transposed

import fusedops
from fusedops._core.dtypes import WIDE_FLOATS
from fusedops._triton_kernels import tiles
from fusedops._triton_kernels.facts import variants
from fusedops._triton_kernels.facts.kernels.elementwise import Looping, Resident

TWO_PASSES = "settle {} settle {}".format
SHIPPED = [row for row in variants.PRECOMPILED if isinstance(row, Resident | Looping)]
FOR_FLOAT64 = [row._replace(x="uint64") for row in SHIPPED if row.x == "uint32"]


def uneven(shape, dtype):
    """Sizes differ widely, so that a value counted in the wrong block shows."""
    values = random_values(shape, torch.float32)
    return (values * (random_values(shape, torch.float32, seed=1) / 8).exp()).to(dtype)


@pytest.mark.parametrize("variant", FOR_FLOAT64, ids=variants.name_of)
def test_a_tile_that_was_never_tuned_holds_its_span(variant):
    tile = tiles.tile_of(variant)
    assert 32 * tile.warps * tile.depth * variant.lanes >= variant.span


@pytest.mark.parametrize("variant", SHIPPED + FOR_FLOAT64 * HAS_GPU, ids=variants.name_of)
def test_every_kernel(variant):
    widths = {
        "resident": variant.span - variant.span // 32 * 8,
        "vectors": 33000,
        "gathered": 2056,
        "resident_along": max(2, variant.span - 1),
        "along": 4 * variant.span + 3,
        "across": variant.span + 3,
        "columns": 3 * variant.span + 1,
    }
    width = widths[layout_of(variant)]
    rows = 6000 // width + 2
    if layout_of(variant) == "columns":
        rows += -rows % 8
    sources = [dtype for dtype in WIDE_FLOATS if f"uint{8 * dtype.itemsize}" == variant.x]
    for at, dtype in enumerate(SYMMETRIC_TARGETS):
        x = uneven((rows, width), sources[at % len(sources)])
        x = transposed(x) if layout_of(variant) in ("across", "columns") else x
        x = one_element_in(x) if layout_of(variant) == "gathered" else x
        ran = TRITON.check("quantize_dynamic", x, [1, width], dtype)
        path = ("precompiled" if variant in SHIPPED else "jit") if HAS_GPU else TRITON.path
        assert ran.kernels == ((path, variants.name_of(variant)),)


# Large enough for several threads. The last column is the GPU kernels that run.
@pytest.mark.parametrize(
    ("shape", "block", "arrange", "kernels"),
    [
        ((40, 4096), (1, 4096), plain, "resident"),
        ((2, 20, 4096), (1, 1, 128), in_wider_rows, "resident"),
        ((136, 1000), (1, 96), plain, "resident"),
        ((300, 520), (128, 128), plain, "resident"),
        ((304, 520), (128, 128), transposed, "resident"),
        ((10, 4096), (10, 4096), plain, "vectors"),
        ((40, 4096), (40, 4096), plain, TWO_PASSES("vectors", "runs")),
        ((2, 140000), (1, 140000), plain, TWO_PASSES("vectors", "runs")),
        ((383, 511), (383, 511), plain, TWO_PASSES("along", "runs strided")),
        ((383, 511), (1, 511), plain, "resident_along"),
        ((40, 1101), (1, 1101), plain, "along"),
        ((300, 511), (32, 128), plain, "along"),
        ((40, 520), (1, 32), one_element_in, "resident_along"),
        ((40, 4096), (1, 4096), stepped, "gathered"),
        ((40, 4096), (40, 4096), one_element_in, TWO_PASSES("gathered", "gathered")),
        ((64, 2300), (64, 1), plain, "across"),
        ((300, 72), (128, 1), plain, "columns"),
        ((3, 70, 24), (2, 16, 1), in_wider_rows, "columns"),
        ((600, 264), (600, 1), plain, TWO_PASSES("columns", "columns")),
        ((3, 700, 72), (1, 600, 1), plain, TWO_PASSES("columns", "columns")),
        ((600, 252), (600, 1), plain, TWO_PASSES("across", "columns")),
        ((3000, 12), (7, 5), plain, "resident_along"),
        ((4, 4, 4, 4, 4, 16), (2, 2, 2, 2, 2, 8), plain, "resident"),
    ],
)
def test_layouts(backend, shape, block, arrange, kernels):
    x = arrange(uneven(shape, torch.bfloat16))
    ran = backend.check("quantize_dynamic", x, block, torch.int8)
    if backend.runs_triton:
        assert layouts_of(ran) == kernels


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=oracle.name)
@pytest.mark.parametrize(
    ("shape", "block", "kernels"),
    [
        ((1100, 4104), (1100, 1), TWO_PASSES("columns", "columns")),
        ((1100, 4104), (128, 1), "columns"),
        ((1100, 4104), (32, 1), "columns"),
        ((1100, 4104), (1, 1), "columns"),
        ((3, 131000), (1, 131000), "vectors"),
        ((40, 53256), (1, 53256), "vectors"),
        ((140, 33000), (1, 33000), "vectors"),
    ],
)
def test_sizes_that_fill_the_gpu(shape, block, kernels, dtype):
    """A program writes one round of a block, several or all, depending on how many there are."""
    ran = TRITON.check("quantize_dynamic", uneven(shape, dtype), block, torch.int8)
    assert layouts_of(ran) == kernels


@given(args=calls("quantize_dynamic"), data=st.data())
def test_any_layout_and_nothing_beside_out(backend, args, data):
    expected = oracle.quantize_dynamic(*args)
    if data.draw(st.booleans()):
        real = backend.check("quantize_dynamic", *args).result
        fake = fusedops.quantize_dynamic(*(move(value, "meta") for value in args))
        assert [(t.shape, t.stride()) for t in fake] == [(t.shape, t.stride()) for t in real]
        return
    layouts = [data.draw(tensors(list(t.shape), [t.dtype], may_expand=False)) for t in expected]
    surroundings = [whole_storage(layout).clone() for layout in layouts]
    outs = tuple(move(layout, backend.device) for layout in layouts)
    returned = backend.explain("quantize_dynamic", *args, out=outs).result
    assert_same_bits(outs, expected)
    for result, out, around in zip(returned, outs, surroundings, strict=True):
        assert result is out
        around.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(out)
        assert_same_bits(whole_storage(out), around)


@pytest.mark.parametrize("dtype", SYMMETRIC_TARGETS, ids=oracle.name)
@pytest.mark.parametrize("width", [8, 5, 66000])
def test_blocks_without_an_ordinary_scale(backend, dtype, width):
    x = torch.zeros(6, width)
    x[:, 1] = -0.0
    x[1:, 2] = torch.tensor([1.0, -1.0, 1e-45, 1e-40, 3.4e38])
    x[1, 3], x[2, 3] = math.nan, -math.inf
    q, scales = backend.check("quantize_dynamic", x, [1, width], dtype).result
    assert_same_bits(scales[:4, 0], torch.tensor([1.0, math.nan, math.inf, 1.0]))
    assert q[5, 2].item() == (torch.finfo(dtype).max if dtype.is_floating_point else 127)


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16], ids=oracle.name)
def test_every_16_bit_input(backend, source):
    for dtype in SYMMETRIC_TARGETS:
        backend.check("quantize_dynamic", every_value(source), [64], dtype)


@pytest.mark.parametrize("limits", [(), (-8, 7)])
def test_a_round_trip_stays_within_half_a_step(device, limits):
    x = uneven((64, 512), torch.float32).to(device)
    q, scales = fusedops.quantize_dynamic(x, [1, 32], torch.int8, *limits)
    error = fusedops.dequantize_per_block(q, scales, None, [1, 32], torch.float64) - x
    assert (error.abs() <= scales.repeat_interleave(32, 1) / 2 + x.abs() * 2**-24).all()
    assert (q.abs().view(-1, 32).amax(1) == (limits or [127])[-1]).all()


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_a_bad_second_out_leaves_the_first_alone(device):
    x = torch.ones(4, 8, device=device)
    q = torch.full((4, 8), 7, dtype=torch.int8, device=device)
    for scales, message in [
        (x.new_empty(4), "out_scales has shape [4], but the result has shape [4, 1]"),
        (x.new_empty(4, 1).half(), "out_scales is float16, but the result is float32"),
        (x.new_empty(1, 1).expand(4, 1), "out_scales overlaps itself"),
        (x[0, :4, None], "out_scales overlaps x"),
        (q.view(torch.float32).view(8, 1)[:4], "out_scales overlaps out"),
    ]:
        with pytest.raises(RuntimeError, match=re.escape(f"quantize_dynamic: {message}")):
            fusedops.quantize_dynamic(x, [1, 8], torch.int8, out=(q, scales))
    assert device == "meta" or (q == 7).all()
    with pytest.raises(TypeError, match="out must be a pair"):
        fusedops.quantize_dynamic(x, [1, 8], torch.int8, out=q)


def test_vmap_is_one_call(device):
    x = uneven((6, 3, 64), torch.float16)
    batched = torch.vmap(lambda x: fusedops.quantize_dynamic(x, [2, 32], torch.int8), in_dims=1)
    ran = fusedops.explain(batched, x.to(device))
    assert len(ran.kernels) == 1
    assert_same_bits(ran.result, oracle.quantize_dynamic(x.movedim(1, 0), [1, 2, 32], torch.int8))


def test_it_joins_the_loop_that_produces_its_input(device):
    targets = [([1, 2**20], torch.int8), ([1, 32], torch.float8_e4m3fn), ([2, 32], torch.int8)]

    def graph(x):
        return [fusedops.quantize_dynamic(x * 1.1, *target) for target in targets]

    x = every_value(torch.bfloat16).view(256, 256)
    compiled = compile_and_run(graph, x.to(device))
    assert compiled.prebuilt == ["quantize_dynamic"]  # for the blocks of two rows
    for result, target in zip(compiled.result, targets, strict=True):
        assert_same_bits(result, oracle.quantize_dynamic((x.float() * 1.1).bfloat16(), *target))
