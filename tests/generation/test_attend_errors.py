"""Bad arguments to `attend`, and what an op that writes to its arguments owes PyTorch."""

import pytest
import torch
from backends import DEVICES, move
from oracle import assert_same_bits

import fusedops
from fusedops._ops.registry import OPS

OP = OPS["attend"]


def sample(device):
    torch.manual_seed(0)
    return OP.named(OP.sample((6, 0), device))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(2, 8, 64)}, r"q has shape \[2, 8, 64\], but must be \[batch, heads"),
        ({"q": zeros(2, 7, 1, 64)}, "q has 7 heads, but needs a multiple of the 2 of k"),
        ({"q": zeros(2, 8, 1, 64, dtype=torch.float64)}, "q is float64, but must be one of"),
        ({"k": zeros(2, 2, 1, 32)}, r"k has shape \[2, 2, 1, 32\], but needs \[2, 2, 1, 64\]"),
        ({"v": zeros(2, 2, 2, 64)}, r"v has shape \[2, 2, 2, 64\], but needs \[2, 2, 1, 64\]"),
        ({"v": zeros(2, 2, 1, 0)}, "the heads of q, k and v must not be empty"),
        ({"keys": zeros(2, 2, 7, 64, dtype=torch.float16)}, "keys is float16, but q is bfloat16"),
        ({"keys": zeros(1, 2, 7, 64)}, r"keys has shape \[1, 2, 7, 64\], but needs \[2, 2, 7"),
        ({"values": zeros(2, 2, 6, 64)}, r"values has shape \[2, 2, 6, 64\], but needs \[2, 2, 7"),
        ({"keys": zeros(2, 2, 0, 64), "values": zeros(2, 2, 0, 64)}, "keys has room for 0 tokens"),
        ({"keys": zeros(2, 2, 1, 64).expand(2, 2, 7, 64)}, "keys overlaps itself"),
        ({"length": zeros(dtype=torch.int32)}, "length is int32, but must be one of int64"),
        ({"length": zeros(3, dtype=torch.int64)}, r"length has shape \[3\], but needs \[2\]"),
        ({"mask": zeros(2, 4)}, "mask is bfloat16, but must be one of bool"),
        ({"mask": zeros(1, 4, dtype=torch.bool)}, r"mask has shape \[1, 4\], but needs \[2, 4\]"),
        ({"sinks": zeros(2)}, r"sinks has shape \[2\], but needs \[8\]"),
        ({"window": 0}, "window is 0, but must be positive"),
        ({"softcap": float("nan")}, "softcap must be positive and finite"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(device, changes, message):
    arguments = {name: move(value, device) for name, value in (sample("cpu") | changes).items()}
    before = arguments["values"].clone()
    with pytest.raises(RuntimeError, match=f"attend: {message}"):
        fusedops.attend(**arguments)
    assert device == "meta" or torch.equal(arguments["values"], before)


def test_keys_and_values_must_not_overlap(device):
    arguments = sample(device)
    with pytest.raises(RuntimeError, match=r"(keys|values) overlaps (keys|values)"):
        fusedops.attend(**arguments | {"values": arguments["keys"]})


def test_no_new_tokens(device):
    arguments = sample(device)
    empty = {name: arguments[name][:, :, :0] for name in "qkv"}
    assert fusedops.attend(**arguments | empty).shape == (2, 0, 8, 64)


def test_opcheck(device):
    torch.library.opcheck(OP.overloads.default, tuple(sample(device).values()))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_call_writes_the_cache(device, compiler):
    eager, compiled = sample(device), sample(device)
    result = torch.compile(fusedops.attend, fullgraph=True, backend=compiler)(**compiled)
    assert_same_bits((result, compiled["keys"]), (fusedops.attend(**eager), eager["keys"]))
    assert not torch.equal(compiled["keys"], sample(device)["keys"])


def test_the_kernel_for_other_devices():
    expected, arguments = sample("cpu"), sample("cpu")
    result = OP.on_other_devices(*arguments.values())
    torch.testing.assert_close(result, fusedops.attend(**expected), atol=0.01, rtol=0.01)
    assert_same_bits(arguments["values"], expected["values"])


@pytest.mark.parametrize("name", ["q", "v", "keys"])
def test_a_gradient_is_refused(device, name):
    arguments = sample(device)
    arguments[name].requires_grad_()
    with pytest.raises(RuntimeError, match="the write to keys does not support gradients"):
        fusedops.attend(**arguments)
    with torch.no_grad():
        assert fusedops.attend(**arguments).isfinite().all()


def test_autograd_notices_the_write(device):
    arguments = sample(device)
    loss = (torch.ones((), device=device, requires_grad=True) * arguments["values"]).sum()
    fusedops.attend(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_vmap_needs_a_cache_for_each_sample(device):
    *heads, length = [*sample(device).values()][:6]
    stacked = [torch.stack([tensor, tensor.flip(0)]) for tensor in heads]
    results = torch.vmap(lambda *tensors: fusedops.attend(*tensors, length))(*stacked)
    expected = fusedops.attend(*heads, length)
    assert_same_bits((results[1], stacked[3][0]), (expected.flip(0), heads[3]))
    with pytest.raises(RuntimeError, match="writes to keys, which vmap must therefore map over"):
        torch.vmap(lambda q: fusedops.attend(q, *heads[1:], length))(stacked[0])
