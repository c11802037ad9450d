"""`pack`, beside each format's own library."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cases
import pytest
import timing
import torch

import fusedops
from fusedops._triton_kernels.facts.encoders import ENCODERS


def by_llama_cpp(dense, format):
    if "GGML_LIBRARY" not in os.environ:
        pytest.skip("set GGML_LIBRARY to llama.cpp's libggml-base.so")
    encode = getattr(
        ctypes.CDLL(os.environ["GGML_LIBRARY"]), f"quantize_row_{format[:2].lower()}_K_ref"
    )
    encode.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    threads, out = torch.get_num_threads(), fusedops.pack(dense, format).data
    shares = list(zip(dense.float().chunk(threads), out.chunk(threads), strict=True))
    pool = ThreadPoolExecutor(threads)
    return lambda: [
        *pool.map(
            lambda tensors: encode(
                tensors[0].data_ptr(), tensors[1].data_ptr(), tensors[0].numel()
            ),
            shares,
        )
    ]


def by_its_library(dense, format):
    if format[0] == "Q" and dense.is_cuda:
        pytest.skip("it runs on the CPU")
    if format.endswith("_K"):
        return by_llama_cpp(dense, format)
    if format[0] == "Q":
        gguf = pytest.importorskip("gguf")
        return partial(gguf.quantize, dense.float().numpy(), gguf.GGMLQuantizationType[format])
    if format in ("nf4", "fp4"):
        return partial(
            pytest.importorskip("bitsandbytes.functional").quantize_4bit, dense, quant_type=format
        )
    if format.startswith("mx"):
        dtype = torch.float4_e2m1fn_x2 if format == "mxfp4" else torch.float8_e4m3fn
        return partial(
            pytest.importorskip("torchao.prototype.mx_formats.mx_tensor").to_mx, dense, dtype, 32
        )
    if format == "nvfp4":
        library = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
        return lambda: library.nvfp4_quantize(
            dense, 16, library.per_tensor_amax_to_scale(dense.abs().max())
        )
    ao = pytest.importorskip("torchao.quantization")
    if format == "fp8":
        return partial(ao.Float8Tensor.from_hp, dense, granularity=ao.PerRow())
    block, dtype = ((1, 128), torch.int4) if format == "int4" else ((1, dense.shape[1]), torch.int8)
    return partial(ao.IntxUnpackedToInt8Tensor.from_hp, dense, block, dtype)


@pytest.mark.parametrize("contender", ["fusedops", "its library"])
@pytest.mark.parametrize("format", ENCODERS)
def test_pack(report, device, format, contender):
    dense = torch.randn(cases.large_shape(device), dtype=torch.bfloat16, device=device) * 0.02
    ran = fusedops.explain(call := partial(fusedops.pack, dense, format))
    assert ran.path != "reference"
    measure = timing.wall_time(
        call if contender == "fusedops" else by_its_library(dense, format),
        device,
        1 if device == "cpu" else 20,
    )
    report(f"pack {format}", contender, measure, dense.nbytes + ran.result.nbytes, rounds=3)
