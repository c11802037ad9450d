"""Swapping a model's linear layers for quantized ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusedops._core.checks import names_of
from fusedops._core.dtypes import SYMMETRIC_TARGETS, WIDE_FLOATS
from fusedops._ops.quantize import quantize_dynamic

from ._linear import QuantizedLinear


def _weight_of(layer: Any) -> Tensor | None:
    """`[out, in]`, if this is a plain linear layer. A subclass may compute something else."""
    kind = type(layer)
    is_conv1d = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
    if kind is not torch.nn.Linear and not is_conv1d:
        return None
    if type(layer.weight) is not torch.nn.Parameter or layer.weight.dtype not in WIDE_FLOATS:
        return None
    return layer.weight.T if is_conv1d else layer.weight


def _quantized(layer: Any, dtype: torch.dtype, group_size: int | None) -> QuantizedLinear:
    weight = _weight_of(layer)
    assert weight is not None
    block = [1, group_size or max(weight.shape[1], 1)]
    q, scales = quantize_dynamic(weight.detach(), block, dtype)
    settings = {"bias": layer.bias, "dtype": weight.dtype}
    return QuantizedLinear("dequantize_per_block", q, scales, None, block, **settings).train(
        layer.training
    )


def quantize_model(
    model: Module,
    dtype: torch.dtype = torch.int8,
    *,
    group_size: int | None = None,
    skip: Iterable[str] | str = (),
) -> Module:
    """Returns the model, with a QuantizedLinear for each `torch.nn.Linear` and GPT-2 `Conv1D`.

    A layer whose weight another module also holds, such as an output layer tied to the embedding,
    stays as it is: quantizing it would only add memory. Hooks on a replaced layer are dropped.

    Args:
        model: changed in place. It may be on the meta device, to be loaded afterwards.
        dtype: int8, float8_e4m3fn or float8_e5m2.
        group_size: input features per scale. By default there is one scale per output feature.
        skip: names of layers to leave, with shell wildcards, such as "lm_head" or "*.gate".
    """
    if dtype not in SYMMETRIC_TARGETS:
        raise ValueError(f"dtype is {dtype}, but must be one of {names_of(SYMMETRIC_TARGETS)}")
    if group_size is not None and group_size < 1:
        raise ValueError(f"group_size is {group_size}, but must be positive or None")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    holders = Counter(id(own) for layer in model.modules() for own in layer.parameters(False))

    # Names, not layers, so that each dense weight is freed as soon as it is replaced.
    places: dict[int, list[str]] = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if _weight_of(layer) is not None and holders[id(layer.weight)] == 1:
            places.setdefault(id(layer), []).append(name)
    for names in places.values():
        if any(fnmatchcase(name, pattern) for name in names for pattern in patterns):
            continue
        replacement = _quantized(model.get_submodule(names[0]), dtype, group_size)
        if names == [""]:
            return replacement
        for name in names:
            model.set_submodule(name, replacement)
    return model
