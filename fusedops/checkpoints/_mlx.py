"""MLX's layers: words of codes under `weight`, beside `scales` and, if affine, `biases`."""

from __future__ import annotations

import torch

from fusedops._formats.weight import PackedWeight

from ._floats import scaled
from ._reading import Method, Options, Unclaimed

_STACKS = ".switch_mlp."  # MLX's name for a layer's experts


def _checked(options: Options) -> Options:
    options.text("mode", "affine", ("affine", "mxfp4", "mxfp8", "nvfp4"))
    return options


def _weight(layer: str, file: Unclaimed) -> PackedWeight:
    """Shapes cannot tell 4 bits in groups of 64 from 8 in groups of 32, but layers are named."""
    is_named = isinstance(file.options.values.get(layer.lower()), dict)
    options = file.options.inner(layer.lower()) if is_named else file.options
    bits, size = options.number("bits", 4), options.number("group_size", 64)
    words, scales = file.take(layer + ".weight"), file.take(layer + ".scales")
    if words.dtype != torch.uint32 or words.dim() < 2:
        raise ValueError(f"weight is {words.dtype} {[*words.shape]}, but must be rows of uint32")
    if scales.shape[:-1] != words.shape[:-1] or scales.numel() * size * bits != words.numel() * 32:
        raise ValueError(f"its scales do not fit {bits} bits in groups of {size}")
    if scales.is_floating_point():
        if (biases := file.take(layer + ".biases")).shape != scales.shape:
            raise ValueError(f"biases has shape {[*biases.shape]}, but needs {[*scales.shape]}")
        return PackedWeight.mlx(words, scales, biases, bits, size)
    if layer + ".global_scale" in file.tensors:
        raise ValueError("fusedops does not read MLX's global_scale")
    codes = words.view(torch.uint8)
    if bits == 8:
        return scaled(codes.view(torch.float8_e4m3fn), scales, None, [1, size])
    return (PackedWeight.nvfp4 if size == 16 else PackedWeight.mxfp4)(codes, scales)


def _layer(layer: str, file: Unclaimed) -> None:
    mixture, is_stack, stack = layer.partition(_STACKS)
    name = layer + ".weight"
    if is_stack and stack == "down_proj":
        name = f"{mixture}.experts.down_proj"
    elif is_stack and stack in ("gate_proj", "up_proj"):
        joined = f"{mixture}.experts.gate_up_proj"
        parts = file.contents.joined.setdefault(joined, [f"{joined}.0", f"{joined}.1"])
        name = parts[stack == "up_proj"]
    file.add(name, _weight(layer, file), layer + ".scales")


METHOD = Method({".scales": _layer}, _checked)
