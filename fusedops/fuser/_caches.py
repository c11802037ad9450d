"""The bound on everything that `fuse` remembers."""

from __future__ import annotations

from typing import Any

_MOST_KEPT = 1024


def keep(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    """A program that sees ever new sizes must not grow without bound."""
    if len(cache) >= _MOST_KEPT:
        cache.clear()
    cache[key] = value
    return value
