"""Our ops under stock torch.compile."""

import oracle
import pytest
import torch
from backends import move, needs_gpu, run_python
from compiling import compile_and_run
from oracle import assert_same_bits, every_value, random_bits, random_values
from registered import OPS

import fusedops
from fusedops._ops.registry import ELEMENTWISE_OPS

pytestmark = pytest.mark.filterwarnings("error:fusedops does not recognise")

HALVES = [torch.float16, torch.bfloat16]


def on(device, *values):
    return [move(value, device) for value in values]


def neighbour(result):
    """Something to fuse with that loses nothing, and shows a rounding that was skipped."""
    if not result.is_floating_point():
        return result ^ 1
    if result.itemsize == 8:
        return result * 2  # not a negation: Triton's loses the sign of a zero
    return result.double() if result.itemsize == 4 else result.float()


def check_fused(device, calls):
    """Each (op, args) must lower, and equal the oracle."""
    arguments = [on(device, *args) for _, args in calls]

    def graph(arguments):
        results = [
            getattr(fusedops, name)(*args) for (name, _), args in zip(calls, arguments, strict=True)
        ]
        return [neighbour(result) for result in results]

    compiled = compile_and_run(graph, arguments)
    assert compiled.prebuilt == []
    for (name, args), result in zip(calls, compiled.result, strict=True):
        if name == "cast_floordiv":
            expected, specified = oracle.cast_floordiv_where_specified(*args)
        else:
            expected, specified = getattr(oracle, name)(*args), True
        assert_same_bits(result, neighbour(expected), specified)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=oracle.name)
@pytest.mark.parametrize("axis", [0, 1])
def test_dequantize_fuses_with_its_neighbours(device, dtype, axis):
    def layer(q, scales, zeros, bias):
        return torch.relu(fusedops.dequantize_per_channel(q, scales, zeros, axis, dtype) + bias)

    q, zeros = random_bits((256, 256), torch.int8), random_bits((256,), torch.int8)
    args = on(device, q, random_values((256,), torch.float32), zeros, random_values((256,), dtype))
    compiled = compile_and_run(layer, *args)
    assert (compiled.generated, compiled.prebuilt) == (1, [])
    assert_same_bits(compiled.result, layer(*args))


@pytest.mark.parametrize("name", ELEMENTWISE_OPS)
def test_a_lone_op_calls_the_prebuilt_kernel(device, name):
    args = OPS[name].sample((64, 96), device)
    compiled = compile_and_run(lambda *values: getattr(fusedops, name)(*values).T, *args)
    assert (compiled.generated, compiled.prebuilt) == (0, [name])
    assert_same_bits(compiled.result.T, getattr(oracle, name)(*args))


@pytest.mark.parametrize("name", ["cast_floordiv", "dequantize_per_channel"])
def test_large_narrow_tensors_fuse_on_a_gpu_only(device, name):
    args = OPS[name].sample((512, 1024), device)
    compiled = compile_and_run(lambda *values: getattr(fusedops, name)(*values) + 1, *args)
    assert (compiled.generated, compiled.prebuilt) == (1, [name] if device == "cpu" else [])
    assert_same_bits(compiled.result, getattr(oracle, name)(*args) + 1)


@pytest.mark.parametrize("name", ELEMENTWISE_OPS)
def test_dynamic_shapes_compile_once(device, name):
    def graph(*args):
        return getattr(fusedops, name)(*args) + 1

    torch.compiler.reset()
    compiled = torch.compile(graph, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(6, 100), (9, 200), (35, 77)]:
            first, *rest = OPS[name].sample(shape, device)
            tensors = [first, *(value for value in rest if isinstance(value, torch.Tensor))]
            assert_same_bits(compiled(first, *rest), graph(*tensors, *rest[len(tensors) - 1 :]))


def test_quantize_keeps_its_bits(device):
    scales = torch.tensor([1.0, 0.3, -0.0173, 0.0, 1e-42, float("inf")])
    zeros = torch.tensor([0.0, 3.0, -2.5, float("nan"), 0.0, 1e9])
    x, wide = every_value(torch.float16)[::3].expand(6, -1), random_values((6, 64), torch.float64)
    targets = [(torch.uint8,), (torch.int16,), (torch.int8, -8, 7), *zip(oracle.FLOAT8)]
    calls = [("quantize_per_channel", (x, scales, zeros, 0, *target)) for target in targets]
    calls.append(("quantize_per_tensor", (wide, scales[1], None, torch.int8)))
    blocks = random_values((3, 2), torch.float16) / 64
    calls.append(("quantize_per_block", (wide, blocks, None, [2, 32], torch.float8_e4m3fn)))
    check_fused(device, calls)


@pytest.mark.parametrize("out_dtype", oracle.FLOATS, ids=oracle.name)
def test_scale_mul_keeps_its_bits(device, out_dtype):
    inputs = [every_value(dtype) for dtype in (torch.int8, *oracle.FLOAT8, *HALVES)]
    inputs += [random_bits((4099,), torch.int32), random_bits((65539,), torch.float32)]
    if out_dtype in HALVES:  # every tie
        steps = every_value(out_dtype).double().nan_to_num(0, 65536, -65536).sort().values
        inputs.append(((steps[1:] + steps[:-1]) / 4).float())
    calls = [("scale_mul", (x, 0.3, out_dtype)) for x in inputs]
    check_fused(device, [*calls, ("scale_mul", (inputs[-1], 2.0, out_dtype))])


@pytest.mark.parametrize("out_dtype", [*HALVES, torch.float32, torch.float64], ids=oracle.name)
def test_every_affine_op_keeps_its_bits(device, out_dtype):
    def parameters(*shape):
        return random_values(shape, torch.float64), random_values(shape, torch.float16, seed=1)

    q = random_bits((37, 5, 70), torch.uint8).permute(2, 0, 1)
    x = random_values((37, 1), torch.bfloat16)
    check_fused(
        device,
        [
            ("scale_mul_tensor", (x, random_values((3, 1, 20), torch.float32), out_dtype)),
            ("dequantize_per_tensor", (q, *parameters(1), out_dtype)),
            ("dequantize_per_channel", (q, *parameters(37, 1), -2, out_dtype)),
            ("dequantize_per_block", (q, *parameters(2, 37, 1), [35, 1, 8], out_dtype)),
        ],
    )


def test_a_slice_that_ends_inside_a_block(device):
    def graph(q, scales):
        return fusedops.dequantize_per_block(q, scales, None, [1, 32])[:, :100] + 1

    args = on(device, random_bits((6, 128), torch.int8), random_values((6, 4), torch.float32))
    compiled = compile_and_run(graph, *args)
    assert compiled.prebuilt == []
    assert_same_bits(compiled.result, graph(*args))


def test_ragged_blocks_and_their_gradients(device):
    def graph(q, scales, zeros):
        return fusedops.dequantize_per_block(q, scales, zeros, [4, 32]) + 1

    # Small integers, so that every sum is exact in any order.
    q, scales, zeros = on(device, *(random_bits(s, torch.int8) for s in [(6, 100), (2, 4), (2, 4)]))
    parameters = [scales.float().requires_grad_(), zeros.float().requires_grad_()]
    compiled, expected = compile_and_run(graph, q, *parameters), graph(q, *parameters)
    assert compiled.prebuilt == (["dequantize_per_block"] if device == "cpu" else [])
    assert_same_bits(compiled.result, expected)
    gradients = [torch.autograd.grad(y.sum(), parameters) for y in (compiled.result, expected)]
    for gradient, wanted in zip(*gradients, strict=True):
        assert_same_bits(gradient, wanted)


@pytest.mark.parametrize("dtype", [d for d in oracle.CHAIN if d != torch.uint16], ids=oracle.name)
def test_chains_keep_their_bits(device, dtype):
    if dtype.itemsize <= 2:
        x = every_value(dtype)
    else:
        x = torch.cat([random_bits((2048,), dtype), random_values((2051,), dtype)])
        x[0] = -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    chains = [([divisor], [dtype]) for divisor in (-1, 4, 7, -7, 127, -128, 2**40 + 2**16 + 1)]
    chains += [([1, -1], [torch.int8, torch.int32]), ([3, 2], [torch.int16, torch.uint8])]
    chains += [([1, 1], [torch.float16, torch.float32]), ([5, 3], [torch.bfloat16, torch.int64])]
    check_fused(device, [("cast_floordiv", (x, *steps)) for steps in chains])


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=oracle.name)
def test_neighbours_neither_contract_nor_skip_a_rounding(device, dtype):
    def graph(a, b, q):
        scaled = fusedops.scale_mul(a * b, 0.3) + b
        return scaled, fusedops.dequantize_per_channel(q, b, a * b, 0, dtype) + a

    a, b = random_values((4096,), dtype), random_values((4096,), dtype, seed=1)
    args = on(device, a, b, random_bits((4096,), torch.int8))
    compiled = compile_and_run(graph, *args)
    assert (compiled.generated, compiled.prebuilt) == (1, [])
    for result, expected in zip(compiled.result, graph(*args), strict=True):
        assert_same_bits(result, expected)


def test_what_inductor_would_get_wrong_stays_prebuilt(device):
    def graph(wide, q, e8m0):
        return (
            fusedops.scale_mul(wide, 0.3, torch.float16).float(),
            fusedops.scale_mul(q, -0.0).double(),
            fusedops.dequantize_per_channel(q, e8m0, None, 0).double(),
            fusedops.cast_floordiv(q, [3, 5], ["uint16", "int32"]) + 1,
        )

    wide, e8m0 = random_values((256,), torch.float64), every_value(torch.float8_e8m0fnu)
    args = on(device, wide, every_value(torch.int8), e8m0)
    compiled = compile_and_run(graph, *args)
    assert len(compiled.prebuilt) == 4
    for result, expected in zip(compiled.result, graph(*args), strict=True):
        assert_same_bits(result, expected)


def test_numbers_host_scalars_and_out(device):
    def graph(q, scale, out):
        fusedops.dequantize_per_tensor(q, 0.1, 3, out=out)
        return fusedops.dequantize_per_tensor(q, 0.7, 1) + fusedops.dequantize_per_tensor(q, scale)

    q, scale = every_value(torch.int8).to(device), torch.tensor(0.3, dtype=torch.float64)
    outs = torch.zeros(2, 256, dtype=torch.float16, device=device)
    assert_same_bits(compile_and_run(graph, q, scale, outs[0]).result, graph(q, scale, outs[1]))
    assert_same_bits(outs[0], outs[1])


@needs_gpu
@pytest.mark.parametrize("backend_name", ["inductor", "fusedops"])
def test_reduce_overhead_replays_a_cuda_graph(backend_name):
    def graph(q, scales, zeros, axis, dtype):
        weight = fusedops.dequantize_per_channel(q, scales, zeros, axis, dtype)
        return weight, fusedops.cast_floordiv(q, [3], ["int8"]) + 1

    torch.compiler.reset()
    compiled = torch.compile(graph, fullgraph=True, mode="reduce-overhead", backend=backend_name)
    for _ in range(4):
        args = OPS["dequantize_per_channel"].sample((64, 96), "cuda")
        ran = fusedops.explain(compiled, *args)
        for result, expected in zip(ran.result, graph(*args), strict=True):
            assert_same_bits(result, expected)
    assert ran.kernels == ()  # replayed, not launched


MOVED_API = """
    import sys, warnings, torch, fusedops, torch._inductor.compile_fx
    from compiling import compile_and_run
    if sys.argv[1] == "import":
        moved = vars(torch._inductor.lowering).pop("register_lowering")
        with warnings.catch_warnings(record=True) as caught, torch._subclasses.FakeTensorMode():
            fusedops.scale_mul(torch.ones(2), 3.0)
        torch._inductor.lowering.register_lowering = moved
    else:
        caught = []
        import fusedops._torch.inductor.arithmetic
        fusedops._torch.inductor.arithmetic.ops = None
    def graph(x):
        return fusedops.scale_mul(x, 3.0) + fusedops.scale_mul(x, 5.0)
    with warnings.catch_warnings(record=True) as later, torch._inductor.utils.fresh_cache():
        warnings.simplefilter("always")
        compiled = compile_and_run(graph, torch.ones(2))
    ours = [warning for warning in caught + later if "fusedops" in str(warning.message)]
    print(compiled.result.tolist(), compiled.prebuilt, len(ours))
"""


@pytest.mark.parametrize("when", ["import", "lowering"])
@pytest.mark.slow
def test_a_moved_api_warns_once_and_stays_correct(when):
    assert run_python(MOVED_API, when) == "[8.0, 8.0] ['scale_mul', 'scale_mul'] 1"
