"""Layers that keep their weight packed."""

from fusedops._runtime.import_hook import import_after as _import_after

from . import _trained_copies  # noqa: F401
from ._convert import dequantize_model, quantize_model
from ._embedding import QuantizedEmbedding
from ._experts import QuantizedExperts
from ._importance import measure_importance
from ._linear import QuantizedLinear, set_activations

_import_after("transformers.integrations.moe", "fusedops.nn._mixture_hook")

__all__ = [
    "QuantizedEmbedding",
    "QuantizedExperts",
    "QuantizedLinear",
    "dequantize_model",
    "measure_importance",
    "quantize_model",
    "set_activations",
]
