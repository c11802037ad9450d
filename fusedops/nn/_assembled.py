"""A linear layer whose file stores it in another order, or in parts of several formats.

A packed weight's columns cannot change places, so this layer reorders its input and output instead.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module, ModuleList, Parameter

from fusedops._formats.weight import PackedWeight

from ._dense_copy import DenseCopy
from ._holder import Holder

_linear = torch.ops.fusedops.linear.default


class Assembly(NamedTuple):
    """The weight `cat(parts)[rows][:, columns]`. An order is None if it changes nothing."""

    parts: list[PackedWeight]
    rows: Tensor | None
    columns: Tensor | None


class Part(Holder):
    """No `Linear`, so that adapters go on the whole layer alone."""

    _axes = ("out_features", "in_features")

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == torch.float64:
            return F.linear(input, self._dense(input.dtype))
        return _linear(input, *self._stored(), None)


class AssembledLinear(Linear):
    _is_hf_initialized = True  # transformers' initialisers pass it by
    row_order: Tensor | None  # for each output, the stored row
    input_order: Tensor | None  # for each stored column, the input

    def __init__(self, assembly: Assembly, dense: Linear) -> None:
        Module.__init__(self)
        self.in_features, self.out_features = dense.in_features, dense.out_features
        self.training, dtype = dense.training, dense.weight.dtype
        self.parts: Any = ModuleList(Part.from_weight(part, dtype=dtype) for part in assembly.parts)
        self.register_parameter("bias", dense.bias)
        self.register_buffer("row_order", assembly.rows)
        inputs = None if assembly.columns is None else assembly.columns.argsort()
        self.register_buffer("input_order", inputs)

    def _dense(self) -> Tensor:
        weight = torch.cat([part._dense(part._dtype) for part in self.parts])
        weight = weight if self.row_order is None else weight[self.row_order]
        return weight if self.input_order is None else weight[:, self.input_order.argsort()]

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A dense copy, as that of a QuantizedLinear."""
        if torch.compiler.is_compiling():
            return self._dense()
        first, shape = self.parts[0], (self.out_features, self.in_features)
        values = functools.cache(self._dense)
        return DenseCopy(values, shape, first._dtype, first.packed_weight.device)

    def dense_twin(self, requires_grad: bool) -> Linear:
        twin = Linear(self.in_features, self.out_features, device="meta").train(self.training)
        twin.weight, twin.bias = Parameter(self._dense(), requires_grad), self.bias
        return twin

    def forward(self, input: Tensor) -> Tensor:
        x = input if self.input_order is None else input.index_select(-1, self.input_order)
        outputs = [part(x) for part in self.parts]
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        y = y if self.row_order is None else y.index_select(-1, self.row_order)
        return y if self.bias is None else y + self.bias.to(y.dtype)
