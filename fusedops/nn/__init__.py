"""Layers that keep their weight packed."""

from ._convert import quantize_model
from ._linear import QuantizedLinear

__all__ = ["QuantizedLinear", "quantize_model"]
