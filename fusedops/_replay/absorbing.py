"""Lets a GPU's large kernels do the small ops beside them, which saves launches.

Each rule gives a call that has the results of the one that it replaces. What is then left unread
is dropped.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from fusedops._ops.product import group_arguments
from fusedops._triton_kernels.facts.codes import LINEAR_MEMBERS

from .calls import Call, Recording, Value, map_values, values_in
from .formulas import gate_of, norm_of, rotation_of
from .grouping import shared_and_member
from .origins import Origins, is_contiguous, viewed_alike
from .pruning import pruned

_aten, _private = torch.ops.aten, torch.ops._fusedops
_HALVES = (torch.float16, torch.bfloat16)


def _named(call: Call) -> dict[str, Any]:
    """All of its arguments, in order."""
    arguments = call.op._schema.arguments
    given = dict(zip((argument.name for argument in arguments), call.args, strict=False))
    return (
        {argument.name: argument.default_value for argument in arguments}
        | given
        | dict(call.kwargs)
    )


def _changed(call: Call, **arguments: Any) -> Call:
    args = tuple((_named(call) | arguments).values())
    return call._replace(args=args, kwargs=(), operands=tuple(values_in(args)))


def _angles(value: Value, q: Value) -> Value | None:
    """As `[batch or 1, tokens, angles]`, if all heads share them."""
    if len(value.sizes) != 4 or value.sizes[1:3] != (1, q.sizes[2]) or not is_contiguous(value):
        return None
    sizes, strides = (axes[:1] + axes[2:] for axes in (value.sizes, value.strides))
    return value._replace(sizes=sizes, strides=strides)


class _Absorber:
    def __init__(self, recording: Recording) -> None:
        self._origins = Origins(recording)
        self._memory = {value.buffer: tensor for value, tensor in recording.captured.items()}
        self._constants = self._memory.keys() - recording.written_buffers
        self._verdicts: dict[str, bool] = {}
        self._arrivals: dict[int, Value] = {}  # by the number of tokens
        self._last_buffer = max(
            value.buffer for call in recording.calls for value in (*call.operands, *call.outputs)
        )
        self.calls: list[Call] = []

    def tensor_of(self, value: Value) -> Tensor:
        """The captured one, or else zeros."""
        if value.buffer in self._memory:
            return value.within(self._memory[value.buffer])
        end = value.offset + sum(map(math.prod, zip(value.sizes, value.strides, strict=True))) + 1
        return value.within(torch.zeros(end, dtype=value.dtype, device=value.device))

    def _start_of(self, value: Value) -> int:
        """Its address, as far as alignment goes."""
        memory = self._memory.get(value.buffer)
        base = 0 if memory is None else memory.untyped_storage().data_ptr()
        return (base + value.offset * value.dtype.itemsize) % 16

    def _has_kernel(self, call: Call) -> bool:
        """Only C++ knows which weights a kernel takes, so the call is tried."""
        key = repr(map_values(lambda value: (*value[1:5], self._start_of(value)), call.args))
        if key not in self._verdicts:
            try:
                call.op(*map_values(self.tensor_of, call.args))
                self._verdicts[key] = True
            except RuntimeError as error:
                if "out of memory" in str(error):
                    raise
                self._verdicts[key] = False
        return self._verdicts[key]

    def _is_read_once(self, value: Value) -> bool:
        return self._origins.readers[value.buffer] == 1

    def _as_step(self, call: Call) -> Call | None:
        args = call.args if call.op is torch.ops.fusedops.linear_group.default else None
        if product := shared_and_member(call):
            (x, ids), member = product
            args = group_arguments(x, ids, [member])
        if not args or any(value.buffer not in self._constants for value in values_in(args[2:])):
            return None
        results = [*call.results, *[None] * LINEAR_MEMBERS][:LINEAR_MEMBERS]
        step, x = Call.of(_private.linear_step.default, args, results), args[0]
        candidates = [step]
        if self._is_read_once(x) and (gate := gate_of(self._origins, x)):
            candidates.insert(0, _changed(step, **gate._asdict()))
        if self._is_read_once(x) and (norm := norm_of(self._origins, x)):
            # If another small op comes before it, the two are one kernel anyway.
            maker, _ = self._origins.maker(norm.x) or (None, None)
            if maker and maker.op is step.op:
                candidates.insert(0, _changed(step, **norm._asdict()))
        return next(filter(self._has_kernel, candidates), None)

    def _with_residual(self, call: Call) -> Call | None:
        total: Any = call.results[0]
        for addend, residual in self._origins.either_way(total, "add"):
            step, whole = self._origins.maker(addend) or (None, None)
            if not (step and whole and step.op is _private.linear_step.default):
                continue
            if (
                type(residual) is not Value
                or residual.dtype != total.dtype
                or _named(step)["residual"]
            ):
                continue
            result, residual = (viewed_alike(value, addend, whole) for value in (total, residual))
            if (
                result
                and residual
                and is_contiguous(result)
                and self._is_read_once(addend)
                and residual.buffer != addend.buffer
            ):
                joined = _changed(step, residual=residual)
                if self._has_kernel(joined):
                    return joined._replace(results=(result, *step.results[1:]))
        return None

    def _with_rotation(self, call: Call) -> Call | None:
        q, k = (rotation_of(self._origins, value) for value in call.args[:2])
        if not (q and k and q[1:] == k[1:] and q.x.dtype in _HALVES and q.half % 8 == 0):
            return None
        cosines, sines = _angles(q.cosines, q.x), _angles(q.sines, q.x)
        if not (cosines and sines and cosines.sizes == sines.sizes):
            return None
        if cosines.sizes[2] == 1 or self._start_of(cosines) or self._start_of(sines):
            return None
        call = _changed(call, q=q.x, k=k.x, cosines=cosines, sines=sines, half=q.half)
        of_q, of_k = norm_of(self._origins, q.x), norm_of(self._origins, k.x)
        if not (of_q and of_k and of_q[2:] == of_k[2:]):
            return call
        if self._start_of(of_q.weight) or self._start_of(of_k.weight):
            return call
        settings = {name: getattr(of_q, name) for name in of_q._fields[2:]}
        weights = {"query_weight": of_q.weight, "key_weight": of_k.weight}
        return _changed(call, q=of_q.x, k=of_k.x, **weights, **settings)

    def _as_router(self, call: Call) -> Call | None:
        scores, chosen, axis, is_largest, _ = _named(call).values()
        wide, *softmax = self._origins.arguments(scores, "_softmax") or [None]
        logits = (self._origins.before_cast(wide) or wide) if softmax else scores
        product = self._origins.arguments(logits, "mm") or self._origins.arguments(logits, "addmm")
        if not (product and is_largest and {axis, *softmax[:1]} <= {-1, 1}):
            return None
        *bias, x, turned = product
        weight = turned._replace(sizes=turned.sizes[::-1], strides=turned.strides[::-1])
        if scores.dtype != (torch.float32 if softmax else x.dtype):
            return None
        if not all(map(is_contiguous, filter(None, call.results))):
            return None
        tokens = x.sizes[0]
        fresh = Value(self._last_buffer + 1, torch.int32, x.device, (tokens,), (1,), 0)
        arrivals = self._arrivals.get(tokens, fresh)
        args = x, weight, next(iter(bias), None), arrivals, chosen, bool(softmax)
        router = Call.of(_private.choose_experts.default, args, call.results)
        if not self._has_kernel(router):
            return None
        if arrivals is fresh:
            self._last_buffer, self._arrivals[tokens] = fresh.buffer, fresh
            keywords = ("dtype", fresh.dtype), ("device", fresh.device)
            self.calls.append(Call(_aten.zeros.default, (fresh.sizes,), keywords, (), (fresh,)))
        return router._replace(writes=(arrivals,))

    def add(self, call: Call) -> None:
        rules = {
            _aten.add.Tensor: self._with_residual,
            _aten.topk.default: self._as_router,
            _private.attend_at.default: self._with_rotation,
        }
        if replacement := rules.get(call.op, self._as_step)(call):
            self._origins.note(replacement)
        self.calls.append(replacement or call)


def with_absorbed_neighbours(recording: Recording) -> Recording:
    absorber = _Absorber(recording)
    for call in recording.calls:
        absorber.add(call)
    buffers = {value.buffer for value in recording.captured}
    views = {value for call in absorber.calls for value in call.operands if value.buffer in buffers}
    added = {value: absorber.tensor_of(value) for value in views - recording.captured.keys()}
    captured = recording.captured | added
    return pruned(dataclasses.replace(recording, calls=absorber.calls, captured=captured))
