"""A linear layer whose weight stays packed."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops._core.dtypes import WIDE_FLOATS
from fusedops._formats.names import gguf_name
from fusedops._formats.spelling import from_array
from fusedops._ops.fp8_product import asks_for_fp8
from fusedops._parameter.products import in_dtype_of, linear, ready

from . import _settings
from ._layer import Layer


class QuantizedLinear(Layer, torch.nn.Linear):
    """`x @ weight.T + bias`, with a weight that stays packed.

    `from_weight` makes one from a PackedWeight. The constructor takes a dequantize call:
    `QuantizedLinear("dequantize_gguf", data, "Q4_K")` stands for `dequantize_gguf(data, "Q4_K")`.
    The layer computes in the dtype of its input.

    Args:
        op: a dequantize function of fusedops, or its name. The other arguments are its own, without
            `out_dtype` and `out`. GPTQ and AWQ tensors are given as the checkpoint has them.
        bias: `[out_features]`.
        dtype: that of `weight`. By default that of the bias, else torch's default.
    """

    _axes = ("out_features", "in_features")
    _in_fp8 = False

    def __init__(
        self,
        op: str | Callable[..., Tensor],
        /,
        *args: Any,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        op = op if isinstance(op, str) else getattr(op, "__name__", repr(op))
        try:
            bound = inspect.signature(_settings.function_of(op)).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{op}: {error}") from None
        bound.apply_defaults()
        for name in ("out_dtype", "out"):
            if bound.arguments.pop(name) is not None:
                raise TypeError(f"{name} cannot be given: the layer computes in its input's dtype")

        tensors, options = {}, {}
        for name, value in bound.arguments.items():
            is_sizes = name in ("shape", "block_size")
            if hasattr(value, "__array_interface__") and value.ndim and not is_sizes:
                value = from_array(name, value).clone()  # loading a state dict writes to it
            if isinstance(value, Tensor):
                tensors[name] = value
            else:
                options[name] = value.tolist() if hasattr(value, "tolist") else value
        if "qtype" in options:
            options["qtype"] = gguf_name(options["qtype"])
        self._start(_settings.weight_of(op, options, tensors), bias, dtype)

    def forward(self, input: Tensor) -> Tensor:
        x, (weight, bias) = input, self._operands()
        packed = ready(weight)
        width = (weight if packed is None else packed.packing.layout.parts[0]).shape[-1]
        if x.dtype not in WIDE_FLOATS or x.dim() == 0 or x.size(-1) != width:
            shape = "nested" if x.is_nested else list(x.shape)
            raise RuntimeError(
                f"QuantizedLinear: input is {x.dtype} {shape}, but must be a float tensor "
                f"[..., {width}]"
            )
        bias = bias if bias is None else in_dtype_of(x, bias)
        if packed is None:  # dense by now, or a DTensor
            return F.linear(x, in_dtype_of(x, weight), bias)
        return linear(x, packed, bias, self._in_fp8)

    def _extras(self) -> dict[str, Any]:
        return {"transposed": True} if is_conv1d(self._dense_class) else {}

    # Once it is dense, a Conv1D's weight is saved as that class has it.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if is_conv1d(self._dense_class) and not (keep_vars or self._packings()):
            destination[prefix + "weight"] = destination[prefix + "weight"].T.contiguous()

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if is_conv1d(self._dense_class) and prefix + "weight" in state:
            state[prefix + "weight"] = state[prefix + "weight"].t()
        super()._load_from_state_dict(state, prefix, *rest)


def set_activations(model: torch.nn.Module, dtype: torch.dtype | None) -> None:
    """Gives each QuantizedLinear of a model the `activations` of `fusedops.linear`."""
    in_fp8 = asks_for_fp8("set_activations", dtype)
    layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    if not layers:
        raise ValueError("set_activations: the model has no QuantizedLinear")
    for layer in layers:
        layer._in_fp8 = in_fp8


def is_conv1d(kind: type | None) -> bool:
    """GPT-2's layers keep `[in, out]`."""
    return (
        kind is not None
        and kind.__name__ == "Conv1D"
        and kind.__module__.startswith("transformers.")
    )
