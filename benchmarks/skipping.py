"""A peer that is not installed, or lacks the op, is skipped."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import pytest


def call_or_skip(contenders: Mapping[str, Any], contender: str, problem: Any) -> Callable[[], Any]:
    try:
        call = contenders[contender](problem)
    except ImportError as error:
        pytest.skip(str(error))
    if call is None:
        pytest.skip(f"{contender} has no such op")
    return call
