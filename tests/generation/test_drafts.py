"""Replayed checks of drafts. The oracle is the plain model, one token at a time."""

import pytest
import torch
import transformers
from backends import needs_tested_transformers
from small_models import error_between, generate, model_of, plain_logits, prompts
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def check_drafts(model, inputs, tokens, **options):
    ran = generate(model, inputs, tokens, eos_token_id=None, **options)
    expected = plain_logits(model, inputs, ran.result.sequences, eos_token_id=None)
    assert error_between(ran.result.logits, expected) < 1e-4
    return ran


def draft_from(monkeypatch, text, plan):
    """Each draft has so many right tokens, and then so many wrong ones."""
    plan = iter(plan)

    def get_candidates(self, ids, **_):
        right, wrong = next(plan, (0, 0))
        draft = text[:, : min(ids.shape[1] + right + wrong, text.shape[1] - 1)].clone()
        draft[:, ids.shape[1] + right :] ^= 1
        return draft, None

    monkeypatch.setattr(PromptLookupCandidateGenerator, "get_candidates", get_candidates)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_moe", "gpt2"])
def test_drafts_of_any_length_and_luck(device, monkeypatch, architecture):
    if (device, architecture) == ("cuda", "qwen3_moe"):
        pytest.skip("a GPU multiplies by experts only in 16 bits, where roundings change the text")
    model, inputs = model_of(architecture, device), prompts(9, device=device)
    inputs["attention_mask"][0, :2] = 0
    text = generate(model, inputs, 40, eos_token_id=None, disable_compile=True).result.sequences
    plan = [(1, 1), (0, 6), (4, 0), (2, 20), (0, 0), (3, 2), (18, 0), (1, 3)]
    for _ in range(2):  # the second call takes up the recordings
        draft_from(monkeypatch, text, plan)
        ran = check_drafts(model, inputs, 40, prompt_lookup_num_tokens=30)
        assert (ran.replayed, ran.not_replayed) == (10, None)
        assert ran.result.sequences.equal(text)

    cache = ran.result.past_key_values
    assert type(cache.layers[0]).__module__ == "transformers.cache_utils"
    with torch.no_grad():
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 40), value=1)
        onward = model(text[:, -1:], attention_mask=mask, past_key_values=cache).logits[:, -1]
        assert cache.get_seq_length() == 49 and onward.isfinite().all()


def test_a_draft_that_is_too_long_ends_the_replay(device, monkeypatch):
    model, inputs = model_of("llama", device), prompts(4, device=device)
    text = generate(model, inputs, 75, eos_token_id=None, disable_compile=True).result.sequences
    draft_from(monkeypatch, text, [(0, 0), (0, 0), (60, 9)])
    ran = check_drafts(model, inputs, 75, prompt_lookup_num_tokens=70)
    assert (ran.replayed, ran.not_replayed) == (1, "a step has more tokens than 64")


def test_prompt_lookup(device):
    model, inputs = model_of("llama", device), prompts(6, device=device)
    inputs = {name: tensor.repeat(1, 3) for name, tensor in inputs.items()}
    ran = check_drafts(model, inputs, 20, prompt_lookup_num_tokens=3)
    assert ran.replayed and not ran.not_replayed


def test_sampling_with_an_assistant(device):
    model, assistant = (model_of("llama", device, num_hidden_layers=count) for count in (2, 1))
    assistant.generation_config.assistant_confidence_threshold = 0
    assistant.generation_config.num_assistant_tokens = 3
    transformers.set_seed(0)
    options = {"do_sample": True, "top_k": 20, "top_p": 0.9, "assistant_model": assistant}
    ran = check_drafts(model, prompts(5, device=device), 12, **options)
    assert ran.replayed and not ran.not_replayed


@pytest.mark.slow
@needs_tested_transformers
@pytest.mark.filterwarnings("ignore")
def test_every_causal_language_model(monkeypatch):
    """Against the host's own checks of the same drafts, where it can make them."""
    replayed, inputs = 0, prompts(7)
    for architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:

        def run(model, text, **options):
            draft_from(monkeypatch, text, [(1, 0), (0, 2), (2, 1), (3, 0), (1, 1)])
            return generate(model, inputs, 12, prompt_lookup_num_tokens=4, **options)

        try:
            model = model_of(architecture)
            text = generate(model, inputs, 12, disable_compile=True).result.sequences
            plain = run(model, text, disable_compile=True).result
        except Exception:  # these sizes do not suit it, or drafts do not
            continue
        ran = run(model, text)
        assert error_between(ran.result.logits, plain.logits) < 1e-4, architecture
        replayed += bool(ran.replayed and not ran.not_replayed)
    assert replayed > 100
