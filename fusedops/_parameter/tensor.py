"""The tensor subclass. Its sizes and strides are those of a view of the dense weight."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from fusedops._core.checks import BadArgument
from fusedops._formats.weight import PackedWeight

from .packing import Packing

_aten = torch.ops.aten
# By op: a function of its arguments, which returns None to leave the call to the dense values.
RULES: dict[Any, Callable[..., Any]] = {}
# By trait: the same, for every other op that has it. These get the op first.
GENERAL_RULES: dict[Callable[[Any], bool], Callable[..., Any]] = {}


def rule(*ops: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def _strides_of(shape: Any) -> list[int]:
    return [math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape))]


class PackedTensor(Tensor):
    """Acts as the dense weight. A write that changes its values makes it dense."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_hf_initialized = True  # transformers' initialisers pass it by
    packing: Packing
    is_whole: bool  # it is no view

    @staticmethod
    def __new__(cls: Any, source: Any, requires_grad: bool = False, **_: Any) -> Any:
        """accelerate copies a parameter by calling its class."""
        return Parameter(source, requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @staticmethod
    def on(packing: Packing, *view: Any) -> PackedTensor:
        """`view` has the sizes, strides, offset and dtype of a view."""
        shape = packing.layout.shape
        whole = shape, _strides_of(shape), 0, packing.layout.dtype
        sizes, strides, offset, dtype = view or whole
        tensor = Tensor._make_wrapper_subclass(
            PackedTensor, sizes, strides, offset, dtype=dtype, device=packing.device
        )
        is_whole = (list(sizes), list(strides), offset, dtype) == whole
        # Tracers follow a subclass's tensors only as its attributes.
        vars(tensor).update(packing.tensors, packing=packing, is_whole=is_whole)
        return tensor

    def viewed_as(self, like: Tensor) -> PackedTensor:
        view = like.shape, like.stride(), like.storage_offset(), like.dtype
        with torch.inference_mode(self.is_inference()):  # a view has its base's version counter
            return PackedTensor.on(self.packing, *view)

    def view_in(self, values: Tensor, skipped: int = 0) -> Tensor:
        """This view, taken from `values`: the dense weight without its first elements."""
        if self.is_whole:
            return values
        flat, offset = values.view(-1).view(self.dtype), int(self.storage_offset()) - skipped
        return flat.as_strided(self.shape, self.stride(), flat.storage_offset() + offset)

    def as_packing(self) -> Packing | None:
        """Its values as a packing, if it is a slice between blocks, or that transposed."""
        packing = self.packing
        if packing.dense is not None or packing.low_rank:
            return None
        if self.is_whole:
            return packing
        whole, sizes, strides = packing.layout.shape, [*self.shape], [*self.stride()]
        if is_turned := strides != _strides_of(whole) and self.dim() > 1:
            sizes[-2:], strides[-2:] = sizes[:-3:-1], strides[:-3:-1]
        if strides != _strides_of(whole) or self.dtype != packing.layout.dtype:
            return None
        offset = int(self.storage_offset())
        try:
            for dim, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
                start, offset = divmod(offset, stride)
                if start + size > whole[dim]:
                    return None
                packing = packing if size == whole[dim] else packing.narrow(dim, start, size)
        except BadArgument:
            return None
        layout = packing.layout._replace(is_transposed=packing.layout.is_transposed != is_turned)
        return Packing(layout, packing.tensors)

    def decoded(self) -> Tensor:
        """For a view of some rows or experts, only these are decoded."""
        packing, whole = self.packing, self.packing.layout.shape
        is_part = not self.is_whole and self.numel() and self.dtype == packing.layout.dtype
        if is_part and packing.dense is None and not packing.low_rank:
            step, offset = _strides_of(whole)[0], int(self.storage_offset())
            reach = sum((size - 1) * by for size, by in zip(self.shape, self.stride(), strict=True))
            first, last = offset // step, (offset + reach) // step
            rows = PackedTensor.on(
                packing,
                [last + 1 - first, *whole[1:]],
                _strides_of(whole),
                first * step,
                self.dtype,
            ).as_packing()
            if rows:
                return self.view_in(rows.mapped(Tensor.contiguous).values(), first * step)
        return self.view_in(packing.values())

    def memory(self) -> Tensor:
        """Makes the weight dense, for all its views, and returns this one's values."""
        if self.packing.dense is None:
            with torch.inference_mode(False), torch.no_grad():
                self.packing.dense = self.packing.values()
        return self.view_in(self.packing.dense)

    def unwrap(self) -> None:
        """Becomes a plain tensor, unless autograd or DDP is holding on to it as it is."""
        values = self.memory()
        is_free = self._use_count() == 1 and not self._backward_hooks  # type: ignore[attr-defined]
        if is_free or not self.requires_grad:
            assign(self, values)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in RULES and (result := RULES[op](*args, **kwargs)) is not None:
            return result
        for has_trait, general in GENERAL_RULES.items():
            if has_trait(op):
                return general(op, *args, **kwargs)
        args, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs))
        return op(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        view = None if self.is_whole else (self.storage_offset(), self.dtype)
        is_written = self.packing.dense is not None
        return [*self.packing.tensors, *["written"] * is_written], (self.packing.layout, view)

    @property
    def written(self) -> Tensor | None:
        return self.packing.dense

    @staticmethod
    def __tensor_unflatten__(tensors: Any, context: Any, sizes: Any, strides: Any) -> PackedTensor:
        layout, view = context
        packing = Packing(layout, {key: tensors[key] for key in tensors if key != "written"})
        packing.dense = tensors.get("written")
        return PackedTensor.on(packing, *(sizes, strides, *view) if view else ())

    # What follows does not pass through ops.

    @property
    def data(self) -> Tensor:
        return self.viewed_as(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        assign(self, value)

    def data_ptr(self) -> Any:
        """Hosts find ties by it. While packed it is no integer, so nothing can read through it."""
        return self.packing.serial + 0.5 if self.packing.dense is None else self.memory().data_ptr()

    def storage(self) -> Any:
        """safetensors asks for it, before it reads through `data_ptr`."""
        return self.memory().storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.memory().__dlpack__(*args, **kwargs)

    def share_memory_(self) -> Any:
        self.packing.mapped(Tensor.share_memory_)
        return self

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        packing = self.as_packing()
        held = packing.tensors.values() if packing else ()
        return sum(tensor.nbytes for tensor in held) or self.numel() * self.itemsize

    def element_size(self) -> Any:
        """A fraction, from which hosts work out a model's memory."""
        return self.nbytes / max(self.numel(), 1)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decoded().numpy(force=force)
        array.flags.writeable = self.packing.dense is not None
        return array

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        kind = self.packing.format if self.packing.dense is None else "dense"
        return f"PackedTensor({kind}, shape={[*self.shape]}, {self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: Any) -> Tensor:
        with torch.no_grad():
            copied = self.clone()
        copied = Parameter(copied, False) if isinstance(self, Parameter) else copied
        copied._is_hf_initialized = True  # type: ignore[attr-defined]
        copied.grad = copy.deepcopy(self.grad, memo)
        return copied.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_parameter = isinstance(self, Parameter)
        if packing := self.as_packing():
            _, dtype, is_transposed = packing.layout
            weights = packing.mapped(Tensor.contiguous).weights
            held = weights, dtype, is_transposed, packing.orders
            return unpickled, (*held, is_parameter, self.requires_grad)
        values = self.decoded().detach()
        plain = Parameter(values, self.requires_grad) if is_parameter else values
        return plain.__reduce_ex__(protocol)

    @property
    def _fsdp_flattened(self) -> bool:
        """FSDP 1 asks this of every parameter, before it joins them into one dense tensor."""
        raise ValueError(
            "FullyShardedDataParallel would make packed weights dense: use fully_shard"
        )


def unpickled(
    weights: list[PackedWeight],
    dtype: torch.dtype,
    is_transposed: bool,
    orders: dict[str, Tensor],
    is_parameter: bool,
    requires_grad: bool,
) -> Tensor:
    """Pickles name this function."""
    tensor = PackedTensor.on(Packing.of(weights, dtype, is_transposed, **orders))
    return Parameter(tensor, requires_grad) if is_parameter else tensor


def frozen(packing: Packing) -> Any:
    with torch.inference_mode(False):
        return Parameter(PackedTensor.on(packing), requires_grad=False)


def assign(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`, where either may be packed. Whoever shares `tensor` sees it."""
    if isinstance(value, PackedTensor) and value.packing.dense is not None:
        value = value.memory()
    with torch.inference_mode(value.is_inference()):
        is_parameter = isinstance(tensor, Parameter)
        new: Any = Parameter(value, False) if is_parameter else value.detach()
        new.requires_grad_(tensor.requires_grad)
    if tensor.requires_grad and tensor.grad is not None and tensor.shape == new.shape:
        new.grad = tensor.grad.to(new.device, new.dtype)
    new._is_hf_initialized = True
    # torch.utils.swap_tensors refuses a tensor that has a view, or that was ever compiled.
    tensor.__class__, new.__class__ = new.__class__, tensor.__class__
    tensor.__dict__, new.__dict__ = new.__dict__, tensor.__dict__
    torch._C._swap_tensor_impl(tensor, new)


def _may_take_memory_of(tensor: Tensor, source: Tensor) -> bool:
    """`dense.data = packed` asks this and then takes the storage, which must hold the values."""
    if isinstance(source, PackedTensor) and not isinstance(tensor, PackedTensor):
        with _disable_current_modes():
            Tensor.data.__set__(source, source.memory())  # type: ignore[attr-defined]
    return _aten._has_compatible_shallow_copy_type.default.decompose(tensor, source)


_library = torch.library.Library("aten", "IMPL")
# Only subclasses have this key, and it comes before the op is taken apart.
_library.impl("_has_compatible_shallow_copy_type", _may_take_memory_of, "PythonTLSSnapshot")
torch.serialization.add_safe_globals([unpickled])
