"""A recording of calls, and its two readings through torch.fx: as a typed graph, and in eager.

A program is nested tuples of plain values, so that it can be a cache key, and its `repr` an
op's argument. Exported programs store that text: its meaning must not change within a VERSION.

    program   (VERSION, calls, outputs)
    call      (name, arguments, ((keyword, argument), ...))
    argument  n >= 0: the result of call n;  n < 0: tensor -1 - n;  None;  or (tag, ...) below
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .calls import CALLS
from .errors import FuseError
from .graph import Graph

VERSION = 1
Program = tuple[int, tuple[Any, ...], tuple[int, ...]]
_NO_MODULE = torch.nn.Module()


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    try:
        version, calls, outputs = ast.literal_eval(text)
        known = all(name in CALLS for name, _, _ in calls)
    except (ValueError, TypeError, SyntaxError):
        raise FuseError("fuse: program is not one that fusedops recorded") from None
    if version != VERSION or not known:
        raise FuseError("fuse: program was recorded by a newer fusedops")
    return version, calls, outputs


def to_fx(program: Program, tensors: int, sizes: int, integers: int, reals: int) -> fx.Graph:
    """Its placeholders are that many of each, in this order."""
    graph = fx.Graph()
    counts = {"tensor": tensors, "size": sizes, "integer": integers, "real": reals}
    given = {
        tag: [graph.placeholder(f"{tag}{at}") for at in range(count)]
        for tag, count in counts.items()
    }
    results: list[fx.Node] = []

    def decode(argument: Any) -> Any:
        if argument is None:
            return None
        if isinstance(argument, int):
            return results[argument] if argument >= 0 else given["tensor"][-1 - argument]
        tag, *fields = argument
        if tag in given:
            return given[tag][fields[0]]
        if tag in ("list", "tuple", "slice"):
            items = list(map(decode, fields))
            return items if tag == "list" else tuple(items) if tag == "tuple" else slice(*items)
        if tag == "dtype" and isinstance(dtype := vars(torch).get(fields[0]), torch.dtype):
            return dtype
        if tag == "ellipsis":
            return ...
        return float(fields[0]) if tag == "float" else fields[0]  # or "plain"

    for number, (name, args, kwargs) in enumerate(program[1]):
        keywords = {key: decode(value) for key, value in kwargs}
        node = graph.create_node(
            "call_function", CALLS[name].eager, tuple(map(decode, args)), keywords, name
        )
        node.meta["call"] = (number, name)
        results.append(node)
    graph.output(list(map(decode, program[2])))
    return graph


class _Replay(fx.Interpreter):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(_NO_MODULE, graph=graph)
        self.extra_traceback = False


class _Typing(_Replay):
    def __init__(self, graph: fx.Graph, typed: Graph) -> None:
        super().__init__(graph)
        self._typed = typed

    def run_node(self, n: fx.Node) -> Any:
        if n.op != "call_function":
            return super().run_node(n)
        number, name = n.meta["call"]
        build = CALLS[name].build
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        try:
            try:
                inspect.signature(build).bind(self._typed, *args, **kwargs)
            except TypeError as error:
                raise FuseError(f"these arguments are not supported ({error})") from None
            return build(self._typed, *args, **kwargs)
        except FuseError as error:
            located = FuseError(f"{name}: {error}")
            located._call = number
            raise located from None


def to_graph(
    program: Program, tensors: Sequence[Tensor], sizes: Sequence[int], integers: int, reals: int
) -> Graph:
    """Its arguments are the tensors, then that many integers and floats."""
    graph = Graph()
    for number, tensor in enumerate(tensors):
        if tensor.layout != torch.strided or tensor.is_nested:
            raise FuseError(f"tensor {number} must be dense, but has layout {tensor.layout}")
    values = [
        *(graph.input(own.dtype, own.shape, own.stride(), own.device) for own in tensors),
        *sizes,
        *(graph.scalar(kind) for kind in [int] * integers + [float] * reals),
    ]
    graph.output(
        *_Typing(to_fx(program, len(tensors), len(sizes), integers, reals), graph).run(*values)
    )
    return graph


def run_eagerly(program: Program, *groups: Sequence[Any]) -> list[Tensor]:
    """The user's own calls, on tensors, sizes, integers and floats."""
    return _Replay(to_fx(program, *map(len, groups))).run(
        *(value for group in groups for value in group)
    )
