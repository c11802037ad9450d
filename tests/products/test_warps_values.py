"""Products in which a GPU's warps reuse their shared memory, and add up each other's sums.

`make racecheck` runs this file. The tool fails inside cuBLAS, so nothing here may call that.
"""

import products
import pytest
import torch
import weights
from backends import HAS_GPU, TRITON
from oracle import assert_same_bits
from products import HALVES, check_experts, check_linear

# One of each way to stage codes. The interpreter is too slow for more.
STAGINGS = ["Q4_K", "Q8_0", "gptq4", "awq", "int4_g_idx"]


@pytest.mark.parametrize("name", products.FUSED if HAS_GPU else STAGINGS)
def test_ragged_rows_of_many_steps(name):
    """Eight warps take 256 columns each in a round, so each of their two stages is used twice."""
    weight = products.make(name, 19, 3 * 8 * 256 + 384)
    for dtype in products.some_dtypes(TRITON, name)[: len(HALVES)]:
        for tokens in [3, 13, 29] if HAS_GPU else [3]:
            check_linear(TRITON, weight, tokens, dtype, fused=True, batch_invariant=True)


@products.needs_batches
@pytest.mark.parametrize("name", products.BATCHED if HAS_GPU else STAGINGS[:-1])
def test_a_batch_of_many_steps(name):
    """Routed tokens keep K in one program, so each of its two stages is used again."""
    weight = weights.make(name, 32, 3 * 256 + 128, stack=[1])
    dtypes = products.some_dtypes(TRITON, name)
    for dtype, tokens in zip(dtypes, [30, 70] if HAS_GPU else [30], strict=False):
        ids = torch.zeros(tokens, 1, dtype=torch.int64).index_fill(0, torch.tensor(3), -1)
        check_experts(TRITON, weight, ids, dtype, fused="batch")


@pytest.mark.parametrize("name", [*STAGINGS, "nf4", "int3"])
def test_kernels_for_more_tokens_give_the_same_bits(name):
    """They hold less of x at a time, and load it in another order."""
    weight = products.make(name, 19, 768)
    x, bias, whole = check_linear(TRITON, weight, 29, torch.bfloat16, True, batch_invariant=True)
    for count in (3, 13):
        part = products.linear(TRITON, x[:count], weight, bias, fused=True)
        assert_same_bits(part, whole[:count])


def test_warps_pool_their_room_for_the_most_groups_of_g_idx():
    check_linear(TRITON, weights.with_g_idx(40, 1024, 2), 9, torch.float16, fused=True)


@pytest.mark.parametrize("name", STAGINGS)
@pytest.mark.parametrize("ids", [[[2, 1, -1]], [[2, 1], [0, 2]]], ids=["singly", "sorted"])
def test_no_copy_lands_on_the_sums_of_an_id_outside_the_stack(name, ids):
    n, k = (2048, 2048) if HAS_GPU else (32, 512)
    weight = weights.make(name, n, k, stack=[2])
    check_experts(TRITON, weight, torch.tensor(ids), torch.bfloat16, fused=True)
