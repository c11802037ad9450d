"""`fuse` and `trace`: from a Python function to its recording, and back to its results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from fusedops._runtime.frames import runs_uncompiled

from ._caches import keep
from ._calls.program import Program, to_graph
from ._errors import FuseError, at_users_line
from ._graph.nodes import Graph
from ._recording.bytecode import is_sealed, literals_of
from ._recording.containers import leaves_of, map_leaves, refuse_hidden_results
from ._recording.dynamo import record_with_dynamo
from ._recording.stand_ins import NO_RESULT, StandIn, Tape
from ._recording.watcher import Watcher
from ._running.dispatch import kernel_for, layouts_of
from ._running.kernel import ReplayedKernel
from ._scheduling.loops import output_strides, schedule

Function = TypeVar("Function", bound=Callable[..., Any])
_is_compiling = torch.compiler.is_compiling
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def _stand_ins(tape: Tape, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """The arguments with their tensors replaced. None if another fused function is the caller."""
    foreign = []

    def replace(value: Any) -> Any:
        if isinstance(value, Tensor):
            return tape.stand_in(value)
        if isinstance(value, StandIn):
            foreign.append(value)
        # Python shares small integers, so an argument may be the very object that a literal is.
        elif tape.literals and id(value) in tape.literals:
            tape.literals = {
                key: literal for key, literal in tape.literals.items() if key != id(value)
            }
        return value

    args = [
        tape.stand_in(argument) if type(argument) is Tensor else map_leaves(replace, argument)
        for argument in args
    ]
    kwargs = map_leaves(replace, kwargs) if kwargs else kwargs
    return None if foreign else (args, kwargs)


def _outputs(tape: Tape, returned: Any) -> tuple[tuple[int, ...], bool]:
    """The numbers of the returned tensors, and whether they come bare or in a plain tuple."""
    values = returned if type(returned) is tuple else (returned,)
    found = [value for value in values if type(value) is StandIn]
    is_plain = len(found) == len(values)
    if not is_plain:
        leaves = leaves_of(returned)
        found = [value for value in leaves if type(value) is StandIn]
        for value in leaves:
            if type(value) is not StandIn:
                refuse_hidden_results(value)
    if not found:
        raise at_users_line(NO_RESULT)
    return tuple([tape.encode(value, "return") for value in found]), is_plain


def _record(function: Callable[..., Any], tape: Tape, args: Any, kwargs: Any) -> Program:
    args, kwargs = _stand_ins(tape, args, kwargs) or (args, kwargs)
    return tape.program(_outputs(tape, function(*args, **kwargs))[0])


def _filled(returned: Any, results: list[Tensor]) -> Any:
    remaining = iter(results)
    return map_leaves(lambda value: next(remaining) if type(value) is StandIn else value, returned)


@runs_uncompiled
def _located(error: FuseError, function: Callable[..., Any], args: Any, kwargs: Any) -> FuseError:
    """Recording keeps no line numbers, so the function runs again and stops at the faulty call."""
    if str(error).startswith("fuse: "):
        return error
    if error._call is not None:
        try:
            _record(function, Tape({}, (error._call, str(error))), args, kwargs)
        except FuseError as found:
            return found
    return at_users_line(str(error))


@runs_uncompiled
def trace(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
    """The typed graph of `function(*args, **kwargs)`. Tensors may be on the meta device.

    Its arguments are the tensors that the function was given or captured, then the integers and the
    floats that it used as operands, apart from literals.
    """
    function = getattr(function, "_unfused", function)
    tape = Tape(literals_of(function))
    try:
        program = _record(function, tape, args, kwargs)
        return to_graph(program, tape.tensors, tape.sizes, len(tape.integers), len(tape.reals))
    except FuseError as error:
        raise _located(error, function, args, kwargs) from None


class BoundKernel:
    """A function's kernel for one layout of its tensors. A call runs none of the function's Python.

    Attributes:
        layouts: the dtype, sizes and strides of each result.
        reads_on_host: whether Python reads a 0-dim tensor for it, as a number.
    """

    def __init__(self, function: Callable[..., Any], tensors: list[Tensor]) -> None:
        tape = Tape({})
        program = _record(function, tape, tensors, {})
        self._numbers = tape.integers, tape.reals
        graph = to_graph(program, tape.tensors, tape.sizes, *map(len, self._numbers))
        kernel = ReplayedKernel(schedule(graph))
        self._run, self.reads_on_host = kernel._run, kernel._reads_on_host
        self.layouts = [(node.dtype, node.sizes, output_strides(node)) for node in graph.outputs]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        return self._run(tensors, *self._numbers)


@overload
def fuse(function: Function, *, autotune: bool = False) -> Function: ...
@overload
def fuse(*, autotune: bool = False) -> Callable[[Function], Function]: ...
def fuse(function: Callable[..., Any] | None = None, *, autotune: bool = False) -> Any:
    """Run a function as one kernel, rounding each step as eager does.

    It may hold elementwise operations, views and reductions along the last axis. It takes tensors,
    numbers and other values, and returns a tensor or a tuple, list or dict of them. What cannot be
    fused raises `fusedops.fuser.FuseError`.

    Args:
        autotune: on a GPU, time the candidate tiles at the first large call and keep the best.
    """
    if function is None:
        return functools.partial(fuse, autotune=autotune)
    if not callable(function):
        raise TypeError(f"fuse: function is {function!r}, but must be callable")
    literals, sealed = literals_of(function), is_sealed(function)
    # For a sealed function: how to run it, by the layouts of its tensors.
    known: dict[Any, Any] = {}

    @runs_uncompiled
    def record_and_run(args: Any, kwargs: Any, key: Any) -> Any:
        if _is_dynamo_compiling():
            return record_with_dynamo(function, args, kwargs, autotune)
        compiling = _is_compiling()
        tape = Tape({} if compiling else literals)
        replaced = _stand_ins(tape, args, kwargs)
        if replaced is None:
            return function(*args, **kwargs)
        with Watcher(tape):
            returned = function(*replaced[0], **replaced[1])
        outputs, is_plain = _outputs(tape, returned)
        tape.close()
        layouts = None if compiling else layouts_of(tape.tensors)
        if layouts is None:
            return _filled(returned, tape.run_as_op(outputs, autotune))
        arguments = (tape.tensors, tape.integers, tape.reals)
        kernel = kernel_for(tape.program(outputs), layouts, tape.sizes, arguments, autotune)
        results = kernel._run(*arguments)
        if not is_plain:
            return _filled(returned, results)
        is_bare = type(returned) is StandIn
        if key:
            keep(known, key, (kernel._run, tape.integers, tape.reals, is_bare))
        return results[0] if is_bare else tuple(results)

    def fused(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return record_and_run(args, kwargs, None)
        key = layouts_of(args) if sealed and not kwargs else None
        if key and (entry := known.get(key)):
            run, integers, reals, is_bare = entry
            results = run(args, integers, reals)
            return results[0] if is_bare else tuple(results)
        try:
            return record_and_run(args, kwargs, key)
        except FuseError as error:
            raise _located(error, function, args, kwargs) from None

    # Dynamo limits the recompilations of a code object, so each fused function gets a copy.
    fused.__code__ = fused.__code__.replace(co_name=getattr(function, "__name__", "fused"))
    functools.update_wrapper(fused, function, updated=())
    fused._unfused = function  # type: ignore[attr-defined]
    return fused
