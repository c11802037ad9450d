"""The router's kernel, against torch's own ops."""

import pytest
import torch
import torch.nn.functional as F
from backends import HAS_GPU, TRITON, move
from oracle import assert_same_bits
from products import HALVES


def choose(x, weight, bias, chosen, takes_softmax):
    arrivals = torch.zeros(len(x), dtype=torch.int32, device=TRITON.device)
    op = torch.ops._fusedops.choose_experts
    scores, ids = TRITON.run(
        op, x, weight, move(bias, TRITON.device), arrivals, chosen, takes_softmax
    )
    assert not arrivals.any()
    return scores.cpu(), ids.cpu()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("takes_softmax", [False, True])
@pytest.mark.parametrize(
    "tokens, experts, columns, chosen",
    [(2, 5, 2056, 5), (1, 33, 8, 32), *[(64, 512, 2880, 10), (1, 128, 2048, 8)] * HAS_GPU],
)
def test_the_largest_in_order(dtype, takes_softmax, tokens, experts, columns, chosen):
    """Sums of these are exact in any order, and many tie."""
    torch.manual_seed(0)
    x, weight = (torch.randint(-1, 2, (rows, columns)).to(dtype) / 2 for rows in (tokens, experts))
    bias = None if takes_softmax else torch.randint(-3, 4, (experts,)).to(dtype)
    logits = F.linear(x.float(), weight.float(), bias if bias is None else bias.float()).to(dtype)
    order = logits.argsort(dim=-1, descending=True, stable=True)[:, :chosen]
    scores, ids = choose(x, weight, bias, chosen, takes_softmax)
    assert ids.equal(order)
    expected = logits.softmax(-1, torch.float32) if takes_softmax else logits
    torch.testing.assert_close(scores, expected.gather(1, order), rtol=1e-5, atol=1e-30)


def test_infinities_and_nan_give_real_experts():
    bias = torch.tensor([-torch.inf, 1, torch.nan, torch.inf, -torch.inf, -2]).bfloat16()
    scores, ids = choose(torch.zeros(1, 8).bfloat16(), torch.ones(6, 8).bfloat16(), bias, 6, False)
    assert ids.tolist() == [[2, 3, 1, 5, 0, 4]] and scores[0, 0].isnan()
    assert_same_bits(scores[0, 1:], bias[ids[0, 1:]])


@pytest.mark.parametrize(
    "columns, chosen, message",
    [(16, 1, r"weight has shape \[4, 16\], but needs \[4, 8\]"), (8, 5, "must be 1 to 4")],
)
def test_bad_arguments(columns, chosen, message):
    with pytest.raises(RuntimeError, match=message):
        choose(torch.ones(1, 8).half(), torch.ones(4, columns).half(), None, chosen, True)
