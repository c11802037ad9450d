"""A linear layer whose weight stays packed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusedops._core.dtypes import WIDE_FLOATS
from fusedops._core.symbolic import as_tensor
from fusedops._formats.checking import Stored
from fusedops._formats.names import gguf_name
from fusedops._formats.spelling import Respelled, from_array
from fusedops._ops import dequantize, packed
from fusedops._ops.registry import OPS

from . import _settings

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(module, name)
    for module in (dequantize, packed)
    for name in OPS
    if hasattr(module, name)
}
_INPUT_FEATURES_FIRST = ("dequantize_gptq", "dequantize_awq")
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SETTINGS_KEY = "_extra_state"
_BUFFER = "weight_"  # a bare "code" would clash with the attribute of an exported module
_LARGEST_TABLE = 256
_linear = torch.ops.fusedops.linear.default


def _autocasts(x: Tensor) -> bool:
    return x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _plain(name: str, value: Any) -> Any:
    """As JSON gives it back, so that equal settings compare equal."""
    if name == "qtype":
        return gguf_name(value)
    return list(value) if isinstance(value, tuple | list) else value


class QuantizedLinear(torch.nn.Module):
    """`x @ weight.T + bias`, where the weight is the result of a dequantize call.

    `QuantizedLinear("dequantize_gguf", data, "Q4_K")` stands for `dequantize_gguf(data, "Q4_K")`.
    Its tensors become buffers, here `weight_data`, and keep their dtype when the module is cast.
    They get no gradient. The layer computes in the dtype of its input.

    Args:
        op: a dequantize function of fusedops, or its name. The other arguments are its own, without
            `out_dtype` and `out`. GPTQ and AWQ tensors are given as the checkpoint has them.
        bias: `[out_features]`.
        dtype: that of the `weight` property. By default that of the bias, else torch's default.
    """

    bias: torch.nn.Parameter | None
    # The weight's arguments with names in place of buffers, if the op takes those as they are.
    _recipe: tuple[Any, ...] | None = None

    def __init__(
        self,
        op: str | Callable[..., Tensor],
        /,
        *args: Any,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.op = op if isinstance(op, str) else getattr(op, "__name__", repr(op))
        if self.op not in _FUNCTIONS:
            raise ValueError(f"op is {self.op!r}, but must be one of {', '.join(_FUNCTIONS)}")
        try:
            bound = inspect.signature(_FUNCTIONS[self.op]).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.op}: {error}") from None
        bound.apply_defaults()
        for name in ("out_dtype", "out"):
            if bound.arguments.pop(name) is not None:
                raise TypeError(f"{name} cannot be given: the layer computes in its input's dtype")

        self._options: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            if hasattr(value, "__array_interface__") and value.ndim:
                value = from_array(name, value).clone()  # a buffer must be writable
            if isinstance(value, Tensor):
                # safetensors refuses gaps, and a table that several layers share.
                is_table = value.numel() <= _LARGEST_TABLE
                own = value.detach().contiguous()
                self.register_buffer(_BUFFER + name, own.clone() if is_table else own)
            else:
                self._options[name] = _plain(name, value)
        self._names = tuple(name.removeprefix(_BUFFER) for name in self._buffers)
        self._is_turned = (self.op in _INPUT_FEATURES_FIRST) != self._options.get(
            "transpose", False
        )
        self._dtype = dtype or (torch.get_default_dtype() if bias is None else bias.dtype)
        self.out_features, self.in_features = self._checked_shape()
        self._recipe = self._find_recipe()

        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias has shape {list(bias.shape)}, but needs [{self.out_features}]")
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias.detach())
        self.register_parameter("bias", bias)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> QuantizedLinear:
        """The layer that was saved under `prefix`, such as "blocks.0.fc."."""
        if prefix + _SETTINGS_KEY not in state:
            raise ValueError(f"state has no QuantizedLinear under the prefix {prefix!r}")
        op, options = _settings.decode(state[prefix + _SETTINGS_KEY])
        start = prefix + _BUFFER
        tensors = {key.removeprefix(start): state[key] for key in state if key.startswith(start)}
        options.update(tensors)
        return cls(op, bias=state.get(prefix + "bias"), **options)

    def _checked_shape(self) -> tuple[int, int]:
        tensors = [torch.empty_like(tensor, device="meta") for tensor in self._tensors()]
        shape = self._call(tensors, torch.float32).shape
        if len(shape) != 2:
            raise ValueError(f"{self.op} gives shape {list(shape)}, but a weight is a matrix")
        return (shape[1], shape[0]) if self._is_turned else (shape[0], shape[1])

    def _tensors(self) -> list[Any]:
        return [self._buffers[_BUFFER + name] for name in self._names]

    def _call(self, tensors: Any, dtype: torch.dtype) -> Tensor:
        named = dict(zip(self._names, tensors, strict=True))
        return _FUNCTIONS[self.op](**named, **self._options, out_dtype=dtype)

    def _respelled(self) -> Stored:
        op, given = OPS[self.op], dict(zip(self._names, self._tensors(), strict=True))
        assert op.respell and op.weight
        named = {name: given.get(name, self._options.get(name)) for _, name in op.parameters}
        named |= {name: as_tensor(named[name]) for kind, name in op.parameters if "Tensor" in kind}
        stored, _ = op.weight(*op.respell(named).values())
        return Stored.of(stored.format, stored.options or (), *Respelled(stored).tensors)

    def _find_recipe(self) -> tuple[Any, ...] | None:
        *tensors, format, options = self._respelled()
        names = {
            id(own): _BUFFER + name for name, own in zip(self._names, self._tensors(), strict=True)
        }
        if any(own is not None and id(own) not in names for own in tensors):
            return None
        return tuple(names.get(id(own)) for own in tensors), format, options

    def _stored(self) -> tuple[Any, ...]:
        if self._recipe is None:
            return self._respelled()
        names, *settings = self._recipe
        return *(name and self._buffers[name] for name in names), *settings

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._recipe = self._find_recipe()  # an older pickle has none

    def _dense(self, dtype: torch.dtype) -> Tensor:
        weight = self._call(self._tensors(), dtype)
        return weight.T if self._is_turned else weight

    @property
    def weight(self) -> Tensor:
        """A dense copy, `[out_features, in_features]`. Writing to it does not change the layer."""
        return self._dense(self._dtype)

    def _in_float64(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self._dense(x.dtype), bias)

    def forward(self, input: Tensor) -> Tensor:
        x = input
        bias: Tensor | None = self.bias
        if x.dtype not in WIDE_FLOATS or x.dim() == 0 or x.shape[-1] != self.in_features:
            raise RuntimeError(
                f"QuantizedLinear: input is {x.dtype} {list(x.shape)}, but must be a float tensor "
                f"[..., {self.in_features}]"
            )
        if bias is not None and bias.dtype != x.dtype and not _autocasts(x):
            bias = bias.to(x.dtype)
        if x.dtype != torch.float64:
            return _linear(x, *self._stored(), bias)
        if x.requires_grad and torch.is_grad_enabled():  # or the dense weight would be saved
            return checkpoint(self._in_float64, x, bias, use_reentrant=False)
        return self._in_float64(x, bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.to` and its kin move the packed tensors, but never cast them."""
        tensors = self._tensors()

        def keeping_bits(tensor: Tensor) -> Tensor:
            if not any(tensor is own for own in tensors):
                return fn(tensor)
            bits = tensor.view(_SAME_WIDTH[tensor.itemsize])
            moved = fn(bits)
            if moved is bits:
                return tensor
            return (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(
                tensor.dtype
            )

        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=tensors[0].device)).dtype
        return super()._apply(keeping_bits, recurse)

    def get_extra_state(self) -> Tensor:
        return _settings.encode(self.op, self._options)

    def set_extra_state(self, state: Tensor) -> None:
        """The settings were compared before the tensors were loaded."""

    def _mismatch(self, state: Mapping[str, Any], prefix: str) -> str | None:
        stored = state.get(prefix + _SETTINGS_KEY)
        mine = (self.op, self._options)
        if stored is not None and not stored.is_meta and _settings.decode(stored) != mine:
            return f"it was saved as {_settings.decode(stored)}, but this layer is {mine}"
        for name, own in zip(self._names, self._tensors(), strict=True):
            given = state.get(prefix + _BUFFER + name, own)
            are_floats = given.dtype in WIDE_FLOATS and own.dtype in WIDE_FLOATS
            is_widening = are_floats and own.itemsize > given.itemsize
            if given.dtype != own.dtype and not (is_widening and name != "packed"):
                return f"{_BUFFER}{name} was saved as {given.dtype}, but this layer has {own.dtype}"
        return None

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        *_, missing_keys, _, errors = rest
        if mismatch := self._mismatch(state, prefix):
            errors.append(f"QuantizedLinear {prefix.rstrip('.')!r}: {mismatch}")
            return
        super()._load_from_state_dict(state, prefix, *rest)
        if prefix + _SETTINGS_KEY in missing_keys:  # a checkpoint from another library has none
            missing_keys.remove(prefix + _SETTINGS_KEY)

    def extra_repr(self) -> str:
        given = [f"{name}={value}" for name, value in self._options.items() if value is not None]
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return ", ".join([sizes, f"bias={self.bias is not None}", self.op, *given])
