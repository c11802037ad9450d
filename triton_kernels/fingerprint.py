"""What a kernel's binary depends on, so that a build compiles only those that changed."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from types import FunctionType, ModuleType
from typing import Any

import triton.language as tl


@functools.cache
def _code_of(source: Any) -> tuple[str, list[str]]:
    """Without comments and docstrings; and the names in it."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(source)))
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return ast.dump(tree), sorted(
        {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    )


def _is_ours(module: str) -> bool:
    return module.startswith(str(__package__))


def fingerprint(value: Any, seen: set[Any]) -> str:
    """A function's or a module's code with all that it names in turn, or any other value's text."""
    value = getattr(value, "fn", value.value if isinstance(value, tl.constexpr) else value)
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        inner = ",".join(fingerprint(item, seen) for item in items)
        return f"{getattr(value, '_fields', '')}({inner})"
    if not isinstance(value, ModuleType | FunctionType | type):
        return repr(value)
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__
    if value in seen or not _is_ours(module):
        return value.__name__
    seen.add(value)
    code, names = _code_of(value)
    if isinstance(value, type):
        return code
    scope = vars(value) if isinstance(value, ModuleType) else value.__globals__
    return code + "".join(fingerprint(scope[name], seen) for name in names if name in scope)
