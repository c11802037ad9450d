"""diffusers' FLUX blocks at full width: dense, and with Q4_K weights with and without fusedops."""

import contextlib
import copy
import functools

import pytest
import timing
import torch

import fusedops
from fusedops._formats import samples

WIDTH, HEADS, TEXT_TOKENS = 3072, 24, 256


def with_q4_k_weights(block, device):
    from diffusers.quantizers.gguf import utils

    for name, dense in list(block.named_modules()):
        if isinstance(dense, torch.nn.Linear):
            with torch.device("meta"):
                layer = utils.GGUFLinear(
                    dense.in_features, dense.out_features, True, torch.bfloat16
                )
            data = samples.gguf(dense.weight.shape, device, "Q4_K")[0]
            # Scales that make the weights as small as trained ones.
            data.view(-1, 144)[:, :4].view(torch.float16).copy_(torch.tensor([1e-4, 7.5e-4]))
            layer.weight = utils.GGUFParameter(
                data, quant_type=utils.gguf.GGMLQuantizationType.Q4_K
            )
            layer.bias = dense.bias
            block.set_submodule(name, layer)
    return block


@functools.cache
def flux_blocks(device, quantized):
    """One double-stream and two single-stream blocks, the proportion that FLUX.1 has."""
    flux = pytest.importorskip("diffusers.models.transformers.transformer_flux")
    kinds = [flux.FluxTransformerBlock, *[flux.FluxSingleTransformerBlock] * 2]
    with torch.device(device), torch.inference_mode(False):
        blocks = [kind(WIDTH, HEADS, WIDTH // HEADS).bfloat16() for kind in kinds]
        return [with_q4_k_weights(block, device) for block in blocks] if quantized else blocks


@pytest.mark.parametrize("contender", ["fusedops", "FP8 activations", "diffusers", "dense"])
@pytest.mark.parametrize("tokens", [512, 4096])
def test_flux(report, device, tokens, contender):
    """`tokens` counts the text's and the image's."""
    if device != "cuda":
        pytest.skip("a GPU benchmark")
    blocks = flux_blocks(device, contender in ("fusedops", "diffusers"))
    text, image, time = (
        torch.randn(1, *size, WIDTH, dtype=torch.bfloat16, device=device)
        for size in ([TEXT_TOKENS], [tokens - TEXT_TOKENS], [])
    )
    angles = torch.rand(tokens, WIDTH // HEADS, device=device)
    rotations = (angles.cos(), angles.sin())

    def forward():
        states = (text, image)  # a block takes them the other way round
        for block in blocks:
            states = block(states[1], states[0], time, rotations)
        return states[1]

    expected, is_ours = forward(), contender == "fusedops"
    if contender == "FP8 activations":
        blocks = fusedops.nn.quantize_model(torch.nn.ModuleList(copy.deepcopy(blocks)), "Q4_K")
        fusedops.nn.set_activations(blocks, torch.float8_e4m3fn)
    with fusedops.integrations.enable("diffusers") if is_ours else contextlib.nullcontext():
        ran = fusedops.explain(forward)
        paths = {"fusedops": {"precompiled"}, "FP8 activations": {"precompiled", "jit"}}
        assert {path for path, _ in ran.kernels} == paths.get(contender, set())
        assert (ran.result - expected).float().norm() <= expected.float().norm() / 20
        weights = sum(weight.nbytes for block in blocks for weight in block.parameters())
        report(f"FLUX, {tokens} tokens", contender, timing.wall_time(forward, device, 5), weights)
