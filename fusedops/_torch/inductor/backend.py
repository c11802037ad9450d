"""`torch.compile(model, backend="fusedops")`: Inductor, after rewriting to our ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

from . import Rewrite, enable_lowerings, source_digest, warn_of_moved_api

# This hook runs before Inductor drops the casts that our patterns look for.
_HOOK = "joint_custom_pre_pass"
_REPORT = "fusedops.report"


class _RewritePass(CustomGraphPass):
    def __init__(self, earlier: Any, report: Callable[[Rewrite], object] | None) -> None:
        self.earlier = (
            list(earlier) if isinstance(earlier, list | tuple) else [earlier] * bool(earlier)
        )
        self.report = report

    def __call__(self, graph: torch.fx.Graph) -> None:
        for other in self.earlier:
            other(graph)
        try:
            from .patterns import rewrite_graph
        except ImportError as error:
            warn_of_moved_api(error)
        else:
            rewrite_graph(graph, self.report)

    def uuid(self) -> Any:
        """None turns the cache off: a hit would skip the report, or a pass without a uuid."""
        others = [
            other.uuid() if isinstance(other, CustomGraphPass) else None for other in self.earlier
        ]
        return None if self.report or None in others else (source_digest(), *others)


def _inductor(mode: str | None, options: dict[str, Any]) -> Any:
    return torch._TorchCompileInductorWrapper(mode, options, None)


def compile_graph(
    module: torch.fx.GraphModule,
    inputs: list[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    options = dict(options or {})
    report = options.pop(_REPORT, None)
    if report is not None and not callable(report):
        raise TypeError(
            f"options[{_REPORT!r}] is {report!r}, but must be a function, such as print"
        )
    enable_lowerings()
    options[_HOOK] = _RewritePass(options.get(_HOOK, getattr(config, _HOOK)), report)
    return _inductor(mode, options)(module, inputs)


# torch.compiler.reset() calls this, to drop the CUDA graphs of mode="reduce-overhead".
compile_graph.reset = lambda: _inductor("reduce-overhead", {}).reset()  # type: ignore[attr-defined]
