"""Prebuilt fused PyTorch ops for quantized models.

The public interface is `torch.ops.fusedops.*` and the names in `__all__`. Other submodules are
private.
"""

from .inductor import Rewrite
from .ops.chain import cast_floordiv
from .ops.dequantize import dequantize_per_block, dequantize_per_channel, dequantize_per_tensor
from .ops.packed import (
    dequantize_awq,
    dequantize_bnb4,
    dequantize_gguf,
    dequantize_gptq,
    dequantize_mxfp4,
    dequantize_nvfp4,
    dequantize_packed,
    formats,
)
from .ops.quantize import (
    quantize_dynamic,
    quantize_per_block,
    quantize_per_channel,
    quantize_per_tensor,
)
from .ops.scale import scale_mul, scale_mul_tensor
from .runtime.import_hook import import_after as _import_after
from .runtime.jit import FallbackWarning
from .runtime.paths import Explanation, explain, force_path
from .version import __version__

# isort: split
# After the ops, which these call.
from . import fuser, integrations, nn
from .fuser.function import fuse

_import_after("torch.distributed.tensor", "fusedops.distributed")

__all__ = [
    "Explanation",
    "FallbackWarning",
    "Rewrite",
    "__version__",
    "cast_floordiv",
    "dequantize_awq",
    "dequantize_bnb4",
    "dequantize_gguf",
    "dequantize_gptq",
    "dequantize_mxfp4",
    "dequantize_nvfp4",
    "dequantize_packed",
    "dequantize_per_block",
    "dequantize_per_channel",
    "dequantize_per_tensor",
    "explain",
    "force_path",
    "formats",
    "fuse",
    "fuser",
    "integrations",
    "nn",
    "quantize_dynamic",
    "quantize_per_block",
    "quantize_per_channel",
    "quantize_per_tensor",
    "scale_mul",
    "scale_mul_tensor",
]
