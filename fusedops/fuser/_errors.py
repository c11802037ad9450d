"""The error of `fuse`, and where in the user's code it belongs."""

from __future__ import annotations

import os
import traceback

import torch

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
)


class FuseError(RuntimeError):
    """A function or a graph cannot be fused. The message says why, and at which line."""

    _call: int | None = None  # which recorded call is at fault, while its line is not known


def at_users_line(reason: str) -> FuseError:
    if not torch.compiler.is_dynamo_compiling():  # Dynamo adds the line itself
        for frame in reversed(traceback.extract_stack()):
            if not frame.filename.startswith(_LIBRARIES):
                reason += f'\n  File "{frame.filename}", line {frame.lineno}, in {frame.name}'
                reason += f"\n    {frame.line}" if frame.line else ""
                break
    return FuseError(f"fuse: {reason}")
