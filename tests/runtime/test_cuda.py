"""Streams, graphs, threads, and where a GPU kernel comes from."""

import os

import oracle
import pytest
import torch
from backends import TRITON, Backend, needs_gpu, run_python
from oracle import assert_same_bits, random_values
from registered import OPS, layout_of

import fusedops
from fusedops._ops.registry import bytes_moved
from fusedops._runtime import jit, native
from fusedops._triton_kernels.facts import variants
from fusedops._triton_kernels.facts.kernels.elementwise import Chain, Looping, Resident, Settle
from fusedops._triton_kernels.facts.kernels.generation import Attend, ChooseExperts, Truncate
from fusedops._triton_kernels.facts.kernels.products import (
    Arrange,
    Fetch,
    Linear,
    LinearBatch,
    LinearSingle,
    Route,
    Total,
)
from fusedops._triton_kernels.facts.kernels.weights import Decode, Encode

pytestmark = needs_gpu

TESTED_ELSEWHERE = (
    Attend,
    Encode,
    Linear,
    LinearBatch,
    LinearSingle,
    Fetch,
    ChooseExperts,
    Truncate,
    Arrange,
    Total,
    Route,
    Decode,
    Resident,
    Looping,
    Settle,
)
PRELUDE = """
import sys, threading, warnings, torch, fusedops
x = torch.arange(4096., device="cuda")
expected = (x * 3).tolist()
"""


def call_for(variant):
    """A call that the variant serves, on data that spans several tiles."""
    layout = layout_of(variant)
    columns = {"straddling": 1041, "runs": 1048 if variant.lanes < 16 else 1056}.get(layout, 1040)
    by_column = layout.endswith("columns")
    is_usual = getattr(variant, "zero", None) == "int8"  # and float32 scales

    def data(dtype, seed=0):
        values = random_values((72 * columns + 1,), getattr(torch, dtype), seed)
        if layout == "strided":  # rows of odd length with gaps rule out any vector
            return values[1:].view(72, columns)[:, 1:]
        return (values[1:] if layout.startswith("gathered") else values[:-1]).view(72, columns)

    if isinstance(variant, Chain):
        kind = "float" if variant.values.startswith("any") and variant.x != "uint8" else "int"
        steps = [f"int{variant.values[-2:]}", variant.out[1:]]
        return "cast_floordiv", data(variant.x.replace("uint", kind)), [3, -7], steps
    if layout == "paired":
        return (
            "scale_mul_tensor",
            data(variant.x),
            data(variant.scale, 1),
            getattr(torch, variant.x),
        )
    if variant.quantizes:
        axis = int(by_column)
        scales = random_values((1040 if axis else 72,), torch.float32) / 32
        x, dtype = data(variant.x.replace("uint", "float")), getattr(torch, variant.out[1:])
        zero_points = (scales * 64).to(torch.int8 if is_usual else torch.float32)
        return "quantize_per_channel", x, scales, zero_points, axis, dtype
    dtype = torch.float32 if is_usual else torch.bfloat16
    scale = random_values((1040,) if by_column else (72, 1), dtype)
    return "scale_mul_tensor", data(variant.x), scale, getattr(torch, variant.out)


@pytest.mark.parametrize(
    "variant",
    [variant for variant in variants.PRECOMPILED if not isinstance(variant, TESTED_ELSEWHERE)],
    ids=variants.name_of,
)
def test_every_precompiled_variant(variant):
    ran = TRITON.check(*call_for(variant))
    assert ran.kernels == (("precompiled", variants.name_of(variant)),)


TO_BYTES = [
    row for row in variants.PRECOMPILED if getattr(row, "quantizes", False) and row.out == "uint8"
]
FROM_FLOAT64 = [
    row._replace(x="uint64", lanes=min(row.lanes, 2)) for row in TO_BYTES if row.x == "uint32"
]


@pytest.mark.parametrize("dtype", oracle.FLOAT8, ids=oracle.name)
@pytest.mark.parametrize("variant", TO_BYTES + FROM_FLOAT64, ids=variants.name_of)
def test_every_quantize_variant_to_float8(variant, dtype):
    """From float64 a vector has two lanes, which an assembler has been seen to get wrong."""
    ran = TRITON.check(*call_for(variant)[:-1], dtype)
    assert ran.variant == variants.name_of(variant)


@pytest.mark.parametrize("band", [2**20, 48, 20])
@pytest.mark.parametrize("shape", [(1001, 2568), (2051, 4097), (4099, 2056)])
def test_every_loop_over_rows_that_share_scales(shape, band):
    """Quantize loops only on millions of elements, which are too many for the interpreter."""
    counts = (-(-shape[0] // band), shape[1])
    scales, zero_points = random_values(counts, torch.float32), random_values(counts, torch.int8)
    x = random_values((shape[0] * shape[1] + 1,), torch.float32)
    for source, first in [(x, 0), (x.bfloat16(), 0), (x.bfloat16(), 1)]:
        rows = source[first:][: len(x) - 1].view(shape)
        ran = TRITON.check("quantize_per_block", rows, scales, zero_points, [band, 1], torch.int8)
        assert shape[1] % 8 or "columns" in ran.variant


@pytest.mark.parametrize("dtype", oracle.FLOAT8, ids=oracle.name)
def test_other_ops_from_float64_to_float8(dtype):
    x = random_values((72, 1040), torch.float64)
    for scale in (x[:, :1], x[:1]):
        TRITON.check("scale_mul_tensor", x, scale.float() / 16, dtype)
    TRITON.check("cast_floordiv", x, [3], [oracle.name(dtype)])


@pytest.mark.parametrize("name", OPS)
def test_jit_gives_the_same_bits(name):
    args = OPS[name].sample((40, 520), "cuda")
    with fusedops.force_path("jit"):
        ran = fusedops.explain(name, *args)
    assert ran.path == "jit"
    assert_same_bits(ran.result, getattr(oracle, name)(*args))


def test_a_forced_path_that_cannot_run_leaves_out_alone():
    x, out = torch.ones(8, device="cuda").double(), torch.zeros(8, device="cuda").double()
    for path, reason in [("precompiled", "the wheel does not have it"), ("avx2", "a CUDA tensor")]:
        with fusedops.force_path(path), pytest.raises(RuntimeError, match=f"{path}.*{reason}"):
            fusedops.scale_mul(x, 2.0, out=out)
    assert not out.any()


@pytest.mark.parametrize("damage", ["missing", "truncated", "refused"])
def test_jit_stands_in_for_an_unusable_binary(tmp_path, monkeypatch, recwarn, damage):
    x = torch.ones(64, device="cuda")
    name = fusedops.explain("scale_mul", x, 2.0).variant
    for shipped in native.KERNEL_FOLDER.glob(f"*/{name}"):
        copy = tmp_path / shipped.parent.name / name
        copy.parent.mkdir()
        if damage == "truncated":
            copy.write_bytes(shipped.read_bytes()[:-100])
        elif damage == "refused":  # built for another generation of GPU
            other = 75 if shipped.parent.name != "sm_75" else 90
            copy.write_bytes(jit.image_of(name, other))
    native.reset_kernels(tmp_path)
    monkeypatch.setattr(jit, "_reasons_given", {})
    try:
        ran = fusedops.explain("scale_mul", x, 2.0)
        native.reset_kernels(tmp_path)
        fusedops.scale_mul(x, 2.0)
    finally:
        native.reset_kernels()
    assert (ran.path, ran.result.tolist()) == ("jit", [2] * 64)
    reasons = {"truncated": "its file is damaged", "refused": "the driver refused its binary (CUDA"}
    warned = [
        str(warning.message) for warning in recwarn if warning.category is fusedops.FallbackWarning
    ]
    assert [reasons[damage] in message for message in warned] == [True] * (damage in reasons)


def calls_that_convert():
    every = oracle.every_value
    for dtype in (torch.float8_e4m3fn, torch.float16):
        yield "scale_mul", every(dtype), 0.3, torch.bfloat16
    for dtype in oracle.FLOAT8:
        yield "scale_mul", every(torch.bfloat16), 0.3, dtype
        yield "quantize_per_tensor", every(torch.bfloat16), torch.tensor(0.3), None, dtype
        yield "quantize_dynamic", every(torch.bfloat16), [64], dtype
    yield "cast_floordiv", every(torch.float16), [3, 1], ["float8_e4m3fn", "bfloat16"]
    yield "dequantize_nvfp4", *OPS["dequantize_nvfp4"].sample((64, 256), "cpu")


@pytest.mark.parametrize("architecture", [75, 80])
def test_the_conversions_for_older_gpus(monkeypatch, tmp_path, architecture):
    """Code for GPUs without FP8 or bfloat16 instructions, compiled for this one."""
    signature_of, variants_run = jit.signature_of, set()
    monkeypatch.setenv("FUSEDOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "signature_of", lambda name, _: signature_of(name, architecture))
    native.reset_kernels()
    try:
        for call in calls_that_convert():
            variants_run.add(Backend("cuda", "jit").check(*call).variant)
        for format, group in [("fp8", 64), ("mxfp8", 32), ("int4", 128), ("Q4_1", 32)]:
            call = oracle.every_value(torch.bfloat16).view(-1, 128), format, group
            ran = Backend("cuda", "jit").explain(torch.ops.fusedops.pack, *call)
            for actual, expected in zip(ran.result, torch.ops.fusedops.pack(*call), strict=True):
                assert_same_bits(actual, expected)
            variants_run.add(ran.variant)
    finally:
        native.reset_kernels()
    assert len(list(tmp_path.iterdir())) == len(variants_run)


@pytest.mark.parametrize("name", OPS)
def test_runs_on_the_current_stream(name):
    first, *rest = OPS[name].sample((64, 256), "cuda")
    late = torch.zeros_like(first)
    OPS[name].overloads(late, *rest)  # loading a kernel may wait for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.copy_(first)
        result = OPS[name].overloads(late, *rest)
    torch.cuda.synchronize()
    assert_same_bits(result, getattr(oracle, name)(first, *rest))


def test_stays_in_a_green_context():
    code = """
from torch.cuda.green_contexts import GreenContext
double = fusedops.fuse(lambda x: x * 2)
fusedops.scale_mul(x, 2.0), x + x, torch.cuda._sleep(1)
green = GreenContext.create(num_sms=16, device_id=0)
green.set_context()
for call in [lambda x: fusedops.scale_mul(x, 2.0), double] * 3:  # one kernel is loaded in there
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    assert torch.equal(call(late.add_(x)), x + x)
green.pop_context()
print(torch.equal(double(x), x + x))
"""
    assert run_python(PRELUDE + code) == "True"


IQ_PRELUDE = """
import torch, fusedops
from fusedops._formats import samples
data, *rest = samples.gguf((64, 256), "cpu", "IQ2_XS")
expected, data = fusedops.dequantize_gguf(data, *rest), data.cuda()
"""


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="would starve the other workers")
def test_a_first_call_while_the_cache_holds_the_whole_gpu():
    code = """
held, size = [], 2**36
while size >= 2**19:
    try:
        held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        size //= 2
assert torch.cuda.mem_get_info()[0] < 2**23
del held
ran = fusedops.explain("dequantize_gguf", data, *rest)
print(ran.path, torch.equal(ran.result.cpu(), expected))
"""
    assert run_python(IQ_PRELUDE + code) == "precompiled True"


def test_codebooks_first_needed_in_a_capture_are_not_in_its_pool():
    code = """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    torch.zeros(40_000, dtype=torch.uint8, device="cuda")  # freed, but zeroed in each replay
    result = fusedops.dequantize_gguf(data, *rest)
graph.replay()
later = fusedops.dequantize_gguf(data, *rest)
print(torch.equal(result.cpu(), expected), torch.equal(later, result))
"""
    assert run_python(IQ_PRELUDE + code) == "True True"


@pytest.mark.parametrize("path", ["precompiled", "jit"])
@pytest.mark.parametrize("name", OPS)
def test_waits_for_a_kernel_that_lets_it_start_early(name, path):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs programmatic dependent launch")
    from late_writer import copy_late

    first, *rest = OPS[name].sample((64, 256), "cuda")
    for _ in range(2):  # the first round loads the kernels, which waits for the device
        late = torch.zeros_like(first)
        copy_late(late, first)
        with fusedops.force_path(path):
            result = OPS[name].overloads(late, *rest)
    assert_same_bits(result, getattr(oracle, name)(first, *rest))


@pytest.mark.parametrize("path", ["precompiled", "jit", "reference"])
@pytest.mark.parametrize("name", OPS)
def test_graph_capture_as_the_first_call(name, path):
    first, *rest = OPS[name].sample((64, 256), "cuda")
    static, graph = torch.zeros_like(first), torch.cuda.CUDAGraph()
    native.reset_kernels()
    with fusedops.force_path(path), torch.cuda.graph(graph):
        result = OPS[name].overloads(static, *rest)
    static.copy_(first)
    graph.replay()
    assert_same_bits(result, getattr(oracle, name)(first, *rest))


@pytest.mark.parametrize("name", OPS)
def test_allocates_the_result_and_nothing_else(name):
    first, *rest = OPS[name].sample((512, 1024), "cuda")
    first = first.T.contiguous().T
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = OPS[name].overloads(first, *rest)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == bytes_moved((), result)


def test_the_first_call_can_be_captured_and_imports_no_triton():
    code = """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    ran = fusedops.explain("scale_mul", x, 3.0)
graph.replay()
print(ran.path, ran.result.tolist() == expected, "triton" in sys.modules)
"""
    assert run_python(PRELUDE + code) == "precompiled True False"


@pytest.mark.parametrize("path", ["precompiled", "jit"])
def test_new_threads_race_to_load_one_kernel(path, tmp_path):
    code = """
outs, barrier = [torch.zeros_like(x) for _ in range(8)], threading.Barrier(8)
def work(out):
    barrier.wait()
    fusedops.scale_mul(x, 3.0, out=out)
threads = [threading.Thread(target=work, args=(out,)) for out in outs]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(all(out.tolist() == expected for out in outs))
"""
    assert run_python(PRELUDE + code, FUSEDOPS_PATH=path, FUSEDOPS_CACHE_DIR=tmp_path) == "True"


def test_a_forked_child_can_use_cuda():
    code = """
        import os, torch, fusedops
        fusedops.scale_mul(torch.ones(4), 2.0)
        if os.fork() == 0:
            print(fusedops.scale_mul(torch.ones(4, device="cuda"), 2.0).sum().item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code) == "8.0"


def test_without_triton_the_reference_runs_with_one_warning(tmp_path):
    code = """
sys.modules["triton"] = None
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for source in (x.double(), x.double(), x.int()):
        ran = fusedops.explain("scale_mul", source, 3.0)
        assert (ran.path, ran.result.tolist()) == ("reference", expected)
assert fusedops.explain("scale_mul", x, 3.0).path == "precompiled"
(warning,) = caught
print(warning.category.__name__, warning.message)
"""
    printed = run_python(PRELUDE + code, FUSEDOPS_CACHE_DIR=tmp_path)
    assert printed.startswith("FallbackWarning")
    assert "Triton 3.6 or later cannot be imported" in printed


def test_jit_needs_no_c_compiler_and_no_writable_home():
    code = """
ran = fusedops.explain("scale_mul", x.double(), 3.0)
print(ran.path, ran.result.tolist() == expected)
"""
    nowhere = dict.fromkeys(
        ("HOME", "FUSEDOPS_CACHE_DIR", "TRITON_CACHE_DIR", "CC", "PATH"), "/dev/null/x"
    )
    assert run_python(PRELUDE + code, **nowhere) == "jit True"
