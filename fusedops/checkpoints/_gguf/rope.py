"""From a file's RoPE keys and tensors to transformers' `rope_parameters`."""

from __future__ import annotations

import math
from typing import Any

from .metadata import Metadata

Rope = dict[str, Any]
_LLAMA3_CONTEXT = 8192
_LLAMA3_BANDS = [(1.0, 4.0), (1.0, 1.0)]  # the low and high factors of Llama 3, and of Llama 4


def unscaled(file: Metadata, key: str = "rope.freq_base", default: float = 1e4) -> Rope:
    if (base := file.number(key, default)) <= 1:
        raise file.refusal(key, "must be above 1")
    return {"rope_type": "default", "rope_theta": base}


def _llama3_divisor(frequency: float, factor: float, low: float, high: float) -> float:
    turns = _LLAMA3_CONTEXT * frequency / (2 * math.pi)
    if not low < turns < high:
        return 1 if turns >= high else factor
    share = (turns - low) / (high - low)
    return 1 / ((1 - share) / factor + share)


def _longrope(file: Metadata, short: list[float], long: list[float], context: int) -> Rope:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": max(file.size("context_length") / context, 1.0),
        "attention_factor": file.number("rope.scaling.attn_factor", 1),
        "original_max_position_embeddings": context,
    }


def _divided(file: Metadata, base: float, divisors: list[float]) -> Rope:
    """The converter stores only what Llama 3's formula comes to, so look for its settings."""
    frequencies = [base ** (-at / len(divisors)) for at in range(len(divisors))]
    factor = max(divisors)
    for low, high in _LLAMA3_BANDS:
        expected = (_llama3_divisor(frequency, factor, low, high) for frequency in frequencies)
        if all(math.isclose(*pair, rel_tol=1e-5) for pair in zip(expected, divisors, strict=True)):
            bands = {"low_freq_factor": low, "high_freq_factor": high}
            context = {"original_max_position_embeddings": _LLAMA3_CONTEXT}
            return {"rope_type": "llama3", "factor": factor} | bands | context
    return _longrope(file, divisors, divisors, file.size("context_length"))


def _yarn(file: Metadata, factor: float, context: int, truncates: bool) -> Rope:
    file.expect("rope.scaling.yarn_ext_factor", 1)
    # The converter writes two settings to this key. transformers and llama.cpp both ignore the
    # second, which is a multiplier of at most 1.
    attention = file.number("rope.scaling.yarn_attn_factor", 1)
    return ({"attention_factor": attention} if attention > 1 else {}) | {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": context,
        "beta_fast": file.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": file.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": file.flag("rope.scaling.yarn_truncate", truncates),
    }


def _scaling(file: Metadata, base: float, pairs: int, truncates: bool) -> Rope:
    kind = file.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise file.refusal("rope.scaling.type", "must be none, linear, yarn or longrope")
    factor = file.number("rope.scaling.factor", file.number("rope.scale_linear", 0)) or 1.0
    factor = 1.0 if kind == "none" else factor
    context = file.size("rope.scaling.original_context_length", file.size("context_length"))
    if kind == "yarn":
        return _yarn(file, factor, context, truncates)

    def divisors(name: str) -> list[float]:
        return [factor * divisor for divisor in file.take_factors(f"{name}.weight", pairs)]

    if file.has("rope_freqs.weight"):
        return _divided(file, base, divisors("rope_freqs"))
    if file.has("rope_factors_long.weight") or kind == "longrope":
        short, long = divisors("rope_factors_short"), divisors("rope_factors_long")
        return _longrope(file, short, long, context)
    return {"rope_type": "linear", "factor": factor} if factor != 1 else {}


def parameters(
    file: Metadata, width: int, is_partial: bool = False, truncates: bool = True
) -> Rope:
    """`width` is a head's. `truncates` is YaRN's choice where the file makes none."""
    if not is_partial:
        file.expect("rope.dimension_count", width)
    rotated, rope = file.size("rope.dimension_count", width, most=width), unscaled(file)
    if is_partial:  # transformers multiplies by it and rounds down
        share = rotated / width
        is_exact = int(share * width) == rotated
        rope["partial_rotary_factor"] = share if is_exact else math.nextafter(share, 1)
    rope |= _scaling(file, rope["rope_theta"], rotated // 2, truncates)
    if rope["rope_type"] != "longrope":
        file.expect("rope.scaling.attn_factor", 1)
    return rope


def proportional(file: Metadata, width: int) -> Rope:
    """Gemma 4 rotates only the first pairs. The others have an enormous divisor."""
    file.expect("rope.dimension_count", width)
    divisors = file.take_factors("rope_freqs.weight", width // 2)
    rotated = divisors.count(1)
    if min(divisors[rotated:], default=math.inf) < 1e20:
        raise file.contents.error("rope_freqs.weight", "it must be ones, and then at least 1e20")
    share = {"partial_rotary_factor": 2 * rotated / width}
    return unscaled(file) | {"rope_type": "proportional"} | share
