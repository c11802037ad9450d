"""`layer.weight`: a dense copy that is decoded when its values are first needed."""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from fusedops._formats.checking import Stored
from fusedops._formats.products import dense

# Methods and properties that need no values.
_METADATA = frozenset(
    [
        "shape",
        "size",
        "dim",
        "ndim",
        "ndimension",
        "numel",
        "nelement",
        "__len__",
        "dtype",
        "itemsize",
        "element_size",
        "nbytes",
        "is_floating_point",
        "is_complex",
        "device",
        "get_device",
        "is_cpu",
        "is_cuda",
        "is_meta",
        "layout",
        "is_sparse",
        "is_nested",
        "is_quantized",
        "requires_grad",
        "is_leaf",
        "grad",
        "grad_fn",
    ]
)


def _versions(stored: Stored) -> list[int]:
    return [own._version for own in stored if isinstance(own, Tensor) and not own.is_inference()]


class Values:
    """Decodes a weight once."""

    def __init__(self, stored: Stored, dtype: torch.dtype) -> None:
        self._stored, self._dtype, self._versions = stored, dtype, _versions(stored)
        self._values: Tensor | None = None

    def __call__(self) -> Tensor:
        if self._values is None:
            if _versions(self._stored) != self._versions:
                raise RuntimeError(
                    "the layer's buffers were changed between reading `weight` and using it; "
                    "`weight.clone()` keeps the earlier values"
                )
            with torch.inference_mode(False):  # or writes would not be counted
                self._values = dense(self._stored, self._dtype)
        return self._values


def _report_write() -> None:
    packages = [
        frame.f_globals.get("__package__") or ""
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    ]
    roots = [package.partition(".")[0] for package in packages]
    depth = next((at for at, root in enumerate(roots) if root not in ("fusedops", "torch")), 0)
    if roots[depth] == "peft":  # it would go on to drop the adapter that it believes merged
        raise RuntimeError(
            "an adapter cannot change a packed weight: call fusedops.nn.dequantize_model(model) "
            "first"
        )
    warnings.warn(
        "`weight` of a quantized layer is a copy, so this write does not change the layer; "
        "fusedops.nn.dequantize_model gives layers that can be written to",
        stacklevel=depth + 1,
    )


def _name_of(function: Any) -> tuple[str, str]:
    """Such as ("dtype", "__get__") or ("size", "size")."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", ""), name
    return name, name


def _plain(tree: Any) -> Any:
    return _pytree.tree_map_only(DenseCopy, lambda copy: copy._get(), tree)


def _is_view_of(result: Tensor, values: Tensor) -> bool:
    return torch._C._is_alias_of(result, values)  # type: ignore[attr-defined]


class DenseCopy(Tensor):
    """Acts as the tensor that `values` returns. It and its views report writes."""

    _get: Callable[[], Tensor]
    _is_decoded = False
    _detached_from: DenseCopy | None = None
    _is_hf_initialized = True  # transformers' initialisers pass it by

    @staticmethod
    def __new__(
        cls: type[DenseCopy],
        values: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> DenseCopy:
        copy = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        copy._get = values
        return copy

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """`Parameter(copy)` calls this on `copy.detach()`, and needs a result of `copy`'s type."""
        source = self._detached_from
        if not isinstance(source, DenseCopy):
            self._is_decoded = True
            return self._get().requires_grad_(requires_grad)
        torch.utils.swap_tensors(source, torch.nn.Parameter(source._get(), False))
        return torch.nn.Parameter(self._get(), requires_grad)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, access = _name_of(function)
        first = args[0] if args and isinstance(args[0], cls) else None
        if (
            first is not None
            and not first._is_decoded
            and name in _METADATA
            and access != "__set__"
        ):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})

        copies = [own for own in _pytree.tree_leaves((args, kwargs)) if isinstance(own, cls)]
        values = _plain(copies)
        before = [own._version for own in values if not own.is_inference()]
        result = function(*_plain(args), **_plain(kwargs or {}))
        for copy in copies:
            copy._is_decoded = True
        after = [own._version for own in values if not own.is_inference()]
        if after != before or (name, access) == ("data", "__set__"):
            _report_write()

        if first is None or type(result) is not Tensor or not _is_view_of(result, values[0]):
            return result
        if result is values[0]:
            return first
        view = cls(lambda: result, result.shape, result.dtype, result.device)
        view._is_decoded, view._detached_from = True, first if name == "detach" else None
        return view

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*_plain(args), **_plain(kwargs or {}))
