"""The oracle is transformers' own processors."""

import pytest
import torch
from small_models import generate, model_of, prompts
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from fusedops._generation.sampling import TopKThenP, without_sorting


@pytest.mark.parametrize("top_k", [1, 5, 50, 5000])
@pytest.mark.parametrize("top_p", [0.0, 0.31, 0.93, 0.9993])
@pytest.mark.parametrize("least", [1, 7])
def test_the_same_scores_are_kept(device, top_k, top_p, least):
    torch.manual_seed(0)
    scores = torch.randn(40, 999) * torch.logspace(-1, 1.5, 40)[:, None]
    scores[::2] = scores[::2].round()  # ties, also across both cuts
    scores[4], scores[5, 3:] = 0, -torch.inf
    hosts = LogitsProcessorList(
        [
            TopKLogitsWarper(top_k, min_tokens_to_keep=least),
            TopPLogitsWarper(top_p, -torch.inf, least),
        ]
    )
    (ours,) = without_sorting(hosts)
    result, expected = ours(None, scores.to(device)).cpu(), hosts(None, scores)
    assert type(ours) is TopKThenP and ((result == scores) | result.isneginf()).all()
    # Which of equal scores the host keeps is up to an unstable sort.
    assert result.sort().values.equal(expected.sort().values)


def test_other_processors_stay():
    class Mine(TopKLogitsWarper):
        pass

    for first in (Mine(5), TopKLogitsWarper(5, filter_value=-9.0), TopPLogitsWarper(0.5)):
        hosts = LogitsProcessorList([first, TopPLogitsWarper(0.9)])
        assert without_sorting(hosts) == hosts


def test_generate_samples_the_same_text_without_the_hosts_sort(device, monkeypatch):
    def sample(**options):
        torch.manual_seed(0)
        settings = {"top_k": 30, "top_p": 0.8, "temperature": 1.5, "repetition_penalty": 1.2}
        return generate(model, inputs, 12, do_sample=True, **settings, **options).result.sequences

    model, inputs = model_of("llama", device), prompts(3, 5, device=device)
    expected = sample(disable_compile=True)
    monkeypatch.delattr(TopPLogitsWarper, "__call__")
    assert sample().equal(expected)
