"""A schedule as the words that csrc/ops/fused.cpp runs. They never leave the process."""

from __future__ import annotations

import array

import torch
from torch import Tensor

from fusedops._runtime import jit
from fusedops._triton_kernels.facts.codes import KernelInput, ScalarSource, ScalarUse

from .._cpu.codes import code_of, counted
from .._cpu.instructions import encode_loop
from .._cpu.rows import join_by_rows
from .._gpu.loops import Divisor, GpuProgram, Parameter
from .._graph.nodes import Node
from .._graph.operations import register_of
from .._scheduling.loops import Access, Schedule, output_strides
from .._scheduling.pieces import targets_of
from .._scheduling.steps import Scalar


def _layout(node: Node, strides: tuple[int, ...]) -> list[int]:
    return [code_of(node.dtype), len(node.sizes), *node.sizes, *strides]


def _signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word


class BytecodeWriter:
    """`tensors`, `integers` and `reals` are the graph's arguments, as the C++ op is given them."""

    def __init__(
        self, schedule: Schedule, tensors: list[int], integers: list[int], reals: list[int]
    ) -> None:
        self._schedule = schedule
        self._tensors, self._numbers = tensors, (integers, reals)
        self._scalars: dict[Scalar, int] = {}

    def for_cpu(self) -> Tensor:
        loops = join_by_rows(self._schedule._loops)
        return self._finish(
            False, counted(encode_loop(loop, self._place, self._scalar_number) for loop in loops)
        )

    def for_triton(self, program: GpuProgram) -> Tensor:
        parameters = program.parameters
        types = {name: parameter.type for name, parameter in parameters.items()}
        words = [
            jit.add_generated(program.source, types, program.alignments, self._schedule.tile.warps)
        ]
        words += counted(
            [*self._place(parameters[name].value), program.alignments[name]]
            for name in program.needs_aligned
        )
        for aligned, programs in ((True, program.programs), (False, program.unaligned_programs)):
            words += [
                programs,
                *counted(self._argument(parameter, aligned) for parameter in parameters.values()),
            ]
        return self._finish(True, words)

    def _place(self, access: Access) -> list[int]:
        tensor = access.tensor
        number = len(self._tensors) + tensor if access.is_output else self._tensors.index(tensor)
        return [number, access.offset * access.dtype.itemsize]

    def _scalar_number(self, scalar: Scalar) -> int:
        return self._scalars.setdefault(scalar, len(self._scalars))

    def _argument(self, parameter: Parameter, aligned: bool) -> list[int]:
        value = parameter.value if aligned or parameter.unaligned is None else parameter.unaligned
        if isinstance(value, Access):
            return [KernelInput.POINTER, *self._place(value)]
        if isinstance(value, Scalar):
            return [KernelInput.SCALAR, self._scalar_number(value), 0]
        if isinstance(value, Divisor):
            kind = KernelInput.MULTIPLIER if value.part == "multiplier" else KernelInput.HEADER
            return [
                kind,
                self._scalar_number(value.scalar),
                register_of(value.scalar.dtype).itemsize,
            ]
        return [KernelInput.NUMBER, _signed(value), 0]

    def _scalar(self, scalar: Scalar) -> list[int]:
        if scalar.argument is None:
            source = ScalarSource.CONSTANT_REAL if scalar.is_real else ScalarSource.CONSTANT_INTEGER
            word = scalar.bits
        else:
            source = ScalarSource.REAL if scalar.is_real else ScalarSource.INTEGER
            word = self._numbers[scalar.is_real].index(scalar.argument)
        return [source, word, ScalarUse[scalar.use.upper()], code_of(scalar.dtype)]

    def _finish(self, for_triton: bool, back_end: list[int]) -> Tensor:
        graph = self._schedule.graph
        inputs = [graph.arguments[number] for number in self._tensors]
        words = [
            for_triton,
            *counted(_layout(node, node.strides) for node in inputs),
            *counted(map(self._scalar, self._scalars)),
            *counted(_layout(node, output_strides(node)) for node in targets_of(graph)),
            *back_end,
        ]
        return torch.frombuffer(array.array("q", words), dtype=torch.int64)
