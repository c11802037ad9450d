"""Small ops that a GPU's large kernels take over. Without a GPU, these run in the interpreter."""

import collections

import pytest
import torch
import torch.nn.functional as F
from backends import HAS_GPU, TRITON
from small_models import config_of, dense_model, prompts, quantized

import fusedops
from fusedops._generation import recording as step_recording
from fusedops._replay.absorbing import with_absorbed_neighbours
from fusedops._replay.grouping import with_grouped_products
from fusedops._replay.program import Program
from fusedops._replay.pruning import pruned
from fusedops._replay.recorder import record, restoring

DEVICE = TRITON.device
SMALL = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
}
MIXTURE = {"num_experts": 8, "moe_intermediate_size": 32}


def absorbed(recording, inputs):
    """How many calls took each kind of neighbour, and the ops of torch that are left."""
    with TRITON.forced():
        recording = with_grouped_products(recording)
        rewritten, results = with_absorbed_neighbours(recording), []
        for each in (rewritten, recording):
            with restoring(recording.written_tensors(inputs)):
                results.append(Program(each)(*inputs).float())
    # The roundings are the same. One that is tipped spreads, but stays far below a missing one.
    assert (results[0] - results[1]).norm() <= 2e-3 * results[1].norm()
    counts = collections.Counter()
    for call in (call for call in rewritten.calls if not call.is_view):
        names = [argument.name for argument in call.op._schema.arguments]
        given = [name for name, value in zip(names, call.args, strict=False) if value is not None]
        counts.update([call.name.partition("::")[2], *given * (call.op.namespace == "_fusedops")])
    return counts


def step_of(architecture, monkeypatch, lengths=(5,), **changes):
    class Finished(BaseException):
        pass

    def finish(first, second):
        raise Finished(absorbed(record_twice(first, second), second.inputs))

    record_twice = step_recording.record_twice
    monkeypatch.setattr(step_recording, "record_twice", finish)
    monkeypatch.setattr("fusedops._generation.hook._REPLAYS_PROMPTS", ())
    model = dense_model(config_of(architecture, **SMALL | changes))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += torch.randn_like(weight) / 4
    model = quantized(model.to(DEVICE, torch.bfloat16), "Q8_0")
    with pytest.raises(Finished) as finished:
        model.generate(**prompts(*lengths, device=DEVICE), max_new_tokens=2)
    return finished.value.args[0]


ROTATES = {"cosines": 1, "neg": 0}
slow = () if HAS_GPU else pytest.mark.slow
MODELS = [
    ("llama", {}, ROTATES | {"residual": 2, "up": 1, "weight": 2, "silu": 0, "rsqrt": 1}),
    ("qwen3_moe", MIXTURE, ROTATES | {"query_weight": 1, "choose_experts": 1, "topk": 0, "up": 1}),
    ("gemma3_text", {}, ROTATES | {"query_weight": 1, "up": 1, "gelu": 0, "residual": 0}),
    ("gpt_oss", {}, ROTATES | {"sub": 0, "choose_experts": 1, "residual": 1, "up": 0}),
    ("stablelm", {"hidden_size": 64, "partial_rotary_factor": 0.5}, ROTATES),
    pytest.param("phi3", {}, ROTATES | {"up": 1}, marks=slow),
    pytest.param("olmo2", {}, {"query_weight": 0, "up": 1}, marks=slow),
    pytest.param("glm", {"head_dim": 32}, {"cosines": 0, "up": 1}, marks=slow),
]


@pytest.mark.parametrize("architecture, changes, expected", MODELS)
def test_a_models_step(architecture, changes, expected, monkeypatch):
    counts = step_of(architecture, monkeypatch, **changes)
    assert {name: counts[name] for name in expected} == expected


def test_a_batch_keeps_only_what_takes_several_tokens(monkeypatch):
    counts = step_of("qwen3_moe", monkeypatch, lengths=(5, 2), num_key_value_heads=1)
    expected = {"query_weight": 1, "choose_experts": 1, "residual": 0, "up": 0}
    assert {name: counts[name] for name in expected} == expected


def normed(x, weight, power=2, axis=-1):
    wide = x.float()
    return weight * (wide * (wide.pow(power).mean(axis, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


def changed_later(linear, x, weight):
    hidden = linear(x)
    inner = normed(hidden, weight)
    hidden.mul_(2)
    return linear(inner) * hidden


LOOKALIKES = {
    "the usual norm": (lambda f, x, w: f(normed(f(x), w)), "weight", 1),
    "another power": (lambda f, x, w: f(normed(f(x), w, power=4)), "weight", 0),
    "another axis": (lambda f, x, w: f(normed(f(x), w, axis=0)), "weight", 0),
    "one weight for all": (lambda f, x, w: f(normed(f(x), w[:1])), "weight", 0),
    "an input that changes": (changed_later, "weight", 0),
    "the usual gate": (lambda f, x, w: f(x.flip(1) * F.silu(x)), "up", 1),
    "the exact GELU": (lambda f, x, w: f(x.flip(1) * F.gelu(x)), "up", 0),
    "a gate of one number": (lambda f, x, w: f(x[:, :1] * F.silu(x)), "up", 0),
    "the usual residual": (lambda f, x, w: f(x) + x, "residual", 1),
    "a scaled residual": (lambda f, x, w: torch.add(f(x), x, alpha=2), "residual", 0),
    "a wider residual": (lambda f, x, w: f(x) + x.float(), "residual", 0),
    "two residuals": (lambda f, x, w: f(x) + x + x, "residual", 1),
    "a residual of more rows": (lambda f, x, w: f(x) + x.expand(2, -1), "residual", 0),
    "a product that is read again": (lambda f, x, w: ((y := f(x)) + x) * y, "residual", 0),
    "a product added to itself": (lambda f, x, w: (y := f(x)) + y, "residual", 0),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_only_the_very_formula_is_taken(name):
    function, kind, expected = LOOKALIKES[name]
    torch.manual_seed(0)
    packed = fusedops.pack(torch.randn(32, 32, device=DEVICE) / 6, "Q8_0")
    x, weight = (torch.randn(size, device=DEVICE).bfloat16() for size in [(1, 32), (32,)])
    recording, _ = record(
        lambda: function(lambda y: fusedops.linear(y, packed), x, weight), [x], True
    )
    assert absorbed(pruned(recording), [x])[kind] == expected
