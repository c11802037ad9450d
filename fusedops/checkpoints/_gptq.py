"""GPTQ's and AWQ's layers, which have the same keys."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from fusedops._formats.bit_streams import as_words
from fusedops._formats.weight import PackedWeight

from ._reading import Method, Options, Unclaimed, check_g_idx, groups_in, the_one_that_fits

RULE_KEYS = ("bits", "group_size", "sym")
# By bits: what GPTQModel takes off whole words of zeros to make version 1. The words for 3 bits are
# no 1 in each field.
_TAKEN_OFF = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492 - 2**32, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}


def _layout(options: Options, keys: tuple[str, str], choices: tuple[str, ...]) -> str:
    """Writers use either key, or both."""
    given = {options.text(key, "", choices) for key in keys if key in options.values}
    if len(given) > 1:
        raise options.refusal(keys[0], f"{keys[1]} says otherwise")
    return given.pop() if given else choices[0]


def _gptq_version(options: Options) -> int:
    layout = _layout(options, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    return 1 if layout == "gptq" else 2


def _checked_gptq(options: Options) -> Options:
    _gptq_version(options)
    options.must_lack("is_marlin_format", "Marlin's layout")
    options.must_lack("rotation", "rotated weights")
    options.must_lack("adapter", "a correcting adapter")
    options.text("pack_dtype", "int32", ["int32"])
    options.each_of("dynamic", RULE_KEYS)
    return options


def _whole_rows(scales: Tensor, weight: PackedWeight) -> PackedWeight:
    """PackedWeight would take one scale for all, but here that is a damaged file."""
    if scales.shape != weight.scales.shape:
        raise ValueError(
            f"scales has shape {list(scales.shape)}, but needs {list(weight.scales.shape)}"
        )
    return weight


def _is_gptqmodel_before(options: Options, release: tuple[int, ...]) -> bool:
    meta = options.values.get("meta")
    writers = meta.get("quantizer") if isinstance(meta, dict) else None
    found = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(writers)[:1000].lower())
    return found is not None and tuple(map(int, found.groups())) < release


def _from_version_1(zeros: Tensor, bits: int, options: Options) -> tuple[Tensor, int]:
    """The zeros and their version. Off a whole word, a field may have borrowed from the next."""
    taken_for = options.number("bits") if _is_gptqmodel_before(options, (7, 3, 2)) else bits
    if taken_for == 3 and not _is_gptqmodel_before(options, (7, 0, 0)):
        if bits != 3:
            raise ValueError(f"its writer took its {bits}-bit zeros for 3-bit ones")
        return zeros, 1
    if taken_for not in _TAKEN_OFF or zeros.dtype != torch.int32 or not zeros.dim():
        return zeros, 1
    words = torch.tensor(_TAKEN_OFF[taken_for], dtype=torch.int32)
    return zeros + words[torch.arange(zeros.shape[-1]) % len(words)], 2


def _check_symmetric(weight: PackedWeight, bits: int, version: int) -> None:
    """This catches a wrong version, which would shift every weight without a trace."""
    stored = 2 ** (bits - 1) - (version == 1)
    expected = as_words(torch.full((32,), stored), bits, -1)
    whole = weight.qzeros[..., : weight.shape[-2] * bits // 32]
    if (whole != expected[torch.arange(whole.shape[-1]) % bits]).any():
        raise ValueError(
            f"sym is true, but not every zero point comes to {2 ** (bits - 1)}; checkpoint_format "
            "or meta.quantizer may be wrong"
        )


def read_gptq(layer: str, file: Unclaimed, rules: list[Options], version: int) -> None:
    qweight, scales, qzeros = (
        file.take(f"{layer}.{suffix}") for suffix in ("qweight", "scales", "qzeros")
    )
    g_idx, options = file.take_any(layer + ".g_idx"), file.options
    if options.flag("desc_act", False) and options.number("group_size", -1) > 0 and g_idx is None:
        raise ValueError("g_idx is missing, which desc_act needs")

    def make(rule: Options) -> PackedWeight:
        bits = rule.number("bits", options.number("bits"))
        size = rule.number("group_size", options.number("group_size", -1))
        zeros, kind = _from_version_1(qzeros, bits, options) if version == 1 else (qzeros, 2)
        plain = _whole_rows(
            scales, PackedWeight.gptq(qweight, scales, zeros, None, bits, size, kind)
        )
        if rule.flag("sym", options.flag("sym", False)):
            _check_symmetric(plain, bits, kind)
        check_g_idx(g_idx, plain.shape[-1], scales.shape[-2])
        return PackedWeight.gptq(qweight, scales, zeros, groups_in(g_idx, size), bits, size, kind)

    file.add(layer + ".weight", the_one_that_fits([options, *rules], make), layer + ".qweight")


def _gptq(layer: str, file: Unclaimed) -> None:
    read_gptq(layer, file, file.options.each_of("dynamic", RULE_KEYS), _gptq_version(file.options))


def _checked_awq(options: Options) -> Options:
    _layout(options, ("version", "format"), ("gemm",))
    for key in ("bits", "w_bit"):
        if options.number(key, 4) != 4:
            raise options.refusal(key, "AWQ has 4")
    if options.text("backend", "") == "llm-awq":
        raise options.refusal("backend", "that has another layout")
    return options


def read_awq(layer: str, file: Unclaimed, rules: list[Options]) -> None:
    qweight, scales, qzeros = (
        file.take(f"{layer}.{suffix}") for suffix in ("qweight", "scales", "qzeros")
    )
    options = file.options
    usual = options.number("group_size", options.number("q_group_size", 128))

    def make(settings: Options) -> PackedWeight:
        size = settings.number("group_size", usual)
        return _whole_rows(scales, PackedWeight.awq(qweight, scales, qzeros, size))

    file.add(layer + ".weight", the_one_that_fits([options, *rules], make), layer + ".qweight")


def _awq(layer: str, file: Unclaimed) -> None:
    read_awq(layer, file, file.options.each_of("dynamic", RULE_KEYS))


def _refuse_scales(layer: str, file: Unclaimed) -> None:
    raise ValueError("it scales an activation or a missing qweight, which fusedops does not do")


GPTQ = Method({".qweight": _gptq}, _checked_gptq)
AWQ = Method({".qweight": _awq, ".scales": _refuse_scales}, _checked_awq)
