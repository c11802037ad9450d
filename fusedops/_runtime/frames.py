"""Keeps Dynamo from compiling our internals when they run between two graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def runs_uncompiled(function: Function) -> Function:
    """Unlike `torch.compiler.disable`, this imports nothing, costs nothing and allows inlining."""
    with contextlib.suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
