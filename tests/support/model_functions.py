"""Functions of real models, unchanged. Each row makes a function and its arguments."""

import importlib

import torch
import torch.nn.functional as F

import fusedops


def _modeling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def _rope(name, width):
    def make(new, tokens, hidden):
        q, k = (
            new(1, tokens, heads, 128).transpose(1, 2)
            for heads in (hidden // 128, max(hidden // 512, 1))
        )
        return _modeling(name).apply_rotary_pos_emb, (
            q,
            k,
            new(1, tokens, width),
            new(1, tokens, width),
        )

    return make


def _gptj_rope(new, tokens, hidden):
    x = new(1, tokens, hidden // 128, 128)
    return _modeling("gptj").apply_rotary_pos_emb, (x, new(1, tokens, 64), new(1, tokens, 64))


def _diffusers_rope(new, tokens, hidden):
    from diffusers.models.embeddings import apply_rotary_emb

    angles = tuple(new(tokens, 128).float() for _ in range(2))
    return apply_rotary_emb, (new(1, hidden // 128, tokens, 128), angles)


def _gated(name):
    def make(new, tokens, hidden):
        from diffusers.models import activations

        layer = getattr(activations, name)(1, 1)
        layer.proj = torch.nn.Identity()  # a matrix product is no part of a fused function
        return layer, (new(tokens, 2 * hidden),)

    return make


def _gelu(new, tokens, hidden):
    from transformers.activations import NewGELUActivation

    return NewGELUActivation(), (new(tokens, hidden),)


def _norm(name, kind):
    def make(new, tokens, hidden):
        layer = getattr(_modeling(name), kind)(hidden)
        layer.weight = torch.nn.Parameter(new(hidden), requires_grad=False)
        return layer, (new(1, tokens, hidden),)

    return make


def _ada_ln(new, tokens, hidden):
    from diffusers.models.normalization import AdaLayerNormContinuous

    layer = AdaLayerNormContinuous(hidden, 1, elementwise_affine=False)
    layer.linear = torch.nn.Identity()
    return layer, (new(2, tokens // 2, hidden), new(2, 2 * hidden))


def add_norm_fp8(x, residual, weight):
    residual = x + residual
    normed = F.rms_norm(residual, weight.shape, weight, 1e-6)
    return *fusedops.quantize_dynamic(normed, [1, x.shape[1]], torch.float8_e4m3fn), residual


def silu_mul_fp8(x):
    gate, up = x.chunk(2, -1)
    return fusedops.quantize_dynamic(F.silu(gate) * up, [1, 128], torch.float8_e4m3fn)


FUNCTIONS = {
    "llama_rope": _rope("llama", 128),
    "gpt_oss_rope": _rope("gpt_oss", 64),
    "gptj_rope": _gptj_rope,
    "diffusers_rope": _diffusers_rope,
    "swiglu": _gated("SwiGLU"),
    "geglu": _gated("GEGLU"),
    "gpt2_gelu": _gelu,
    "llama_rms_norm": _norm("llama", "LlamaRMSNorm"),
    "gemma_rms_norm": _norm("gemma", "GemmaRMSNorm"),
    "ada_ln": _ada_ln,
    "add_norm_fp8": lambda new, tokens, hidden: (
        add_norm_fp8,
        (new(tokens, hidden), new(tokens, hidden), new(hidden)),
    ),
    "silu_mul_fp8": lambda new, tokens, hidden: (silu_mul_fp8, (new(tokens, 2 * hidden),)),
}


def make(name, tokens, hidden, dtype, device):
    generator = torch.Generator(device).manual_seed(0)

    def new(*shape):
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    return FUNCTIONS[name](new, tokens, hidden)


def assert_like_eager(result, expected):
    """A sum or a transcendental may move a rounding, in few elements."""
    results, wanted = (
        value if isinstance(value, tuple) else (value,) for value in (result, expected)
    )
    for actual, reference in zip(results, wanted, strict=True):
        assert (actual.dtype, actual.shape) == (reference.dtype, reference.shape)
        error = (actual.double() - reference.double()).norm() / reference.double().norm()
        assert error <= max(torch.finfo(reference.dtype).eps / 8, 5e-7)
