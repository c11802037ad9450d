"""A recording of calls, and its two readings through torch.fx: as a typed graph, and in eager.

A program is nested tuples of plain values, so that it can be a cache key, and its `repr` an
op's argument. Exported programs store that text: its meaning must not change within a VERSION.

    program   (VERSION, calls, outputs)
    call      (name, arguments, ((keyword, argument), ...))
    argument  n >= 0: the result of call n;  n < 0: tensor -1 - n;  None;  or (tag, ...) below

A call that was made under `torch.no_grad()` has NO_GRAD among its keywords.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .._errors import FuseError
from .._graph.nodes import Graph, Node
from .table import CALLS

VERSION = 1
NO_GRAD = ("<no_grad>", None)
Program = tuple[int, tuple[Any, ...], tuple[int, ...]]
MEMORY_FORMATS = (
    torch.preserve_format,
    torch.contiguous_format,
    torch.channels_last,
    torch.channels_last_3d,
)
_SHOWN = {"assign": "an in-place operation", "dynamic_scales": "quantize_dynamic"}
_NO_MODULE = torch.nn.Module()


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    try:
        version, calls, outputs = ast.literal_eval(text)
        known = all(name in CALLS for name, _, _ in calls)
    except (ValueError, TypeError, SyntaxError):
        raise FuseError("fuse: program is not one that fusedops recorded") from None
    if not text.isprintable() or '"' in text or "\\" in text:  # Inductor pastes it into C++
        raise FuseError("fuse: program is not one that fusedops recorded")
    if version != VERSION or not known:
        raise FuseError("fuse: program was recorded by a newer fusedops")
    return version, calls, outputs


def to_fx(program: Program, tensors: int, sizes: int, integers: int, reals: int) -> fx.Graph:
    """The graph's placeholders are the tensors, then the sizes, integers and reals."""
    graph = fx.Graph()
    counts = {"tensor": tensors, "size": sizes, "integer": integers, "real": reals}
    given = {
        tag: [graph.placeholder(f"{tag}{at}") for at in range(count)]
        for tag, count in counts.items()
    }
    results: list[fx.Node] = []

    def parsed(argument: Any) -> Any:
        if argument is None:
            return None
        if isinstance(argument, int):
            return results[argument] if argument >= 0 else given["tensor"][-1 - argument]
        tag, *fields = argument
        if tag in given:
            return given[tag][fields[0]]
        if tag in ("list", "tuple", "slice"):
            items = list(map(parsed, fields))
            return items if tag == "list" else tuple(items) if tag == "tuple" else slice(*items)
        if tag == "dtype" and isinstance(dtype := vars(torch).get(fields[0]), torch.dtype):
            return dtype
        if tag == "memory_format":
            return MEMORY_FORMATS[fields[0]]
        if tag == "ellipsis":
            return ...
        return float(fields[0]) if tag == "float" else fields[0]  # the tag "plain"

    for number, (name, args, kwargs) in enumerate(program[1]):
        keywords = {key: parsed(value) for key, value in kwargs if (key, value) != NO_GRAD}
        node = graph.create_node(
            "call_function", CALLS[name].eager, tuple(map(parsed, args)), keywords, name
        )
        node.meta.update(call=(number, name), no_grad=NO_GRAD in kwargs)
        results.append(node)
    graph.output(list(map(parsed, program[2])))
    return graph


class _Reading(fx.Interpreter):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(_NO_MODULE, graph=graph)
        self.extra_traceback = False


class _Replay(_Reading):
    def run_node(self, n: fx.Node) -> Any:
        with torch.no_grad() if n.meta.get("no_grad") else contextlib.nullcontext():
            return super().run_node(n)


class _Typing(_Reading):
    def __init__(self, graph: fx.Graph, typed: Graph) -> None:
        super().__init__(graph)
        self._typed = typed
        self.tracked: set[Any] = set()  # the values that eager would give a gradient
        self._bases: dict[Node, Node] = {}  # by view, the value whose memory it has in eager
        self._overwritten: set[Node] = set()

    def _note_gradient(self, n: fx.Node, result: Node) -> None:
        call = CALLS[n.meta["call"][1]]
        # Eager's views keep the flag of their base, also under `no_grad`.
        records = not n.meta["no_grad"] or call.aliases
        passes_on = call.differentiable and result.dtype.is_floating_point
        if records and passes_on and not self.tracked.isdisjoint(self._tensors_of(n)):
            self.tracked.add(result)

    def _tensors_of(self, n: fx.Node) -> list[Node]:
        return [
            self.env[operand]
            for operand in n.all_input_nodes
            if isinstance(self.env[operand], Node)
        ]

    def _refuse_stale(self, n: fx.Node) -> None:
        if any(self._bases.get(node, node) in self._overwritten for node in self._tensors_of(n)):
            raise FuseError(
                "a tensor is used after an in-place operation on one that shares its memory"
            )

    def _note_memory(self, n: fx.Node, first: Node, result: Node) -> None:
        name, base = n.meta["call"][1], self._bases.get(first, first)
        if name == "assign":
            if base.kind == "input":
                raise FuseError("it mutates a tensor in place that the function did not make")
            if n.meta["no_grad"] and first in self.tracked:
                raise FuseError("under no_grad, it mutates a tensor that requires a gradient")
            self._overwritten.add(base)
        elif CALLS[name].aliases or (name == "to" and first.dtype == result.dtype):
            self._bases[result] = base

    def run_node(self, n: fx.Node) -> Any:
        if n.op != "call_function":
            self._refuse_stale(n)
            return super().run_node(n)
        number, name = n.meta["call"]
        build = CALLS[name].build
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        try:
            try:
                inspect.signature(build).bind(self._typed, *args, **kwargs)
            except TypeError as error:
                raise FuseError(f"these arguments are not supported ({error})") from None
            self._refuse_stale(n)
            result = build(self._typed, *args, **kwargs)
            self._note_memory(n, next(iter(self._tensors_of(n)), result), result)
        except FuseError as error:
            located = FuseError(f"{_SHOWN.get(name, name)}: {error}")
            located._call = number
            raise located from None
        self._note_gradient(n, result)
        return result


def _typed(
    program: Program, tensors: Sequence[Tensor], sizes: Sequence[int], integers: int, reals: int
) -> tuple[Graph, set[Node]]:
    graph = Graph()
    for number, tensor in enumerate(tensors):
        if tensor.layout != torch.strided or tensor.is_nested:
            raise FuseError(f"tensor {number} must be dense, but has layout {tensor.layout}")
    inputs = [
        graph.input(tensor.dtype, tensor.shape, tensor.stride(), tensor.device)
        for tensor in tensors
    ]
    scalars = [graph.scalar(kind) for kind in [int] * integers + [float] * reals]
    typing = _Typing(to_fx(program, len(tensors), len(sizes), integers, reals), graph)
    typing.tracked = {
        node for node, tensor in zip(inputs, tensors, strict=True) if tensor.requires_grad
    }
    graph.output(*typing.run(*inputs, *sizes, *scalars))
    return graph, typing.tracked


def to_graph(
    program: Program, tensors: Sequence[Tensor], sizes: Sequence[int], integers: int, reals: int
) -> Graph:
    """Its arguments are the tensors, then that many integers and floats."""
    return _typed(program, tensors, sizes, integers, reals)[0]


def differentiable_results(
    program: Program, tensors: Sequence[Tensor], sizes: Any, integers: Any, reals: Any
) -> list[bool]:
    """For each result, whether it would require a gradient in eager."""
    graph, tracked = _typed(program, tensors, sizes, len(integers), len(reals))
    return [node in tracked for node in graph.outputs]


def run_eagerly(
    program: Program, tensors: Sequence[Tensor], *numbers: Sequence[Any]
) -> list[Tensor]:
    """The user's own calls, on tensors, sizes, integers and floats, and without autocast."""
    groups = (tensors, *numbers)
    with contextlib.ExitStack() as stack:
        for device in {tensor.device.type for tensor in tensors}:
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        return _Replay(to_fx(program, *map(len, groups))).run(
            *(value for group in groups for value in group)
        )
