"""A tensor that stands for rows of packed weights, while a loader rearranges them.

transformers stacks, joins, splits, transposes and permutes weights as it loads them. Here those ops
act on a small tensor of row numbers. Any other op gets the dense values, so each is right.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fusedops._core.checks import BadArgument
from fusedops._formats.stacking import stack
from fusedops._formats.weight import PackedWeight, constructor_of, options_of
from fusedops._parameter.packing import Packing
from fusedops._triton_kernels.facts.formats import BLOCKS

from ._contents import Contents

_aten = torch.ops.aten
_REARRANGING = {
    getattr(_aten, name)
    for name in [
        "alias",
        "detach",
        "clone",
        "t",
        "transpose",
        "permute",
        "view",
        "_unsafe_view",
        "squeeze",
        "unsqueeze",
        "slice",
        "select",
        "split",
        "split_with_sizes",
        "unbind",
        "index",
        "index_select",
        "cat",
        "stack",
    ]
}
_ROW_BITS = 36  # a row's number has its source's above these
_MOST_PARTS = 4
_serials = itertools.count()


@dataclass
class Source:
    name: str
    value: PackedWeight | Tensor
    columns: Tensor | None = None  # for each column, the stored one
    was_decoded: bool = False

    def dense(self, dtype: torch.dtype) -> Tensor:
        self.was_decoded = True
        value = self.value
        values = value.to(dtype) if isinstance(value, Tensor) else value.dequantize(dtype)
        return values if self.columns is None else values[..., self.columns]


class Rows(Tensor):
    """`numbers` has this tensor's shape, but with size 1 along the rows, at `axis`."""

    numbers: Tensor
    axis: int
    sources: dict[int, Source]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type[Rows], numbers: Tensor, axis: int, sources: dict[int, Source], dtype: torch.dtype
    ) -> Rows:
        shape = [*numbers.shape]
        shape[axis] = next(iter(sources.values())).value.shape[-1]
        rows = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=numbers.device)
        rows.numbers, rows.axis, rows.sources = numbers, axis, sources
        return rows

    @staticmethod
    def of(source: Source) -> Rows:
        value, serial = source.value, next(_serials)
        numbers = torch.arange(value.shape[:-1].numel(), device="cpu") + (serial << _ROW_BITS)
        dtype = value.dtype if isinstance(value, Tensor) else torch.float32
        return Rows(
            numbers.view(*value.shape[:-1], 1), len(value.shape) - 1, {serial: source}, dtype
        )

    @staticmethod
    def with_columns(tensor: Tensor, order: Tensor) -> Tensor:
        """`tensor[..., order]`, for one that is the only user of its sources."""
        if not isinstance(tensor, Rows):
            return tensor[..., order]
        for source in tensor.sources.values():
            source.columns = order
        return tensor

    @staticmethod
    def decoded_on_purpose(tensor: Tensor) -> Tensor:
        """Its dense values. Nobody is warned that it was dequantized."""
        if not isinstance(tensor, Rows):
            return tensor.float()
        values = tensor.dense(torch.float32)
        for source in tensor.sources.values():
            source.was_decoded = False
        return values

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Rows({list(self.shape)})"

    @property
    def is_packed(self) -> bool:
        return all(isinstance(source.value, PackedWeight) for source in self.sources.values())

    def _by_source(self, numbers: Tensor) -> Iterator[tuple[Source, Tensor, Tensor]]:
        """Each source, where its rows are, and which they are."""
        serials = numbers >> _ROW_BITS
        for serial in serials.unique().tolist():
            places = (serials == serial).nonzero()[:, 0]
            yield self.sources[serial], places, numbers[places] - (serial << _ROW_BITS)

    def used_sources(self) -> list[Source]:
        return [self.sources[serial] for serial in (self.numbers >> _ROW_BITS).unique().tolist()]

    def put_back(self, values: Tensor, name: str, stored: Tensor) -> None:
        """The inverse of `dense`, for the source of this name, whose values `stored` holds."""
        lines = values.movedim(self.axis, -1).flatten(0, -2)
        for source, places, rows in self._by_source(self.numbers.movedim(self.axis, -1).flatten()):
            if source.name == name:
                order = slice(None) if source.columns is None else source.columns.argsort()
                stored.view(-1, stored.shape[-1])[rows] = lines[places][:, order]

    def dense(self, dtype: torch.dtype | None = None) -> Tensor:
        numbers, width = self.numbers.movedim(self.axis, -1), self.shape[self.axis]
        dtype, result = dtype or self.dtype, None
        for source, places, rows in self._by_source(numbers.flatten()):
            values = source.dense(dtype).flatten(0, -2)
            values = values if _is_range(rows) and len(rows) == len(values) else values[rows]
            if len(places) == numbers.numel():
                result = values
            else:
                result = values.new_empty(numbers.numel(), width) if result is None else result
                result[places] = values
        result = torch.empty(0, width, dtype=dtype) if result is None else result
        return result.view(*numbers.shape[:-1], width).movedim(-1, self.axis)

    def packed(self) -> list[PackedWeight]:
        """As weights that lie side by side along N, or none if that needs decoding."""
        is_reordered = any(source.columns is not None for source in self.sources.values())
        if not self.is_packed or is_reordered or self.dim() not in (2, 3) or not self.numel():
            return []
        if self.axis != self.dim() - 1:
            return self._transposed() if self.axis == self.dim() - 2 else []
        numbers = self.numbers[..., 0]
        breaks = torch.atleast_2d(numbers.diff() != 1).any(0).nonzero()[:, 0] + 1
        try:
            if len(breaks) < (_MOST_PARTS if self.dim() == 3 else 1):
                return [self._cut(run) for run in numbers.tensor_split(breaks.tolist(), -1)]
        except (BadArgument, RuntimeError):
            pass  # a cut inside a block, or a stack of unlike weights
        return self._gathered(numbers)

    def _transposed(self) -> list[PackedWeight]:
        """Only codes that are whole bytes can change places. Some FP8 stacks are `[in, out]`."""
        stored: Any = self.mT
        weights = stored.packed()
        if len(weights) != 1 or constructor_of(weights[0]) != "affine":
            return []
        turned = {name: tensor.mT for name, tensor in weights[0].tensors.items()}
        block = options_of(weights[0])[::-1]
        return [
            PackedWeight.affine(turned["q"], turned["scales"], turned.get("zero_points"), block)
        ]

    def assembled(self, dtype: torch.dtype) -> Packing | None:
        """As whole weights of any formats, if it has each of their rows once."""
        sources = [*self.sources.values()]
        is_matrix = all(len(source.value.shape) == 2 for source in sources) and self.dim() == 2
        columns = sources[0].columns
        if not (self.is_packed and is_matrix and self.axis == 1):
            return None
        places = [
            torch.arange(source.value.shape[0], device="cpu") + (serial << _ROW_BITS)
            for serial, source in sorted(self.sources.items())
        ]
        numbers, stored = self.numbers[:, 0], torch.cat(places)
        if not numbers.sort().values.equal(stored) or any(
            s.columns is not columns for s in sources
        ):
            return None
        weights: list[Any] = [source.value for _, source in sorted(self.sources.items())]
        rows = None if numbers.equal(stored) else torch.searchsorted(stored, numbers.contiguous())
        inputs = None if columns is None else columns.argsort()
        return Packing.of(weights, dtype, row_order=rows, input_order=inputs)

    def _cut(self, numbers: Tensor) -> PackedWeight:
        """The rows as a slice, if in each matrix their numbers are a range."""
        serial, row = divmod(int(numbers.flatten()[0]), 2**_ROW_BITS)
        weight: Any = self.sources[serial].value
        height, length = weight.shape[-2], numbers.shape[-1]
        is_alike = weight.shape[:-2] == numbers.shape[:-1]
        if is_alike and numbers.dim() == 2:
            is_alike = row < height and bool((numbers[:, 0].diff() == height).all())
        if is_alike:
            return weight if length == height else weight.narrow(-2, row, length)
        if numbers.dim() == 1:
            raise BadArgument("it is a part of a stack")
        return stack([self._cut(piece) for piece in numbers])

    def _gathered(self, numbers: Tensor) -> list[PackedWeight]:
        """A GGUF row holds its own scales, so these can be in any order."""
        weights: list[Any] = [source.value for source in self.sources.values()]
        qtype, *others = {*map(constructor_of, weights)}
        if others or qtype not in BLOCKS:
            return []
        data = weights[0].data.new_empty(numbers.numel(), weights[0].data.shape[-1])
        for source, places, rows in self._by_source(numbers.flatten()):
            data[places] = source.value.data.flatten(0, -2)[rows]
        return [PackedWeight.gguf(data.view(*numbers.shape, -1), qtype)]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if op is _aten._to_copy.default and kwargs.get("device") in (None, first.device):
            dtype = kwargs.get("dtype") or first.dtype
            if dtype.is_floating_point:
                return Rows(first.numbers, first.axis, first.sources, dtype)
        if (
            op.overloadpacket in _REARRANGING
            and (result := _rearranged(op, args, kwargs)) is not None
        ):
            return result
        if op._schema.is_mutable and isinstance(first, Rows):
            raise NotImplementedError(f"{op} would write to a packed weight")
        args, kwargs = tree_map_only(Rows, lambda rows: rows.dense().contiguous(), (args, kwargs))
        return op(*args, **kwargs)


def _is_range(numbers: Tensor) -> bool:
    return bool((numbers.diff() == 1).all())


def _rearranged(op: Any, args: Any, kwargs: Any) -> Any:
    """None unless the op keeps every row whole. Its effect on the shape tells."""
    inputs, rest = tree_leaves(args[0]), [*args[1:]]
    if not all(isinstance(operand, Rows) for operand in inputs):
        return None
    first = inputs[0]
    width = first.shape[first.axis]
    if width < 2 or any(
        (operand.axis, operand.shape[operand.axis]) != (first.axis, width) for operand in inputs
    ):
        return None
    blanks = tree_map_only(Rows, lambda operand: torch.empty(operand.shape, device="meta"), args[0])
    whole = op(blanks, *tree_map_only(Tensor, lambda tensor: tensor.to("meta"), rest), **kwargs)
    if op.overloadpacket in (_aten.view, _aten._unsafe_view):
        if first.axis != first.dim() - 1 or whole.shape[-1:] != (width,):
            return None
        rest = [[*whole.shape[:-1], 1]]
    try:
        small = op(
            tree_map_only(Rows, lambda operand: operand.numbers.contiguous(), args[0]),
            *rest,
            **kwargs,
        )
    except (IndexError, RuntimeError):
        return None

    sources = {serial: source for operand in inputs for serial, source in operand.sources.items()}
    results = []
    for numbers, blank in itertools.zip_longest(tree_leaves(small), tree_leaves(whole)):
        sizes = (
            []
            if numbers is None or blank is None
            else [*zip(numbers.shape, blank.shape, strict=False)]
        )
        axes = [axis for axis, (ours, theirs) in enumerate(sizes) if ours != theirs]
        if len(axes) != 1 or sizes[axes[0]] != (1, width) or numbers.dim() != blank.dim():
            return None
        results.append(Rows(numbers, axes[0], sources, first.dtype))
    return results[0] if isinstance(whole, Tensor) else results


def as_dense_checkpoint(
    contents: Contents, is_lazy: bool = False
) -> tuple[dict[str, Tensor], list[Source]]:
    """With the names and shapes that it would have if it were dense; and its packed weights."""
    sources = {
        id(value): Source(name, value)
        for name, value in reversed(contents.entries.items())
        if isinstance(value, PackedWeight)
    }
    rows = {key: Rows.of(source) for key, source in sources.items()}
    tensors: dict[str, Any] = {
        name: rows.get(id(entry), entry) for name, entry in contents.entries.items()
    }
    for name, tensor in tensors.items():
        if (
            is_lazy
            and type(tensor) is Tensor
            and tensor.dim() in (2, 3)
            and tensor.is_floating_point()
        ):
            tensors[name] = Rows.of(Source(name, tensor))
    for name, parts in contents.joined.items():
        tensors[name] = torch.cat([tensors.pop(part) for part in parts], -2)
    for name, (row_order, column_order) in contents.orders.items():
        if column_order is not None:
            tensors[name] = Rows.with_columns(tensors[name], column_order)
        if row_order is not None:
            tensors[name] = tensors[name][row_order]
    for name in contents.transposed & tensors.keys():
        tensors[name] = tensors[name].mT
    return tensors, [*sources.values()]
