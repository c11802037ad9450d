"""The raw ops on damaged arguments: a right answer, or an error that leaves `out` alone.

FUSEDOPS_FUZZ_CALLS sets the number of calls per device.
"""

import copy
import os
import random
from collections import Counter

import oracle
import pytest
import torch
import weights
from backends import DEVICES, move
from oracle import assert_same_bits, random_values
from registered import OPS, WEIGHT_OPS

import fusedops
from fusedops._ops import registry
from fusedops._ops.product import group_arguments
from fusedops._ops.registry import as_tuple
from fusedops._triton_kernels.facts.encoders import ENCODERS

CALLS = int(os.environ.get("FUSEDOPS_FUZZ_CALLS", 6800))
DTYPES = [*oracle.ZERO_POINTS, torch.bool, torch.complex64]
INTEGERS = [*range(-3, 10), 16, 32, 64, 127, 128, 256, 2**31 - 1, 2**31, 2**32, 2**62]
INTEGERS += [2**63 - 1, -(2**31), -(2**63)]
TEXTS = ["", "Q4_K", "Q8_0", "IQ2_XS", "F16", "q4_k", "int8", "float32", "int64", "int4", "x" * 99]


def filled(shape, dtype, rng):
    if dtype.is_complex:
        return torch.zeros(shape, dtype=dtype)
    return random_values(tuple(shape), dtype, rng.randrange(9))


def damaged_tensor(tensor, rng):
    shape = list(tensor.shape)
    axis = rng.randrange(len(shape)) if shape else None
    match rng.randrange(9):
        case 0:
            return filled(shape, rng.choice(DTYPES), rng)
        case 1 if shape:
            shape[axis] = max(
                0, rng.choice([0, 1, shape[axis] - 1, shape[axis] + 1, 2 * shape[axis]])
            )
        case 2:
            shape.insert(rng.randint(0, len(shape)), rng.choice([0, 1, 1, 2]))
        case 3 if shape:
            del shape[axis]
        case 4:
            shape.reverse()
        case 5 if shape and shape[axis]:
            return tensor.narrow(axis, 0, 1).expand(shape)
        case 6:  # gaps, and an odd offset
            return filled([*shape, 2], tensor.dtype, rng)[..., 1]
        case 7:
            return None
    return filled(shape, tensor.dtype, rng)


def damaged(value, kind, rng):
    if "Tensor" in kind:
        absent = filled([rng.choice([1, 8, 256])], rng.choice(DTYPES), rng)
        return absent if value is None else damaged_tensor(value, rng)
    if "List" in kind:
        values, choices = list(value or ()), TEXTS if "str" in kind else INTEGERS
        at = rng.randint(0, len(values))
        values[at : at + rng.randrange(2)] = rng.choices(choices, k=rng.choice([0, 1, 1]))
        return values
    if "ScalarType" in kind:
        return rng.choice(DTYPES)
    choices = {"str": TEXTS, "bool": [False, True], "float": [0.0, -1e300, 0.3, float("nan")]}
    return rng.choice(choices["float"] if "float" in kind else choices.get(kind, INTEGERS))


def damaged_call(op, rng):
    torch.manual_seed(rng.randrange(2**32))
    shape = (rng.choice([1, 3, 8, 16]), rng.choice([5, 32, 72]))
    return some_damaged(op, list(op.named(op.sample(shape, "cpu")).values()), rng)


def some_damaged(op, args, rng):
    kinds = [str(argument.real_type) for argument in op.overloads.default._schema.arguments]
    for at in rng.choices(range(len(args)), k=rng.choice([1, 1, 2, 3])):
        args[at] = damaged(args[at], kinds[at], rng)
    return args


def outcome(function, *args, **outs):
    """The result, or the text of a clean error."""
    try:
        return function(*args, **outs)
    except RuntimeError as error:
        return str(error)


def check_call(op, device, rng):
    args = damaged_call(op, rng)
    described = outcome(op.overloads.default, *(move(value, "meta") for value in args))
    moved = [move(value, device) for value in args]
    tensors = [at for at, value in enumerate(args) if torch.is_tensor(value) and value.dim()]
    if len(tensors) > 1 and rng.random() < 0.05:
        stray = rng.choice(tensors)
        moved[stray] = move(args[stray], "meta" if device == "cpu" else "cpu")
        assert outcome(op.overloads.default, *moved).startswith(f"{op.name}: ")
        return "refused"

    function, outs = op.overloads.default, {}
    if not isinstance(described, str) and rng.random() < 0.3:
        likely = [filled(part.shape, part.dtype, rng) for part in as_tuple(described)]
        given = [rng.choice([out, damaged_tensor(out, rng)]) for out in likely]
        given = [
            out if argument is None else argument
            for out, argument in zip(likely, given, strict=True)
        ]
        function, outs = op.overloads.out, dict(zip(op.outs, given, strict=True))
        on_meta = {name: move(out, "meta") for name, out in outs.items()}
        described = outcome(function, *(move(value, "meta") for value in args), **on_meta)
        outs = {name: move(out, device) for name, out in outs.items()}
    before = {name: out.clone() for name, out in outs.items() if not out.is_complex()}

    result = outcome(function, *moved, **outs)
    if isinstance(result, str):
        assert result.startswith(f"{op.name}: "), result
        assert isinstance(described, str) or "the wheel does not have it" in result, result
        for name, original in before.items():
            assert_same_bits(outs[name], original)
        return "refused"
    assert not isinstance(described, str), described
    named = op.named(args)
    if "out_dtype" in named:
        named["out_dtype"] = result.dtype
    if op.name == "cast_floordiv":
        assert_same_bits(result, *oracle.cast_floordiv_where_specified(*args))
    else:
        assert_same_bits(result, getattr(oracle, op.name)(*named.values()))
    return "answered"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPS)
def test_damaged_calls(name, device):
    outcomes = Counter()
    # On a GPU, compiling a kernel for each odd dtype would take hours.
    with fusedops.force_path("auto" if device == "cpu" else "precompiled"):
        for number in range(-(-CALLS // len(OPS))):
            try:
                outcomes[check_call(OPS[name], device, random.Random(f"{name} {number}"))] += 1
            except Exception as error:
                raise AssertionError(f"call {number} of {name}") from error
    assert min(outcomes["answered"], outcomes["refused"]) > outcomes.total() / 20


def call_on_a_weight(name, rng):
    format, x = rng.choice(list(weights.MAKERS)), filled([3, 256], torch.bfloat16, rng)
    if name == "pack":
        return [x, rng.choice(list(ENCODERS)), rng.choice([16, 32, 64, 256]), True, None]
    slots = weights.make(format, 16, 256, (2,) if name == "linear_experts" else ())._arguments
    rows = torch.arange(rng.choice([3, 40])) % 3  # a GPU takes 40 as a batch
    return {
        "dequantize_weight": [*slots, torch.float32],
        "embedding": [torch.tensor([0, 15]), *slots, torch.float32],
        "linear": [x[: rng.choice([1, 3])], *slots, x[0, :16], False, False],
        "linear_group": [*group_arguments(x, None, [(*slots, x[0, :16]), (*slots, None)])],
        "linear_experts": [x[rows], *slots, torch.tensor([[0], [1], [1]])[rows], None],
    }[name]


def on_either(function, args, device):
    """On the CPU, but that refuses a stray g_idx, which a GPU clamps."""
    result = outcome(function, *args)
    if isinstance(result, str):
        assert device == "cuda" and "g_idx has the value" in result, result
        result = function(*(move(value, device) for value in args))
    return tuple(part.cpu() for part in result) if isinstance(result, tuple) else result.cpu()


def check_call_on_a_weight(op, device, rng):
    args = some_damaged(op, call_on_a_weight(op.name, rng), rng)
    result = outcome(op.overloads.default, *(move(value, device) for value in args))
    if isinstance(result, str):
        assert result.startswith(f"{op.name}: "), result
        return "refused"
    with fusedops.force_path("reference"):
        if op.name == "embedding" and device == "cuda":  # where a stray id is no error
            dense = on_either(torch.ops.fusedops.dequantize_weight, args[1:], device)
            rows = torch.constant_pad_nd(dense.double(), [0, 0, 0, 1], torch.nan)
            is_stray = (args[0] < 0) | (args[0] >= len(dense))
            expected = rows[args[0].masked_fill(is_stray, len(dense))].to(dense.dtype)
        else:
            expected = on_either(op.overloads.default, args, device)
    if op.name.startswith("linear"):
        result, expected = (torch.cat(as_tuple(parts), -1) for parts in (result, expected))
        # Damaged scales may overflow, and then the order of a sum decides what it gives.
        errors = (result.cpu().double() - expected.double()).nan_to_num(0, 0, 0)
        assert errors.norm() <= 0.02 * expected.double().nan_to_num(0, 0, 0).norm()
    else:
        assert_same_bits(result, expected)
    return "answered"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WEIGHT_OPS)
def test_damaged_calls_on_weights(name, device):
    outcomes = Counter()
    for number in range(-(-CALLS // len(OPS))):
        rng = random.Random(f"{name} {number}")
        try:
            outcomes[check_call_on_a_weight(WEIGHT_OPS[name], device, rng)] += 1
        except Exception as error:
            raise AssertionError(f"call {number} of {name}") from error
    assert min(outcomes["answered"], outcomes["refused"]) > outcomes.total() / 20


@pytest.mark.parametrize("device", DEVICES)
def test_damaged_calls_of_attend(device):
    op, outcomes = registry.OPS["attend"], Counter()
    for number in range(-(-CALLS // len(OPS))):
        args = damaged_call(op, random.Random(number))
        described = outcome(op.overloads.default, *(move(value, "meta") for value in args))
        moved = [move(value, device) for value in copy.deepcopy(args)]
        result = outcome(op.overloads.default, *moved)
        if isinstance(result, str):
            assert result.startswith("attend: ") and isinstance(described, str), (number, result)
            outcomes["refused"] += 1
            continue
        with fusedops.force_path("reference"):
            expected = op.overloads.default(*args)
        assert_same_bits(tuple(moved[3:5]), tuple(args[3:5]))
        # Damaged tensors hold huge values, with which a score's last bit decides the result.
        if all(tensor.abs().le(10).all() for tensor in args[:5]) and abs(args[8] or 0) < 1:
            torch.testing.assert_close(result.cpu(), expected, atol=0.03, rtol=0.03, equal_nan=True)
            outcomes["answered"] += 1
    assert min(outcomes["answered"], outcomes["refused"]) > outcomes.total() / 20
