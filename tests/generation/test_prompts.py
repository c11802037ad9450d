"""Short prompts are replayed on a GPU. A CPU runs the same logic here."""

import pytest
import torch
from small_models import WINDOW, check, error_between, generate, model_of, prompts
from transformers import DynamicCache


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch):
    monkeypatch.setattr("fusedops._generation.hook._REPLAYS_PROMPTS", ("cpu", "cuda"))


def checked(model, inputs, is_replayed=True, **options):
    assert generate(model, inputs, 1, **options).replayed_prompt == is_replayed
    return check(model, inputs, 4, **options)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_moe", "gpt2"])
def test_one_recording_serves_every_length(device, architecture, monkeypatch):
    model = model_of(architecture, device)
    checked(model, prompts(2 * WINDOW + 3, device=device))
    monkeypatch.delattr("fusedops._generation.stepping.record_step")
    for length in (1, 5, 64):
        checked(model, prompts(length, device=device))
    checked(model, prompts(65, device=device), is_replayed=False)


def test_padding_on_either_side(device):
    model, inputs = model_of("mistral", device), prompts(11, 9, 6, device=device)
    checked(model, inputs)
    checked(model, {name: tensor.flip(1) for name, tensor in inputs.items()})
    checked(model, prompts(3, 3, 3, 3, 3, device=device), is_replayed=False)


def test_the_first_call_has_the_bits_of_later_ones(device):
    model, inputs = model_of("llama", device, torch.bfloat16), prompts(9, device=device)
    first, second = (generate(model, inputs, 3) for _ in range(2))
    assert first.replayed_prompt and second.replayed_prompt
    assert torch.stack(first.result.logits).equal(torch.stack(second.result.logits))


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
@pytest.mark.parametrize("knows_layers", [False, True])
def test_a_chat_goes_on_from_its_cache(device, architecture, knows_layers):
    def chat(**options):
        cache = DynamicCache(config=model.config if knows_layers else None)
        ids, logits = prompts(3, device=device)["input_ids"], []
        for length in (7, 20, 2):
            ran = generate(model, {"input_ids": ids}, 3, past_key_values=cache, **options)
            assert ran.replayed_prompt == (not options)
            assert cache.get_seq_length() == ran.result.sequences.shape[1] - 1
            ids = torch.cat([ran.result.sequences, prompts(length, device=device)["input_ids"]], 1)
            logits += ran.result.logits
        return logits

    model = model_of(architecture, device)
    assert error_between(chat(), chat(disable_compile=True)) < 1e-4


def test_steps_are_replayed_after_a_prompt_that_is_not(device):
    checked(model_of("qwen3_5_text", device), prompts(5, device=device), is_replayed=False)

    model = model_of("llama", device)
    checked(model, prompts(5, device=device), is_replayed=False, prefill_chunk_size=2)

    class Peeking(type(model.model.norm)):
        def forward(self, states):
            return super().forward(states) * (1 if states.shape[1] == 1 else float(states.max()))

    model.model.norm.__class__ = Peeking
    for _ in range(2):
        checked(model, prompts(5, device=device), is_replayed=False)


class Counting(torch.nn.Module):
    def __init__(self, start):
        super().__init__()
        self.calls = start

    def forward(self, x):
        self.calls += 1
        return x


@pytest.mark.parametrize("in_a_buffer", [False, True])
def test_getting_ready_is_not_counted_as_a_pass(device, in_a_buffer):
    model = model_of("llama", device)
    start = torch.nn.Buffer(torch.zeros((), device=device)) if in_a_buffer else 0
    layer = model.model.norm = Counting(start)
    assert generate(model, prompts(4, device=device), 3).replayed_prompt == in_a_buffer
    assert layer.calls == 3
