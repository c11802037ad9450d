"""GPTQ's and AWQ's layers, which have the same keys."""

from __future__ import annotations

from torch import Tensor

from fusedops._formats.weight import PackedWeight

from ._reading import Method, Options, Unclaimed, check_g_idx, groups_in, the_one_that_fits

_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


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
    return options


def _whole_rows(scales: Tensor, weight: PackedWeight) -> PackedWeight:
    """PackedWeight would take one scale for all, but here that is a damaged file."""
    if scales.shape != weight.scales.shape:
        raise ValueError(
            f"scales has shape {list(scales.shape)}, but needs {list(weight.scales.shape)}"
        )
    return weight


def _gptq(layer: str, file: Unclaimed) -> None:
    qweight, scales, qzeros = (
        file.take(f"{layer}.{own}") for own in ("qweight", "scales", "qzeros")
    )
    g_idx, options = file.take_any(layer + ".g_idx"), file.options
    if options.flag("desc_act", False) and options.number("group_size", -1) > 0 and g_idx is None:
        raise ValueError("g_idx is missing, which desc_act needs")

    def make(own: Options) -> PackedWeight:
        bits = own.number("bits", options.number("bits"))
        size = own.number("group_size", options.number("group_size", -1))
        zeros, version = qzeros, _gptq_version(options)
        if version == 1 and bits in _ONE_IN_EACH_FIELD and not zeros.is_floating_point():
            # The writer took this from the whole word, so a field may have borrowed from the next.
            zeros, version = zeros + _ONE_IN_EACH_FIELD[bits], 2
        plain = _whole_rows(
            scales, PackedWeight.gptq(qweight, scales, zeros, None, bits, size, version)
        )
        check_g_idx(g_idx, plain.shape[-1], scales.shape[-2])
        return PackedWeight.gptq(
            qweight, scales, zeros, groups_in(g_idx, size), bits, size, version
        )

    weight = the_one_that_fits([options, *options.each_of("dynamic")], make)
    file.add(layer + ".weight", weight, layer + ".qweight")


def _checked_awq(options: Options) -> Options:
    _layout(options, ("version", "format"), ("gemm",))
    for key in ("bits", "w_bit"):
        if options.number(key, 4) != 4:
            raise options.refusal(key, "AWQ has 4")
    if options.text("backend", "") == "llm-awq":
        raise options.refusal("backend", "that has another layout")
    return options


def _awq(layer: str, file: Unclaimed) -> None:
    qweight, scales, qzeros = (
        file.take(f"{layer}.{own}") for own in ("qweight", "scales", "qzeros")
    )
    options = file.options
    usual = options.number("group_size", options.number("q_group_size", 128))

    def make(own: Options) -> PackedWeight:
        size = own.number("group_size", usual)
        return _whole_rows(scales, PackedWeight.awq(qweight, scales, qzeros, size))

    weight = the_one_that_fits([options, *options.each_of("dynamic")], make)
    file.add(layer + ".weight", weight, layer + ".qweight")


def _refuse_scales(layer: str, file: Unclaimed) -> None:
    raise ValueError("it scales an activation or a missing qweight, which fusedops does not do")


GPTQ = Method({".qweight": _gptq}, _checked_gptq)
AWQ = Method({".qweight": _awq, ".scales": _refuse_scales}, _checked_awq)
