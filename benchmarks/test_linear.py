"""`linear` and `linear_experts` in bfloat16, beside dense weights and the installed peers."""

from functools import partial

import linear_cases
import pytest
import timing
import torch
import torch.nn.functional as F
from linear_cases import CONTENDERS, FORMATS, LARGEST, LAYER, activations, cold_time
from skipping import call_or_skip
from torch.utils._pytree import tree_map

import fusedops
from fusedops._formats import samples

COMMON = ["int4", "gptq4", "awq", "Q4_K", "nf4", "mxfp4", "int8", "fp8"]
# Relative errors. The first two quantize the weight anew, and llama.cpp the activations.
COARSER = {"humming": 0.3, "bitsandbytes": 0.3, "llama.cpp": 0.03, "FP8 activations": 0.06}


def timed(contender, name, shape, tokens, device):
    """The measure and the weight's bytes. It is checked first, so that a wrong call cannot win."""
    if name == "fp8_rows":
        weight = fusedops.pack(torch.randn(shape, device=device), "fp8")
    else:
        weight = samples.WEIGHTS[name](shape, device)
    prepare = partial(linear_cases.cold_calls, contender, name)
    calls, x = call_or_skip({contender: prepare}, contender, weight), activations(tokens, weight)
    if device == "cpu" and tokens > 64:
        calls = calls[:2]  # the arithmetic takes so long that a cache makes no difference
    if contender != "torch int4":
        expected = x.float() @ weight.dequantize().T
        allowed = COARSER.get(contender, 0.01)
        assert (calls[0](x) - expected).norm() < allowed * expected.norm()
    return cold_time(calls, x), weight.nbytes


def report_sum(report, device, contender, name, shapes, tokens, title):
    measures, sizes = zip(
        *(timed(contender, name, shape, tokens, device) for shape in shapes), strict=True
    )
    report(
        f"{title} {name}, {tokens} tokens",
        contender,
        lambda: sum(measure() for measure in measures),
        sum(sizes),
        rounds=5,
    )


def shapes_for(device, tokens):
    if device == "cpu" and tokens in (128, 256):
        pytest.skip("a CPU takes the same kernel as for 512")
    return LAYER if device == "cuda" else LAYER[1:2]


@pytest.mark.parametrize("contender", ["fusedops", "llama.cpp"])
@pytest.mark.parametrize("tokens", [1, 8, 16, 64, 256])
@pytest.mark.parametrize("name", [name for name in FORMATS if name not in COMMON])
def test_other_formats(report, device, name, tokens, contender):
    report_sum(report, device, contender, name, shapes_for(device, tokens), tokens, "layer")


@pytest.mark.parametrize("contender", [name for name in CONTENDERS if "FP8" not in name])
@pytest.mark.parametrize("tokens", [1, 16, 64, 128, 256, 512])
@pytest.mark.parametrize("name", COMMON)
def test_common_formats(report, device, name, tokens, contender):
    report_sum(report, device, contender, name, shapes_for(device, tokens), tokens, "layer")


@pytest.mark.parametrize("contender", ["fusedops", "FP8 activations", "dense"])
@pytest.mark.parametrize("tokens", [512, 1024, 2048])
@pytest.mark.parametrize("name", ["int4", "Q4_K", "fp8_rows"])
def test_prompts(report, device, name, tokens, contender):
    if device != "cuda":
        pytest.skip("a GPU benchmark")
    report_sum(report, device, contender, name, LAYER, tokens, "layer")


@pytest.mark.parametrize("name", ["int4", "Q4_K"])
def test_a_large_matrix(report, device, name):
    report_sum(report, device, "fusedops", name, [LARGEST], 1, "large")


@pytest.mark.parametrize("contender", ["fusedops", "grouped_mm"])
@pytest.mark.parametrize("tokens", [1, 16, 256, 2048])
@pytest.mark.parametrize("name", ["Q4_K", "mxfp4"])
def test_experts(report, device, name, tokens, contender):
    if device != "cuda":
        pytest.skip("a GPU benchmark")
    weight, x, routings = linear_cases.experts(name, tokens, device)
    if contender == "fusedops":
        calls = [partial(fusedops.linear_experts, x, weight, ids) for ids in routings]
    else:
        dense = weight.dequantize(x.dtype)
        calls = [linear_cases.grouped_mm(x, dense, ids) for ids in routings]
    measure = cold_time([lambda _, call=call: call() for call in calls], x)
    moved = weight.nbytes * len(routings[0].unique()) // 128
    report(f"experts {name}, {tokens} tokens", contender, measure, moved)


@pytest.mark.parametrize("contender", ["fusedops", "dequantize"])
@pytest.mark.parametrize("tokens", [1, 16, 64, 256, 2048])
@pytest.mark.parametrize("name", ["Q4_K", "mxfp4", "gptq4", "awq", "fp8"])
def test_experts_in_float32(report, device, name, tokens, contender):
    """Beside dequantizing as many matrices as are chosen, with the tokens spread evenly."""
    if device != "cuda":
        pytest.skip("a GPU benchmark")
    matrix, routings = samples.WEIGHTS[name]((1536, 2048), device), linear_cases.routings(tokens)
    used = len(routings[0].unique())
    count = 128 if contender == "fusedops" else used
    stack = tree_map(lambda tensor: tensor.expand(count, *tensor.shape).contiguous(), matrix)
    if contender == "fusedops":
        x = torch.randn(tokens, 2048, device=device)
        calls = [partial(fusedops.linear_experts, x, stack, ids) for ids in routings]
        expected = (x @ matrix.dequantize().T)[:, None].expand(-1, 8, -1)
        assert (calls[0]() - expected).norm() < 1e-5 * expected.norm()
    else:
        x = torch.randn(used, round(8 * tokens / used), 2048, device=device)
        calls = [lambda: x @ stack.dequantize().mT]
    if tokens <= 32:  # in a CUDA graph, or the host's time would hide the GPU's
        measure = cold_time([lambda _, call=call: call() for call in calls], x)
    else:
        measure = timing.wall_time(calls[0], device, 10)
    report(f"float32 experts {name}, {tokens} tokens", contender, measure, matrix.nbytes * used)


@pytest.mark.parametrize("contender", ["fusedops", "dequantize"])
@pytest.mark.parametrize("tokens", [256, 2048])
def test_backward_of_experts(report, device, tokens, contender):
    """Beside dequantizing the stack and multiplying, with the tokens spread evenly."""
    if device != "cuda":
        pytest.skip("a GPU benchmark")
    with torch.inference_mode(False), torch.enable_grad():
        weight, x, (ids, *_) = linear_cases.experts("Q4_K", tokens, device)
        y = fusedops.linear_experts(x.requires_grad_(), weight, ids)
        grad = torch.randn_like(y)
        calls = {
            "fusedops": partial(torch.autograd.grad, y, x, grad, retain_graph=True),
            "dequantize": lambda: grad.view(128, -1, 1536) @ weight.dequantize(x.dtype),
        }
        expected = torch.einsum("sn,snk->k", grad[0].float(), weight.dequantize()[ids[0]])
        assert (calls["fusedops"]()[0][0] - expected).norm() < 0.01 * expected.norm()
        measure = timing.wall_time(calls[contender], device, 10)
        report(f"backward experts Q4_K, {tokens} tokens", contender, measure, weight.nbytes)


@pytest.mark.parametrize("contender", ["fusedops", "dense"])
@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad], ids=["inference", "no_grad"]
)
@pytest.mark.parametrize("name", ["Q4_K", "gptq4", "nf4"])
def test_call_cost(report, device, name, mode, contender):
    with torch.inference_mode(False):
        weight = samples.WEIGHTS[name]((32, 256), device)
        x, dense = activations(1, weight), weight.dequantize(torch.bfloat16)
        call = (
            partial(fusedops.linear, x, weight)
            if contender == "fusedops"
            else partial(F.linear, x, dense)
        )
        with mode():
            measure = timing.wall_time(call, device, 1000)
            report(f"linear {name} {mode.__name__} call cost", contender, measure, weight.nbytes)
