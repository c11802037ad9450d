"""The `quantized_decomposed.dequantize_*` ops."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from fusedops._core.dtypes import QUANTIZED, ZERO_POINTS, Span, exact_integers

from .affine import build_affine, span_of
from .exactness import Steps
from .graph import Emitter, Match, dtype_of, fills, is_tensor, known_equal, tensor_of

ours = torch.ops.fusedops


def _zero_span(zero: Any, q: Node) -> Span | None:
    """These ops define a zero point as a value of q's dtype, in whatever integer type it comes."""
    span, limits = span_of(zero), exact_integers(dtype_of(q))
    if span is None or not is_tensor(zero):
        return span
    return Span(max(span.low, limits.low), min(span.high, limits.high))


def _per_tensor(root: Node, q: Node, scale: Any, zero: Any) -> Match | None:
    """Eager casts q to the result's dtype, and takes both parameters as numbers."""
    dtype = dtype_of(root)
    for value in (scale, zero):
        if isinstance(value, Node) and not (
            is_tensor(value) and tensor_of(value).device == tensor_of(q).device
        ):
            return None
    if is_tensor(scale) and not dtype_of(scale).is_floating_point:
        return None
    if not Steps(dtype_of(q), dtype, _zero_span(zero, q), None, dtype, dtype).round_as_we_do():
        return None
    return Match([root], partial(build_affine, q, scale, zero, dtype))


def _promotes_as_we_do(root: Node, q: Node, scales: Node, zeros: Node | None) -> bool:
    """For the ops that compute `((q - zeros) * scales).to(dtype)`."""
    if dtype_of(q).is_floating_point or (zeros and dtype_of(zeros) not in ZERO_POINTS):
        return False
    difference = torch.promote_types(dtype_of(q), dtype_of(zeros)) if zeros else None
    product = torch.promote_types(difference or dtype_of(q), dtype_of(scales))
    span = _zero_span(zeros, q) if zeros else None
    return Steps(
        dtype_of(q), difference, span, dtype_of(scales), product, dtype_of(root)
    ).round_as_we_do()


def match_quantized_decomposed(root: Node) -> Match | None:
    target: Any = root.target
    if getattr(target, "namespace", "") != "quantized_decomposed":
        return None
    if not target._opname.startswith("dequantize_"):
        return None
    args: Any = root.args
    q, scales, zeros = args[:3]
    if dtype_of(q) not in QUANTIZED or not fills(q, root):
        return None
    kind, dtype = target._opname.removeprefix("dequantize_"), dtype_of(root)
    if kind == "per_tensor":
        return _per_tensor(root, q, scales, zeros)
    if kind not in ("per_channel", "per_token", "per_channel_group"):
        return None
    shapes = [tensor_of(parameter).shape for parameter in (scales, zeros) if parameter]
    if not _promotes_as_we_do(root, q, scales, zeros):
        return None

    def with_op(op: Any, where: Any) -> Match:
        def build(emit: Emitter) -> Node:
            return emit(op.default, q, scales, zeros, where, dtype)

        return Match([root], build)

    shape = tensor_of(q).shape
    if kind == "per_channel" and all(known_equal(found, [shape[args[3]]]) for found in shapes):
        return with_op(ours.dequantize_per_channel, args[3])
    if kind == "per_token" and all(known_equal(found, [*shape[:-1], 1]) for found in shapes):
        return Match([root], partial(build_affine, q, scales, zeros, dtype))
    if kind == "per_channel_group" and len(shape) == 2:
        group = args[6] if len(args) > 6 else 128
        counts = [shape[0], (shape[1] + group - 1) // group] if isinstance(group, int) else []
        if all(known_equal(found, counts) for found in shapes):
            return with_op(ours.dequantize_per_block, [1, group])
    return None
