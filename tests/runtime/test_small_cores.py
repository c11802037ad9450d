"""Most users' GPUs have 100 KB of shared memory in a core, and none of Hopper's features."""

import importlib

import products
import pytest
import torch
import weights
from backends import HAS_GPU, TRITON, needs_gpu
from oracle import assert_same_bits
from products import check_experts, check_linear
from small_models import check, config_of, dense_model, prompts, quantized

import fusedops
from fusedops._runtime import jit, native
from fusedops._triton_kernels import compiler, tiles
from fusedops._triton_kernels.facts.kernels.layout import layout_of
from fusedops._triton_kernels.facts.kernels.products import PRODUCTS

# One of each way to stage codes, among those that a small core gives one stage.
ONE_STAGE = ["Q6_K", "Q8_0", "int8", "gptq8", "awq"]


@pytest.fixture
def as_sm(monkeypatch, tmp_path_factory):
    """Gives a function. After its call this GPU has the choices, tiles and code of an older one."""

    def start(architecture):
        if not HAS_GPU:
            monkeypatch.setattr(importlib.import_module("interpreter"), "tiled_for", architecture)
            return
        major, minor = torch.cuda.get_device_capability()

        def compile_for_this_gpu(name, _):
            signature, tile = jit.signature_of(name, architecture), jit.tile_of(name, architecture)
            return compiler.compile_image(signature, tile, 10 * major + minor)

        monkeypatch.setenv(
            "FUSEDOPS_CACHE_DIR", str(tmp_path_factory.getbasetemp() / f"sm_{architecture}")
        )
        monkeypatch.setattr(jit, "_compile", compile_for_this_gpu)
        native.library.fusedops_pretend_architecture(architecture)
        native.reset_kernels(tmp_path_factory.mktemp("no_binaries"))

    yield start
    native.library.fusedops_pretend_architecture(0)
    native.reset_kernels()


@pytest.mark.parametrize("architecture", [80, 86, 89, 120])
def test_shared_memory_lets_as_many_programs_share_a_core_as_the_registers(architecture):
    alone = set()
    for variant in (each for each in PRODUCTS if each.tokens <= 32):
        tile = tiles.tile_of(variant, architecture)
        by_memory = 100 * 1024 // (layout_of(variant, tile).shared_bytes + 1024)
        assert by_memory >= 1
        if by_memory < 2**16 // (32 * tile.warps * tile.registers):
            alone.add("g_idx" if variant.indexed else (variant.tokens, variant.down, variant.bits))
    assert alone == {"g_idx", (1, True, 8), (1, True, 0)}  # and one token of GPTQ, if not 4 bits


@pytest.mark.parametrize("tokens", [1, 3, *[13] * HAS_GPU])
@pytest.mark.parametrize("name", ONE_STAGE)
def test_one_stage_gives_the_bits_of_two(as_sm, name, tokens):
    """A warp takes 256 columns in a round, and eight may share a row."""
    weight = products.make(name, 19, (3 if HAS_GPU else 1) * 8 * 256 + 384)
    x, bias, expected = check_linear(TRITON, weight, tokens, torch.bfloat16, fused=True)
    as_sm(89)
    assert_same_bits(products.linear(TRITON, x, weight, bias, fused=True), expected)


@pytest.mark.parametrize("ids", [[[2, 1, -1]], [[2, 1], [0, 2]]], ids=["singly", "sorted"])
def test_one_stage_with_an_id_outside_the_stack(as_sm, ids):
    as_sm(89)
    weight = weights.make("Q8_0", *(2048, 4096) if HAS_GPU else (32, 512), stack=[2])
    check_experts(TRITON, weight, torch.tensor(ids), torch.bfloat16, fused=True)


@needs_gpu
@pytest.mark.parametrize("name", ["Q4_K", "mxfp4"])
def test_experts_in_the_largest_bundles_for_few_tokens(as_sm, name):
    as_sm(89)
    weight, ids = weights.make(name, 300, 2048, stack=[3]), torch.arange(80).view(40, 2) % 3
    check_experts(TRITON, weight, ids, torch.bfloat16, fused=True)
    x = torch.ones(40, 2048, dtype=torch.bfloat16, device="cuda")
    ran = fusedops.explain(fusedops.linear_experts, x, weight.to("cuda"), ids.cuda())
    assert ran.variant.startswith("linear-") and "tokens=32" in ran.variant


@needs_gpu
@pytest.mark.parametrize("dtype", products.DTYPES, ids=str)
def test_experts_on_a_t4(as_sm, dtype):
    as_sm(75)
    weight, ids = weights.make("Q4_K", 300, 2048, stack=[3]), torch.tensor([[2, 0], [7, 2]])
    check_experts(TRITON, weight, ids, dtype, fused=True)
    x = torch.ones(2, 2048, dtype=dtype, device="cuda")
    ran = fusedops.explain(fusedops.linear_experts, x, weight.to("cuda"), ids.cuda())
    assert products.kernels_in(ran) == ["linearscalar"]


@needs_gpu
@pytest.mark.parametrize(("architecture", "format"), [("llama", "Q8_0"), ("qwen3_moe", "Q4_K")])
def test_a_model_is_replayed_without_hoppers_features(as_sm, architecture, format):
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 1}
    sizes |= {"head_dim": 64} | ({"moe_intermediate_size": 256} if "moe" in architecture else {})
    model = dense_model(config_of(architecture, initializer_range=0.02, **sizes))
    model = quantized(model.to("cuda", torch.bfloat16), format)
    as_sm(89)
    for lengths in [(40,), (7, 3)]:
        check(model, inputs := prompts(*lengths, device="cuda"))
    with torch.no_grad():
        ran = fusedops.explain(model, **inputs)
        batch = fusedops.explain(model, **prompts(64, device="cuda"))
    assert {path for path, _ in ran.kernels + batch.kernels} == {"jit"}
    assert "linear" in products.kernels_in(ran) and "linearbatch" not in products.kernels_in(batch)
