"""Sees every PyTorch call of a function that is recorded, and refuses one that changes an input."""

from __future__ import annotations

from typing import Any

from torch.overrides import TorchFunctionMode

from .._errors import at_users_line
from .mutations import overlap, written_by
from .stand_ins import StandIn, Tape


class Watcher(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ == "__get__":  # of an attribute, such as the shape
            return function(*args)
        if StandIn in types:
            return StandIn.__torch_function__(function, types, args, kwargs)
        for target in written_by(function, args, kwargs or {}):
            if any(overlap(target, tensor) for tensor in self._tape.tensors):
                raise at_users_line(
                    f"{function.__name__} mutates a tensor that the function has already taken or "
                    "read, which cannot be fused"
                )
        return function(*args, **(kwargs or {}))
