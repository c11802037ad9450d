"""A dense layer's quantized twin, and the way back. Both keep its attributes and hooks."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Module, Parameter

from fusedops._formats.weight import PackedWeight

from ._embedding import QuantizedEmbedding
from ._holder import Holder
from ._linear import QuantizedLinear
from ._settings import BUFFER, KEY

_ACCELERATE = ("forward", "_old_forward", "_hf_hook")  # these are bound to the old layer
# Layers that the first release pickled have `_is_turned`.
_PACKING = ("op", "_options", "_names", "_recipe", "_dtype", "_dense_class", "_is_turned")


def _name_of(kind: type) -> tuple[str, str]:
    return kind.__module__.partition(".")[0], kind.__name__


def is_transposed(kind: type) -> bool:
    """GPT-2's layers keep `[in, out]`."""
    return _name_of(kind) == ("transformers", "Conv1D")


def is_plain(kind: type) -> bool:
    """A subclass may compute something else."""
    is_falcon = _name_of(kind) == ("transformers", "FalconLinear")
    return kind in (Linear, Embedding) or is_transposed(kind) or is_falcon


def has_twin(layer: Module) -> bool:
    if isinstance(layer, Embedding):
        return layer.max_norm is None and not isinstance(layer, Holder)  # that one writes to it
    is_linear = isinstance(layer, Linear) or is_transposed(type(layer))
    return is_linear and not isinstance(layer, Holder)


def _blank(kind: type, quantized: type) -> Module:
    return object.__new__(_mixed(kind, quantized))


@functools.cache
def _mixed(kind: Any, quantized: Any) -> type:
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


def adopt(twin: Holder, layer: Module) -> Holder:
    """Gives a new quantized layer the rest of the dense one."""
    if not is_plain(type(layer)):
        kinds: Any = type(layer), type(twin)
        twin.__class__ = _mixed(*kinds)
    theirs = _attributes(layer)
    del theirs["_parameters"]["weight"]
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        theirs[name] |= vars(twin)[name]
    vars(twin).update(theirs | {axis: vars(twin)[axis] for axis in twin._axes})
    twin._dense_class = type(layer)
    return twin


def quantized_twin(layer: Any, weight: PackedWeight) -> Holder:
    kind = QuantizedEmbedding if isinstance(layer, Embedding) else QuantizedLinear
    twin = kind.from_weight(weight, getattr(layer, "bias", None), dtype=layer.weight.dtype)
    return adopt(twin, layer)


def dense_weight(layer: Holder) -> Tensor:
    weight = layer._dense(layer._dtype)
    return weight.T.contiguous() if is_transposed(layer._dense_class or Linear) else weight


def dense_twin(layer: Holder, weight: Parameter) -> Module:
    kind = layer._dense_class or (Embedding if isinstance(layer, Embedding) else Linear)
    twin: Any = object.__new__(kind)
    if kind is Embedding:
        Embedding.__init__(twin, 1, 1, _weight=torch.empty(1, 1))  # for the defaults of its options
    vars(twin).update(
        {name: own for name, own in _attributes(layer).items() if name not in _PACKING}
    )
    for name in (KEY, *(BUFFER + name for name in layer._names)):
        del twin._buffers[name]
    twin._non_persistent_buffers_set.discard(KEY)
    twin._parameters = {"weight": weight, **twin._parameters}
    return twin
