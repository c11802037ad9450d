"""What the three public layers share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fusedops._formats.weight import PackedWeight
from fusedops._parameter import sharding
from fusedops._parameter.packing import Packing
from fusedops._parameter.tensor import PackedTensor, frozen

from . import _settings
from ._holder import Holder
from ._settings import KEY

_Layer = TypeVar("_Layer", bound="Layer")


class Layer(Holder):
    _axes: tuple[str, ...]  # the attributes that hold the weight's sizes

    def _start(self, weight: Any, bias: Tensor | None, dtype: torch.dtype | None) -> None:
        """`weight` is a PackedWeight, or a packed parameter to share."""
        Module.__init__(self)
        if not isinstance(weight, PackedWeight | PackedTensor):
            raise TypeError(f"weight is a {type(weight).__name__}, but must be a PackedWeight")
        if len(shape := [*weight.shape]) != len(self._axes):
            raise ValueError(f"weight has shape {shape}, but needs [{', '.join(self._axes)}]")
        if bias is not None and list(bias.shape) != shape[:-1]:
            raise ValueError(f"bias has shape {list(bias.shape)}, but needs {shape[:-1]}")
        if isinstance(weight, PackedWeight):
            dtype = dtype or (torch.get_default_dtype() if bias is None else bias.dtype)
            weight = frozen(Packing.of([weight], dtype).savable())
        vars(self).update(zip(self._axes, shape, strict=True))
        if bias is not None and not isinstance(bias, Parameter):
            bias = Parameter(bias.detach())
        self._hold({"weight": weight, "bias": bias})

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
        layer._start(weight, bias, dtype)
        return layer

    @classmethod
    def from_state_dict(cls: type[_Layer], state: Mapping[str, Tensor], prefix: str = "") -> _Layer:
        """The layer that was saved under `prefix`, such as "blocks.0.fc."."""
        settings, bias = state.get(prefix + KEY), state.get(prefix + "bias")
        found = (
            {} if settings is None else _settings.read(settings, lambda k: state.get(prefix + k))
        )
        if "weight" not in found:
            raise ValueError(f"state has no {cls.__name__} under the prefix {prefix!r}")
        dtype = found["weight"].layout.dtype if bias is None else bias.dtype
        return cls.from_weight(frozen(found["weight"].with_dtype(dtype).savable()), bias)

    @property
    def packed_weight(self) -> PackedWeight:
        """On the memory of `weight`. If that is sharded, this rank's part."""
        packing = sharding.local_packing(self.weight)
        if not (packing and packing.is_single):
            raise ValueError("the weight has become dense, or is stored in parts")
        return packing.weights[0]

    def extra_repr(self) -> str:
        sizes = [f"{axis}={getattr(self, axis)}" for axis in reversed(self._axes)]
        packing = self._packings().get("weight")
        format = packing.format if packing else "dense"
        return ", ".join([*sizes, f"bias={self.bias is not None}", format])
