"""Products and lookups by way of the dense weight: the references, and the routes for gradients."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops._core.checks import BadArgument

from .checking import Stored
from .spans import separable, spans, with_tensors
from .weight import wrap

_AT_ONCE = 2**26  # elements of the experts' matrices that are gathered or decoded together


def dense(stored: Stored, dtype: torch.dtype) -> Tensor:
    return torch.ops.fusedops.dequantize_weight.default(*stored, dtype)


def linear(x: Tensor, stored: Stored, bias: Tensor | None, batch_invariant: bool) -> Tensor:
    if not batch_invariant or x.numel() == 0:
        # With gaps in either of these, F.linear would round before it adds the bias.
        x, bias = x.contiguous(), None if bias is None else bias.contiguous()
        return F.linear(x, dense(stored, x.dtype), bias)
    # Every row meets the same kernel, and in fresh memory, whose alignment is always the same.
    weight = dense(stored, torch.float32)
    rows = [weight.mv(row.to(torch.float32, copy=True)) for row in x.reshape(-1, x.shape[-1])]
    sums = torch.stack(rows).view(*x.shape[:-1], len(weight))
    return (sums if bias is None else sums + bias).to(x.dtype)


class Chosen:
    """Stands for a packed stack or matrix, and decodes only what is indexed."""

    def __init__(self, stored: Stored, dtype: torch.dtype, is_transposed: bool) -> None:
        self._weight, self._dtype, self._is_transposed = wrap(stored), dtype, is_transposed
        experts, *matrix = self._weight.shape
        self.shape = torch.Size([experts, *(matrix[::-1] if is_transposed else matrix)])
        try:
            self._weight = separable(self._weight, 0)
            found = spans(self._weight, 0, experts, experts)
            self._names = [*found] if all(span == (0, experts) for span in found.values()) else []
        except BadArgument:  # bitsandbytes' blocks may run from one expert into the next
            self._names = []

    def __getitem__(self, ids: Tensor) -> Tensor:
        weight, held = self._weight, self._weight.tensors
        if self._names:
            tensors = {name: _rows_of(held[name], ids) for name in self._names}
            weight = with_tensors(weight, tensors, [ids.shape[0], *weight.shape[1:]])
        matrices = weight.dequantize(self._dtype)
        matrices = matrices if self._names else _rows_of(matrices, ids)
        return matrices.mT if self._is_transposed else matrices


def _rows_of(tensor: Tensor, ids: Tensor) -> Tensor:
    bits = getattr(torch, f"int{8 * tensor.itemsize}")  # FP8 cannot be indexed
    return tensor.view(bits)[ids].view(tensor.dtype)


def by_expert(
    x: Tensor,
    matrices: Tensor | Chosen,
    ids: Tensor,
    bias: Tensor | None = None,
    *,
    may_read_ids: bool = False,
) -> Tensor:
    """`x[i] @ matrices[ids[i]] + bias[ids[i]]`, or zeros for an id outside the stack.

    With `may_read_ids` it waits for them, and does about half the work. Otherwise no shape depends
    on the ids, as a compiler or a CUDA graph needs.
    """
    (experts, inner, outer), count = matrices.shape, ids.numel()
    if experts == 0 or count == 0:
        return x.new_zeros(*ids.shape, outer)
    x = x if x.dim() > ids.dim() else x.unsqueeze(-2).expand(*ids.shape, inner)
    is_known = (ids >= 0) & (ids < experts)
    chosen, order = torch.where(is_known, ids, 0).flatten().long().sort(stable=True)
    multiply = _in_fitted_bundles if may_read_ids else _in_equal_bundles
    sums = multiply(x.reshape(count, inner)[order], matrices, chosen)
    sums = (sums if bias is None else sums + bias[chosen])[order.argsort()].view(*ids.shape, outer)
    return torch.where(is_known[..., None], sums, 0)


def _in_equal_bundles(x: Tensor, matrices: Tensor | Chosen, chosen: Tensor) -> Tensor:
    """`chosen` is sorted. An expert with many rows has several bundles, and each decodes it."""
    (experts, inner, outer), count = matrices.shape, chosen.shape[0]
    size = (count + experts - 1) // experts
    place = (torch.arange(count, device=x.device) - torch.searchsorted(chosen, chosen)) % size
    bundle, bundles = (place == 0).cumsum(0) - 1, torch.sym_min(count, 2 * experts)
    rows = x.new_zeros(bundles, size, inner).index_put((bundle, place), x)
    owners = chosen.new_zeros(bundles).scatter(0, bundle, chosen)
    most = min(bundles, 2 * experts) if isinstance(bundles, int) else 2 * experts
    chunks = max(min(most, most * inner * outer // _AT_ONCE + 1), 1)
    parts = [
        part @ matrices[owner].to(x.dtype)
        for part, owner in zip(rows.tensor_split(chunks), owners.tensor_split(chunks), strict=True)
    ]
    return torch.cat(parts)[bundle, place]


def _in_fitted_bundles(x: Tensor, matrices: Tensor | Chosen, chosen: Tensor) -> Tensor:
    """`chosen` is sorted. Each expert is decoded once, with others that have about as many rows."""
    (experts, inner, outer), spare = matrices.shape, len(x)
    bounds = torch.searchsorted(chosen, torch.arange(experts + 1, device=x.device))
    counts, owners = bounds.diff().sort(descending=True, stable=True)
    sizes = [size for size in counts.tolist() if size]
    at_once = max(_AT_ONCE // max(inner * outer, 1), 1)
    sums, done = x.new_empty(spare + 1, outer), 0  # the padding's sums go to the spare row
    while done < len(sizes):
        count = sum(2 * size > sizes[done] for size in sizes[done : done + at_once])
        owner = owners[done : done + count]
        rows = bounds[owner, None] + torch.arange(sizes[done], device=x.device)
        rows = rows.where(rows < bounds[owner + 1, None], spare)
        sums[rows] = x[rows.clamp(max=spare - 1)] @ matrices[owner].to(x.dtype)
        done += count
    return sums[:spare]


def embedding(ids: Tensor, stored: Stored, dtype: torch.dtype) -> Tensor:
    table, bits = Chosen(stored, dtype, False), getattr(torch, f"int{8 * dtype.itemsize}")
    (rows, columns), flat = table.shape, ids.flatten()
    values = torch.full((flat.shape[0], columns), torch.nan, device=ids.device).to(dtype).view(bits)
    if rows:
        is_known = (flat >= 0) & (flat < rows)
        values = table[flat.where(is_known, 0)].view(bits).where(is_known[:, None], values)
    return values.view(dtype).view(*ids.shape, columns)
