"""Makes other libraries run on fusedops. A host is imported only when it is enabled."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Iterable
from types import TracebackType
from typing import Any

from fusedops.nn._recipe import Recipe

from ._patching import Applied, UnsupportedHostError, version_of

__all__ = ["UnsupportedHostError", "disable", "enable", "is_enabled", "quantization_config"]

# Each host's adapters, which build on one another. A host's level is how many are in effect.
_ADAPTERS = {"diffusers": ["._diffusers"], "transformers": ["._transformers", "._packed"]}
_lock = threading.RLock()
_applied: dict[str, list[list[Applied]]] = {name: [] for name in _ADAPTERS}


def _level_of(name: str) -> int:
    if name not in _ADAPTERS:
        raise ValueError(f"name is {name!r}, but must be one of {', '.join(_ADAPTERS)}")
    return len(_applied[name])


def _prepared(name: str, adapter: str) -> list[Applied]:
    version = version_of(name)
    try:
        return importlib.import_module(adapter, __name__).prepare()
    except (AttributeError, ImportError, KeyError, ValueError) as error:
        raise UnsupportedHostError(
            f"fusedops cannot keep weights packed in {name} {version}: {error}. That needs "
            f"{name} 5.17 or later. Nothing was replaced."
        ) from error


def _set_level(name: str, level: int) -> None:
    applied, before = _applied[name], _level_of(name)
    try:
        for adapter in _ADAPTERS[name][before:level]:
            applied.append(_prepared(name, adapter))
            for patch in applied[-1]:
                patch.do()
    except BaseException:
        level = before
        raise
    finally:
        while len(applied) > level:
            for patch in applied.pop():
                patch.undo()


class enable:
    """Replace the dequantize functions of "diffusers" or "transformers", in the whole process.

    It takes effect at once, also for models that are already loaded. As a context manager it
    restores the previous state.

    Args:
        packed: transformers' `from_pretrained` keeps a quantized checkpoint's weights packed, in
            the layers of `fusedops.nn`. diffusers always keeps them packed.

    Raises:
        ImportError: the host is not installed.
        UnsupportedHostError: one of the host's functions has changed. Nothing is replaced.
    """

    def __init__(self, name: str, *, packed: bool = False) -> None:
        with _lock:
            self._name, self._previous = name, _level_of(name)
            _set_level(name, max(self._previous, len(_ADAPTERS[name]) if packed else 1))

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with _lock:
            _set_level(self._name, self._previous)


def disable(name: str) -> None:
    """Give the host its own functions back. Models that were loaded packed keep working."""
    with _lock:
        _level_of(name)
        _set_level(name, 0)


def is_enabled(name: str) -> bool:
    """Whether `enable(name)` is in effect."""
    return _level_of(name) > 0


def quantization_config(
    format: str,
    *,
    group_size: int | None = None,
    skip: Iterable[str] | str = (),
    experts: bool = True,
    embeddings: bool = False,
    symmetric: bool = True,
    nested: bool = False,
) -> dict[str, Any]:
    """For transformers' `from_pretrained`: `nn.quantize_model`, while a dense checkpoint loads.

    It needs `enable("transformers", packed=True)`. The dense model never has to fit in memory.
    """
    Recipe(str(format), group_size, symmetric, nested)
    skip = [skip] if isinstance(skip, str) else list(skip)
    layers = {"skip": skip, "experts": experts, "embeddings": embeddings}
    options = {"group_size": group_size, "symmetric": symmetric, "nested": nested}
    return {"quant_method": "fusedops", "quantize": {"format": format, **options, **layers}}
