"""A product on FP8 tensor cores. Both operands get a scale for each row."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedops._formats.checking import Stored
from fusedops._formats.products import dense
from fusedops._runtime.native import callbacks

from .packed import WEIGHT

FP8 = torch.float8_e4m3fn


def asks_for_fp8(caller: str, activations: torch.dtype | None) -> bool:
    if activations not in (None, FP8):
        raise ValueError(f"{caller}: activations is {activations!r}, but must be {FP8} or None")
    return activations is not None


def _by_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.fusedops.quantize_dynamic.default(matrix, [1, matrix.shape[1]], FP8)


def _weight_by_rows(stored: Stored, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    codes, scales = stored.codes, stored.scales
    is_as_stored = stored.format == "affine" and codes.dtype == FP8 and stored.zeros is None
    if is_as_stored and scales is not None and scales.shape[-1] == 1 and codes.is_contiguous():
        rows = min(stored.options[0], len(codes))  # type: ignore[index]
        return codes, scales.float().expand(-1, rows).reshape(-1, 1)[: len(codes)].contiguous()
    try:
        return torch.ops._fusedops.requantize.default(*stored)
    except RuntimeError as error:  # such as GPTQ, whose rows do not lie together
        if "no kernel" not in str(error):
            raise
    return _by_rows(dense(stored, dtype))


def _multiply(x: Tensor, *arguments: Tensor) -> None:
    """C++ calls this for many tokens. `x` and the result are matrices."""
    *weight, bias, out = arguments
    codes, scales = _weight_by_rows(Stored(*weight), x.dtype)  # type: ignore[arg-type]
    tokens, token_scales = _by_rows(x.contiguous())
    bias = None if bias is None else bias.contiguous()
    # Quick sums save a tenth of the time. Beside the operands' rounding, their error does not show.
    torch._scaled_mm(
        tokens,
        codes.T,
        token_scales,
        scales.T,
        bias,
        out_dtype=x.dtype,
        use_fast_accum=True,
        out=out,
    )


callbacks.define(f"requantize({WEIGHT}) -> (Tensor, Tensor)")
callbacks.define(f"multiply_in_fp8(Tensor x, {WEIGHT}, Tensor? bias, Tensor out) -> ()")
callbacks.impl("multiply_in_fp8", _multiply, "CompositeExplicitAutograd")
for skipped in ("Autograd", "ADInplaceOrView"):
    callbacks.impl("multiply_in_fp8", torch.library.fallthrough_kernel, skipped)
