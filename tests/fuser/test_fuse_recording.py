"""What a recording of `fuse` must tell apart, and what it must not let out."""

import collections
import dataclasses
import itertools
import types

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same_bits

import fusedops
from fusedops import fuse
from fusedops.fuser import FuseError

X = torch.tensor([1.25, -2.25, 3.25])


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.autograd.forward_ad.dual_level])
def test_literals_that_compare_equal_do_not_share_a_kernel(device, mode):
    functions = [
        *(lambda m: m + True, lambda m: m + 1, lambda m: m + 1.0),
        *(lambda m: m * False, lambda m: m * 0, lambda m: m * 0.0, lambda m: m * -0.0),
    ]
    mask = torch.tensor([True, False], device=device)
    with mode():
        for function in functions + functions[::-1]:
            assert_same_bits(fuse(function)(mask), function(mask))


def test_stored_literals_that_compare_equal():
    mask, run = torch.tensor([True, False]), torch.ops._fusedops.fused
    for literal in (True, 1):
        text = f"(1, (('add', (-1, ('plain', {literal})), ()),), (0,))"
        assert_same_bits(run(text, [mask], [], [], [], False)[0], mask + literal)


def test_a_stored_program_cannot_end_a_string_in_generated_code():
    with pytest.raises(FuseError, match="not one that fusedops recorded"):
        torch.ops._fusedops.fused("""(1, (("neg", (-1,), ()),), (0,))""", [X], [], [], [], False)


def assign(tensor):
    tensor[0] = 7


def add_in_place(tensor):
    tensor += 1


MUTATIONS = {
    "method": lambda t: t.mul_(2),
    "operator": add_in_place,
    "item": assign,
    "view": lambda t: t[1:].zero_(),
    "data": lambda t: t.data.mul_(2),
    "out": lambda t: torch.neg(X, out=t),
    "inplace": lambda t: F.relu(t, inplace=True),
    "init": torch.nn.init.uniform_,
    "foreach": lambda t: torch._foreach_add_([t], 1),
    "op": lambda t: torch.ops.aten.mul_(t, 2),
    "our_out": lambda t: fusedops.scale_mul(X, 2.0, out=t),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_after_a_read_is_refused_before_it_happens(name, mode):
    def step(x):
        y = x * factor
        MUTATIONS[name](factor)
        return y

    with mode():
        factor = -torch.ones(3)
        with pytest.raises(FuseError, match="mutates a tensor that the function has already"):
            fuse(step)(X)
    assert factor.tolist() == [-1] * 3


@pytest.mark.parametrize("compiled", [False, True])
def test_other_mutations_are_honoured(compiled):
    def step(x):
        factor.mul_(2)
        y = x * factor
        calls.add_(1)
        return y

    factor, calls = torch.ones(3), torch.zeros(())
    torch.compiler.reset()
    fused = torch.compile(fuse(step), backend="aot_eager", fullgraph=True, disable=not compiled)
    assert_same_bits((fused(X), fused(X)), (X * 2, X * 4))
    assert calls == 2


def test_an_argument_may_lie_beside_what_is_mutated_but_not_in_it():
    memory = torch.ones(6)
    fused = fuse(lambda x: (x * 2, memory[3:].zero_())[0])
    assert fused(memory[:3]).tolist() == [2] * 3
    with pytest.raises(FuseError, match="zero_ mutates"):
        fused(memory[1:4])


def test_a_mutation_after_a_read_is_refused_under_compile():
    factor = torch.ones(3)
    torch.compiler.reset()
    with pytest.raises(FuseError, match="mul_ mutates"):
        torch.compile(fuse(lambda x: (x * factor, factor.mul_(2))[0]), backend="aot_eager")(X)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


HOLDERS = {
    "OrderedDict": lambda y: collections.OrderedDict(y=y),
    "defaultdict": lambda y: collections.defaultdict(list, y=[y]),
    "deque": lambda y: collections.deque([y]),
    "set": lambda y: {y},
    "SimpleNamespace": lambda y: types.SimpleNamespace(inner=types.SimpleNamespace(y=y)),
    "Slotted": Slotted,
    "function": lambda y: lambda: y,
    "repeat": itertools.repeat,
    "dict": lambda y: {y: 1},
}


@pytest.mark.parametrize("name", HOLDERS)
def test_no_stand_in_is_returned(name):
    with pytest.raises(FuseError, match=f"a {name}"):
        fuse(lambda x: (x + 1, HOLDERS[name](x * 2)))(X)


def test_under_compile_any_object_holds_real_tensors():
    torch.compiler.reset()
    fused = fuse(lambda x: (x + 1, Slotted(x * 2)))
    assert_same_bits(torch.compile(fused, backend="aot_eager")(X)[1].value, X * 2)


def test_other_objects_are_returned_as_they_are():
    layer = torch.nn.Linear(2, 2)
    assert fuse(lambda x: (-x, layer, len))(X)[1:] == (layer, len)


def test_a_stand_in_that_was_kept_cannot_be_used():
    kept = []
    fuse(lambda x: kept.append(x * 2) or -x)(X)
    with pytest.raises(FuseError, match="escaped"):
        kept[0] + 1


@pytest.mark.parametrize("compiled", [False, True])
def test_negative_views(device, compiled):
    x = torch.randn(4, 5, dtype=torch.complex64, device=device).conj().imag
    assert x.is_neg()
    torch.compiler.reset()
    for function in (
        fuse(lambda x: x * 2),
        fuse(lambda y: y + x),
        lambda x: fusedops.scale_mul(x, 2.0),
    ):
        function(x._neg_view())  # the same layout without the flag
        result = torch.compile(function, backend="aot_eager", disable=not compiled)(x)
        assert_same_bits(result, x * 2)
