"""Measures how much each column of a model's weights matters: the mean square of its input."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from . import _mixture
from ._linear import is_conv1d


class _Squares:
    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.counts: dict[str, Any] = {}

    def _add(self, name: str, sums: Tensor, counts: Any) -> None:
        self.sums[name] = self.sums.get(name, 0) + sums
        self.counts[name] = self.counts.get(name, 0) + counts

    def before_layer(self, prefix: str, layer: Module, args: Any, kwargs: Any) -> None:
        x = (*args, *kwargs.values())[0]
        rows = x.reshape(-1, x.shape[-1]).float()
        self._add(prefix + "weight", rows.square().sum(0), len(rows))

    def before_experts(self, prefix: str, module: Any, args: Any, kwargs: Any) -> None:
        named = dict(zip(("hidden_states", "top_k_index"), args, strict=False)) | kwargs
        x, ids = named["hidden_states"], named["top_k_index"]
        names = _mixture.stack_names(module)
        chosen = ids.flatten()[:, None] == torch.arange(
            len(getattr(module, names[0])), device=x.device
        )
        inputs = x.repeat_interleave(ids.shape[-1], 0), _mixture.activations(module, x, ids)
        for name, rows in zip(names, inputs, strict=True):
            self._add(
                prefix + name, chosen.T.float() @ rows.float().square(), chosen.sum(0)[:, None]
            )

    def means(self) -> dict[str, Tensor]:
        """An expert that was never chosen gets ones."""
        means = {name: sums / self.counts[name] for name, sums in self.sums.items()}
        return {name: mean.nan_to_num(1.0).cpu() for name, mean in means.items()}


def measure_importance(
    model: Module, batches: Iterable[Tensor | Mapping[str, Any]]
) -> dict[str, Tensor]:
    """Runs the model, and gives the `importance` of `quantize_model`, by the weights' names.

    Args:
        batches: each is the model's first argument, such as token ids, or its keywords.
    """
    squares = _Squares()
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for path, module in model.named_modules():
            is_layer = isinstance(module, Linear) or is_conv1d(type(module))
            if is_layer or (_mixture.stack_names(module) and not _mixture.is_batched(module)):
                note = squares.before_layer if is_layer else squares.before_experts
                hook = functools.partial(note, path and path + ".")
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for batch in batches:
            model(**batch) if isinstance(batch, Mapping) else model(batch)
    if not squares.sums:
        raise ValueError("measure_importance: batches is empty, or reached no linear layer")
    return squares.means()
