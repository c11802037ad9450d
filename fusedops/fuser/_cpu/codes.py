"""How bytecode spells dtypes and lists for csrc/core/fused.h."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from fusedops._core.dtypes import name_of
from fusedops._triton_kernels.facts.dtypes import CODES


def code_of(dtype: torch.dtype) -> int:
    return CODES[name_of(dtype)]


def counted(records: Iterable[Sequence[int]]) -> list[int]:
    listed = list(records)
    return [len(listed), *(word for record in listed for word in record)]
