"""The one way in which fusedops changes another library that offers no table to register in."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple


class Hook(NamedTuple):
    """A change that is ready, but not yet made. So several can be checked before any is made."""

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

    def install(self) -> None:
        self._set(self.ours)

    def remove(self) -> None:
        held = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        if held.get(self.name) is self.ours:  # or someone has wrapped it since
            self._set(self.theirs)
        # The host may have imported our function by name, and so keeps calling it.
        function = getattr(self.ours, "__func__", self.ours)
        if hasattr(function, "is_serving"):
            function.is_serving = False


def _check_parameters(path: str, theirs: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    _, *ours = inspect.signature(wrapper).parameters.values()
    wanted = [each.name for each in ours if each.kind is each.POSITIONAL_OR_KEYWORD]
    found = [*inspect.signature(theirs).parameters]
    passes_more_on = len(ours) > len(wanted)
    if (found[: len(wanted)] if passes_more_on else found) != wanted:
        raise ValueError(f"{path} takes ({', '.join(found)}), not ({', '.join(wanted)})")


def wrapping(owner: Any, name: str, wrapper: Callable[..., Any]) -> Hook:
    """`wrapper` takes the host's function, and then that function's parameters, by their names.

    Raises ValueError if the function is gone, or takes others.
    """
    path = f"{owner.__name__}.{name}"
    held = inspect.getattr_static(owner, name, None)
    if held is None:
        raise ValueError(f"{path} is gone")
    is_method = isinstance(held, staticmethod | classmethod)
    theirs = held.__func__ if is_method else held
    _check_parameters(path, theirs, wrapper)

    @functools.wraps(theirs)
    def ours(*args: Any, **kwargs: Any) -> Any:
        is_serving = ours.is_serving  # type: ignore[attr-defined]
        return wrapper(theirs, *args, **kwargs) if is_serving else theirs(*args, **kwargs)

    ours.is_serving = True  # type: ignore[attr-defined]
    return Hook(owner, name, held, type(held)(ours) if is_method else ours)
