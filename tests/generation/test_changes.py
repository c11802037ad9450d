"""A model that changes, and code in it that a recording cannot follow."""

import ctypes
import sys
import types

import peft
import pytest
import small_models as small
import torch
from backends import needs_gpu, needs_tested_transformers
from small_models import check, generate, model_of, prompts

import fusedops
from fusedops._generation import stepping


@pytest.fixture
def model(device):
    return model_of("llama", device, num_hidden_layers=2)


@pytest.fixture
def inputs(device):
    return prompts(4, device=device)


@pytest.fixture
def recordings(monkeypatch):
    made = []

    def record(*args, plain=stepping.record_step):
        made.append(plain(*args))
        return made[-1]

    monkeypatch.setattr(stepping, "record_step", record)
    return made


def assert_takes_effect(model, inputs, change):
    before = check(model, inputs).logits
    with torch.no_grad():
        change()
    assert small.error_between(check(model, inputs).logits, before) > 1e-3


CHANGES = {
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "data": lambda model: setattr(model.model.norm.weight, "data", model.model.norm.weight * 2),
    "in place": lambda model: model.model.norm.weight.data.mul_(2),
    "layer": lambda model: setattr(model.model.layers[1].mlp, "act_fn", torch.nn.Tanh()),
    "state": lambda model: model.load_state_dict(
        model_of(num_hidden_layers=2, initializer_range=0.2).state_dict()
    ),
    "cast": lambda model: model.bfloat16(),
    "quantized further": lambda model: fusedops.nn.quantize_model(model, "Q4_0", embeddings=True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(model, inputs, name):
    assert_takes_effect(model, inputs, lambda: CHANGES[name](model))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("kind", ["logits_processor", "stopping_criteria"])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_change_during_a_call_takes_effect(device, inputs, architecture, kind, steps):
    def steer(ids, scores):
        if ids.shape[1] == 4 + steps + (kind == "stopping_criteria"):
            model.model.layers[1].mlp.act_fn = torch.nn.Tanh()
        return scores if kind == "logits_processor" else torch.zeros_like(ids[:, 0]).bool()

    model = model_of(architecture, device)
    usual, before = model.model.layers[1].mlp.act_fn, check(model, inputs).logits
    ran = generate(model, inputs, **{kind: [steer]})
    model.model.layers[1].mlp.act_fn = usual
    plain = generate(model, inputs, disable_compile=True, **{kind: [steer]}).result.logits
    assert small.error_between(ran.result.logits, plain) < 1e-4
    assert small.error_between(plain, before) > 1e-3
    if steps:
        assert (ran.replayed, ran.not_replayed) == (steps, "the model was changed during the call")


def test_a_patched_class_takes_effect(model, inputs, monkeypatch):
    norm = type(model.model.norm)
    assert_takes_effect(model, inputs, lambda: monkeypatch.setattr(norm, "forward", lambda _, x: x))


@pytest.mark.parametrize("target", ["function", "functional", "method"])
def test_a_patch_of_what_a_forward_calls_takes_effect(model, inputs, monkeypatch, target):
    class Scaled(torch.nn.Module):
        def factor(self):
            return 1.0

        def forward(self, x):
            return x * self.factor()

    model.model.norm = type("Derived", (Scaled,), {})()
    patch = {
        "function": (sys.modules[type(model).__module__], "rotate_half", lambda x: x),
        "functional": (torch.nn.functional, "silu", lambda x, inplace=False: x.tanh()),
        "method": (type(model.model.norm), "factor", lambda _: 2.0),
    }[target]
    assert_takes_effect(model, inputs, lambda: monkeypatch.setattr(*patch))


def test_one_recording_serves_while_nothing_changes(model, inputs, device, recordings):
    check(model, inputs)
    model.train().eval().to(device)
    model.generation_config.top_k = 3
    check(model, prompts(30, device=device), do_sample=True)
    assert len(recordings) == (2 if device == "cuda" else 1)  # a GPU records the prompt too


def test_adapters(model, inputs, recordings):
    def config():
        return peft.LoraConfig(
            target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1
        )

    check(model, inputs)
    model = peft.get_peft_model(model, config()).eval()
    assert_takes_effect(
        model,
        inputs,
        lambda: (model.add_adapter("b", config()), model.set_adapter("b"), model.eval()),
    )
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    assert_takes_effect(model, inputs, lambda: layer.set_scale("b", 3))

    count, optimizer = len(recordings), torch.optim.SGD(model.parameters(), 1.0)
    model(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert_takes_effect(model, inputs, optimizer.step)
    assert len(recordings) == count
    assert_takes_effect(model, inputs, model.base_model.disable_adapter_layers)
    model.base_model.enable_adapter_layers()
    assert "random numbers" in generate(model.train(), inputs).not_replayed


def test_a_hook_sees_every_step(model, inputs):
    check(model, inputs)
    seen = []
    with model.model.layers[1].register_forward_hook(lambda *_: seen.append(0)):
        assert generate(model, inputs).not_replayed == "model.layers.1 has a hook"
    assert len(seen) == 6
    model.model.norm.forward = lambda x: x
    check(model, inputs, refusal="model.norm has another forward than its class")


def test_a_hook_that_comes_before_the_recording_sees_the_next_call(model, inputs, plain_prompts):
    seen, hooks = [], []

    def add_hook(ids, scores):
        if not hooks:
            hooks.append(model.model.layers[1].register_forward_hook(lambda *_: seen.append(0)))
        return scores

    generate(model, inputs, logits_processor=[add_hook])
    seen.clear()
    assert generate(model, inputs).not_replayed == "model.layers.1 has a hook"
    assert len(seen) == 6


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (2 if self.calls > 4 else 1)


def test_a_counter_in_python_is_not_frozen(model, inputs):
    layer = model.model.norm = Counting()
    ran = generate(model, inputs)
    assert "changes an attribute" in ran.not_replayed and layer.calls == 6
    layer.calls = 0
    assert (
        small.error_between(
            ran.result.logits, small.plain_logits(model, inputs, ran.result.sequences)
        )
        == 0
    )


@torch.library.custom_op("fusedops_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


class WritingOp(torch.nn.Module):
    def forward(self, x):
        x = x + 1
        double_(x)
        return x.tanh() * 3


@torch.library.custom_op("fusedops_tests::normalize", mutates_args=[])
def normalize(x: torch.Tensor) -> torch.Tensor:
    return x / x.abs().max().item()


class WaitingOp(torch.nn.Module):
    def forward(self, x):
        return normalize(x)


def test_an_op_that_waits_for_the_gpu_spoils_only_its_capture(model, inputs, device):
    usual, model.model.norm = model.model.norm, WaitingOp()
    check(model, inputs, refusal="recording it raised" if device == "cuda" else None)
    model.model.norm = usual
    check(model, inputs, do_sample=True)


@needs_gpu
def test_a_graph_outlives_the_workspaces_of_cublas():
    dense = small.dense_model(
        small.config_of("llama", intermediate_size=2**15, num_hidden_layers=1)
    )
    model = fusedops.nn.quantize_model(dense.to("cuda", torch.bfloat16), skip="*down_proj")
    inputs = prompts(4, 4, device="cuda")
    expected = check(model, inputs).logits
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile's own graphs do
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(2**23, device="cuda") for _ in range(4)]
    assert all(map(torch.equal, check(model, inputs).logits, expected))
    assert not any(tensor.any() for tensor in bystanders)


def raw_copy(x):
    """Stands for a kernel that is launched on addresses."""
    x, result = x.contiguous(), torch.empty_like(x)
    if x.is_cuda:
        addresses = map(ctypes.c_void_p, (result.data_ptr(), x.data_ptr(), x.nbytes))
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert ctypes.CDLL("libcuda.so.1").cuMemcpyDtoDAsync_v2(*addresses, stream) == 0
    else:
        ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
    return result


class RawLaunch(torch.nn.Module):
    def forward(self, x):
        return raw_copy(x)


def test_a_custom_op_is_replayed_and_a_raw_launch_is_not(model, inputs):
    model.model.layers[0].mlp.act_fn = WritingOp()
    check(model, inputs)
    model.model.layers[0].mlp.act_fn = RawLaunch()
    check(model, inputs, refusal="takes a tensor's address")


@needs_tested_transformers
@pytest.mark.usefixtures("plain_prompts")
def test_plain_code_is_recorded_in_place_of_kernels_from_the_hub(model, inputs, recordings):
    from kernels._internals.layer.layer import _replace_forward

    launches = []

    def swap(module):
        def forward(self, *args, **kwargs):
            launches.append(raw_copy(args[0]))
            with torch.no_grad():
                return plain(self, *args, **kwargs)

        plain = type(module).forward
        _replace_forward(module, types.SimpleNamespace(forward=forward), repo="stand-in")

    check(model, inputs)
    swap(model.model.norm)
    swap(model.model.layers[0].self_attn._kernel_funcs["rotary_pos_emb"])
    assert generate(model, inputs).replayed == 5
    assert len(launches) == 2 * 2  # for the prompt, and for the plain step that checks the replay
    check(model, inputs)
    assert len({len(replay.recording.calls) for replay in recordings}) == 1


def test_weights_whose_storage_moves_are_found_again(recordings):
    """`share_memory` frees the memory that a tape names, and keeps the tensors."""
    model, inputs = model_of(num_hidden_layers=1), prompts(4)
    check(model, inputs)
    for tensor in model.model.layers[0].mlp.up_proj.packed_weight.tensors.values():
        tensor.share_memory_()
    check(model, inputs)
    assert len(recordings) == 2
