"""The ways to call `generate`, and what a call leaves behind."""

import copy
import gc
import pickle
import re
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import small_models as small
import torch
import transformers
from backends import needs_gpu, needs_tested_transformers, run_python
from oracle import assert_same_bits
from small_models import check, generate, model_of, prompts
from transformers.generation.utils import DeferredStopCheck

import fusedops
from fusedops._generation import cache, stepping
from fusedops._replay import fusing, replay


@pytest.fixture
def model(device):
    """Its layers take turns with a window."""
    return model_of("gemma2", device, num_hidden_layers=2)


@pytest.fixture
def runs_ahead(device, monkeypatch):
    """The loop learns of a stop one step late, as it does on a GPU."""
    if device == "cpu":
        event = types.SimpleNamespace(record=lambda: None, synchronize=lambda: None)
        monkeypatch.setattr(torch, "Event", lambda **_: event)
        monkeypatch.setattr(
            DeferredStopCheck, "is_supported", lambda *_, is_compiled, **__: is_compiled
        )


@pytest.fixture
def ask(device):
    return lambda *lengths: prompts(*lengths, device=device)


@pytest.mark.usefixtures("plain_prompts")
def test_the_models_python_does_not_run(model, ask, monkeypatch):
    calls, norm = [], type(model.model.norm)
    monkeypatch.setattr(
        norm, "_norm", lambda self, x, plain=norm._norm: calls.append(0) or plain(self, x)
    )
    generate(model, ask(4))
    calls.clear()
    generate(model, ask(4), 1)
    of_the_prompt = len(calls)
    assert generate(model, ask(9), 20).replayed == 19
    assert len(calls) == 2 * of_the_prompt > 0


def test_a_call_is_as_on_a_fresh_model(model, ask):
    fresh = generate(copy.deepcopy(model), ask(12)).result.logits
    for lengths, tokens in [(12, 6), (3, 60)]:
        check(model, ask(lengths), tokens)
    poisoned = torch.full((1, 20, 64), torch.nan, device=model.device)
    assert generate(model, {"inputs_embeds": poisoned}).result.logits[-1].isnan().all()
    assert_same_bits(generate(model, ask(12)).result.logits, fresh)


def test_the_cache_grows_in_steps(model, ask, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_SPARE", 3)
    check(model, ask(2, 1), 20)


def test_each_padded_row_is_as_when_alone(model, ask):
    for lengths in [(2, 7), (7, 2)]:
        inputs = ask(*lengths)
        together = torch.stack(check(model, inputs).logits)
        for row, length in enumerate(lengths):
            alone = generate(model, {"input_ids": inputs["input_ids"][row, None, -length:]})
            assert small.error_between(alone.result.logits, together[:, row, None]) < 1e-4


@pytest.mark.parametrize("architecture", ["gemma2", "qwen3_5_text"])
def test_a_conversation_goes_on_from_its_cache(device, ask, architecture):
    model = model_of(architecture, device)
    stop = int(generate(model, ask(3), 4).result.sequences[0, -1])
    for inputs, options in [(ask(3, 5), {}), (ask(3), {"eos_token_id": stop})]:
        logits = {}
        for plain in (False, True):
            first = generate(model, inputs, 12, disable_compile=plain, **options).result
            turn = ask(*[2, 4][-len(first.sequences) :])  # its padding leaves a hole
            mask = torch.ones_like(first.sequences)
            mask[:, : inputs["input_ids"].shape[1]] = inputs["attention_mask"]
            following = {
                "input_ids": torch.cat([first.sequences, turn["input_ids"]], 1),
                "attention_mask": torch.cat([mask, turn["attention_mask"]], 1),
                "past_key_values": first.past_key_values,
            }
            assert (
                first.past_key_values.get_seq_length(len(model.model.layers) - 1)
                == mask.shape[1] - 1
            )
            ran = generate(model, following, disable_compile=plain)
            assert ran.replayed == (0 if plain else 5)
            logits[plain] = ran.result.logits
        assert small.error_between(logits[False], logits[True]) < 1e-4


@needs_tested_transformers
@pytest.mark.parametrize("is_refused", [False, True])
def test_a_step_past_the_end_is_taken_back(model, ask, runs_ahead, monkeypatch, is_refused):
    torch.manual_seed(0)
    options = {"repetition_penalty": 100.0, "tokens": 20}
    tokens = generate(model, ask(3), disable_compile=True, **options).result.sequences[0]
    options["eos_token_id"] = int(tokens[14])
    plain = generate(model, ask(3), disable_compile=True, **options).result
    if is_refused:  # after the cache was taken
        monkeypatch.setitem(fusing.SPELLINGS, "aten::neg", torch.abs)
    ran = generate(model, ask(3), **options)
    assert ran.replayed == (0 if is_refused else 12)
    assert torch.equal(ran.result.sequences[0], tokens[:15])
    for layer, expected in zip(
        ran.result.past_key_values.layers, plain.past_key_values.layers, strict=True
    ):
        torch.testing.assert_close(layer.keys, expected.keys, atol=1e-4, rtol=1e-4)
        assert layer.get_seq_length() == 14 and not getattr(layer, "record_past", False)


def test_results_are_the_users(model, ask):
    result = check(model, ask(9), output_scores=True)
    plain = generate(model, ask(9), disable_compile=True).result
    layers = result.past_key_values.layers
    assert [*map(type, layers)] == [*map(type, plain.past_key_values.layers)]
    kept = (*result.logits, *result.scores, *(layer.keys for layer in layers))
    before = tuple(map(torch.clone, kept))
    check(model, ask(5))
    assert_same_bits(kept, before)
    for layer, expected in zip(layers, plain.past_key_values.layers, strict=True):
        torch.testing.assert_close(layer.values, expected.values, atol=1e-4, rtol=1e-4)
        assert layer.values.untyped_storage().nbytes() == layer.values.nbytes


def test_seeds(model, ask):
    def sample(seed):
        torch.manual_seed(seed)
        return check(model, ask(4), 12, do_sample=True, top_p=0.9).sequences.tolist()

    assert sample(1) == sample(1) != sample(2)


def test_streamers_processors_and_criteria(model, ask):
    streamed, lengths = [], []

    class Streamer(transformers.generation.BaseStreamer):
        put, end = streamed.append, lambda self: streamed.append(None)

    def count(ids, scores):
        lengths.append(ids.shape[1])
        return scores

    def is_long(ids, scores):
        return torch.tensor([ids.shape[1] >= 9], device=ids.device)

    callbacks = {"logits_processor": [count], "stopping_criteria": [is_long]}
    ran = generate(model, ask(4), 50, streamer=Streamer(), **callbacks)
    assert (ran.replayed, lengths) == (4, [4, 5, 6, 7, 8])
    assert (
        torch.cat([ids.flatten() for ids in streamed[:-1]]).tolist()
        == ran.result.sequences[0].tolist()
    )
    assert streamed[-1] is None


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"disable_compile": True}, "disable_compile is set"),
        ({"use_cache": False}, "without transformers' cache"),
        ({"output_hidden_states": True}, "hidden states are asked for"),
        ({"num_beams": 2}, "beams reorder the cache"),
    ],
)
def test_explain_says_why_not(model, ask, options, reason):
    ran = generate(model, ask(4), **options)
    assert str(ran).startswith("0 steps replayed; not replayed: ") and reason in str(ran)
    plain = generate(model, ask(4), **options | {"disable_compile": True})
    assert torch.equal(ran.result.sequences, plain.result.sequences)
    check(model, ask(4))  # asking for hidden states has left idle hooks


def test_a_cache_that_the_user_has_thinned_is_not_replayed():
    model = model_of("mistral", num_hidden_layers=1)
    first = generate(model, prompts(5), 1).result
    layer = first.past_key_values.layers[0]
    layer.keys, layer.values = layer.keys[:, :, 2:], layer.values[:, :, 2:]
    inputs = {"input_ids": first.sequences, "attention_mask": torch.ones_like(first.sequences)}
    ran = generate(model, inputs, 2, past_key_values=first.past_key_values)
    assert "tokens were taken out of its cache" in ran.not_replayed


def test_a_static_cache_stays_the_hosts():
    check(model_of(), prompts(4), refusal="StaticCache", cache_implementation="static")


def test_a_dense_model_is_left_alone(model, ask):
    dense = fusedops.nn.dequantize_model(model)
    assert (generate(dense, ask(4)).replayed, generate(dense, ask(4)).not_replayed) == (0, None)


def test_a_packed_draft_model_gives_the_same_text(device, ask):
    model, draft = model_of("llama", device), model_of("llama", device, num_hidden_layers=2)
    draft.generation_config.assistant_confidence_threshold = 0
    ran = generate(model, ask(4), 12, assistant_model=draft)
    assert ran.replayed and torch.equal(ran.result.sequences, check(model, ask(4), 12).sequences)


def test_inference_mode_and_autocast(model, ask, device):
    with torch.inference_mode():
        check(model, ask(4))
    exact = check(model, ask(4))
    with torch.autocast(device, torch.bfloat16):
        ran = generate(model, ask(4))
        expected = small.plain_logits(model, ask(4), ran.result.sequences)
    assert ran.replayed == 5 and small.error_between(ran.result.logits, expected) < 0.06
    assert small.error_between(ran.result.logits[1:2], exact.logits[1:2]) > 1e-3


def test_threads(model, ask, device):
    calls = [ask(*lengths) for lengths in [(3,), (9,), (4, 2), (5,), (2, 6), (7,)]]
    expected = [generate(copy.deepcopy(model), inputs, 20).result.logits for inputs in calls]

    def work(at):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" and at % 2 else None):
            ran = generate(model, calls[at % 6], 20, do_sample=True, top_k=1)
            return ran.replayed, tuple(logits.cpu() for logits in ran.result.logits)

    with ThreadPoolExecutor(4) as pool:
        for at, (replayed, logits) in enumerate(pool.map(work, range(18))):
            assert replayed == 19
            assert_same_bits(logits, expected[at % 6])


@pytest.mark.parametrize(
    "fault", [KeyboardInterrupt(), torch.OutOfMemoryError("CUDA out of memory")], ids=repr
)
@pytest.mark.parametrize("stage", ["recording", "capturing", "checking"])
@pytest.mark.usefixtures("plain_prompts")
def test_a_fault_while_getting_ready_leaves_no_trace(model, ask, monkeypatch, stage, fault):
    runs = []

    def run_program(*args, run=replay.Program.__call__):
        runs.append(result := run(*args))
        if len(runs) == 3:  # after the check of the recording, and the warm-up
            raise fault
        return result

    def fail(*args):
        raise fault

    def normalize(self, x):
        return fail() if torch.is_inference_mode_enabled() else plain_norm(self, x)

    norm = type(model.model.norm)
    plain_norm = norm._norm
    where = {
        "recording": (norm, "_norm", normalize),
        "capturing": (replay.Program, "__call__", run_program),
        "checking": (stepping, "check_against_plain", fail),
    }
    if stage == "capturing" and model.device.type == "cpu":
        where[stage] = replay.CpuGraph, "_run_on_tape", fail
    with monkeypatch.context() as patch:
        patch.setattr(*where[stage])
        if isinstance(fault, KeyboardInterrupt):
            with pytest.raises(KeyboardInterrupt):
                generate(model, ask(4))
        else:
            check(model, ask(4), refusal="out of memory")
    check(model, ask(4), do_sample=True)


def test_an_interrupted_call_gives_the_cache_back(model, ask):
    def interrupt(ids, scores):
        if ids.shape[1] == 7:
            raise KeyboardInterrupt
        return scores

    given = transformers.DynamicCache(config=model.config)
    with pytest.raises(KeyboardInterrupt):
        generate(model, ask(4), past_key_values=given, logits_processor=[interrupt])
    expected = generate(model, ask(4), 4, disable_compile=True).result.past_key_values
    torch.testing.assert_close(given.layers[1].keys, expected.layers[1].keys, atol=1e-4, rtol=1e-4)


def test_logits_that_disagree_are_not_used(model, ask, monkeypatch):
    monkeypatch.setitem(fusing.SPELLINGS, "aten::neg", torch.abs)
    for _ in range(4):
        check(model, ask(4), refusal="differ from the plain ones")


def test_the_model_copies_and_pickles(model, ask, tmp_path):
    expected = check(model, ask(4))
    assert not re.search(rb"fusedops\._(generation|replay)", pickle.dumps(model))
    assert_same_bits(check(copy.deepcopy(model), ask(4)).logits, expected.logits)
    torch.save((model, ask(4)), tmp_path / "model.pt")
    code = """
        import sys, torch, fusedops
        model, inputs = torch.load(sys.argv[1], weights_only=False)
        print(fusedops.explain(model.generate, **inputs, max_new_tokens=4))
    """
    assert run_python(code, tmp_path / "model.pt") == "3 steps replayed"


@pytest.mark.parametrize("how", ["deleted", "moved", "dequantized"])
def test_no_weight_outlives_its_use(device, ask, how):
    model = model_of("llama", device)
    gc.collect()
    gc.disable()
    try:
        check(model, ask(4))
        storage = weakref.ref(model.lm_head.packed_weight.q.untyped_storage())
        if how == "deleted":
            del model
        else:
            model.to("meta") if how == "moved" else fusedops.nn.dequantize_model(model)
        assert storage() is None
    finally:
        gc.enable()


@needs_gpu
def test_a_graph_keeps_its_memory_and_needs_no_more():
    model = model_of("llama", "cuda", torch.bfloat16)
    expected, reserved = check(model, prompts(4, device="cuda")).logits, []
    for length in range(1, 900, 30):
        assert generate(model, prompts(length, device="cuda")).replayed == 5
        torch.cuda.empty_cache()
        torch.full((2**22,), torch.nan, device="cuda")
        reserved.append(torch.cuda.memory_allocated())
    assert len(set(reserved)) == 1
    again = generate(model, prompts(4, device="cuda"))
    assert_same_bits(again.result.logits, expected)
    assert not any(variant.startswith("attend") for _, variant in again.kernels)  # it is a graph


@needs_gpu
def test_without_triton_a_step_is_replayed_unfused(tmp_path):
    code = """
        import sys
        sys.modules["triton"] = None
        import torch, small_models as small
        dense = small.dense_model(small.config_of("llama")).to("cuda", torch.bfloat16)
        model = small.quantized(dense, "Q8_0")
        inputs = small.prompts(4, device="cuda")
        paths = {path for path, _ in small.generate(model, inputs).kernels}
        print(paths, len(small.check(model, inputs).logits))
    """
    assert run_python(code, FUSEDOPS_CACHE_DIR=tmp_path) == "{'precompiled'} 6"


@needs_gpu
def test_without_triton_a_product_that_is_not_shipped_is_still_right(tmp_path):
    code = """
        import sys
        sys.modules["triton"] = None
        import torch, small_models as small
        model = small.model_of("llama", "cuda", torch.bfloat16)
        inputs = small.prompts(4, device="cuda")
        paths = {path for path, _ in small.generate(model, inputs).kernels}
        print(sorted(paths), len(small.check(model, inputs).logits))
    """
    assert run_python(code, FUSEDOPS_CACHE_DIR=tmp_path) == "['precompiled', 'reference'] 6"
