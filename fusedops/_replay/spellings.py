"""How a fused function says what an op of torch does. Each takes the op's own arguments."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

_MOST_TERMS = 16

_FUNCTIONS = (
    "add sub rsub mul div neg abs pow reciprocal sqrt rsqrt exp log log1p sin cos tanh erf floor "
    "sigmoid relu clamp clamp_min clamp_max minimum maximum where masked_fill "
    "eq ne lt le gt ge bitwise_and bitwise_or bitwise_not mean amax cat stack clone rms_norm"
)
_METHODS = "expand permute transpose t unsqueeze squeeze select split split_with_sizes unbind"


def _method(name: str) -> Callable[..., Any]:
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def _cast(x: Any, dtype: Any = None, device: Any = None, **layout: Any) -> Any:
    """The caller compares the result's layout and device with the recorded ones."""
    return x.to(dtype or x.dtype).clone(memory_format=layout.get("memory_format"))


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


def _sum(x: Any, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    """A short sum, as over a token's experts, is written out. That works along any axis."""
    is_short = dims and len(dims) == 1 and x.ndim and 0 < x.shape[dims[0]] <= _MOST_TERMS
    if not is_short or dtype or x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return x.sum(dims, keepdim, dtype=dtype)
    total = functools.reduce(operator.add, x.float().unbind(dims[0])).to(x.dtype)
    return total.unsqueeze(dims[0]) if keepdim else total


SPELLINGS: dict[str, Callable[..., Any]] = {
    f"aten::{name}": function
    for name, function in {
        **{name: getattr(torch, name) for name in _FUNCTIONS.split()},
        **{name: getattr(F, name) for name in ("silu", "gelu", "softplus")},
        **{name: _method(name) for name in _METHODS.split()},
        **dict.fromkeys(("view", "_unsafe_view"), _method("reshape")),
        "_to_copy": _cast,
        "slice": _slice,
        "sum": _sum,
        "_softmax": lambda x, dim, widens: x.softmax(dim, torch.float32 if widens else None),
        "layer_norm": lambda *args: F.layer_norm(*args[:5]),
    }.items()
}
# Composite ops that are not taken apart, since they fuse as they are.
KEPT_WHOLE = ("aten::layer_norm", "aten::rms_norm")
