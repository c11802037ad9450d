"""A mixture that is larger than its GPU. The oracle is the same checkpoint, loaded whole."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import weights
from backends import HAS_GPU, TRITON, needs_gpu
from oracle import assert_same_bits
from products import check_experts
from small_models import config_of, dense_model, generate, prompts, quantized
from transformers import AutoModelForCausalLM

import fusedops
from fusedops._parameter import hosting
from fusedops._runtime import driver
from fusedops.integrations import _host_experts
from fusedops.integrations._host_experts import DoesNotFit, as_mapped, within_budgets

SIZES = {"num_experts": 16, "moe_intermediate_size": 256, "hidden_size": 256}
STACKS = [
    f"model.layers.{at}.mlp.experts.{name}"
    for at in range(4)
    for name in ("gate_up_proj", "down_proj")
]
DOWN = 16 * 256 * 144  # bytes. Gate and up have twice as many


@pytest.fixture(scope="module")
def packed():
    return quantized(dense_model(config_of("qwen3_moe", **SIZES)).bfloat16(), "Q4_K")


@pytest.fixture(scope="module")
def load(packed, tmp_path_factory):
    packed.save_pretrained(folder := tmp_path_factory.mktemp("mixture"))
    with fusedops.integrations.enable("transformers", packed=True):
        yield lambda path=folder, **options: AutoModelForCausalLM.from_pretrained(path, **options)


def test_the_memory_that_is_left_holds_the_first_stacks(packed):
    rest, room = 10**6, 4 * 2 * DOWN + _host_experts._room_for_a_prompt(packed)
    for spare, kept in [(-1, 0), (2 * DOWN - 1, 0), (2 * DOWN, 1), (6 * DOWN, 4)]:
        budgets = {0: 5, 1: rest + room + spare, "cpu": 10**9}
        placement = within_budgets(packed, rest + 12 * DOWN, budgets)
        assert placement == (torch.device("cuda", 1), STACKS[kept:])


@pytest.mark.parametrize(
    "budgets, reason",
    [
        ({0: 10**9, "cpu": 10**9}, r"the rest needs 1\.99 GB of the GPU's 1\.00 GB"),
        ({0: 2 * 10**9, "cpu": 10**6}, r"they need 0\.01 GB of the host's 0\.00 GB"),
    ],
)
def test_what_does_not_fit(packed, budgets, reason):
    with pytest.raises(DoesNotFit, match=reason):
        within_budgets(packed, 1995 * 10**6, budgets)


def test_an_explicit_map(packed):
    experts = {"model.layers.2.mlp.experts": "cpu", STACKS[1]: torch.device("cpu")}
    expected = (torch.device("cuda", 1), [STACKS[1], *STACKS[4:6]])
    assert as_mapped(packed, {"": 1, "lm_head": "cuda:1"} | experts) == expected
    for other in ("cpu", "disk", 0):
        assert as_mapped(packed, {"": 1, "lm_head": other} | experts) is None
    assert as_mapped(packed, {"": 1}) is None


@pytest.mark.parametrize("name", ["Q4_K", "mxfp4", "nf4", "gptq4"])
@pytest.mark.parametrize(
    "tokens, dtype",
    [(1, torch.float32), *((tokens, torch.bfloat16) for tokens in [1, *[40, 700] * HAS_GPU])],
    ids=str,
)
def test_a_product_fetches_its_experts(name, tokens, dtype):
    """For the interpreter, every stack lies on the host."""
    stack = weights.make(name, 256 if HAS_GPU else 32, 512, stack=[9])
    ids = torch.randint(-1, 10, (tokens, 3), generator=torch.Generator().manual_seed(1))
    x = torch.randn(tokens, 512).to(dtype)
    if not HAS_GPU:
        check_experts(TRITON, stack, ids, dtype, fused=True)
        return
    packing = hosting.Packing.of([stack], dtype)
    (hosted,) = hosting.on_host([packing], torch.device("cuda", 0), lambda: None)
    x, ids = x.cuda(), ids.cuda()
    ran = fusedops.explain(fusedops.linear_experts, x, hosted.weights[0], ids)
    assert ran.kernels[0][1] == "fetch"
    whole = fusedops.explain(fusedops.linear_experts, x, stack.to("cuda"), ids)
    assert whole.kernels[0][1] != "fetch"
    assert_same_bits(ran.result, whole.result)


def small_gpu(load, monkeypatch):
    monkeypatch.setattr(_host_experts, "_room_for_a_prompt", lambda model: 0)
    return load(device_map="auto", max_memory={0: 11 * DOWN, "cpu": 10**9})


def fetches(call):
    return sum(name == "fetch" for _, name in fusedops.explain(call).kernels)


@needs_gpu
@pytest.mark.parametrize("is_explicit", [False, True])
def test_it_gives_the_logits_of_the_model_that_fits(load, monkeypatch, is_explicit):
    whole, before = load(device_map="cuda"), torch.cuda.memory_allocated()
    places = {"": 0} | {name.rpartition(".")[0]: "cpu" for name in STACKS[2:]}
    model = load(device_map=places) if is_explicit else small_gpu(load, monkeypatch)
    assert torch.cuda.memory_allocated() - before < 5 * DOWN and len(places) == 4
    short, long = (prompts(length, device="cuda") for length in (5, 300))
    with torch.no_grad():
        assert fetches(lambda: model(**short)) >= 6 and not fetches(lambda: model(**long))
    for inputs in (short, long):
        ran, expected = (generate(each, inputs) for each in (model, whole))
        assert (ran.replayed, ran.replayed_prompt) == (5, inputs is short)
        assert_same_bits(ran.result.logits, expected.result.logits)


@needs_gpu
def test_it_is_tuned_saved_and_freed(load, monkeypatch, tmp_path):
    import peft

    def gradients(model):
        torch.manual_seed(0)
        settings = {"target_modules": ["q_proj"], "target_parameters": ["down_proj"]}
        tuned = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **settings))
        ids = prompts(300, device="cuda")["input_ids"]
        tuned(ids, labels=ids).loss.backward()
        return torch.cat([each.grad.flatten() for each in tuned.parameters() if each.requires_grad])

    model, whole = small_gpu(load, monkeypatch), load(device_map="cuda")
    model.save_pretrained(tmp_path)
    saved, expected = load(tmp_path).state_dict(), whole.state_dict()
    assert all(saved[name].equal(tensor.cpu()) for name, tensor in expected.items())
    result, expected = gradients(model), gradients(whole)
    assert (result - expected).norm() < 0.01 * expected.norm()
    assert hosting._stacks
    del model
    gc.collect()
    assert not hosting._stacks


def is_pinned(address):
    kind, memory_type, host = ctypes.c_uint(), 2, 1
    driver.driver().cuPointerGetAttribute(ctypes.byref(kind), memory_type, ctypes.c_void_p(address))
    return kind.value == host


@needs_gpu
@pytest.mark.parametrize("in_another_thread", [False, True])
def test_it_may_be_collected_during_a_capture(load, monkeypatch, in_another_thread):
    """With its pinned memory, its recorded steps, and a transfer that nothing has used."""
    model = small_gpu(load, monkeypatch)
    assert generate(model, prompts(5, device="cuda")).replayed
    stack = next(iter(hosting._stacks.values()))
    address = next(iter(stack.tensors.values())).data_ptr()
    held = [model, hosting._Transfer(stack, model.device)]
    del model, stack
    assert is_pinned(address)

    def collect():
        held.clear()
        gc.collect()

    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), ThreadPoolExecutor(1) as pool:
        y = x + 1
        pool.submit(collect).result() if in_another_thread else collect()
        y = y + 1
    graph.replay()
    assert y.tolist() == [3] * 4 and not is_pinned(address)


@needs_gpu
def test_pinned_memory_outlasts_the_kernels_that_read_it():
    on_host, on_gpu = driver.pinned(2**20, torch.device("cuda", 0))
    on_host.fill_(1)
    on_gpu.sum().item()  # loading its kernel would wait too
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2 * 10**8)
        total, done = on_gpu.sum(), torch.cuda.current_stream().record_event()
    address = on_host.data_ptr()
    del on_host, on_gpu
    assert done.query() and not is_pinned(address) and total.item() == 2**20


@needs_gpu
def test_a_host_that_cannot_pin_offloads_whole_layers(load, monkeypatch):
    monkeypatch.setattr(driver, "pinned", lambda size, device: driver.check(2))
    ran = generate(small_gpu(load, monkeypatch), prompts(5, device="cuda"), 2)
    assert "is offloaded" in ran.not_replayed and "out of memory" in ran.not_replayed
