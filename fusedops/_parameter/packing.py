"""The memory behind a PackedTensor and its views."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops._core.checks import BadArgument
from fusedops._formats.checking import Stored
from fusedops._formats.products import dense
from fusedops._formats.spans import separable, spans, with_tensors
from fusedops._formats.weight import PackedWeight, constructor_of, options_of, wrap
from fusedops._triton_kernels.facts.formats import ROWS, SLOTS

ORDERS = ("row_order", "input_order")
_LARGEST_TABLE = 256
_serials = itertools.count(1)


class Part(NamedTuple):
    keys: tuple[str | None, ...]  # of its tensors, in the order of an op's arguments
    format: str
    options: tuple[int, ...] | None
    shape: tuple[int, ...]


class Layout(NamedTuple):
    """All about a weight but its tensors."""

    parts: tuple[Part, ...]
    dtype: torch.dtype
    is_transposed: bool

    @property
    def shape(self) -> list[int]:
        *stack, _, columns = self.parts[0].shape
        rows = sum(part.shape[-2] for part in self.parts)
        return [*stack, columns, rows] if self.is_transposed else [*stack, rows, columns]

    def stored_dim(self, dim: int) -> int:
        rank = len(self.parts[0].shape)
        return 2 * rank - 3 - dim if self.is_transposed and dim >= rank - 2 else dim


class Packing:
    """Packed weights, one below the other. Nearly always there is one.

    Files store some layers in several formats, or in another order. So `row_order` may give each
    output's stored row, and `input_order` each stored column's input.
    """

    dense: Tensor | None = None  # takes the place of the rest at the first write
    low_rank: tuple[Tensor, Tensor, float] | None = None  # an adapter's term: their product

    def __init__(self, layout: Layout, tensors: Mapping[str, Tensor]) -> None:
        self.layout, self.tensors, self.serial = layout, dict(tensors), next(_serials)
        self.is_single = len(layout.parts) == 1 and not any(key in tensors for key in ORDERS)
        self.arguments = [
            Stored(*[key and tensors[key] for key in keys], format, options)  # type: ignore[call-arg, arg-type]
            for keys, format, options, _ in layout.parts
        ]

    @classmethod
    def of(
        cls,
        weights: Sequence[PackedWeight],
        dtype: torch.dtype,
        is_transposed: bool = False,
        **orders: Tensor | None,
    ) -> Packing:
        parts, tensors = [], {key: order for key, order in orders.items() if order is not None}
        for at, weight in enumerate(weights):
            held = weight.tensors
            keys = {
                p.slot: f"{p.name}_{at}"
                for p in ROWS[constructor_of(weight)].parts
                if p.name in held
            }
            tensors |= {f"{name}_{at}": tensor for name, tensor in held.items()}
            options = tuple(options_of(weight)) or None
            parts.append(
                Part(tuple(map(keys.get, SLOTS)), constructor_of(weight), options, (*weight.shape,))
            )
        if len({(*part.shape[:-2], part.shape[-1]) for part in parts}) != 1:
            raise ValueError(f"parts of the shapes {[part.shape for part in parts]} do not join")
        return cls(Layout(tuple(parts), dtype, is_transposed), tensors)

    @property
    def weights(self) -> list[PackedWeight]:
        return [*map(wrap, self.arguments)]

    @property
    def format(self) -> str:
        """As users know it."""
        return "+".join(weight.format for weight in self.weights)

    @property
    def orders(self) -> dict[str, Tensor]:
        return {key: self.tensors[key] for key in ORDERS if key in self.tensors}

    @property
    def device(self) -> torch.device:
        return self.arguments[0].codes.device

    def mapped(self, change: Callable[[Tensor], Tensor], **layout: Any) -> Packing:
        tensors = {key: change(tensor) for key, tensor in self.tensors.items()}
        return Packing(self.layout._replace(**layout), tensors)

    def with_dtype(self, dtype: torch.dtype) -> Packing:
        """On the same tensors."""
        return Packing(self.layout._replace(dtype=dtype), self.tensors)

    def savable(self) -> Packing:
        """safetensors refuses gaps, and a table that several layers share."""

        def settled(tensor: Tensor) -> Tensor:
            tensor = tensor.detach().contiguous()
            return tensor.clone() if tensor.numel() <= _LARGEST_TABLE else tensor

        return self.mapped(settled)

    def values(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.dense is not None:
            return self.dense
        parts = [dense(stored, dtype or self.layout.dtype) for stored in self.arguments]
        weight = parts[0] if len(parts) == 1 else torch.cat(parts, -2)
        if (rows := self.tensors.get("row_order")) is not None:
            weight = weight[rows]
        if (inputs := self.tensors.get("input_order")) is not None:
            weight = weight[:, inputs.argsort()]
        weight = weight.mT.contiguous() if self.layout.is_transposed else weight
        if self.low_rank:
            left, right, alpha = self.low_rank
            return torch.baddbmm(weight, left, right, alpha=alpha)
        return weight

    def remade(self, weights: Sequence[PackedWeight]) -> Packing:
        return Packing.of(weights, self.layout.dtype, self.layout.is_transposed)

    def separable(self, dim: int) -> Packing:
        """Raises BadArgument if it cannot be cut along `dim`, as do the methods below."""
        dim = self.layout.stored_dim(dim)
        if self.orders or (len(self.arguments) > 1 and len(self.layout.shape) == 2):
            raise BadArgument("it is stored in parts, or in another order")
        return self.remade([separable(weight, dim) for weight in self.weights])

    def spans(self, dim: int, length: int, whole: int | None = None) -> dict[str, tuple[int, int]]:
        """By key, of a separable packing. Along the rows, the sizes are those of each part."""
        whole, dim = whole or self.layout.shape[dim], self.layout.stored_dim(dim)
        return {
            f"{name}_{at}": span
            for at, weight in enumerate(self.weights)
            for name, span in spans(weight, dim, length, whole).items()
        }

    def resized(self, dim: int, length: int, tensors: Mapping[str, Tensor]) -> Packing:
        """With these tensors in place of those that run along `dim`."""
        dim, weights = self.layout.stored_dim(dim), []
        for at, (weight, part) in enumerate(zip(self.weights, self.layout.parts, strict=True)):
            named = {name: tensors.get(f"{name}_{at}", old) for name, old in weight.tensors.items()}
            shape = [*part.shape[:dim], length, *part.shape[dim + 1 :]]
            weights.append(with_tensors(weight, named, shape))
        return self.remade(weights)

    def narrow(self, dim: int, start: int, length: int) -> Packing:
        """Its tensors may have gaps."""
        whole = self.separable(dim)
        if len(self.arguments) > 1 and self.layout.stored_dim(dim) == 1:
            for weight, part in zip(self.weights, self.layout.parts, strict=True):
                if 0 <= start <= part.shape[1] - length:
                    return self.remade([weight]).narrow(dim, start, length)
                start -= part.shape[1]
            raise BadArgument("the rows are those of several parts")
        firsts, ends = whole.spans(dim, start), whole.spans(dim, start + length)
        tensors = {
            key: whole.tensors[key].narrow(along, first, ends[key][1] - first)
            for key, (along, first) in firsts.items()
        }
        return whole.resized(dim, length, tensors)
