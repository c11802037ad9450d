"""Reads quantized checkpoints as they are downloaded. Needs `fusedops[checkpoints]`."""

from __future__ import annotations

import os
from pathlib import Path

import torch
from torch import Tensor

from fusedops._formats.weight import PackedWeight

from ._contents import CheckpointError
from ._gguf import imatrix as _imatrix
from ._locating import read as _read

__all__ = ["CheckpointError", "load", "load_importance"]


def load(
    path: str | os.PathLike[str], device: torch.device | str | int = "cpu"
) -> dict[str, Tensor | PackedWeight]:
    """Every tensor by its name, with a quantized layer's tensors as one PackedWeight.

    On the CPU the results are views of the mapped files. Writing to one does not change its file.

    Args:
        path: a GGUF or safetensors file, any part of a split one, or the folder of a model.

    Raises:
        CheckpointError: something is missing, damaged or in a layout that fusedops does not read.
    """
    device = torch.device(device)
    return {name: value.to(device) for name, value in _read(path).whole().entries.items()}


def load_importance(path: str | os.PathLike[str], model_type: str) -> dict[str, Tensor]:
    """An imatrix file of llama.cpp, as the `importance` of `fusedops.nn.quantize_model`.

    Args:
        model_type: that of the model's config, which decides its weights' names.
    """
    return _imatrix.renamed(_imatrix.read(Path(path)), model_type)
