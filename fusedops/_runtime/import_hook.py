"""Runs our side of an integration when, and only if, its host module is imported."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _import_follower(follower: str) -> None:
    try:
        importlib.import_module(follower)
    except Exception as error:  # our failure must not break the host's import
        warnings.warn(
            f"{follower} does not work with the versions installed: {error!r}", stacklevel=2
        )


class _Finder:
    def __init__(self, host: str, follower: str) -> None:
        self.host, self.follower = host, follower
        self.searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self.host or self.searching:
            return None
        self.searching = True  # the other finders do the search
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_follow(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == self.host:  # a loader may serve several modules
                    _import_follower(self.follower)

            spec.loader.exec_module = execute_and_follow
        return spec


def import_after(host: str, follower: str) -> None:
    if host in sys.modules:
        _import_follower(follower)
    else:
        sys.meta_path.insert(0, _Finder(host, follower))
