"""The typed graph. Building a node applies eager's rules for dtypes, broadcasting and strides."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fusedops._core import dtypes, symbolic
from fusedops._core.checks import names_of
from fusedops._core.division import wrap
from fusedops._core.dtypes import name_of
from fusedops._core.strides import strides_following
from fusedops._core.symbolic import agree, surely

from .._errors import FuseError
from .operations import OPERATIONS, register_of

WRITABLE = (torch.bool, *dtypes.CHAIN)
_READABLE = (*WRITABLE, *(dtype for dtype in dtypes.SCALES if dtype not in WRITABLE))
_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_CPU = torch.device("cpu")
MOST_NODES = 2048
AS_NUMBER = "as a number"  # the purpose of a cast whose result promotes as a Python float does


class Pick(NamedTuple):
    """Position p along `axis` of a view is position `start + step * (p // block)` of its source."""

    axis: int | None  # None: always `start`
    start: int = 0
    step: int = 1
    block: int = 1

    def __str__(self) -> str:
        if self.axis is None:
            return str(self.start)
        position = f"i{self.axis}" + (f" // {self.block}" if self.block != 1 else "")
        scaled = position if self.step == 1 else f"{self.step} * {position}"
        return f"{self.start} + {scaled}" if self.start else scaled


@dataclass(frozen=True, eq=False)
class Node:
    """A value. Its operands have its sizes, unless they are scalars or it rearranges or reduces.

    Attributes:
        kind: "input", "scalar", "constant", "broadcast", "view", "reshape", "cat", "cast", "reduce"
            or an operation.
        strides: those that eager would give it.
    """

    number: int
    kind: str
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device
    operands: tuple[Node, ...] = field(default=(), repr=False)
    _detail: Any = field(default=None, repr=False)

    def __str__(self) -> str:
        arguments = [f"v{operand.number}" for operand in self.operands]
        if self.kind in ("broadcast", "view"):
            arguments[0] += f"[{', '.join(map(str, self._detail))}]"
        elif self.kind == "reduce":
            arguments.append(self._detail)
        elif self.kind in ("constant", "cat"):
            arguments.append(f"axis={self._detail}" if self.operands else repr(self._detail))
        axes = ", ".join(f"i{axis}={size}" for axis, size in enumerate(self.sizes))
        layout = f"[{axes}] strides {list(self.strides)}" if self.sizes else ""
        return (
            f"v{self.number}: {name_of(self.dtype)}{layout} = {self.kind}({', '.join(arguments)})"
        )


Operand = Node | bool | int | float


def is_number(node: Node) -> bool:
    return node.kind in ("scalar", "constant")


def normalize_axis(axis: Any, rank: int) -> int:
    if type(axis) is bool or not isinstance(axis, int | torch.SymInt) or not -rank <= axis < rank:
        raise FuseError(f"axis {axis} is out of range for {rank} dimensions")
    return int(axis % rank)


def checked_integer(number: int, dtype: torch.dtype, use: str) -> int:
    """A number as an operand of an integer operation. It mirrors csrc/core/fused.cpp."""
    wrapped = wrap(number, dtype)
    if use == "divisor" and wrapped == 0:
        raise FuseError(f"a divisor is {number}, which divides {name_of(dtype)} by zero")
    if use == "bound" and wrapped != number:
        raise FuseError(f"a scalar is {number}, which does not fit {name_of(dtype)}")
    return wrapped


def promote(nodes: Sequence[Node]) -> torch.dtype:
    """`torch.result_type`: 0-dim tensors, then numbers, count only if they are of a higher kind."""
    groups: list[list[torch.dtype]] = [[], [], []]
    for node in nodes:
        if is_number(node) or node._detail is AS_NUMBER:
            real = node.dtype.is_floating_point
            groups[2].append(torch.get_default_dtype() if real else node.dtype)
        else:
            groups[not node.sizes].append(node.dtype)
    try:
        dtype, *lesser = (functools.reduce(torch.promote_types, group) for group in groups if group)
        for other in lesser:
            if dtype == torch.bool or other.is_floating_point > dtype.is_floating_point:
                dtype = torch.promote_types(dtype, other)
    except RuntimeError:
        raise FuseError(f"{names_of([node.dtype for node in nodes])} do not promote") from None
    return dtype


def _broadcast_sizes(nodes: Sequence[Node]) -> tuple[int, ...]:
    sizes = [1] * max(len(node.sizes) for node in nodes)
    for node in nodes:
        for axis, size in enumerate(node.sizes, len(sizes) - len(node.sizes)):
            sizes[axis] = symbolic.broadcast(sizes[axis], size)
            if sizes[axis] is None:
                shapes = " and ".join(str(list(other.sizes)) for other in nodes if other.sizes)
                raise FuseError(f"shapes {shapes} do not broadcast")
    return tuple(sizes)


def _is_on_host(node: Node) -> bool:
    """As in eager, a 0-dim CPU tensor goes with tensors on any device."""
    return not node.sizes and node.device.type == "cpu"


def common_device(nodes: Sequence[Node]) -> torch.device:
    devices = list(dict.fromkeys(node.device for node in nodes if not _is_on_host(node)))
    if len(devices) > 1:
        raise FuseError(f"tensors are on both {devices[0]} and {devices[1]}")
    return devices[0] if devices else _CPU


def dense_strides(sizes: Sequence[int], leaders: Sequence[Node] = ()) -> tuple[int, ...]:
    return tuple(strides_following(sizes, [(node.sizes, node.strides) for node in leaders]))


class Graph:
    """Work on tensors of known layout. `trace` makes one, or its methods do.

    Attributes:
        nodes: every value, operands first.
        arguments: the inputs and scalars, in the order in which a kernel takes them.
        outputs: what a kernel returns.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.arguments: list[Node] = []
        self.outputs: list[Node] = []

    def __str__(self) -> str:
        outputs = ", ".join(f"v{node.number}" for node in self.outputs)
        return "\n".join([*map(str, self.nodes), f"output({outputs})"])

    def input(
        self,
        dtype: torch.dtype,
        sizes: Sequence[int],
        strides: Sequence[int] | None = None,
        device: torch.device | str = "cpu",
    ) -> Node:
        """A tensor argument, contiguous unless `strides` says otherwise."""
        strides = dense_strides(sizes) if strides is None else strides
        if len(strides) != len(sizes) or any(surely(value < 0) for value in (*sizes, *strides)):
            raise FuseError(f"sizes {list(sizes)} and strides {list(strides)} are no tensor's")
        self.arguments.append(self._add("input", dtype, sizes, strides, torch.device(device)))
        return self.arguments[-1]

    def scalar(self, kind: type[int | float] = float) -> Node:
        """A Python number that is an argument of the kernel."""
        if kind not in (int, float):
            raise FuseError(f"kind is {kind}, but must be int or float")
        self.arguments.append(self._add("scalar", _SCALAR_DTYPES[kind], (), (), _CPU))
        return self.arguments[-1]

    def apply(self, operation: str, *operands: Operand) -> Node:
        """An operation by its name in torch, such as "mul" or "where". Numbers are constants."""
        row = OPERATIONS.get(operation)
        if row is None or len(operands) != row.arity:
            raise FuseError(f"there is no operation {operation!r} of {len(operands)} operands")
        nodes = [self._node(operand) for operand in operands]
        values = nodes[operation == "where" :]
        if operation == "where" and nodes[0].dtype != torch.bool:
            raise FuseError(f"the condition is {name_of(nodes[0].dtype)}, but must be bool")
        dtype = self._operand_dtype(operation, values)
        sizes, device = _broadcast_sizes(nodes), common_device(nodes)
        prepared = [
            self._prepare(node, dtype, operation, at == 1) for at, node in enumerate(values)
        ]
        prepared = [
            self.broadcast(n, sizes) if n.sizes else n for n in nodes[: -len(values)] + prepared
        ]
        result = torch.bool if row.takes == "compare" else dtype
        return self._add(operation, result, sizes, dense_strides(sizes, nodes), device, prepared)

    def cast(self, value: Operand, dtype: torch.dtype) -> Node:
        """`value.to(dtype)`."""
        return self._cast(self._node(value), dtype)

    def broadcast(self, value: Node, sizes: Sequence[int]) -> Node:
        """`value.expand(sizes)`."""
        value = self._node(value)
        missing = len(sizes) - len(value.sizes)
        axes = list(enumerate(value.sizes, missing))
        if (
            missing < 0
            or any(surely(size < 0) for size in sizes)
            or not all(surely(size == 1) or agree([size], [sizes[axis]]) for axis, size in axes)
        ):
            raise FuseError(f"shape {list(value.sizes)} does not expand to {list(sizes)}")
        picks = [Pick(axis if surely(size == sizes[axis]) else None) for axis, size in axes]
        if not missing and all(pick.axis is not None for pick in picks):
            return value
        return self._view(value, sizes, picks, "broadcast")

    def permute(self, value: Node, axes: Sequence[int | None]) -> Node:
        """`value.permute(axes)`, where None adds an axis of size 1."""
        rank = len(self._node(value).sizes)
        order = [None if axis is None else normalize_axis(axis, rank) for axis in axes]
        if sorted(axis for axis in order if axis is not None) != list(range(rank)):
            raise FuseError(f"{list(axes)} is no permutation of {rank} dimensions")
        sizes = [1 if axis is None else value.sizes[axis] for axis in order]
        return self._view(value, sizes, [Pick(order.index(axis)) for axis in range(rank)])

    def cat(self, values: Sequence[Node], axis: int = 0) -> Node:
        """`torch.cat(values, axis)`. The result is contiguous."""
        nodes = [self._node(value) for value in values]
        if not nodes:
            raise FuseError("there is nothing to concatenate")
        axis = normalize_axis(axis, len(nodes[0].sizes))
        before, after = nodes[0].sizes[:axis], nodes[0].sizes[axis + 1 :]
        for node in nodes:
            others = (*node.sizes[:axis], *node.sizes[axis + 1 :])
            if len(node.sizes) <= axis or not agree(others, (*before, *after)):
                shapes = f"{list(nodes[0].sizes)} and {list(node.sizes)}"
                raise FuseError(f"shapes {shapes} do not join along axis {axis}")
        sizes = (*before, sum(node.sizes[axis] for node in nodes), *after)
        dtype, device = promote(nodes), common_device(nodes)
        parts = [self._cast(node, dtype) for node in nodes]
        return self._add("cat", dtype, sizes, dense_strides(sizes), device, parts, axis)

    def output(self, *values: Node) -> None:
        """Add results. Each becomes a new dense tensor, also where eager would give a view."""
        for value in values:
            if self._node(value).dtype not in WRITABLE:
                raise FuseError(f"a result is {name_of(value.dtype)}, which can only be read")
            self.outputs.append(self._node(value))

    def _add(
        self,
        kind: str,
        dtype: torch.dtype,
        sizes: Sequence[int],
        strides: Sequence[int],
        device: torch.device,
        operands: Sequence[Node] = (),
        detail: Any = None,
    ) -> Node:
        if len(self.nodes) >= MOST_NODES:
            raise FuseError(f"the graph has more than {MOST_NODES} nodes")
        layout = (dtype, tuple(sizes), tuple(strides), device)
        self.nodes.append(Node(len(self.nodes), kind, *layout, tuple(operands), detail))
        return self.nodes[-1]

    def _node(self, value: Any) -> Node:
        if type(value) in _SCALAR_DTYPES:
            if type(value) is int and wrap(value, torch.int64) != value:
                raise FuseError(f"{value} does not fit int64")
            return self._add("constant", _SCALAR_DTYPES[type(value)], (), (), _CPU, (), value)
        if not isinstance(value, Node):
            raise FuseError(f"an operand is {value!r}, but must be a tensor or a number")
        if self.nodes[value.number : value.number + 1] != [value]:
            raise FuseError("an operand belongs to another graph")
        if value.dtype not in _READABLE:
            raise FuseError(
                f"an input is {name_of(value.dtype)}, but must be one of {names_of(_READABLE)}"
            )
        return value

    def _operand_dtype(self, operation: str, nodes: Sequence[Node]) -> torch.dtype:
        takes = OPERATIONS[operation].takes
        for node in nodes:
            if node.dtype.is_floating_point and node.dtype.itemsize == 1:
                raise FuseError(f"{name_of(node.dtype)} has no arithmetic; cast it first")
        dtype = promote(nodes)
        if takes == "real" and not dtype.is_floating_point:
            return torch.get_default_dtype()
        refuses_bool = takes in ("numbers", "integers") and dtype == torch.bool
        if refuses_bool or (takes in ("integers", "bits") and dtype.is_floating_point):
            raise FuseError(f"{name_of(dtype)} has no {operation}")
        return dtype

    def _prepare(self, node: Node, dtype: torch.dtype, operation: str, is_second: bool) -> Node:
        """An operand in the dtype of its operation."""
        if dtype.is_floating_point:
            stays_wide = OPERATIONS[operation].wide_scalars and not node.sizes
            return self._cast(node, register_of(dtype) if stays_wide else dtype)
        if not is_number(node) or dtype == torch.bool:
            return self._cast(node, dtype)
        divides = is_second and operation in ("floor_divide", "remainder")
        use = "bound" if operation in ("where", "minimum", "maximum") else "value"
        use = "divisor" if divides else use
        if node.kind == "constant":
            checked_integer(node._detail, dtype, use)
        return self._cast(node, dtype, use)

    def _cast(self, node: Node, dtype: torch.dtype, purpose: str | None = None) -> Node:
        """`purpose` is a use of `checked_integer`, AS_NUMBER, or "once" to round in one step."""
        if dtype == node.dtype and purpose is None:
            return node
        if dtype not in WRITABLE:
            raise FuseError(f"cannot cast to {dtype}; the choices are {names_of(WRITABLE)}")
        strides = dense_strides(node.sizes, [node])
        return self._add("cast", dtype, node.sizes, strides, node.device, [node], purpose)

    def _view(
        self, node: Node, sizes: Sequence[int], picks: Sequence[Pick], kind: str = "view"
    ) -> Node:
        strides = [0] * len(sizes)
        for pick, stride in zip(picks, node.strides, strict=True):
            if pick.axis is not None and pick.block == 1:
                strides[pick.axis] = stride * pick.step
        return self._add(kind, node.dtype, sizes, strides, node.device, [node], tuple(picks))

    def _laid_out(self, node: Node, strides: Sequence[int], device: Any = None) -> Node:
        """The same values in a node of their own."""
        picks = tuple(map(Pick, range(len(node.sizes))))
        layout = (node.dtype, node.sizes, strides, device or node.device)
        return self._add("view", *layout, [node], picks)

    def _contiguous(self, node: Node) -> Node:
        return self._laid_out(node, dense_strides(node.sizes))

    def _reshape(self, node: Node, sizes: Sequence[int]) -> Node:
        return self._add("reshape", node.dtype, sizes, dense_strides(sizes), node.device, [node])

    def _reduce(self, operation: str, node: Node) -> Node:
        """Along the last axis, which is kept. `node` has a register's dtype."""
        sizes = (*node.sizes[:-1], 1)
        return self._add(
            "reduce", node.dtype, sizes, dense_strides(sizes), node.device, [node], operation
        )
