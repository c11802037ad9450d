"""Makes other libraries run on fusedops. A host is imported only when it is enabled."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Iterable
from types import TracebackType
from typing import Any

from torch.torch_version import TorchVersion

from fusedops._runtime.hooks import Hook
from fusedops.nn._recipe import Recipe, Request

__all__ = ["UnsupportedHostError", "disable", "enable", "is_enabled", "quantization_config"]

_OLDEST = {"diffusers": "0.43", "transformers": "5.17"}
_lock = threading.RLock()
# By host: the calls of `enable` that are in effect, and the hooks that they share.
_requests: dict[str, list[enable]] = {"diffusers": [], "transformers": []}
_hooks: dict[str, list[Hook]] = {}


class UnsupportedHostError(RuntimeError):
    """This version of the host has a function that fusedops does not recognise."""


def _requests_for(name: str) -> list[enable]:
    if name not in _requests:
        raise ValueError(f"name is {name!r}, but must be one of {', '.join(_requests)}")
    return _requests[name]


def _hooks_for(name: str) -> list[Hook]:
    def keeps_packed() -> bool:
        return any(request._is_packed for request in _requests[name])

    try:
        version = importlib.import_module(name).__version__
    except ImportError as error:
        raise ImportError(f"{name} cannot be imported ({error}): pip install {name}") from error
    try:
        if TorchVersion(version) < f"{_OLDEST[name]}.dev0":
            raise ValueError("it is too old")
        return importlib.import_module(f"._{name}", __name__).hooks(keeps_packed)
    except Exception as error:  # a host that has changed may raise anything
        raise UnsupportedHostError(
            f"fusedops does not recognise {name} {version}: {error}. It needs {name} "
            f"{_OLDEST[name]} or later. Nothing was replaced."
        ) from error


def _set_requests(name: str, requests: list[enable]) -> None:
    if requests and name not in _hooks:
        _hooks[name] = _hooks_for(name)
        for hook in _hooks[name]:
            hook.install()
    for hook in () if requests else _hooks.pop(name, ()):
        hook.remove()
    _requests[name] = requests


class enable:
    """Makes "diffusers" or "transformers" read quantized weights with fusedops, in the process.

    It takes effect at once; in diffusers, also for models that are already loaded. As a context
    manager it lasts to the end of the block. Blocks may overlap, as those of two threads do.

    Args:
        packed: a quantized checkpoint is loaded into the layers of `fusedops.nn`. Without it,
            transformers' models are dense, and diffusers' keep the host's own quantized layers.

    Raises:
        ImportError: the host is not installed.
        UnsupportedHostError: one of the host's functions has changed. Nothing is replaced.
    """

    def __init__(self, name: str, *, packed: bool = False) -> None:
        with _lock:
            self._name, self._is_packed, self._is_over = name, packed, False
            self._earlier = _requests_for(name)
            _set_requests(name, [*self._earlier, self])

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with _lock:
            self._is_over = True
            known = dict.fromkeys([*self._earlier, *_requests[self._name]])  # despite a `disable`
            _set_requests(self._name, [request for request in known if not request._is_over])


def disable(name: str) -> None:
    """Give the host its own functions back. Models that were loaded packed keep working."""
    with _lock:
        _requests_for(name)
        _set_requests(name, [])


def is_enabled(name: str) -> bool:
    """Whether `enable(name)` is in effect."""
    return bool(_requests_for(name))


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
    """For a host's `from_pretrained`: `nn.quantize_model`, while a dense checkpoint loads.

    It needs `enable(host, packed=True)`. The dense model never has to fit in memory.
    """
    Recipe(str(format), group_size, symmetric, nested)
    skip = [skip] if isinstance(skip, str) else list(skip)
    layers = {"skip": skip, "experts": experts, "embeddings": embeddings}
    options = {"group_size": group_size, "symmetric": symmetric, "nested": nested}
    return Request({"quantize": {"format": format, **options, **layers}})
