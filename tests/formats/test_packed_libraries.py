"""The packed formats against the libraries that define them, on what their quantizers write."""

import runpy
from pathlib import Path

import gguf
import products
import pytest
import torch
from oracle import assert_same_bits, random_bits, random_values

from fusedops import PackedWeight

ROOT = Path(__file__).parents[2]
REAL = {
    tensor.tensor_type: tensor.data
    for tensor in gguf.GGUFReader(ROOT / "tests/data/distilgpt2-slice.gguf").tensors
}
Q8_0 = gguf.GGMLQuantizationType.Q8_0
WEIGHTS = torch.tensor(gguf.dequantize(REAL[Q8_0], Q8_0))

pytestmark = pytest.mark.xdist_group("libraries")  # they take seconds to import
encoded_or_random = pytest.mark.parametrize("encoded", [True, False], ids=["encoded", "random"])


def weights_for(backend):
    return WEIGHTS[:8, :256].contiguous() if backend.path == "interpreter" else WEIGHTS


def check_products(backend, encoded, make_weight):
    """`linear` meets its rule of accuracy on what the library has encoded."""
    if encoded and backend.path != "interpreter":
        for dtype in products.DTYPES:
            fused = products.fuses(backend, "", dtype)
            products.check_linear(backend, make_weight(), 32, dtype, fused, outliers=True)


def scrambled(tensor, seed=0):
    return random_bits(tensor.shape, tensor.dtype, seed)


@pytest.mark.parametrize("kind", REAL, ids=lambda kind: kind.name)
def test_gguf(backend, kind):
    data = REAL[kind][: len(weights_for(backend))]
    expected = torch.tensor(gguf.dequantize(data, kind))
    assert_same_bits(backend.run("dequantize_gguf", torch.tensor(data), kind.name), expected)


def test_the_codebooks_are_what_the_script_writes():
    render = runpy.run_path(str(ROOT / "scripts/make_codebooks.py"))["render"]
    assert render() == (ROOT / "csrc/core/codebooks.inc").read_text()


@encoded_or_random
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@torch.compiler.set_stance("force_eager")  # or its quantizer would be compiled
def test_bitsandbytes(backend, kind, nested, encoded):
    from bitsandbytes import functional

    weights = weights_for(backend)[1:, 1:].contiguous()  # an odd count
    packed, state = functional.quantize_4bit(weights, quant_type=kind, compress_statistics=nested)
    packed = packed if encoded else scrambled(packed)
    outer = (state.state2.absmax, state.state2.code, state.offset) if nested else ()
    args = (packed, state.absmax, state.code, state.blocksize, list(state.shape), *outer)
    assert_same_bits(
        backend.run("dequantize_bnb4", *args), functional.dequantize_4bit(packed, state)
    )
    packed, state = functional.quantize_4bit(WEIGHTS, quant_type=kind, compress_statistics=nested)
    outer = (state.state2.absmax, state.state2.code, state.offset) if nested else ()
    args = (packed, state.absmax, state.code, state.blocksize, state.shape, *outer)
    check_products(backend, encoded, lambda: PackedWeight.bnb4(*args))


@encoded_or_random
def test_torchao_mxfp4(backend, encoded):
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    scales, packed = to_mx(weights_for(backend), torch.float4_e2m1fn_x2, 32)
    if not encoded:
        scales, packed = scrambled(scales), scrambled(packed, 1)
    expected = to_dtype(packed, scales, torch.float4_e2m1fn_x2, 32, torch.float32)
    assert_same_bits(backend.run("dequantize_mxfp4", packed, scales), expected)
    check_products(backend, encoded, lambda: PackedWeight.mxfp4(packed, scales))


@encoded_or_random
@pytest.mark.parametrize("swizzled", [False, True])
def test_torchao_nvfp4(backend, swizzled, encoded):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    outer = WEIGHTS.abs().max() / (448 * 6)
    tensor = NVFP4Tensor.to_nvfp4(
        weights_for(backend), per_tensor_scale=outer, is_swizzled_scales=swizzled
    )
    if not encoded:
        tensor.qdata.copy_(scrambled(tensor.qdata))
        tensor.scale.copy_(scrambled(tensor.scale, 1))
    ran = backend.explain("dequantize_nvfp4", tensor.qdata, tensor.scale, outer, swizzled=swizzled)
    assert_same_bits(ran.result, tensor.dequantize(torch.float32))


def quantized_by_compressed_tensors(weights, outer=None, **settings):
    from compressed_tensors.quantization import QuantizationArgs, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationArgs(**settings)
    groups = weights.unflatten(1, (-1, scheme.group_size))
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme, outer)
    return quantize(weights, scales, zeros, scheme, global_scale=outer), scales, zeros, scheme


@encoded_or_random
def test_compressed_tensors_nvfp4(backend, encoded):
    from compressed_tensors.compressors.nvfp4 import helpers
    from compressed_tensors.quantization import dequantize

    weights, outer = weights_for(backend), (448 * 6 / WEIGHTS.abs().max())[None]
    settings = {"type": "float", "strategy": "tensor_group", "scale_dtype": torch.float8_e4m3fn}
    values, scales, _, scheme = quantized_by_compressed_tensors(
        weights, outer, num_bits=4, group_size=16, **settings
    )
    packed, scales = helpers.pack_fp4_to_uint8(values), scales.to(torch.float8_e4m3fn)
    if not encoded:
        packed, scales = scrambled(packed), scrambled(scales, 1)
    values = helpers.unpack_fp4_from_uint8(packed, *weights.shape, torch.float32)
    expected = dequantize(values, scales.float(), None, scheme, global_scale=outer)
    ran = backend.explain("dequantize_nvfp4", packed, scales, outer, divide=True)
    assert_same_bits(ran.result, expected)
    check_products(backend, encoded, lambda: PackedWeight.nvfp4(packed, scales, outer, True))


@encoded_or_random
@pytest.mark.parametrize("bits", range(1, 9))
def test_compressed_tensors_pack_quantized(backend, bits, encoded):
    from compressed_tensors.compressors.pack_quantized import helpers
    from compressed_tensors.quantization import dequantize

    weights = weights_for(backend)
    values, scales, zeros, scheme = quantized_by_compressed_tensors(
        weights, num_bits=bits, strategy="group", group_size=128, symmetric=False
    )
    packed = helpers.pack_to_int32(values.to(torch.int8), bits)
    packed_zeros = helpers.pack_to_int32(zeros.to(torch.int8), bits, packed_dim=0)
    if not encoded:
        packed, packed_zeros = scrambled(packed), scrambled(packed_zeros, 1)
    values = helpers.unpack_from_int32(packed, bits, weights.shape)
    zeros = helpers.unpack_from_int32(packed_zeros, bits, zeros.shape, packed_dim=0)
    args = (packed, scales, packed_zeros, bits, 128, weights.shape[1])
    assert_same_bits(
        backend.run("dequantize_packed", *args), dequantize(values, scales, zeros, scheme)
    )
    check_products(backend, encoded, lambda: PackedWeight.pack_quantized(*args))


def test_compressed_tensors_awq(backend):
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    qweight, qzeros = random_bits((64, 6), torch.int32), random_bits((2, 6), torch.int32, 1)
    scales = random_values((2, 48), torch.float32)
    unpacked = AutoAWQConverter.unpack_awq(qweight, qzeros, 4)
    codes, zeros = (values & 15 for values in AutoAWQConverter.reverse_awq_order(*unpacked, 4))
    expected = (codes - zeros.repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)
    assert_same_bits(backend.run("dequantize_awq", qweight, scales, qzeros, 32), expected)
