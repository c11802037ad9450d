"""Makes other libraries dequantize with fusedops. A host is imported only when it is enabled."""

from __future__ import annotations

import importlib
import threading
from types import TracebackType

from ._patching import Applied, UnsupportedHostError, apply_all

__all__ = ["UnsupportedHostError", "disable", "enable", "is_enabled"]

_HOSTS = ("diffusers", "transformers")
_lock = threading.RLock()
_enabled: dict[str, list[Applied]] = {}


def _check_name(name: str) -> None:
    if name not in _HOSTS:
        raise ValueError(f"name is {name!r}, but must be one of {', '.join(_HOSTS)}")


class enable:
    """Replace the dequantize functions of "diffusers" or "transformers", in the whole process.

    It takes effect at once, also for models that are already loaded. As a context manager it
    restores the previous state.

    Raises:
        ImportError: the host is not installed.
        UnsupportedHostError: one of the host's functions has changed. Nothing is replaced.
    """

    def __init__(self, name: str) -> None:
        _check_name(name)
        self._name = name
        with _lock:
            self._was_enabled = name in _enabled
            if not self._was_enabled:
                adapter = importlib.import_module(f"._{name}", __name__)
                _enabled[name] = apply_all(name, adapter.TESTED_VERSION, adapter.PATCHES)

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not self._was_enabled:
            disable(self._name)


def disable(name: str) -> None:
    """Give the host its own functions back. Does nothing if it is not enabled."""
    _check_name(name)
    with _lock:
        for patch in _enabled.pop(name, []):
            patch.undo()


def is_enabled(name: str) -> bool:
    """Whether `enable(name)` is in effect."""
    _check_name(name)
    return name in _enabled
