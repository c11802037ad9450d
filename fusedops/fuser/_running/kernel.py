"""Stage three: a schedule as something that runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._core.dtypes import name_of
from fusedops._runtime.frames import runs_uncompiled
from fusedops._runtime.native import callbacks
from fusedops._runtime.paths import enter_reference, forced_path

from .._errors import FuseError
from .._gpu.loops import GpuProgram
from .._gpu.source import write_triton
from .._graph.nodes import Node
from .._scheduling.loops import Schedule, Tile
from .bytecode import BytecodeWriter
from .reference import run_reference

callbacks.define(
    "run_bytecode(Tensor bytecode, Tensor[] inputs, int[]? integers, float[]? reals) -> Tensor[]"
)
callbacks.impl("run_bytecode", torch.library.fallthrough_kernel, "Autograd")
_run_bytecode = torch.ops._fusedops.run_bytecode.default
_run_bytecode = getattr(_run_bytecode, "_op", _run_bytecode)  # one Python call fewer


def _describe(dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int], device: Any) -> str:
    return f"{name_of(dtype)}{list(sizes)} with strides {list(strides)} on {device}"


def _check_argument(number: int, node: Node, value: Any) -> None:
    given, device = f"a Python {type(value).__name__}", node.device
    if isinstance(value, Tensor):
        given = _describe(value.dtype, value.shape, value.stride(), value.device)
        device = value.device if str(device) == value.device.type else device  # "cuda" is any GPU
    if node.kind == "input":
        wanted = _describe(node.dtype, node.sizes, node.strides, device)
    else:
        wanted = f"a Python {'float' if node.dtype.is_floating_point else 'int'}"
    if given != wanted and not (node.kind == "scalar" and isinstance(value, int)):
        raise FuseError(f"argument {number} is {given}, but the graph has {wanted}")


class Kernel:
    """Call it with the graph's arguments, laid out as the graph says. It returns a list of results.

    It records no gradient; `fuse` does. Print it to see its arguments and its Triton source.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        nodes = schedule.graph.arguments
        loops = schedule._loops
        # Arguments by how they travel. C++ sees only the tensors that a loop reads.
        self._given = [
            [at for at, node in enumerate(nodes) if node.kind == "input"],
            *(
                [
                    at
                    for at, node in enumerate(nodes)
                    if node.kind == "scalar" and node.dtype == dtype
                ]
                for dtype in (torch.int64, torch.float64)
            ),
        ]
        read = {access.tensor for loop in loops for access in loop.accesses if not access.is_output}
        # If none is read, as in `zeros_like`, one still tells C++ the device.
        read = read or {*[at for at in self._given[0] if nodes[at].device == schedule.device][:1]}
        self._outputs = len(schedule.graph.outputs)  # the bytecode's other results hold reductions
        numbers = {getattr(step.detail, "argument", None) for loop in loops for step in loop.steps}
        on_host = [at for at in self._given[0] if at in numbers]
        self._reads_on_host = bool(on_host)
        self._passed = [
            sorted(read),
            self._given[1] + [at for at in on_host if not nodes[at].dtype.is_floating_point],
            self._given[2] + [at for at in on_host if nodes[at].dtype.is_floating_point],
        ]
        self._bytecode = None
        if read and schedule.device.type in ("cpu", "cuda"):
            on_cpu = schedule.device.type == "cpu"
            self._bytecode = (
                BytecodeWriter(schedule, *self._passed).for_cpu()
                if on_cpu
                else self._triton_bytecode
            )
        self._is_direct = self._bytecode is not None and self._passed == self._given

    @property
    def source(self) -> str:
        """The Triton module that a GPU runs. It is the same for every size and scalar."""
        return self._gpu_program.source

    @property
    def tile(self) -> Tile:
        return self.schedule.tile

    @property
    def launch(self) -> dict[str, Any]:
        """The number of GPU programs, and each parameter's value when pointers are aligned."""
        parameters = self._gpu_program.parameters.items()
        values = {
            name: parameter.value if isinstance(parameter.value, int) else str(parameter.value)
            for name, parameter in parameters
        }
        return {"programs": self._gpu_program.programs, **values}

    def __str__(self) -> str:
        arguments = "".join(f"#   {name} = {value}\n" for name, value in self.launch.items())
        return f"# {self.tile}, launched with\n{arguments}{self.source}"

    def __call__(self, *arguments: Tensor | int | float) -> list[Tensor]:
        nodes = self.schedule.graph.arguments
        if len(arguments) != len(nodes):
            raise FuseError(f"the graph takes {len(nodes)} arguments, but got {len(arguments)}")
        for number, (node, value) in enumerate(zip(nodes, arguments, strict=True)):
            _check_argument(number, node, value)
        return self._run(*([arguments[at] for at in group] for group in self._given))

    @functools.cached_property
    def _gpu_program(self) -> GpuProgram:
        return write_triton(self.schedule)

    @functools.cached_property
    def _triton_bytecode(self) -> Tensor:
        return BytecodeWriter(self.schedule, *self._passed).for_triton(self._gpu_program)

    @runs_uncompiled
    def _run(self, tensors: Any, integers: Any, reals: Any) -> list[Tensor]:
        if self._is_direct and (
            results := _run_bytecode(self._bytecode, tensors, integers or None, reals or None)
        ):
            return results[: self._outputs]
        by_number = {
            at: value
            for group, values in zip(self._given, (tensors, integers, reals), strict=True)
            for at, value in zip(group, values, strict=True)
        }
        arguments = [by_number[at] for at in range(len(by_number))]
        if self._bytecode is not None:
            bytecode = self._triton_bytecode if forced_path() == "interpreter" else self._bytecode
            tensors, integers, reals = ([arguments[at] for at in group] for group in self._passed)
            if results := _run_bytecode(
                bytecode, tensors, list(map(int, integers)), list(map(float, reals))
            ):
                return results[: self._outputs]
        if any(0 not in node.sizes for node in self.schedule.graph.outputs):
            enter_reference("fuse", self.schedule.device)
        return run_reference(self.schedule, arguments)


class ReplayedKernel(Kernel):
    """It writes no weight, so the next product may start to load its weight before this ends."""

    @functools.cached_property
    def _gpu_program(self) -> GpuProgram:
        return write_triton(self.schedule, lets_next_start=True)


def codegen(schedule: Schedule) -> Kernel:
    """The kernel of a schedule. Triton compiles it when a GPU first runs it."""
    return Kernel(schedule)
