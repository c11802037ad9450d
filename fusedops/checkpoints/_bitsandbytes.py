"""bitsandbytes' layers of 4 and 8 bits."""

from __future__ import annotations

import functools

import torch

from fusedops._formats.weight import PackedWeight

from ._reading import Method, Options, Unclaimed, read_json_tensor

_STATE = ".quant_state.bitsandbytes__"


def _four_bits(kind: str, name: str, file: Unclaimed) -> None:
    key = name + _STATE + kind
    state = Options(file.contents.files[key], read_json_tensor(file.take(key)))
    shape, offset = state.values.get("shape"), state.values.get("nested_offset")
    if not isinstance(shape, list):
        raise ValueError(f"its shape is {shape!r}")
    if state.number("nested_blocksize", 256) != 256:
        raise ValueError("its nested_blocksize is not 256")
    weight = PackedWeight.bnb4(
        file.take(name),
        file.take(name + ".absmax"),
        file.take(name + ".quant_map"),
        state.number("blocksize"),
        shape,
        file.take_any(name + ".nested_absmax"),
        file.take_any(name + ".nested_quant_map"),
        None if offset is None else torch.tensor(offset, dtype=torch.float32),
    )
    file.add(name, weight, key)


def _eight_bits(layer: str, file: Unclaimed) -> None:
    layout, q = file.take_any(layer + ".weight_format"), file.take(layer + ".weight")
    if layout is not None and layout.any():
        raise ValueError("its weight_format is a GPU's tiled layout")
    if q.dtype != torch.int8 or q.dim() != 2:
        raise ValueError(f"its weight is {q.dtype} {list(q.shape)}, but must be an int8 matrix")
    scales = file.take(layer + ".SCB").float().reshape(-1, 1) / 127
    weight = PackedWeight.affine(q, scales.view(len(q), 1), None, [1, max(q.shape[1], 1)])
    file.add(layer + ".weight", weight, layer + ".SCB")


METHOD = Method(
    {
        **{_STATE + kind: functools.partial(_four_bits, kind) for kind in ("nf4", "fp4")},
        ".SCB": _eight_bits,
    }
)
