"""Whether to lower an op into Inductor's loops, or to call the prebuilt kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusedops._core.dtypes import FLOAT8, WIDE_FLOATS, may_round_twice
from fusedops._ops.chain import DTYPE_BY_NAME
from fusedops._ops.registry import OPS, as_tuple

_LOWERED_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *FLOAT8,
    *WIDE_FLOATS,
}
_MANY_ELEMENTS = 1 << 18
_FRESHLY_MAPPED_BYTES = 32 << 20  # malloc reuses smaller blocks, so they do not fault

_CONSTANTS = ("full", "scalar_tensor")
_FUSING = ("convert_element_type", "cat", "constant_pad_nd", "copy_", "copy", "embedding", "index")
_REDUCTIONS = ("sum", "mean", "amax", "amin", "var_mean", "prepare_softmax_online")


def _name(node: Node) -> str:
    return getattr(node.target, "_opname", "")


def _arguments(node: Node) -> dict[str, Any]:
    """Of one of our ops, by name."""
    return OPS[_name(node)].named(node.args)


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def _fuses(node: Node) -> bool:
    if getattr(node.target, "namespace", "") == "fusedops":
        return OPS[_name(node)].lowering is not None
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return tagged or _name(node) in _FUSING + _REDUCTIONS


def _through_views(users: Iterable[Node]) -> Iterator[Node]:
    for user in users:
        yield from _through_views(user.users) if _is_view(user) else [user]


def source_of(node: Node) -> Node:
    while _is_view(node):
        node = node.all_input_nodes[0]
    return node


def _follows_a_loop(node: Node) -> bool:
    producer = source_of(node.all_input_nodes[0])
    return _fuses(producer) and _name(producer) not in _REDUCTIONS


def _value(node: Node) -> Any:
    """The first result, if there are two."""
    return as_tuple(node.meta["val"])[0]


def _tensor_inputs(node: Node) -> list[Node]:
    return [
        operand for operand in node.all_input_nodes if isinstance(_value(operand), torch.Tensor)
    ]


def _elements(node: Node) -> int:
    """For a dynamic shape, in the example that is being compiled."""
    count = _value(node).numel() if isinstance(_value(node), torch.Tensor) else 0
    return count if isinstance(count, int) else count.node.hint or 0


def is_freshly_mapped(node: Node) -> bool:
    return _elements(node) * _value(node).itemsize >= _FRESHLY_MAPPED_BYTES


def _cpu_kernel_is_quicker(node: Node, users: list[Node]) -> bool:
    """On a CPU, fusing saves less than Inductor's slow narrow types and its page faults cost."""
    x, result = node.all_input_nodes[0].meta["val"], node.meta["val"]
    if _elements(node) < _MANY_ELEMENTS or _follows_a_loop(node):
        return False
    if result.itemsize < 4 or (x.itemsize < 4 and OPS[_name(node)].lowering == "chain"):
        return True
    # The next loop can overwrite our result, which has huge pages, instead of allocating its own.
    overwritten = (
        len(users) == 1
        and _elements(users[0]) == _elements(node)
        and _value(users[0]).dtype == result.dtype
    )
    return overwritten and is_freshly_mapped(node)


def _dtypes_of(node: Node) -> set[torch.dtype]:
    dtypes = {_value(other).dtype for other in [node, *_tensor_inputs(node)]}
    return dtypes | {DTYPE_BY_NAME[name] for name in _arguments(node).get("dtypes", ())}


def _has_ragged_blocks(node: Node) -> bool:
    blocks = _arguments(node).get("block_size")
    return blocks is not None and not all(
        statically_known_true(size % block == 0) or statically_known_true(size <= block)
        for size, block in zip(_value(node).shape, blocks, strict=True)
    )


def _can_be_exact(node: Node) -> bool:
    result, dtypes = _value(node), _dtypes_of(node)
    device = result.device
    if device.type not in ("cpu", "cuda") or not dtypes <= _LOWERED_DTYPES:
        return False
    if device.type == "cuda":
        needed = (8, 9) if dtypes & set(FLOAT8) else (8, 0) if torch.bfloat16 in dtypes else (0, 0)
        if torch.version.hip or torch.cuda.get_device_capability(device) < needed:
            return False
    else:
        cpp = torch._inductor.config.cpp
        if cpp.enable_unsafe_math_opt_flag or cpp.enable_floating_point_contract_flag != "off":
            return False
        if _has_ragged_blocks(node):  # the C++ back end splits the loop and drops the remainder
            return False
    for argument in _tensor_inputs(node):  # a host scalar reaches a GPU kernel as float32
        if argument.meta["val"].device != device and _name(argument) not in _CONSTANTS:
            return False
    scale = _arguments(node).get("scale")
    if isinstance(scale, int | float) and not 1e-45 < abs(scale) < 3e38:
        return False  # generated source loses the sign of a zero, and has no infinity
    source = node.all_input_nodes[0].meta["val"].dtype
    rounds_once = "out_dtype" in _arguments(node)  # the others go through float32, as Inductor does
    return not (rounds_once and may_round_twice(source, result.dtype))


def _should_reduce(node: Node) -> bool:
    """quantize_dynamic, to spare writing and reading what a loop has just produced."""
    blocks: Any = node.args[1]
    is_along_rows = len(blocks) > 0 and blocks[-1] > 1 and all(size == 1 for size in blocks[:-1])
    if not is_along_rows or _has_ragged_blocks(node) or not _value(node).is_contiguous():
        return False
    if not _value(node).is_cuda and _elements(node) >= _MANY_ELEMENTS:
        return False
    return _elements(node) > 0 and _follows_a_loop(node) and _can_be_exact(node)


def should_lower(node: Node) -> bool:
    if OPS[_name(node)].lowering == "reduction":
        return _should_reduce(node)
    users = list(_through_views(node.users))
    fusing = [user for user in users if _fuses(user)]
    if not (fusing or _follows_a_loop(node)) or not _can_be_exact(node):
        return False
    return node.meta["val"].is_cuda or not _cpu_kernel_is_quicker(node, fusing)
