"""The registry's ops and formats, as the tests loop over them."""

import torch

from fusedops._ops import registry
from fusedops._triton_kernels.facts import variants
from fusedops._triton_kernels.facts.formats import BLOCKS

# Those that take a format, or write to an argument, have tests of their own. Each other one has a
# function with the arguments of its schema, and an oracle of the same name.
WEIGHT_OPS = {name: op for name, op in registry.OPS.items() if "str format" in op.arguments}
OPS = {name: op for name, op in registry.OPS.items() if name not in WEIGHT_OPS and not op.writes}
PACKED_OPS = [name for name, op in OPS.items() if op.weight and not op.affine]

GGUF_BLOCKS = {name: (block.elements, block.size) for name, block in BLOCKS.items()}
GGUF_FLOATS = {name: block.dtype for name, block in BLOCKS.items() if block.dtype}


def outs_for(op, results):
    return dict(zip(op.outs, map(torch.zeros_like, registry.as_tuple(results)), strict=True))


def layout_of(variant):
    """One word for the inputs that a GPU kernel serves."""
    fields, kernel = variant._asdict(), type(variant).__name__.lower()
    if kernel == "decode":
        tall = "columns" if variant.down else "bands"
        return "general" if not variant.aligned else "rows" if variant.rows == 1 else tall
    if fields.get("across_blocks"):
        return "across"
    if fields.get("lanes") == 1:
        return {"resident": "resident_along", "looping": "along"}.get(kernel, "strided")
    if not fields.get("aligned", True):
        return "gathered_columns" if kernel == "columns" else "gathered"
    if fields.get("straddles") or fields.get("scale_per_lane"):
        return "straddling" if kernel == "runs" else "columns"
    return {"chain": "vector", "looping": "vectors"}.get(kernel, kernel)


def layouts_of(ran):
    return " ".join(layout_of(variants.parse(name)) for _, name in ran.kernels)
