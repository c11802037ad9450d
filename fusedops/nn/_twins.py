"""A dense layer's quantized twin, and the way back. Both keep its attributes and hooks."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch.nn import Embedding, Linear, Module

from ._embedding import QuantizedEmbedding
from ._holder import Holder
from ._linear import QuantizedLinear, is_conv1d

_ACCELERATE = ("forward", "_old_forward", "_hf_hook")  # these are bound to the old layer


def is_plain(kind: type) -> bool:
    """A subclass may compute something else."""
    is_falcon = kind.__name__ == "FalconLinear" and kind.__module__.startswith("transformers.")
    return kind in (Linear, Embedding) or is_conv1d(kind) or is_falcon


def has_twin(layer: Module) -> bool:
    if isinstance(layer, Embedding):
        return layer.max_norm is None and not isinstance(layer, Holder)  # that one writes to it
    is_linear = isinstance(layer, Linear) or is_conv1d(type(layer))
    return is_linear and not isinstance(layer, Holder)


def _blank(kind: type, quantized: type) -> Module:
    return object.__new__(mixed(kind, quantized))


@functools.cache
def mixed(kind: Any, quantized: Any) -> type:
    """A subclass, such as Gemma's scaled embedding, whose `super().forward` is ours."""

    def reduce(self: Module, _: int) -> tuple[Any, ...]:
        return _blank, (kind, quantized), vars(self)

    # transformers must still initialise the subclass's own buffers.
    members = {"__reduce_ex__": reduce, "_is_hf_initialized": False}
    return type(f"Quantized{kind.__name__}", (kind, quantized), members)


def _attributes(layer: Module) -> dict[str, Any]:
    return {
        name: copy.copy(value) if isinstance(value, dict | set) else value
        for name, value in vars(layer).items()
        if name not in _ACCELERATE
    }


def quantized_twin(layer: Any, weight: Any) -> Holder:
    """`weight` is a packed parameter, `[out, in]`."""
    kind = QuantizedEmbedding if isinstance(layer, Embedding) else QuantizedLinear
    dense_class: Any = type(layer)
    twin: Any = object.__new__(kind if is_plain(dense_class) else mixed(dense_class, kind))
    sizes = dict(zip(kind._axes, weight.shape, strict=True))
    vars(twin).update(_attributes(layer), **sizes, _dense_class=dense_class)
    twin._hold({"weight": weight, "bias": layer._parameters.get("bias")})
    return twin


def dense_twin(layer: Any, weight: torch.nn.Parameter) -> Module:
    kind = layer._dense_class or (Embedding if isinstance(layer, Embedding) else Linear)
    twin: Any = object.__new__(kind)
    if kind is Embedding:
        Embedding.__init__(twin, 1, 1, _weight=torch.empty(1, 1))  # for the defaults of its options
    vars(twin).update(_attributes(layer))
    forget_keys(twin)
    twin._parameters["weight"] = weight
    return twin


def forget_keys(module: Module) -> None:
    vars(module).pop("_dense_class", None)
    for key in vars(module).pop("_keys"):
        del module._buffers[key]
