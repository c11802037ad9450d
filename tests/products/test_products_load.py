"""One weight on many threads, and weights past 32-bit indices."""

from concurrent.futures import ThreadPoolExecutor

import products
import pytest
import torch
import weights
from oracle import assert_same_bits, random_values
from torch.utils._pytree import tree_map

import fusedops

PERIOD = 1021  # a prime, so that an index which wrapped reads another row


@pytest.mark.parametrize("name", ["Q4_K", "IQ2_XS", "awq", "nf4"])
def test_eight_threads_on_eight_streams_share_a_weight(device, name):
    weight = weights.make(name, 2048 if device == "cuda" else 256, 1024)  # enough for a batch
    dense, shared = weights.dense(weight), products.on(device, weight)
    counts = [1, 2, 3, 5, 8, 30, 40, 64]
    inputs = [products.activations((count, 1024), dense, torch.bfloat16) for count in counts]

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            x = x.to(device)
            return [fusedops.linear(x, shared).cpu() for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            products.assert_accurate(results[0], x, dense)
            assert_same_bits(torch.stack(results), results[0].expand(20, -1, -1))


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("name", ["Q4_K", "mxfp4"])
def test_a_weight_of_more_than_two_billion_elements(device, name):
    period, repeats = weights.make(name, PERIOD, 2048), 2**20 // PERIOD + 2
    dense = weights.dense(period)
    weight = tree_map(lambda tensor: tensor.to(device).repeat(repeats, 1), period)
    assert weight.shape.numel() > 2**31

    for tokens in [2, 40] if device == "cuda" else [2]:
        x = products.activations((tokens, 2048), dense, torch.bfloat16)
        ran = fusedops.explain(fusedops.linear, x.to(device), weight)
        assert products.is_fused(ran)
        first, *others = ran.result.cpu().split(PERIOD, 1)
        products.assert_accurate(first, x, dense)
        products.assert_accurate(others[-1], x, dense)

    ids = torch.arange(-1100, 1100) % weight.shape[0]
    assert_same_bits(fusedops.embedding(ids.to(device), weight), dense[ids % PERIOD])


@pytest.mark.xdist_group("large")
def test_packing_more_than_two_billion_elements(device):
    gguf = pytest.importorskip("gguf")
    period = random_values((PERIOD, 2048), torch.bfloat16)
    expected = gguf.quantize(period.float().numpy(), gguf.GGMLQuantizationType.Q4_0)
    packed = fusedops.pack(period.to(device).repeat(2**20 // PERIOD + 2, 1), "Q4_0")
    for rows in (slice(PERIOD), slice(-PERIOD, None)):
        assert_same_bits(packed.tensors["data"][rows], torch.from_numpy(expected))
