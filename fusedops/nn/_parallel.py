"""Tensor parallelism under `parallelize_module`, with each rank holding its own packed shard.

torch's styles shard parameters and replicate buffers. So a layer notes which style it meets, and
cuts its replicated buffers itself when the style adds its hooks.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ._holder import Holder
from ._settings import BUFFER

_STYLES = "torch.distributed.tensor.parallel.style"
_OUTPUTS, _INPUTS = 0, 1  # the dimensions of a weight


def _dtensors() -> Any:
    """Importing it takes a second, and without it there is no DTensor."""
    return sys.modules.get("torch.distributed.tensor")


def _is_dtensor(value: Any) -> bool:
    return bool(_dtensors()) and isinstance(value, _dtensors().DTensor)


class Shard(NamedTuple):
    mesh: Any
    dim: int
    size: int  # of the whole weight, along `dim`

    def range_of(self, rank: int) -> tuple[int, int]:
        """The start and length that DTensor gives a rank."""
        most = -(-self.size // self.mesh.size())
        start = min(rank * most, self.size)
        return start, min(most, self.size - start)

    @property
    def name(self) -> str:
        return f"shard {self.mesh.get_local_rank()} of {self.mesh.size()} along {self.dim}"

    def _local(self, tensor: Any, placement: Any, gradient: Any = None) -> Tensor:
        api = _dtensors()
        if not _is_dtensor(tensor):
            tensor = api.DTensor.from_local(tensor, self.mesh, [api.Replicate()])
        placed = tensor.redistribute(self.mesh, [placement])
        return placed.to_local(grad_placements=[gradient or placement])

    def linear(self, product: Callable[..., Tensor], x: Tensor, bias: Tensor | None) -> Tensor:
        api, last = _dtensors(), x.dim() - 1
        if self.dim == _INPUTS:
            sums = product(self._local(x, api.Shard(last)), None)
            partial = api.DTensor.from_local(sums, self.mesh, [api.Partial()])
            return partial if bias is None else partial + bias.to(sums.dtype)
        bias = None if bias is None else self._local(bias, api.Shard(0))
        own = product(self._local(x, api.Replicate(), api.Partial()), bias)
        whole = torch.empty(*x.shape[:-1], self.size, device="meta")
        return api.DTensor.from_local(
            own, self.mesh, [api.Shard(last)], shape=whole.shape, stride=whole.stride()
        )

    def embedding(self, look_up: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        api, (start, length) = _dtensors(), self.range_of(self.mesh.get_local_rank())
        ids = self._local(ids, api.Replicate())
        is_elsewhere = (ids >= 0) & (ids < self.size) & ((ids < start) | (ids >= start + length))
        rows = look_up((ids - start).masked_fill(is_elsewhere, 0))
        own = rows.masked_fill(is_elsewhere[..., None], 0)
        return api.DTensor.from_local(own, self.mesh, [api.Partial()])


class Shardable(Holder):
    _sharded_dim = _OUTPUTS

    def _as_bytes(self) -> None:
        """gloo cannot broadcast FP8."""
        narrow = {
            name: own
            for name, own in self._buffers.items()
            if own is not None and own.itemsize == 1
        }
        self._hidden_dtypes = {name: own.dtype for name, own in narrow.items()}
        self._buffers.update({name: own.view(torch.uint8) for name, own in narrow.items()})

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") == _STYLES:  # all that most styles ask of us
            self._as_bytes()
        return super().named_parameters(*args, **kwargs)

    def register_parameter(self, name: str, param: Any) -> None:
        if name == "weight" and _is_dtensor(param) and param.placements[0].is_shard():
            self._sharded_dim = param.placements[0].dim
            self._as_bytes()
        else:
            super().register_parameter(name, param)

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        if (dtypes := vars(self).pop("_hidden_dtypes", None)) is not None:
            buffers: Any = {BUFFER + name: own for name, own in self._tensors().items()}
            for name, own in buffers.items():
                self._buffers[name] = own.to_local().view(dtypes.get(name, own.dtype))
            self._keep_shard(own.device_mesh)
        return super().register_forward_pre_hook(*args, **kwargs)

    def _keep_shard(self, mesh: Any) -> None:
        weight, dim = self.packed_weight, self._sharded_dim
        shard = Shard(mesh, dim, weight.shape[dim])
        try:
            for rank in range(mesh.size()):  # so that all ranks fail, or none
                weight.to("meta").narrow(dim, *shard.range_of(rank))
        except RuntimeError as error:
            raise ValueError(
                f"{self._axes[dim]} is {shard.size}, which {mesh.size()} ranks cannot share in "
                f"whole blocks of {weight.format} ({error})"
            ) from None
        own = weight.narrow(dim, *shard.range_of(mesh.get_local_rank()))
        self._hold(*self._spelled(tree_map(torch.clone, own)))
        self._shard = shard
