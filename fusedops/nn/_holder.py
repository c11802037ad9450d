"""What the layers share: they hold a packed weight as buffers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils.weak import WeakIdKeyDictionary

from fusedops._core.dtypes import WIDE_FLOATS, name_of
from fusedops._formats.checking import Stored
from fusedops._formats.products import dense
from fusedops._formats.weight import PackedWeight, options_of, wrap

from . import _settings
from ._dense_copy import DenseCopy, Values
from ._settings import BUFFER, KEY

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LARGEST_TABLE = 256
_Layer = TypeVar("_Layer", bound="Holder")

# By buffer: the last `.to` that moved it, and where to. So tied layers stay tied.
_moves: Any = WeakIdKeyDictionary()
# By layer: the copies of its weight that are in use.
_copies: Any = weakref.WeakKeyDictionary()


def _moved(tensor: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """`move(tensor)`, but never cast."""
    earlier, result = _moves.get(tensor, (None, lambda: None))
    if earlier is move and result() is not None:
        return result()
    bits = tensor.view(_SAME_WIDTH[tensor.itemsize])
    moved = move(bits)
    if moved is bits:
        return tensor
    moved = (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(tensor.dtype)
    _moves[tensor] = move, weakref.ref(moved)
    return moved


class Holder(Module):
    """Its weight is a dequantize call: `op`, its `_options`, and buffers for its tensors."""

    op: str
    _axes: tuple[str, ...]  # the attributes that hold the weight's sizes
    _shard: Any = None  # see _parallel.py
    _dense_class: type[Module] | None = None  # of the layer that this one replaced
    _is_hf_initialized = True  # transformers' initialisers pass it by
    # The weight's arguments with names in place of buffers, if the ops take those as they are.
    _recipe: tuple[Any, ...] | None = None

    def _start(
        self,
        op: str,
        options: dict[str, Any],
        tensors: Mapping[str, Tensor],
        bias: Tensor | None,
        dtype: torch.dtype | None,
    ) -> None:
        Module.__init__(self)
        self._dtype = dtype or (torch.get_default_dtype() if bias is None else bias.dtype)
        shape = list(self._hold(op, options, tensors))
        if len(shape) != len(self._axes):
            raise ValueError(f"weight has shape {shape}, but needs [{', '.join(self._axes)}]")
        vars(self).update(zip(self._axes, shape, strict=True))
        if bias is not None and list(bias.shape) != shape[:-1]:
            raise ValueError(f"bias has shape {list(bias.shape)}, but needs {shape[:-1]}")
        if bias is not None and not isinstance(bias, Parameter):
            bias = Parameter(bias.detach())
        self.register_parameter("bias", bias)

    def _hold(self, op: str, options: dict[str, Any], tensors: Mapping[str, Tensor]) -> torch.Size:
        shape = _settings.checked_weight(op, options, tensors).shape
        for name in vars(self).get("_names", ()):
            del self._buffers[BUFFER + name]
        for name, tensor in tensors.items():
            # safetensors refuses gaps, and a table that several layers share.
            own = tensor.detach().contiguous()
            self.register_buffer(
                BUFFER + name, own.clone() if own.numel() <= _LARGEST_TABLE else own
            )
        self.op, self._options, self._names = op, options, tuple(tensors)
        self._settle()
        return shape

    def _settle(self) -> None:
        *tensors, format, options = self._respelled()
        names = {id(own): BUFFER + name for name, own in self._tensors().items()}
        are_buffers = all(own is None or id(own) in names for own in tensors)
        slots = tuple(names.get(id(own)) for own in tensors)
        self._recipe = (slots, format, options) if are_buffers else None
        # accelerate assigns every key of a state dict as a buffer, and this gives it a place.
        self._buffers[KEY] = None
        self._non_persistent_buffers_set.add(KEY)

    @staticmethod
    def _spelled(weight: PackedWeight) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
        if not isinstance(weight, PackedWeight):
            raise TypeError(f"weight is a {type(weight).__name__}, but must be a PackedWeight")
        options = {"format": weight.format, "options": options_of(weight)}
        return _settings.ANY_FORMAT, options, weight.tensors

    @classmethod
    def from_weight(
        cls: type[_Layer],
        weight: PackedWeight,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> _Layer:
        """A layer on the tensors of `weight`. `dtype` is that of its dense weight."""
        layer = cls.__new__(cls)
        layer._start(*cls._spelled(weight), bias, dtype)
        return layer

    @classmethod
    def from_state_dict(cls: type[_Layer], state: Mapping[str, Tensor], prefix: str = "") -> _Layer:
        """The layer that was saved under `prefix`, such as "blocks.0.fc."."""
        if prefix + KEY not in state:
            raise ValueError(f"state has no {cls.__name__} under the prefix {prefix!r}")
        op, options, extras = _settings.decode(state[prefix + KEY])
        start = prefix + BUFFER
        tensors = {key.removeprefix(start): state[key] for key in state if key.startswith(start)}
        layer = cls.__new__(cls)
        layer._start(op, options, tensors, state.get(prefix + "bias"), _dtype_in(extras))
        return layer

    def _tensors(self) -> dict[str, Any]:
        return {name: self._buffers[BUFFER + name] for name in self._names}

    def _respelled(self) -> Stored:
        return _settings.stored_of(self.op, self._options, self._tensors())

    def _stored(self) -> tuple[Any, ...]:
        buffers = self._buffers
        if buffers[KEY] is not None and not torch.compiler.is_compiling():
            if mismatch := self._mismatch({KEY: buffers[KEY]}, ""):
                raise RuntimeError(f"{type(self).__name__}: {mismatch}")
            buffers[KEY] = None
        if self._recipe is None:
            return self._respelled()
        names, format, options = self._recipe
        return *[name and buffers[name] for name in names], format, options

    def _packed_state(self) -> dict[str, Tensor]:
        """Its state dict, without the bias."""
        buffers = {BUFFER + name: own for name, own in self._tensors().items()}
        return buffers | {KEY: self.get_extra_state()}

    def _share_weight(self, other: Holder) -> None:
        self._buffers.update({BUFFER + name: own for name, own in other._tensors().items()})

    def _dense(self, dtype: torch.dtype) -> Tensor:
        return dense(Stored(*self._stored()), dtype)

    @property
    def packed_weight(self) -> PackedWeight:
        """The weight, on the layer's own buffers."""
        return wrap(Stored(*self._stored()))

    @property
    def weight(self) -> Tensor:
        """A dense copy, which is decoded on first use. Writing to it does not change the layer."""
        stored = Stored(*self._stored())
        if torch.compiler.is_compiling() or type(stored.codes) is not Tensor or self._shard:
            return dense(stored, self._dtype)
        values = Values(stored, self._dtype)
        _copies.setdefault(self, weakref.WeakSet()).add(values)
        shape = [getattr(self, axis) for axis in self._axes]
        return DenseCopy(values, shape, self._dtype, stored.codes.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._settle()  # an older pickle was not

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.to` and its kin move the packed tensors, but never cast them."""
        tensors = [*self._tensors().values()]
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=tensors[0].device)).dtype
        return super()._apply(
            lambda tensor: (
                _moved(tensor, fn) if any(tensor is own for own in tensors) else fn(tensor)
            ),
            recurse,
        )

    def _extras(self) -> dict[str, Any]:
        return {"shard": self._shard.name} if self._shard else {}

    def get_extra_state(self) -> Tensor:
        return _settings.encode(self.op, self._options, **self._extras())

    def set_extra_state(self, state: Tensor) -> None:
        """The settings were compared before the tensors were loaded."""

    _extra_state = property(get_extra_state)

    def _mismatch(self, state: Mapping[str, Any], prefix: str) -> str | None:
        stored = state.get(prefix + KEY)
        if stored is not None and not stored.is_meta:
            op, options, extras = _settings.decode(stored)
            if (op, options) != (self.op, self._options):
                return f"it was saved as {op, options}, but this layer is {self.op, self._options}"
            theirs, ours = (own.get("shard", "whole") for own in (extras, self._extras()))
            if theirs != ours:
                return f"it was saved as {theirs}, but this layer is {ours}"
        for name, own in self._tensors().items():
            given = state.get(prefix + BUFFER + name, own)
            are_floats = given.dtype in WIDE_FLOATS and own.dtype in WIDE_FLOATS
            is_widening = are_floats and own.itemsize > given.itemsize
            if given.dtype != own.dtype and not (is_widening and name not in ("packed", "data")):
                return f"{BUFFER}{name} was saved as {given.dtype}, but this layer has {own.dtype}"
        return None

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        _, missing_keys, unexpected_keys, errors = rest
        if mismatch := self._mismatch(state, prefix):
            errors.append(f"{type(self).__name__} {prefix.rstrip('.')!r}: {mismatch}")
            return
        for values in _copies.pop(self, ()):
            values()  # they keep the old weight
        before = self._parameters["bias"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        after, stored = self._parameters["bias"], state.get(prefix + KEY)
        if before is not None and after is not None and after.dtype != before.dtype:
            self._dtype = after.dtype
        if metadata.get("assign_to_params_buffers") and stored is not None and not stored.is_meta:
            self._dtype = _dtype_in(_settings.decode(stored)[2]) or self._dtype
        if prefix + KEY in missing_keys:  # a checkpoint from another library has none
            missing_keys.remove(prefix + KEY)
        if stored is not None and prefix + "weight" in unexpected_keys:  # see _pretrained.py
            unexpected_keys.remove(prefix + "weight")

    def extra_repr(self) -> str:
        sizes = [f"{axis}={getattr(self, axis)}" for axis in reversed(self._axes)]
        given = [f"{name}={value}" for name, value in self._options.items() if value is not None]
        kind = [self._options["format"]] if self.op == _settings.ANY_FORMAT else [self.op, *given]
        return ", ".join([*sizes, f"bias={self.bias is not None}", *kind])


def _dtype_in(extras: dict[str, Any]) -> torch.dtype | None:
    name = str(extras.get("dtype")).strip()
    return next((dtype for dtype in WIDE_FLOATS if name_of(dtype) == name), None)
