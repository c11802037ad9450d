"""Stacks of experts that count as a GPU's, but lie in the host's pinned memory.

A product fetches the experts that it needs by itself (csrc/cuda/host_experts.h). A long prompt
needs them all, so each stack is sent ahead while the one before it is in use.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedops._runtime import driver, private

from .packing import Packing, Part

_CHOICES_PER_EXPERT = 8  # with so many, nearly every expert is chosen


@dataclass
class _Stack:
    parts: tuple[Part, ...]
    tensors: dict[str, Tensor]  # those that are pinned, as the CPU sees them
    following: _Stack | None = None


_stacks: weakref.WeakKeyDictionary[Any, _Stack] = weakref.WeakKeyDictionary()  # by their codes
_ahead = threading.local()


def keys_to_host(packing: Packing) -> list[str]:
    """The codes, and what else has a piece for each expert."""
    codes, experts = [part.keys[0] for part in packing.layout.parts], packing.layout.shape[0]
    return [
        key
        for key, tensor in packing.tensors.items()
        if key in codes or (tensor.dim() > 2 and len(tensor) == experts)
    ]


def on_host(
    packings: Sequence[Packing], device: torch.device, after_each: Callable[[], None]
) -> list[Packing]:
    """Copies, for stacks in the order of their use. Raises RuntimeError if it cannot pin them."""
    moved, last = [], None
    for packing in packings:
        stack, tensors = _Stack(packing.layout.parts, {}), {}
        for key in keys_to_host(packing):
            source = packing.tensors[key]
            stack.tensors[key], tensors[key] = (
                memory.view(source.dtype).view(source.shape)
                for memory in driver.pinned(source.nbytes, device)
            )
            stack.tensors[key].copy_(source)
            after_each()
        tensors = {
            key: tensors[key] if key in tensors else rest.to(device)
            for key, rest in packing.tensors.items()
        }
        moved.append(Packing(packing.layout, tensors))
        _stacks[moved[-1].arguments[0].codes.untyped_storage()] = stack
        if last:
            last.following = stack
        last = stack
    return moved


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _await(arrival: torch.cuda.Event, copies: dict[str, Tensor]) -> None:
    """If a pass ends early, the memory of `copies` must not be used again while they arrive."""
    with driver.sparing_captures():
        arrival.synchronize()


class _Transfer:
    """Copies a whole stack to the GPU, beside the work of the current stream."""

    def __init__(self, stack: _Stack, device: torch.device) -> None:
        self.stack, self._stream = stack, torch.cuda.current_stream(device)
        copying = _copying_stream(device)
        self._copies = {
            key: torch.empty_like(source, device=device) for key, source in stack.tensors.items()
        }
        copying.wait_stream(self._stream)  # which may still use that memory
        with torch.cuda.stream(copying):
            for key, source in stack.tensors.items():
                self._copies[key].copy_(source, non_blocking=True)
        self._arrival = copying.record_event()
        self._if_unused = weakref.finalize(self, _await, self._arrival, self._copies)
        self._if_unused.atexit = False

    def finished(self) -> dict[str, Tensor]:
        self._stream.wait_event(self._arrival)
        self._if_unused.detach()
        return self._copies


def for_prompt(packing: Packing, choices: int) -> Packing | None:
    """The stack on its GPU, if it lies on the host and that many choices need all of it."""
    if not _stacks or choices < _CHOICES_PER_EXPERT * packing.layout.shape[0]:
        return None
    if private.is_watched() or torch.cuda.is_current_stream_capturing():
        return None
    stack, device = _stacks.get(packing.arguments[0].codes.untyped_storage()), packing.device
    if not stack or stack.parts != packing.layout.parts:
        return None
    transfer = vars(_ahead).pop("transfer", None)
    if transfer is None or transfer.stack is not stack:
        transfer = _Transfer(stack, device)
    if stack.following:
        _ahead.transfer = _Transfer(stack.following, device)
    return Packing(packing.layout, packing.tensors | transfer.finished())
