"""Products and lookups by way of the dense weight: the references, and the routes for gradients."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops._core.checks import BadArgument
from fusedops._runtime import private

from .checking import Stored
from .spans import separable, spans, with_tensors
from .weight import wrap

_AT_ONCE = 2**28  # bytes of the experts' matrices that are gathered or decoded together
_FREE_ROWS = 16  # of padding, which cost little beside decoding the matrix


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
        experts, *self._matrix = self._weight.shape
        self.shape = torch.Size([experts, *(self._matrix[::-1] if is_transposed else self._matrix)])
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
            weight = with_tensors(weight, tensors, [ids.shape[0], *self._matrix])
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
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x[i] @ matrices[ids[i]] + bias[ids[i]]`, or zeros for an id outside the stack.

    The sums are in `dtype`, which defaults to that of `x`.
    """
    (experts, inner, outer), dtype = matrices.shape, dtype or x.dtype
    if experts == 0 or ids.numel() == 0:
        return x.new_zeros(*ids.shape, outer, dtype=dtype)
    is_known = (ids >= 0) & (ids < experts)
    chosen = torch.where(is_known, ids, 0).long()
    if isinstance(matrices, Chosen) and _may_read(ids):
        sums = _in_fitted_bundles(x, matrices, chosen, dtype)
    else:
        x = x if x.dim() > ids.dim() else x.unsqueeze(-2).expand(*ids.shape, inner)
        sums = _in_equal_bundles(x.to(dtype), matrices, chosen)
    return torch.where(is_known[..., None], sums if bias is None else sums + bias[chosen], 0)


def _may_read(tensor: Tensor) -> bool:
    """Whether it has values, and no tracer or CUDA graph would take them for constants."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or private.is_watched():
        return False
    return tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing())


def _in_equal_bundles(x: Tensor, matrices: Tensor | Chosen, ids: Tensor) -> Tensor:
    """No shape depends on the ids. An expert with many rows has several bundles, each decoded."""
    (experts, inner, outer), count = matrices.shape, ids.numel()
    chosen, order = ids.flatten().sort(stable=True)
    size = (count + experts - 1) // experts
    place = (torch.arange(count, device=x.device) - torch.searchsorted(chosen, chosen)) % size
    bundle, bundles = (place == 0).cumsum(0) - 1, torch.sym_min(count, 2 * experts)
    owners = chosen.new_zeros(bundles).scatter(0, bundle, chosen)
    where = tuple(each.scatter(0, order, each).view(ids.shape) for each in (bundle, place))
    rows = x.new_zeros(bundles, size, inner).index_put(where, x)
    most = min(bundles, 2 * experts) if isinstance(bundles, int) else 2 * experts
    chunks = max(min(most, most * inner * outer * x.dtype.itemsize // _AT_ONCE + 1), 1)
    parts = [
        part @ matrices[owner].to(x.dtype)
        for part, owner in zip(rows.tensor_split(chunks), owners.tensor_split(chunks), strict=True)
    ]
    return torch.cat(parts)[where]


def _teams(counts: list[int], most: int) -> Iterator[list[int]]:
    """The experts that have rows, in teams whose first has the most, and the rest about as many."""
    left = sorted((at for at, count in enumerate(counts) if count), key=lambda at: -counts[at])
    while left:
        team = [at for at in left[:most] if 2 * counts[at] + _FREE_ROWS > counts[left[0]]]
        yield team
        del left[: len(team)]


def _in_fitted_bundles(x: Tensor, matrices: Chosen, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """It waits for the ids, and decodes each chosen expert once. A team takes one product."""
    (experts, inner, outer), count = matrices.shape, ids.numel()
    chosen, order = ids.flatten().sort(stable=True)
    starts = torch.searchsorted(chosen, torch.arange(experts + 1, device=x.device)).tolist()
    counts = [end - start for start, end in pairwise(starts)]
    teams = [*_teams(counts, max(_AT_ONCE // max(inner * outer * dtype.itemsize, 1), 1))]

    # Each expert's rows are padded to the most in its team, which moves the later ones back.
    shifts, padded = [0] * experts, 0
    for team in teams:
        for expert in team:
            shifts[expert], padded = padded - starts[expert], padded + counts[team[0]]
    listed = torch.tensor([*shifts, *chain(*teams)], device=x.device)  # in one copy
    shift, *owners = listed.split([experts, *map(len, teams)])
    places = torch.arange(count, device=x.device) + shift[chosen]
    targets = order.new_full([padded], count).scatter_(0, places, order)  # padding: a spare row
    x = x.reshape(x.shape[:-1].numel(), inner)
    sources = targets.clamp(max=count - 1) // (count // len(x))

    sums, sizes = x.new_empty(count + 1, outer, dtype=dtype), [len(t) * counts[t[0]] for t in teams]
    for owner, source, target in zip(
        owners, sources.split(sizes), targets.split(sizes), strict=True
    ):
        rows = x[source.view(len(owner), -1)]
        sums[target] = _product(rows, matrices[owner], dtype).flatten(0, 1)
    return sums[:count].view(*ids.shape, outer)


def _product(rows: Tensor, matrices: Tensor, dtype: torch.dtype) -> Tensor:
    if rows.is_cuda and rows.dtype == matrices.dtype == torch.float16 and dtype == torch.float32:
        return torch.bmm(rows, matrices, out_dtype=dtype)  # which a T4's tensor cores can do
    return torch.bmm(rows.to(dtype), matrices.to(dtype)).to(dtype)  # autocast may narrow it


def embedding(ids: Tensor, stored: Stored, dtype: torch.dtype) -> Tensor:
    table, bits = Chosen(stored, dtype, False), getattr(torch, f"int{8 * dtype.itemsize}")
    (rows, columns), flat = table.shape, ids.flatten()
    values = torch.full((flat.shape[0], columns), torch.nan, device=ids.device).to(dtype).view(bits)
    if rows:
        is_known = (flat >= 0) & (flat < rows)
        values = table[flat.where(is_known, 0)].view(bits).where(is_known[:, None], values)
    return values.view(dtype).view(*ids.shape, columns)
