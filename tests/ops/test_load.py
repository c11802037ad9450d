"""Many calls, many threads, and running out of memory. FUSEDOPS_LEAK_CALLS sets how many calls."""

import os
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch
from backends import run_python
from oracle import assert_same_bits
from registered import OPS

import fusedops

LEAK_CALLS = int(os.environ.get("FUSEDOPS_LEAK_CALLS", 200_000))


def test_calls_leak_no_memory(device):
    code = """
        import contextlib, sys, torch, fusedops
        from fusedops._ops.registry import OPS
        device, count = sys.argv[1], int(sys.argv[2])
        calls = [(op.overloads.default, op.sample((8, 32), device)) for op in OPS.values()]
        calls.append((fusedops.fuse(lambda x: x * 2 + 1), [torch.ones(8, device=device)]))
        def work(count):
            for round in range(-(-count // len(calls))):
                for op, args in calls:
                    op(*args)
                with contextlib.suppress(RuntimeError):
                    fusedops.dequantize_gguf(args[0], "a type that does not exist")
            on_device = 0
            if device == "cuda":
                torch.cuda.synchronize()
                on_device = torch.cuda.memory_allocated() + torch.cuda.memory_reserved()
            return int(open("/proc/self/statm").read().split()[1]) * 4096, on_device
        before = work(30_000)
        print(*(after - start for start, after in zip(before, work(count))))
    """
    host, on_device = map(int, run_python(code, device, LEAK_CALLS).split())
    assert host < 200_000  # the smallest leak, 32 bytes in one op, is 350 KB in 200,000 calls
    assert on_device == 0


def test_eight_threads_on_eight_streams(device):
    fused = fusedops.fuse(lambda x: x * 3.0)
    samples = [{name: op.sample((48, 1024), device) for name, op in OPS.items()} for _ in range(8)]
    if device == "cuda":
        torch.cuda.synchronize()

    def work(sample):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for _ in range(10):
                results = {name: OPS[name].overloads(*args) for name, args in sample.items()}
                results["scale_mul"] = fused(sample["scale_mul"][0])
            return {name: oracle.each(torch.Tensor.cpu, result) for name, result in results.items()}

    with ThreadPoolExecutor(8) as pool:
        for given, results in zip(samples, pool.map(work, samples), strict=True):
            given["scale_mul"] = (given["scale_mul"][0], 3.0)
            for name, result in results.items():
                assert_same_bits(result, getattr(oracle, name)(*given[name]))


def test_running_out_of_memory_leaves_the_library_usable(device):
    x = torch.ones(1, device=device).expand(2**30, 2**16)
    data = torch.zeros(34, dtype=torch.uint8, device=device).expand(2**20, 2**20, 34)
    for call, huge in [
        (lambda x: fusedops.scale_mul(x, 2.0), x),
        (lambda x: fusedops.cast_floordiv(x, [2], ["int32"]), x),
        (lambda x: fusedops.quantize_dynamic(x, [1, 1], torch.int8)[0], x),
        (lambda data: fusedops.dequantize_gguf(data, "Q8_0"), data),
        (fusedops.fuse(lambda x: x + 1), x),
    ]:
        small = huge[:2, :2].contiguous()
        expected = call(small)
        with pytest.raises(RuntimeError, match="out of memory"):
            call(huge)
        assert_same_bits(call(small), expected)
