"""The packed formats against the oracle: every kernel, random bytes, and any layout."""

import os

import gguf
import oracle
import pytest
import torch
from backends import TRITON, move
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same_bits, random_bits, random_values
from packed_calls import SCALES, calls, calls_for, words
from packed_oracle import NEWER_GGUF_TYPES
from registered import GGUF_BLOCKS, OPS, PACKED_OPS
from strategies import tensors, whole_storage

import fusedops
from fusedops import PackedWeight
from fusedops._triton_kernels.facts import variants
from fusedops._triton_kernels.facts.kernels.weights import Decode

# Those that look rows up are tested with `embedding`.
VARIANTS = [
    variant
    for variant in variants.PRECOMPILED
    if isinstance(variant, Decode) and not variant.looks_up
]
# Its groups are always aligned, so only gaps in `out` lead there.
UNALIGNED_MLX = Decode("mlx", aligned=False)
VARIANTS.remove(UNALIGNED_MLX)


def check(backend, name, *args, **options):
    ran = backend.explain(name, *args, **options)
    assert_same_bits(ran.result, getattr(oracle, name)(*args, **options))
    assert ran.result.is_contiguous()
    return ran


@pytest.mark.parametrize("variant", VARIANTS, ids=variants.name_of)
def test_every_kernel(backend, variant):
    listed = list(calls_for(variant))
    for at in range(max(len(listed), len(SCALES))):
        name, args, options = listed[at % len(listed)]
        ran = check(backend, name, *args, SCALES[at % len(SCALES)], **options)
        if backend == TRITON:
            path = "precompiled" if backend.device == "cuda" else "interpreter"
            assert ran.kernels == ((path, variants.name_of(variant)),)


def test_mlx_into_a_tensor_with_gaps(backend):
    for _, args, _ in calls_for(UNALIGNED_MLX):
        weight = PackedWeight.mlx(*args[:3], *args[-1]).to(backend.device)
        out = torch.empty(*weight.shape, 2, device=backend.device)[..., 0]
        with backend.forced():
            ran = fusedops.explain(weight.dequantize, out=out)
        assert_same_bits(out.cpu(), oracle.dequantize_weight(*args, torch.float32))
        assert backend != TRITON or ran.variant == variants.name_of(UNALIGNED_MLX)


@pytest.mark.parametrize("qtype", GGUF_BLOCKS)
def test_gguf_on_random_bytes(backend, qtype):
    """Enough to reach every codebook entry, from an odd address and then from an aligned one."""
    elements, size = GGUF_BLOCKS[qtype]
    count = (2**11 if backend.path == "interpreter" else 2**18) // elements
    data = random_bits((count * size + 1,), torch.uint8)
    check(backend, "dequantize_gguf", data[1:], qtype)
    if backend.path != "interpreter":
        check(backend, "dequantize_gguf", data[:-1], qtype, torch.bfloat16)


def test_every_pair_of_code_and_scale(backend):
    byte = torch.arange(256, dtype=torch.uint8)
    codes = (torch.arange(16, dtype=torch.uint8) * 17).expand(256, 16).contiguous()
    for dtype in SCALES:
        check(backend, "dequantize_mxfp4", codes, byte[:, None], dtype)
    check(backend, "dequantize_nvfp4", codes, byte[:, None].expand(256, 2))
    check(backend, "dequantize_gguf", torch.cat([byte[:, None], codes], 1), "MXFP4")
    blocks = torch.cat([byte[:, None].expand(256, 4), codes, codes.flip(1)], 1)
    check(backend, "dequantize_gguf", blocks, "NVFP4")


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("name", PACKED_OPS)
def test_lines_longer_than_a_tile(backend, name, transpose):
    if backend.path == "interpreter":
        pytest.skip("its tiles are crossed by test_every_kernel")
    args = OPS[name].sample((2120, 72) if transpose else (72, 2120), "cpu")
    check(backend, name, *args)
    if "transpose" in OPS[name].arguments:
        check(backend, name, *args, transpose=True)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=oracle.name)
def test_a_stray_g_idx_raises_on_a_cpu_and_is_clamped_on_a_gpu(backend, dtype, transpose):
    qweight, scales, zeros = words(4, 8), random_values((2, 8), torch.float16), words(2, 1)
    limits = torch.iinfo(dtype)
    stray = torch.tensor([-1, 2, limits.min, limits.max], dtype=dtype).repeat(8)
    if backend.device == "cpu" and not backend.runs_triton:
        with pytest.raises(
            RuntimeError, match="g_idx has the value -1, but the weight has 2 groups"
        ):
            backend.explain(
                "dequantize_gptq", qweight, scales, zeros, stray, 4, 16, None, 1, transpose
            )
        return
    results = [
        backend.explain("dequantize_gptq", qweight, scales, zeros, g_idx, 4, 16, None, 1, transpose)
        for g_idx in (stray, torch.arange(32, dtype=dtype) % 2)
    ]
    assert_same_bits(*(ran.result for ran in results))


@pytest.mark.parametrize("name", PACKED_OPS)
def test_any_layout_and_nothing_beside_out(backend, name):
    count = int(os.environ.get("FUSEDOPS_TEST_EXAMPLES", 60))

    @settings(max_examples=count // 3 if backend.runs_triton else count)
    @given(calls(name), st.data())
    def run(args, data):
        expected = getattr(oracle, name)(*args)
        fake = getattr(fusedops, name)(*(move(value, "meta") for value in args))
        assert (fake.shape, fake.dtype) == (expected.shape, expected.dtype)
        if name == "dequantize_bnb4" or data.draw(st.booleans()):
            assert check(backend, name, *args).result.stride() == fake.stride()
            return
        layout = data.draw(tensors(list(expected.shape), [expected.dtype], may_expand=False))
        out, around = move(layout, backend.device), whole_storage(layout).clone()
        assert backend.explain(name, *args, out=out).result is out
        assert_same_bits(out, expected)
        around.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(out)
        assert_same_bits(whole_storage(out), around)

    run()


def test_the_table_of_formats():
    listed = {row.name: row for row in fusedops.formats()}
    assert {row.op for row in listed.values()} == {
        *PACKED_OPS,
        "dequantize_weight",
        "dequantize_per_block",
    }
    for name, sizes in GGUF_BLOCKS.items():
        kind = getattr(gguf.GGMLQuantizationType, name, None)
        known = NEWER_GGUF_TYPES.get(name) or (kind, *gguf.GGML_QUANT_SIZES[kind])
        assert (listed[name].ggml_type, *sizes) == known
    assert {kind.name for kind in gguf.quants._type_traits} <= set(listed)


def test_convenient_arguments(device):
    data = random_bits((2, 144), torch.uint8).to(device)
    for qtype in ("q4_k", 12, gguf.GGMLQuantizationType.Q4_K):
        assert_same_bits(
            fusedops.dequantize_gguf(data, qtype), oracle.dequantize_gguf(data, "Q4_K")
        )
    scales = data[:, :18]
    result = fusedops.dequantize_nvfp4(data.view(torch.float4_e2m1fn_x2), scales, 0.3, divide=True)
    assert_same_bits(result, oracle.dequantize_nvfp4(data, scales, torch.tensor(0.3), divide=True))
