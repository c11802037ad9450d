"""One type for a weight in any packed format."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from fusedops._core.checks import BadArgument
from fusedops._core.symbolic import as_tensor
from fusedops._triton_kernels.facts.formats import ROWS

from .checking import Checked, Stored, find_row
from .cutting import narrowed
from .names import format_of, gguf_name
from .spelling import Respelled

_ops = torch.ops.fusedops


def _integers(names: Sequence[str], options: Sequence[Any]) -> list[Any]:
    for at, value in enumerate(options):
        if not isinstance(value, (int, torch.SymInt)) and not hasattr(value, "__index__"):
            name = names[at] if at < len(names) else "a size"
            raise BadArgument(f"{name} is {value!r}, but must be an integer")
    return [
        option if isinstance(option, torch.SymInt) else operator.index(option) + 0
        for option in options
    ]


def _made(caller: str, format: str, options: Sequence[Any], *tensors: Any) -> PackedWeight:
    try:
        row = find_row("qtype", format, only_blocks=True) if caller == "gguf" else ROWS[format]
        options = _integers(row.options, options)
        checked = Respelled(Stored.of(format, options, *tensors))
        if checked.is_row:
            raise BadArgument(f"the weight has shape {checked.shape}, but must be [..., N, K]")
    except BadArgument as error:
        raise RuntimeError(f"PackedWeight.{caller}: {error}") from None
    return wrap(Stored.of(format, options, *checked.tensors))


class PackedWeight:
    """A weight `[..., N, K]` as its checkpoint stores it: experts, output and input features.

    Each constructor takes the arguments of its dequantize function, as tensors or NumPy arrays. It
    checks them and copies nothing. A PackedWeight is a pytree, and no tensor.
    """

    __module__ = "fusedops"  # pickles name it
    _arguments: tuple[Any, ...]  # the fields of a Stored

    def __init__(self) -> None:
        raise TypeError("make a PackedWeight with a constructor, such as PackedWeight.gguf")

    @staticmethod
    def gguf(data: Tensor, qtype: str | int) -> PackedWeight:
        return _made("gguf", gguf_name(qtype), (), data)

    @staticmethod
    def bnb4(
        packed: Tensor,
        absmax: Tensor,
        code: Tensor,
        blocksize: int,
        shape: Sequence[int],
        nested_absmax: Tensor | None = None,
        nested_code: Tensor | None = None,
        nested_offset: Tensor | float | None = None,
    ) -> PackedWeight:
        tensors = (packed, absmax, as_tensor(nested_offset), code, nested_absmax, nested_code)
        return _made("bnb4", "bnb4", (blocksize, *shape), *tensors)

    @staticmethod
    def mxfp4(packed: Tensor, scales: Tensor) -> PackedWeight:
        return _made("mxfp4", "mxfp4", (), packed, scales)

    @staticmethod
    def nvfp4(
        packed: Tensor,
        scales: Tensor,
        global_scale: Tensor | float | None = None,
        divide: bool = False,
        high_first: bool = False,
        swizzled: bool = False,
    ) -> PackedWeight:
        tensors = (packed, scales, None, None, as_tensor(global_scale))
        return _made("nvfp4", "nvfp4", (divide, high_first, swizzled), *tensors)

    @staticmethod
    def gptq(
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor | None,
        g_idx: Tensor | None,
        bits: int,
        group_size: int,
        version: int = 1,
    ) -> PackedWeight:
        return _made("gptq", "gptq", (bits, group_size, version), qweight, scales, qzeros, g_idx)

    @staticmethod
    def awq(
        qweight: Tensor, scales: Tensor, qzeros: Tensor | None, group_size: int
    ) -> PackedWeight:
        return _made("awq", "awq", (group_size,), qweight, scales, qzeros)

    @staticmethod
    def pack_quantized(
        packed: Tensor,
        scales: Tensor,
        zero_points: Tensor | None,
        bits: int,
        group_size: int,
        columns: int,
        g_idx: Tensor | None = None,
    ) -> PackedWeight:
        """compressed-tensors' format. `g_idx` gives each column's group, as in GPTQ."""
        tensors = (packed, scales, zero_points, g_idx)
        return _made("pack_quantized", "pack_quantized", (bits, group_size, columns), *tensors)

    @staticmethod
    def mlx(
        packed: Tensor, scales: Tensor, biases: Tensor, bits: int, group_size: int
    ) -> PackedWeight:
        """MLX's affine format: `code * scale + bias`."""
        return _made("mlx", "mlx", (bits, group_size), packed, scales, biases)

    @staticmethod
    def affine(
        q: Tensor,
        scales: Tensor | float,
        zero_points: Tensor | float | None,
        block_size: Sequence[int],
    ) -> PackedWeight:
        """int8, FP8 and MXFP8. `block_size` is `[rows, columns]`, after any 1s for the stack."""
        if len(block_size) < 2 or any(size != 1 for size in block_size[:-2]):
            raise RuntimeError(
                f"PackedWeight.affine: block_size is {list(block_size)}, but must be "
                "[rows, columns], with only 1s before them"
            )
        device = getattr(q, "device", "cpu")
        parameters = [
            torch.full((), value, dtype=torch.float64, device=device)
            if isinstance(value, (int, float))
            else value
            for value in (scales, zero_points)
        ]
        return _made("affine", "affine", block_size[-2:], q, *parameters)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(checked_of(self).shape)

    @property
    def format(self) -> str:
        """Its name in `formats()`. Without data, "nf4" and "fp4" look alike, and are "bnb4"."""
        return format_of(Stored(*self._arguments))

    @property
    def device(self) -> torch.device:
        return self._arguments[0].device

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By the names of the constructor's arguments."""
        given = {part.name: self._arguments[part.slot] for part in ROWS[constructor_of(self)].parts}
        return {name: tensor for name, tensor in given.items() if tensor is not None}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def dequantize(
        self, dtype: torch.dtype = torch.float32, *, out: Tensor | None = None
    ) -> Tensor:
        """The dense weight, `[..., N, K]`. `out` must have this dtype."""
        if out is None:
            return _ops.dequantize_weight.default(*self._arguments, dtype)
        return _ops.dequantize_weight.out(*self._arguments, dtype, out=out)

    def to(self, device: torch.device | str | int) -> PackedWeight:
        """On another device. Its tensors keep their dtypes."""
        device = torch.device(device)  # refuses a dtype
        return _mapped(self, lambda tensor: tensor.to(device))

    def narrow(self, dim: int, start: int, length: int) -> PackedWeight:
        """As `Tensor.narrow`: between blocks, or anywhere along an axis that has one scale.

        The result shares memory with this weight, unless the format's layout forces a copy.
        """
        checked = checked_of(self)
        shape = list(checked.shape)
        try:
            if not -len(shape) <= dim < len(shape):
                raise BadArgument(f"dim is {dim}, which is out of range for shape {shape}")
            start += shape[dim] if start < 0 else 0
            if start < 0 or not 0 <= length <= shape[dim] - start:
                raise BadArgument(
                    f"start is {start} and length is {length}, but the size is {shape[dim]}"
                )
            stored, shape[dim] = narrowed(checked, dim % len(shape), start, length), length
            if Checked(stored).shape != shape:
                raise BadArgument(f"length is {length}, which ends inside a block")
        except BadArgument as error:
            raise RuntimeError(f"PackedWeight.narrow: {error}") from None
        return wrap(stored)

    def __getattr__(self, name: str) -> Tensor:
        """`torch.export` finds a pytree's tensors as attributes."""
        if name.startswith("_") or name not in self.tensors:
            raise AttributeError(f"a PackedWeight has no attribute {name!r}")
        return self.tensors[name]

    def __repr__(self) -> str:
        return f"PackedWeight({self.format}, shape={list(self.shape)}, device={self.device})"


def wrap(stored: Stored) -> PackedWeight:
    """Without checks: every op makes them again."""
    weight = object.__new__(PackedWeight)
    weight._arguments = tuple(stored)
    return weight


def from_named(format: str, options: Sequence[int], tensors: Mapping[str, Any]) -> Stored:
    """From tensors with the names of `PackedWeight.tensors`."""
    slots = {part.slot: tensors.get(part.name) for part in find_row("format", format).parts}
    return Stored.of(format, options, *(slots.get(slot) for slot in range(max(slots) + 1)))


def checked_of(weight: PackedWeight) -> Checked:
    return Checked(Stored(*weight._arguments))


def constructor_of(weight: PackedWeight) -> str:
    """Its name, or the GGUF type: what an op takes as `format`."""
    return Stored(*weight._arguments).format


def options_of(weight: PackedWeight) -> list[int]:
    return [*(weight._arguments[-1] or ())]


def _mapped(weight: PackedWeight, change: Callable[[Tensor], Tensor]) -> PackedWeight:
    tensors, context = _flatten(weight)
    return _unflatten([change(tensor) for tensor in tensors], context)


def _flatten(weight: PackedWeight) -> tuple[list[Tensor], list[Any]]:
    """Exported programs store the context as JSON."""
    tensors = weight.tensors
    return [*tensors.values()], [constructor_of(weight), [*tensors], options_of(weight)]


def _unflatten(tensors: Any, context: list[Any]) -> PackedWeight:
    format, names, options = context
    return wrap(from_named(format, options, dict(zip(names, tensors, strict=True))))


_pytree.register_pytree_node(
    PackedWeight,
    _flatten,
    _unflatten,
    serialized_type_name="fusedops.PackedWeight",
    flatten_with_keys_fn=lambda weight: (
        [(_pytree.GetAttrKey(name), tensor) for name, tensor in weight.tensors.items()],
        _flatten(weight)[1],
    ),
)
torch.serialization.add_safe_globals([PackedWeight])
