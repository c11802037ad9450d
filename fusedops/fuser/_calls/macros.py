"""Calls that are recorded as others: those with several results, and those that eager composes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._errors import at_users_line


def _axis(input: Any, dim: int) -> int:
    if not -input.ndim <= dim < input.ndim:
        raise at_users_line(f"axis {dim} is out of range for {input.ndim} dimensions")
    return dim % input.ndim


def _along(input: Any, dim: int, part: Any) -> Any:
    return input[(*[slice(None)] * _axis(input, dim), part)]


def _narrow(input: Any, dim: int, start: int, length: int) -> Any:
    size = input.shape[_axis(input, dim)]
    start = start + size if start < 0 else start
    if start < 0 or length < 0 or start + length > size:
        raise at_users_line(f"narrow: {length} from {start} on is out of range for size {size}")
    return _along(input, dim, slice(start, start + length))


def _split(
    tensor: Any, split_size_or_sections: Any = None, dim: int = 0, split_size: Any = None
) -> Any:
    sizes = split_size if split_size_or_sections is None else split_size_or_sections
    size = tensor.shape[_axis(tensor, dim)]
    if not isinstance(sizes, (list, tuple)):
        count = 1 if size == 0 or sizes <= 0 else (size + sizes - 1) // sizes
        sizes = [*[sizes] * (count - 1), size - sizes * (count - 1) if sizes > 0 else sizes]
    if sum(sizes) != size:
        raise at_users_line(f"split: sizes {list(sizes)} do not add up to {size}")
    return tuple([_narrow(tensor, dim, sum(sizes[:at]), size) for at, size in enumerate(sizes)])


def _chunk(input: Any, chunks: int, dim: int = 0) -> Any:
    size = input.shape[_axis(input, dim)]
    if chunks < 1:
        raise at_users_line(f"chunk: chunks is {chunks}, but must be positive")
    return _split(input, [0] * chunks if size == 0 else (size + chunks - 1) // chunks, dim)


def _unbind(input: Any, dim: int = 0) -> Any:
    return tuple([_along(input, dim, at) for at in range(input.shape[_axis(input, dim)])])


def _glu(input: Any, dim: int = -1) -> Any:
    half = input.shape[_axis(input, dim)] // 2
    values, gates = _split(
        input.to(torch.promote_types(input.dtype, torch.float32)), [half] * 2, dim
    )
    return (values * gates.sigmoid()).to(input.dtype)


def _dropout(input: Any, p: float = 0.5, training: bool = True, train: bool = True) -> Any:
    if training and train and p != 0:
        raise at_users_line("dropout is random while training, which cannot be fused")
    return input


def _quantize_dynamic(
    x: Any, block_size: Any, dtype: Any, quant_min: Any = None, quant_max: Any = None
) -> Any:
    target = (dtype, quant_min, quant_max)
    scales = x._tape.record("dynamic_scales", (x, block_size, *target))
    return x._tape.record("quantize_per_block", (x, scales, None, block_size, *target)), scales


def _float_power(input: Any, exponent: Any) -> Any:
    return torch.pow(
        *[
            operand.double() if hasattr(operand, "double") else operand
            for operand in (input, exponent)
        ]
    )


def _same(input: Any) -> Any:
    return input


MACROS: dict[str, Callable[..., Any]] = {
    "chunk": _chunk,
    "split": _split,
    "split_with_sizes": lambda input, split_sizes, dim=0: _split(input, split_sizes, dim),
    "unbind": _unbind,
    "narrow": _narrow,
    "select": lambda input, dim, index: _along(input, dim, index),
    "view_as": lambda input, other: input.reshape(other.shape),
    "reshape_as": lambda input, other: input.reshape(other.shape),
    "glu": _glu,
    "dropout": _dropout,
    "quantize_dynamic": _quantize_dynamic,
    "zeros_like": lambda input, **options: torch.full_like(input, 0, **options),
    "ones_like": lambda input, **options: torch.full_like(input, 1, **options),
    "fill": lambda input, value: torch.full_like(input, value),
    "zero": lambda input: torch.full_like(input, 0),
    "isreal": lambda input: torch.full_like(input, True, dtype=torch.bool),
    "rsub": lambda input, other, **alpha: torch.sub(other, input, **alpha),
    "float_power": _float_power,
    "softsign": lambda input: input / (input.abs() + 1),
    "tanhshrink": lambda input: input - input.tanh(),
    **dict.fromkeys(("positive", "conj", "conj_physical", "real"), _same),
}
