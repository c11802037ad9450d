"""What is particular to a replay on a CPU. test_replay.py checks its values at large."""

import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
import weights
from backends import cpu_threads, run_python
from oracle import assert_same_bits

import fusedops
from fusedops._replay.replay import Replay, Trial, record_twice


def graph_of(function, *inputs):
    trials = (Trial(lambda: function(*inputs), inputs, torch.empty(1)) for _ in range(2))
    return Replay(record_twice(*trials)).bound_to(inputs)


def layers(count, width=256):
    """A function of token ids that is large enough for threads."""
    torch.manual_seed(0)
    weight = fusedops.pack(torch.randn(width, width) / width**0.5, "Q4_K")

    def function(ids):
        x = fusedops.embedding(ids, weight, torch.bfloat16)
        for _ in range(count):
            x = x + fusedops.linear(torch.nn.functional.rms_norm(x, [width]), weight)
        return x

    return function


def test_one_stretch_of_tape_gives_the_same_bits_on_any_threads():
    function, ids = layers(4), torch.tensor([1, 2])
    graph, results = graph_of(function, ids), []
    assert graph.python_calls == 0
    ids += 7
    for count in (1, 2, 5):
        with cpu_threads(count):
            results.append(graph().clone())
    torch.testing.assert_close(results[0], function(ids), atol=0.1, rtol=0.02)
    assert_same_bits((*results[1:],), (*results[:2],))
    assert len(fusedops.explain(graph).kernels) == 10


def test_memory_does_not_grow_with_the_layers():
    graphs = [graph_of(layers(count), torch.tensor([1])) for count in (3, 9)]
    few, many = ({tensor.data_ptr() for tensor in graph._memory.values()} for graph in graphs)
    assert len(few) == len(many)


def test_an_id_is_checked_at_each_run():
    graph = graph_of(layers(1), ids := torch.tensor([1]))
    expected = graph().clone()
    ids[0] = 256
    with pytest.raises(RuntimeError, match="ids has the value 256, but the weight has 256 rows"):
        graph()
    ids[0] = 1
    assert_same_bits(graph(), expected)


def test_single_values_are_read_anew():
    weight, factor = fusedops.pack(torch.randn(8, 64), "nvfp4"), torch.tensor(1.0)
    (global_scale,) = [tensor for tensor in weight.tensors.values() if tensor.numel() == 1]

    def function(x):
        return fusedops.linear(x, weight) * factor + 1

    graph = graph_of(function, x := torch.randn(1, 64))
    global_scale *= 3
    factor *= 5
    assert_same_bits(graph(), function(x))


@pytest.mark.parametrize("path", ["auto", "reference"])
def test_an_op_that_copies_or_takes_the_reference_stays_in_python(path):
    weight = weights.make("Q8_0", 64, 64)

    def function(x):
        return fusedops.linear(fusedops.linear(x[:, ::2], weight), weight)

    with fusedops.force_path(path):
        graph = graph_of(function, x := torch.randn(2, 128))
        assert graph.python_calls == (1 if path == "auto" else 2)
        x.normal_()
        assert_same_bits(graph(), function(x))


def test_other_threads_run_meanwhile():
    """No thread is made to give up the GIL here, so the other one runs only if it is released."""
    graph, go, ran = graph_of(layers(50), torch.tensor([1])), threading.Event(), []
    (stretch,), interval = graph._steps, sys.getswitchinterval()
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        has_run = any(stretch() or ran for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert has_run


def test_ctrl_c_ends_a_loop_and_leaves_the_graph_whole():
    graph = graph_of(layers(50), torch.tensor([1]))
    expected, handler = graph().clone(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
            for _ in range(10**5):
                graph()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_same_bits(graph(), expected)


COUNTER = """
#include <stddef.h>
extern "C" {
long allocations;
void *__libc_malloc(size_t), *__libc_memalign(size_t, size_t);
void* malloc(size_t size) { return ++allocations, __libc_malloc(size); }
void* aligned_alloc(size_t to, size_t size) { return ++allocations, __libc_memalign(to, size); }
int posix_memalign(void** out, size_t to, size_t size) { return !(*out = aligned_alloc(to, size)); }
}
"""


def test_a_warm_tape_allocates_nothing(tmp_path):
    compiler = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "counter.so"]
    subprocess.run(compiler, input=COUNTER, text=True, check=True)
    program = """
        import ctypes, torch, fusedops
        from fusedops._ops.attention import place_of
        from fusedops._replay.replay import Replay, Trial, record_twice

        torch.set_num_threads(1)  # OpenMP allocates as it likes
        table, stack = (fusedops.pack(torch.randn(*rows, 256), "Q4_K") for rows in [[9], [2, 256]])
        ring, length = torch.zeros(1, 2, 400, 128).bfloat16(), torch.tensor(300)
        place, arrivals = torch.tensor(place_of(ring, ring, None)), torch.zeros(1, 2, 1).int()

        def step():
            x = fusedops.embedding(ids[0, :1], table, torch.bfloat16)
            q = torch.nn.functional.rms_norm(x, [256]).view(1, 2, 1, 128)
            x = torch.ops._fusedops.attend_at(q, q, q, place, arrivals, length, *[None] * 4)
            return fusedops.linear_experts(x.view(1, 256), stack, ids)

        ids = torch.tensor([[0] * 20 + [1]])
        trial = Trial(step, [ids], torch.empty(1))
        graph = Replay(record_twice(trial, trial)).bound_to([ids])
        (stretch,) = graph._steps
        counter = ctypes.c_long.in_dll(ctypes.CDLL(None), "allocations")
        for function in (stretch, stretch, step):
            before = counter.value
            function()
            print(counter.value - before)
    """
    _, replayed, plain = map(int, run_python(program, LD_PRELOAD=tmp_path / "counter.so").split())
    assert replayed == 0 < plain
