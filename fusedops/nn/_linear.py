"""A linear layer whose weight stays packed."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusedops._core.dtypes import WIDE_FLOATS
from fusedops._formats.names import gguf_name
from fusedops._formats.spelling import from_array

from . import _settings
from ._parallel import Shardable

_linear = torch.ops.fusedops.linear.default


def in_dtype_of(x: Tensor, bias: Tensor | None) -> Tensor | None:
    if bias is None or bias.dtype == x.dtype:
        return bias
    may_autocast = x.dtype != torch.float64 and not x.is_meta
    return bias if may_autocast and torch.is_autocast_enabled(x.device.type) else bias.to(x.dtype)


def _plain(name: str, value: Any) -> Any:
    """As JSON gives it back, so that equal settings compare equal."""
    if isinstance(value, tuple | list):
        return [_plain(name, own) for own in value]
    value = value.tolist() if hasattr(value, "tolist") else value
    return gguf_name(value) if name == "qtype" else value


class QuantizedLinear(Shardable, torch.nn.Linear):  # type: ignore[override]
    """`x @ weight.T + bias`, with a weight that stays packed.

    `from_weight` makes one from a PackedWeight. The constructor takes a dequantize call:
    `QuantizedLinear("dequantize_gguf", data, "Q4_K")` stands for `dequantize_gguf(data, "Q4_K")`.
    Its tensors become buffers, here `weight_data`, and keep their dtype when the module is cast.
    They get no gradient. The layer computes in the dtype of its input.

    Args:
        op: a dequantize function of fusedops, or its name. The other arguments are its own, without
            `out_dtype` and `out`. GPTQ and AWQ tensors are given as the checkpoint has them.
        bias: `[out_features]`.
        dtype: that of the `weight` property. By default that of the bias, else torch's default.
    """

    _axes = ("out_features", "in_features")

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
                value = from_array(name, value).clone()  # a buffer must be writable
            if isinstance(value, Tensor):
                tensors[name] = value
            else:
                options[name] = _plain(name, value)
        self._start(op, options, tensors, bias, dtype)

    def _by_dense(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self._dense(x.dtype), bias)

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        bias = in_dtype_of(x, bias)
        if x.dtype != torch.float64 and x.layout is torch.strided and not x.is_nested:
            return _linear(x, *self._stored(), bias)
        if x.requires_grad and torch.is_grad_enabled() and _may_checkpoint():
            return checkpoint(self._by_dense, x, bias, use_reentrant=False)  # saves no dense weight
        return self._by_dense(x, bias)

    def forward(self, input: Tensor) -> Tensor:
        x = input
        if x.dtype not in WIDE_FLOATS or x.dim() == 0 or x.size(-1) != self.in_features:
            shape = "nested" if x.is_nested else list(x.shape)
            raise RuntimeError(
                f"QuantizedLinear: input is {x.dtype} {shape}, but must be a float tensor "
                f"[..., {self.in_features}]"
            )
        if self._shard:
            return self._shard.linear(self._product, x, self.bias)
        return self._product(x, self.bias)


def _may_checkpoint() -> bool:
    is_recorded = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return not (is_recorded or torch._C._are_functorch_transforms_active())
