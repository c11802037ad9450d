"""Checking a host's functions, and replacing them."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops._runtime.paths import force_path


class UnsupportedHostError(RuntimeError):
    """This version of the host has a function that fusedops does not recognise."""


class Patch(NamedTuple):
    module: str
    path: str  # a function, or a class and its method
    parameters: str
    # Takes the host's module, then the call's arguments. NotImplemented leaves a call to the host.
    serve: Callable[..., Any]
    # Calls a function on a small sample. Theirs and ours must agree.
    probe: Callable[[ModuleType, Callable[..., Any]], Tensor]
    copies: Sequence[str] = ()  # modules that import the function by name
    needs: str | None = None  # an optional dependency, without which the host cannot use it


class Applied(NamedTuple):
    owner: Any  # a module, a class or a dict
    name: Any
    theirs: Any  # None for a key that the dict lacked
    ours: Any

    def _set(self, value: Any) -> None:
        if not isinstance(self.owner, dict):
            setattr(self.owner, self.name, value)
        elif value is None:
            del self.owner[self.name]
        else:
            self.owner[self.name] = value

    def do(self) -> None:
        self._set(self.ours)

    def undo(self) -> None:
        held = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        if held.get(self.name) is self.ours:  # or someone has wrapped it since
            self._set(self.theirs)
        function = getattr(self.ours, "__func__", self.ours)
        if hasattr(function, "is_serving"):
            function.is_serving = False


def _until_undone(theirs: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
    """The host may import our function by name, and so keep it after `disable`."""

    @functools.wraps(theirs)
    def ours(*args: Any, **kwargs: Any) -> Any:
        is_serving = ours.is_serving  # type: ignore[attr-defined]
        return wrapper(theirs, *args, **kwargs) if is_serving else theirs(*args, **kwargs)

    ours.is_serving = True  # type: ignore[attr-defined]
    return ours


def replacing(owner: Any, name: str, wrapper: Callable[..., Any]) -> Applied:
    """`wrapper` takes the host's function, and then that function's first parameters."""
    held = vars(owner)[name]
    is_method = isinstance(held, staticmethod | classmethod)
    theirs = held.__func__ if is_method else held
    wanted = [
        parameter.name
        for parameter in inspect.signature(wrapper).parameters.values()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ][1:]
    if (found := [*inspect.signature(theirs).parameters])[: len(wanted)] != wanted:
        raise ValueError(f"{name} takes ({', '.join(found)}), not ({', '.join(wanted)})")
    ours = _until_undone(theirs, wrapper)
    return Applied(owner, name, held, type(held)(ours) if is_method else ours)


def has_kernels(tensor: Tensor) -> bool:
    """Elsewhere our reference would be no faster than the host."""
    return tensor.is_cpu or (tensor.is_cuda and not torch.version.hip)


def sample_bytes(*shape: int) -> Tensor:
    """Small enough to be finite as any float. They leave the random generator alone."""
    count = torch.Size(shape).numel()
    return (torch.arange(count, device="cpu") * 37 % 59).to(torch.uint8).view(shape)


def _replacement(patch: Patch, module: ModuleType, theirs: Callable[..., Any]) -> Any:
    def wrapper(theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = patch.serve(module, *args, **kwargs)
        return theirs(*args, **kwargs) if result is NotImplemented else result

    return _until_undone(theirs, wrapper)


def _prepare(patch: Patch) -> list[Applied]:
    module = importlib.import_module(patch.module)
    *classes, name = patch.path.split(".")
    owner = functools.reduce(getattr, classes, module)
    theirs = getattr(owner, name)
    found = ", ".join(inspect.signature(theirs).parameters)
    if found != patch.parameters:
        raise ValueError(f"it takes ({found}), not ({patch.parameters})")
    ours = _replacement(patch, module, theirs)
    with (
        torch.device("cpu"),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        force_path("auto"),
    ):
        expected, actual = patch.probe(module, theirs), patch.probe(module, ours)
    tolerance = expected.abs().max().item() / 64  # hosts round in 16 bits along the way
    if not tolerance > 0:
        raise ValueError("it gives no values to compare")
    is_alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not (is_alike and torch.allclose(actual, expected, rtol=0, atol=tolerance)):
        raise ValueError("it gives other values")
    copies = map(importlib.import_module, patch.copies)
    owners = [owner, *(copy for copy in copies if getattr(copy, name, None) is theirs)]
    return [Applied(each, name, theirs, ours) for each in owners]


def release_of(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)[:2]))


def version_of(host: str) -> str:
    try:
        return importlib.import_module(host).__version__
    except ImportError as error:
        raise ImportError(f"{host} cannot be imported ({error}): pip install {host}") from error


def prepare_all(host: str, tested: str, patches: Sequence[Patch]) -> list[Applied]:
    """A release before the tested one gets the patches that fit it."""
    version, prepared = version_of(host), []
    for patch in patches:
        if patch.needs and importlib.util.find_spec(patch.needs) is None:
            continue
        try:
            prepared += _prepare(patch)
        except Exception as error:
            if release_of(version) >= release_of(tested):
                raise UnsupportedHostError(
                    f"fusedops does not recognise {patch.module}.{patch.path} in {host} {version}: "
                    f"{error}. It is tested with {host} {tested}. Nothing was replaced."
                ) from error
    if not prepared:
        raise UnsupportedHostError(
            f"{host} {version} has no function that fusedops replaces. It is tested with {host} "
            f"{tested} and the gguf package."
        )
    return prepared
