"""Prebuilt fused PyTorch ops for quantized models.

The public interface is `torch.ops.fusedops.*` and the names in `__all__`. Other submodules are
private.
"""

# First, because it explains an unbuilt tree, in which the other imports would fail.
from ._runtime import native as _native  # noqa: F401

# isort: split
from ._formats.names import formats
from ._formats.weight import PackedWeight
from ._ops.asymmetric import quantize_dynamic_asymmetric
from ._ops.attention import attend
from ._ops.chain import cast_floordiv
from ._ops.dequantize import dequantize_per_block, dequantize_per_channel, dequantize_per_tensor
from ._ops.pack import pack
from ._ops.packed import (
    dequantize_awq,
    dequantize_bnb4,
    dequantize_gguf,
    dequantize_gptq,
    dequantize_mxfp4,
    dequantize_nvfp4,
    dequantize_packed,
)
from ._ops.product import embedding, linear, linear_experts, linear_group
from ._ops.quantize import (
    quantize_dynamic,
    quantize_per_block,
    quantize_per_channel,
    quantize_per_tensor,
)
from ._ops.scale import scale_mul, scale_mul_tensor
from ._runtime.import_hook import import_after as _import_after
from ._runtime.jit import FallbackWarning
from ._runtime.paths import Explanation, explain, force_path
from ._torch import install as _install  # noqa: F401
from ._torch.inductor import Rewrite
from ._version import __version__

# isort: split
# After the ops are installed, which these call.
from . import checkpoints, fuser, integrations, nn
from .fuser._function import fuse

_import_after("torch.distributed.tensor", "fusedops._torch.sharding")
# Every packed model of transformers brings this module in, also one that is unpickled.
_import_after("fusedops.nn._pretrained", "fusedops._generation.hook")

__all__ = [
    "Explanation",
    "FallbackWarning",
    "PackedWeight",
    "Rewrite",
    "__version__",
    "attend",
    "cast_floordiv",
    "checkpoints",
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
    "embedding",
    "explain",
    "force_path",
    "formats",
    "fuse",
    "fuser",
    "integrations",
    "linear",
    "linear_experts",
    "linear_group",
    "nn",
    "pack",
    "quantize_dynamic",
    "quantize_dynamic_asymmetric",
    "quantize_per_block",
    "quantize_per_channel",
    "quantize_per_tensor",
    "scale_mul",
    "scale_mul_tensor",
]
