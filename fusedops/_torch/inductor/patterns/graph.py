"""Reading and writing FX nodes."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

CAST = torch.ops.prims.convert_element_type.default


_VIEWS = (torch.ops.aten.view.default, torch.ops.aten.permute.default)


class Match(NamedTuple):
    nodes: list[Node]  # what is replaced, in order; the last is the root
    build: Callable[[Emitter], Node]


def is_call(value: Any, target: Any) -> bool:
    return isinstance(value, Node) and value.target is target


def is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(value.meta.get("val"), torch.Tensor)


def tensor_of(node: Node) -> torch.Tensor:
    return node.meta["val"]


def dtype_of(node: Node) -> torch.dtype:
    return tensor_of(node).dtype


def peel_views(value: Any) -> tuple[Any, list[Node]]:
    """What a chain of unshared views starts from, and those views in order."""
    views: list[Node] = []
    while isinstance(value, Node) and value.target in _VIEWS and len(value.users) == 1:
        views.insert(0, value)
        value = value.args[0]
    return value, views


def known_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Without adding a guard on a dynamic size."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def fills(x: Node, result: Node) -> bool:
    """Whether x has an element for each of the result's, and there are any."""
    shape = tensor_of(result).shape
    return known_equal(tensor_of(x).shape, shape) and not known_equal([tensor_of(x).numel()], [0])


def same_layout(first: Node, second: Node) -> bool:
    """Whether every view of one is also possible on the other."""

    def layout(tensor: torch.Tensor) -> list[Any]:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        return [*tensor.shape, *(stride for size, stride in steps if not known_equal([size], [1]))]

    a, b = tensor_of(first), tensor_of(second)
    return a.device == b.device and known_equal(layout(a), layout(b))


def source_line(node: Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(frames[-1]) if frames else ""


class Emitter:
    """Adds calls in front of a node, each with the fake result that later passes need."""

    _INHERITED = (
        "stack_trace",
        "nn_module_stack",
        "partitioner_tag",
        "seq_nr",
        "recompute",
        "ac_graph_id",
        "custom",
    )

    def __init__(self, root: Node) -> None:
        self.root = root
        self.added: list[Node] = []

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        with tensor_of(self.root).fake_mode, torch.no_grad():  # type: ignore[attr-defined]
            value = target(*map_arg(args, tensor_of), **kwargs)
        with self.root.graph.inserting_before(self.root):
            node = self.root.graph.call_function(target, args, kwargs)
        node.meta = {key: self.root.meta[key] for key in self._INHERITED if key in self.root.meta}
        node.meta["val"] = value
        self.added.append(node)
        return node

    def views(self, node: Node, views: list[Node]) -> Node:
        for view in views:
            node = self(view.target, node, *view.args[1:])
        return node

    def size(self, node: Node, dim: int) -> int | Node:
        size = tensor_of(node).shape[dim]
        return size if isinstance(size, int) else self(torch.ops.aten.sym_size.int, node, dim)

    def discard(self) -> None:
        for node in reversed(self.added):
            self.root.graph.erase_node(node)
