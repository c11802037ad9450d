"""The packed formats beside the libraries that have them."""

import ctypes
import ctypes.util
import os
from functools import partial

import cases
import packed_cases
import pytest
import timing
import torch
from skipping import call_or_skip

import fusedops
from fusedops._formats import samples
from fusedops._ops.registry import bytes_moved


def prepare(case, contender):
    """The call to time. It is checked first, so that a wrong or absent kernel cannot win."""
    call = call_or_skip(packed_cases.CONTENDERS, contender, case)
    ran = fusedops.explain(case.op, *case.args)
    assert ran.path != "reference"
    # Peers round along the way, and may overflow float16 on random scales.
    ours, theirs = (values[:64].float() for values in (ran.result, call()))
    error = (ours - theirs).nan_to_num(0, 0, 0).abs()
    assert theirs.isfinite().float().mean() > 0.9
    assert (error <= ours.abs().amax(1, keepdim=True) / 64).all()
    return call, bytes_moved(case.args, ran.result)


@pytest.mark.parametrize("contender", packed_cases.CONTENDERS)
@pytest.mark.parametrize("name", packed_cases.CASES)
def test_bandwidth(report, device, name, contender):
    call, moved = prepare(packed_cases.CASES[name](cases.large_shape(device), device), contender)
    # diffusers copies constants from the host in each call, which a CUDA graph cannot capture.
    in_graph = contender != "diffusers"
    measure = timing.kernel_time(call, device) if in_graph else timing.wall_time(call, device, 2)
    report(f"packed {name}", contender, measure, moved)


@pytest.mark.parametrize("contender", ["fusedops", "multiply"])
@pytest.mark.parametrize(
    "name", ["Q4_K", "IQ2_XS", "nf4_nested", "mxfp4", "nvfp4", "gptq4", "awq", "int4"]
)
def test_call_cost(report, device, name, contender):
    call, moved = prepare(packed_cases.CASES[name]((256, 512), device), "fusedops")
    x = call()
    measure = timing.wall_time(call if contender == "fusedops" else lambda: x * 3.0, device, 1000)
    report(f"packed {name} call cost", contender, measure, moved)


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def llama_cpp_call(data, qtype, out):
    path = os.environ.get("GGML_LIBRARY") or ctypes.util.find_library("ggml-base")
    if path is None:
        pytest.skip("set GGML_LIBRARY to llama.cpp's libggml-base.so")
    decode = getattr(ctypes.CDLL(path), f"dequantize_row_{qtype.lower().replace('_k', '_K')}")
    decode.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    return partial(decode, data.data_ptr(), out.data_ptr(), out.numel())


@pytest.mark.parametrize("contender", ["fusedops", "llama.cpp"])
@pytest.mark.parametrize("qtype", packed_cases.QUANTIZED_GGUF)
def test_one_thread(report, device, one_thread, qtype, contender):
    """Into a reused float32 result."""
    if device != "cpu":
        pytest.skip("a CPU benchmark")
    data = samples.gguf(cases.large_shape("cpu"), "cpu", qtype)[0]
    expected = fusedops.dequantize_gguf(data, qtype)
    out = torch.zeros_like(expected)
    call = partial(fusedops.dequantize_gguf, data, qtype, out=out)
    if contender == "llama.cpp":
        call = llama_cpp_call(data, qtype, out)
    measure = timing.wall_time(call, "cpu", 1)
    assert torch.equal(out, expected)
    report(f"one thread {qtype}", contender, measure, bytes_moved((data,), out))
