"""The oracle is transformers' own processors."""

import pytest
import torch
from backends import HAS_GPU, TRITON
from small_models import generate, model_of, prompts
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from fusedops._generation.sampling import Truncation, without_sorting

PROCESSORS = [
    *(TopKLogitsWarper(k, min_tokens_to_keep=2) for k in (1, 50, 5000)),
    *map(TopPLogitsWarper, (0.0, 0.31, 0.93, 0.9993)),
    *map(MinPLogitsWarper, (0.0, 0.07, 1.0)),
]


def some_scores(rows, length):
    torch.manual_seed(0)
    scores = torch.randn(rows, length) * torch.logspace(-1, 1.5, rows)[:, None]
    scores[::2] = scores[::2].round()  # ties, also across the cut and between 0 and -0
    scores[4], scores[5, 3:] = 0, -torch.inf
    return scores


def assert_keeps_the_same(result, hosts, scores):
    assert ((result == scores) | result.isneginf()).all()
    # Which of equal scores the host keeps is up to an unstable sort.
    assert result.sort().values.equal(hosts(None, scores.double()).float().sort().values)


@pytest.mark.parametrize("hosts", PROCESSORS)
def test_the_same_scores_are_kept(device, hosts):
    (ours,), scores = without_sorting(LogitsProcessorList([hosts])), some_scores(40, 999)
    assert type(ours) is Truncation
    assert_keeps_the_same(ours(None, scores.to(device)).cpu(), hosts, scores)


@pytest.mark.parametrize("hosts", [TopKLogitsWarper(40), TopPLogitsWarper(0.6)])
def test_a_gpus_kernel(hosts):
    """In a real vocabulary, each of its programs goes round its loop several times."""
    scores = some_scores(6, 151936) if HAS_GPU else some_scores(6, 300)[2:3]
    result = TRITON.run(Truncation(hosts), None, scores).cpu()
    if HAS_GPU:  # a last bit of the probabilities moves the cut by a token in such a number
        expected = hosts(None, scores.double()).float()
        assert (result.sort().values != expected.sort().values).sum(1).max() <= 1
    else:
        assert_keeps_the_same(result, hosts, scores)


@pytest.mark.parametrize("hosts", [TopKLogitsWarper(2), TopPLogitsWarper(0.5)])
def test_scores_that_are_no_numbers_stay_for_the_host_to_refuse(device, hosts):
    inf, nan = torch.inf, torch.nan
    scores = torch.tensor([[1, nan, 0, -nan], [-inf] * 4, [1, inf, 0, 2]], device=device)
    result = Truncation(hosts)(None, scores)
    assert result.isnan().equal(scores.isnan()) and result[1].equal(scores[1])
    assert result[2, 1] == inf and result[2, 2] == -inf


def test_other_processors_stay():
    class Mine(TopKLogitsWarper):
        pass

    others = [Mine(5), TopKLogitsWarper(5, filter_value=-9.0), TypicalLogitsWarper(0.5)]
    hosts = LogitsProcessorList([*others, TopPLogitsWarper(0.5, min_tokens_to_keep=3)])
    assert without_sorting(hosts) == hosts


SETTINGS = {"top_k": 30, "top_p": 0.8, "min_p": 0.2, "temperature": 1.5, "repetition_penalty": 1.2}


def test_generate_samples_the_same_text_without_the_hosts_sort(device, monkeypatch):
    def sample(**options):
        torch.manual_seed(0)
        return generate(model, inputs, 12, do_sample=True, **SETTINGS, **options).result.sequences

    model, inputs = model_of("llama", device), prompts(3, 5, device=device)
    expected = sample(disable_compile=True)
    for kind in (TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper):
        monkeypatch.delattr(kind, "__call__")
    assert sample().equal(expected)


def test_tokens_come_as_often_as_the_host_would_draw_them(device):
    model, inputs, draws = model_of("llama", device), prompts(3, device=device), 2000
    options = {"do_sample": True, "output_scores": True, **SETTINGS}
    hosts = generate(model, inputs, 1, disable_compile=True, **options).result.scores[0][0]
    torch.manual_seed(0)
    drawn = generate(model, inputs, 1, num_return_sequences=draws, **options).result.sequences
    counts, expected = drawn[:, -1].bincount(minlength=len(hosts)), hosts.softmax(0) * draws
    kept = expected > 0
    assert not counts[~kept].any() and kept.sum() > 10
    chi_square, freedom = ((counts - expected).square() / expected)[kept].sum(), kept.sum() - 1
    assert chi_square < freedom + 4 * (2 * freedom).sqrt()
