"""backend="fusedops"."""

import itertools

import oracle
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from compiling import compile_and_run
from oracle import assert_same_bits, every_value, random_bits, random_values
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table

import fusedops
from fusedops._cli import workloads
from fusedops._torch.inductor.patterns import rewrite_graph

pytestmark = pytest.mark.filterwarnings("error:fusedops does not recognise")

qd = torch.ops.quantized_decomposed
LIMITS = (-128, 127, torch.int8)


class Data:
    def __init__(self, device):
        self.q = random_bits((32, 256), torch.int8).to(device)
        self.x = random_values((32, 256), torch.float16).to(device)
        self.s = random_values((32, 256), torch.float32, seed=1).to(device)
        self.z = random_bits((32, 256), torch.int8, seed=2).to(device)
        for name in "sz":  # per row, per column, per group of 64
            whole = getattr(self, name)
            for suffix, part in [("r", whole[:, :1]), ("c", whole[0]), ("g", whole[:, :4])]:
                setattr(self, name + suffix, part.clone())


def rewritten(function, *args, **settings):
    rewrites = []
    options = {"fusedops.report": lambda rewrite: rewrites.append(rewrite)}
    return compile_and_run(
        function, *args, backend="fusedops", options=options, **settings
    ), rewrites


def run_rewritten_eagerly(function, *args):
    """The pass alone, which is quick and leaves Inductor's own rounding out."""
    rewrites = []

    def compiler(module, inputs):
        rewrite_graph(module.graph, rewrites.append)
        module.recompile()
        return module

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table())
    result = torch.compile(function, backend=backend, fullgraph=True)(*args)
    return result, [rewrite.op for rewrite in rewrites]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("make", "op"),
    [
        (lambda d: workloads.dequantize((64, 96), d, axis=0), "dequantize_per_channel"),
        (lambda d: workloads.dequantize((6, 10, 48), d, axis=2), "dequantize_per_channel"),
        (lambda d: workloads.chain((64, 96), d), "cast_floordiv"),
    ],
)
def test_the_reference_workloads(device, make, op, dynamic):
    work = make(device)
    with torch._dynamo.config.patch(specialize_int=True):
        compiled, rewrites = rewritten(work.eager, *work.args, dynamic=dynamic)
    assert [rewrite.op for rewrite in rewrites] == compiled.prebuilt == [op]
    assert "workloads.py:" in str(rewrites[0])
    assert_same_bits(compiled.result, work.eager(*work.args))


def test_the_dequantize_workload_with_any_zero_points(device):
    work = workloads.dequantize((64, 96), device, axis=0)
    q, scales, _, axis, _ = work.args
    dtypes = [torch.uint8, torch.int16, torch.int32, torch.int64, *oracle.FLOATS[2:]]
    zeros = [(random_values((64,), torch.float32).abs() * 30).to(device, dtype) for dtype in dtypes]

    def graph(zeros):
        return tuple(work.eager(q, scales / 3, points, axis) for points in zeros)

    compiled, rewrites = rewritten(graph, zeros)
    assert len(rewrites) == len(dtypes)
    assert_same_bits(compiled.result, graph(zeros))


REWRITTEN = [
    ("dequantize_per_channel", lambda d: (d.q.float() - d.zr) * d.sr),
    ("dequantize_per_channel", lambda d: (d.sc * d.q).bfloat16()),
    ("dequantize_per_channel", lambda d: (d.q.float() - 3) * d.sr),
    ("dequantize_per_channel", lambda d: (d.q.int() - d.zc.int()) * d.sc),
    (
        "dequantize_per_channel",
        lambda d: d.q.view(torch.float8_e4m3fn).bfloat16() * d.sc.bfloat16(),
    ),
    ("dequantize_per_tensor", lambda d: (d.q.half() - 3) * 0.1),
    ("dequantize_per_block", lambda d: (d.q.float() - d.zc) * d.sr),
    (
        "dequantize_per_block",
        lambda d: (d.q.view(32, 4, 64).float() * d.sg[..., None]).view(32, 256),
    ),
    (
        "dequantize_per_block",
        lambda d: (d.q.float().view(32, 4, 64) * d.sg[..., None]).flatten(1).half(),
    ),
    ("dequantize_per_channel", lambda d: (d.q.float().T * d.sr.T).T.half()),
    ("scale_mul", lambda d: (d.x.float() * 0.3).bfloat16()),
    ("scale_mul", lambda d: d.q * 0.3),
    ("dequantize_per_tensor", lambda d: (d.q.float() - 3) * 1e39),
    # Eager rounds the difference.
    ("fuse", lambda d: (d.q.half() - d.sr.half()) * d.sr.half()),
    ("fuse", lambda d: (d.q.half() - d.zr.int() * 99) * d.sr.half()),
    ("fuse", lambda d: ((d.q.bfloat16() - 0.3) * 0.7).float()),
    ("scale_mul_tensor", lambda d: (d.x.float() * d.sr).half()),
    ("cast_floordiv", lambda d: (d.q.int() // -3 // 300).half()),
    ("cast_floordiv", lambda d: torch.div(d.q, 300, rounding_mode="floor")),
    ("dequantize_per_tensor", lambda d: qd.dequantize_per_tensor(d.q, 0.1, 3, *LIMITS)),
    (
        "dequantize_per_tensor",
        lambda d: qd.dequantize_per_tensor(d.q, 0.1, 3, *LIMITS, out_dtype=torch.half),
    ),
    (
        "dequantize_per_tensor",
        lambda d: qd.dequantize_per_tensor.tensor(d.q, d.sc[0], d.zc[0].long(), *LIMITS),
    ),
    (
        "dequantize_per_channel",
        lambda d: qd.dequantize_per_channel(d.q, d.sc, d.zc.long(), 1, *LIMITS),
    ),
    (
        "dequantize_per_channel",
        lambda d: qd.dequantize_per_token(d.q, d.sr, d.zr.int(), *LIMITS, torch.half),
    ),
    (
        "dequantize_per_block",
        lambda d: qd.dequantize_per_channel_group(
            d.q, d.sg, d.zg.int(), *LIMITS, 64, torch.bfloat16
        ),
    ),
]

LEFT_ALONE = [
    lambda d: torch.sub(d.q.float(), d.zr, alpha=2) * d.sr,
    lambda d: (d.q.half() - d.sc[0]) * d.sr.half(),
    lambda d: d.q.half() * d.sc[0],  # CPU and GPU narrow a 0-dim scale differently
    lambda d: d.q.view(torch.int16).half() * 0.3,  # rounds its input
    lambda d: d.x * 0.3,
    lambda d: d.q * d.z,
    lambda d: torch.div(d.q, 3, rounding_mode="trunc"),
    lambda d: d.q // 2.5,
    lambda d: d.q // (d.z | 1),
    lambda d: qd.dequantize_per_channel(d.q, d.sc, d.zc, 1, *LIMITS),  # wraps in int8
    lambda d: qd.dequantize_per_channel(d.q, d.sc.double(), None, 1, *LIMITS),
]


def test_plain_pytorch_is_rewritten_exactly(device):
    def graph(data):
        return [function(data) for _, function in REWRITTEN]

    data = Data(device)
    compiled, rewrites = rewritten(graph, data)
    assert [rewrite.op for rewrite in rewrites] == [op for op, _ in REWRITTEN]
    for result, expected in zip(compiled.result, graph(data), strict=True):
        assert_same_bits(result, expected)
        assert result.stride() == expected.stride()


@pytest.mark.parametrize("function", LEFT_ALONE)
def test_what_would_change_is_left_alone(device, function):
    assert run_rewritten_eagerly(function, Data(device))[1] == []


def test_float_chains_are_rewritten_only_where_eager_floors_as_python(device):
    def graph(x):
        return (x.float() // 3).half() // 7

    x = every_value(torch.bfloat16).to(device)
    result, ops = run_rewritten_eagerly(graph, x)
    assert ops == (["cast_floordiv"] if device == "cpu" else [])
    assert_same_bits(result, graph(x))


@pytest.mark.parametrize(
    "q_dtype", [torch.int8, torch.uint8, torch.int16, torch.float16], ids=oracle.name
)
def test_no_combination_of_dtypes_changes_a_bit(device, q_dtype):
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    zeros = [
        random_values((64,), d, seed=1).to(device) for d in (torch.int8, torch.int32, torch.half)
    ]
    scales = [random_values((64,), dtype).to(device) for dtype in floats[::2]]
    combinations = list(itertools.product((torch.int16, *floats), range(4), range(2), floats[::2]))

    def graph(q, zeros, scales):
        return [
            ((q.to(cast) - zeros[zero] if zero < 3 else q.to(cast)) * scales[scale]).to(last)
            for cast, zero, scale, last in combinations
        ]

    args = (random_values((64, 64), q_dtype).to(device), zeros, scales)
    results, ops = run_rewritten_eagerly(graph, *args)
    assert 0 < len(ops) - ops.count("fuse") < len(combinations)
    for result, expected in zip(results, graph(*args), strict=True):
        assert_same_bits(result, expected)


def test_a_cast_of_float64_to_16_bits_is_left_to_pytorch():
    def graph(q, zero, scale, x):
        return ((q.half() - zero) * scale).half(), (x // 3).half()

    q, zero, x = torch.ones(4, 4, dtype=torch.int8), torch.arange(4).int(), torch.rand(4).double()
    _, rewrites = rewritten(graph, q, zero, x, x * 100)
    assert [rewrite.replaced[-1] for rewrite in rewrites] == [
        "aten.mul.Tensor",
        "aten.div.Tensor_mode",
    ]


def test_a_rewritten_op_fuses_and_trains(device):
    def layer(q, scales, bias):
        return torch.relu((q.half() - 3) * scales + bias)

    data = Data(device)
    scales = (data.sr / 64).half().requires_grad_()
    compiled, rewrites = rewritten(layer, data.q, scales, data.x)
    assert [rewrite.op for rewrite in rewrites] == ["dequantize_per_channel"]
    assert (compiled.generated, compiled.prebuilt) == (1, [])
    expected = layer(data.q, scales, data.x)
    assert_same_bits(compiled.result, expected)
    gradients = [
        torch.autograd.grad(result.sum(), scales) for result in (compiled.result, expected)
    ]
    torch.testing.assert_close(*gradients)


class CountingPass(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        self.calls += 1

    def uuid(self):
        return None


@pytest.mark.parametrize("given_as", ["config", "option"])
def test_other_passes_and_the_global_config_are_left_alone(given_as):
    other = CountingPass()
    setting = {"joint_custom_pre_pass": other}
    with config.patch(setting if given_as == "config" else {}):
        before = {key: getattr(config, key) for key in ("joint_custom_pre_pass", "fallback_random")}
        options = {"fallback_random": True, **(setting if given_as == "option" else {})}
        compiled = compile_and_run(
            lambda q: q // 3, torch.arange(9), backend="fusedops", options=options
        )
        assert {key: getattr(config, key) for key in before} == before
    assert (other.calls, compiled.prebuilt) == (1, ["cast_floordiv"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "fastest"}, "fastest"),
        ({"options": {"no_such_option": 1}}, "no_such_option"),
        ({"options": {"fusedops.report": True}}, "must be a function"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(Exception, match=message):
        compile_and_run(lambda q: q // 3, torch.arange(9), backend="fusedops", **settings)


def test_a_rewrite_describes_itself():
    _, (rewrite,) = rewritten(lambda q: (q // 3).half(), torch.arange(9))
    assert isinstance(rewrite, fusedops.Rewrite)
    assert rewrite.replaced == ("aten.div.Tensor_mode", "prims.convert_element_type.default")
    assert rewrite.source.startswith(__file__)


def test_a_bare_product_is_rewritten_only_for_a_large_cpu_input():
    x = random_values((2048, 4096), torch.float32)
    for function, argument, ops in [
        (lambda x: x * 0.3, x, ["scale_mul"]),
        (lambda x: x * 0.3, x[1:], []),
        (lambda x: x.abs() * 0.3, x, []),
        (lambda x: (x * 0.3).sum(0), x, []),
    ]:
        result, rewrites = run_rewritten_eagerly(function, argument)
        assert rewrites == ops
        assert_same_bits(result, function(argument))
