"""`pack`, beside each format's own library. Every path must give the same bytes."""

import gguf
import pytest
import torch
import weights
import written
from backends import TRITON, Backend, move
from oracle import assert_same_bits
from registered import outs_for

import fusedops
from fusedops._formats import weighted_search
from fusedops._ops.registry import OPS
from fusedops._triton_kernels.facts import variants
from fusedops._triton_kernels.facts.encoders import ENCODERS
from fusedops._triton_kernels.facts.kernels.weights import Encode

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
CALLS = [
    *((name, {}) for name in ENCODERS),
    *(
        (name, {"group_size": size})
        for name in ("nf4", "fp4", "int4", "int8", "fp8")
        for size in (24, 64, 128, 768, 1536)
    ),
    *(
        (name, {"symmetric": False, "group_size": size})
        for name in ("int4", "int8")
        for size in (32, -1)
    ),
    ("nf4", {"nested": True}),
]
every_call = pytest.mark.parametrize(
    ("format", "options"), CALLS, ids=[f"{name}{[*options.values()]}" for name, options in CALLS]
)


def sample(dtype=torch.float32, shape=(48, 512)):
    """With heavy tails, as real weights have."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(2, *shape, generator=generator)
    return (values[0] * (values[1] / 2).exp() * 0.02).to(dtype)


def awkward(dtype):
    rows = sample(shape=(15, 1536))
    rows[0], rows[1], rows[2], rows[3] = 0, -0.0, 0.25, -3
    rows[4], rows[5] = rows[4].abs() + 1, (rows[5] * 64).round().clamp(-1, 1) * 8  # many ties
    rows[6] *= torch.finfo(dtype).tiny
    rows[7] = rows[7].clamp(-0.05, 0.05) * 20 * torch.finfo(dtype).max * 0.99
    rows[8, 5], rows[8, 700], rows[9, 1400] = torch.nan, torch.inf, -torch.inf
    rows[10] *= 1e-4
    rows[11] = torch.arange(1536) % 49 / 4 - 6
    return rows.to(dtype)


def packed_by(backend, dense, format, **options):
    with backend.forced():
        ran = fusedops.explain(fusedops.pack, move(dense, backend.device), format, **options)
    ((path, name),) = ran.kernels
    is_shipped = backend.path == "auto" and name in map(variants.name_of, variants.PRECOMPILED)
    assert path == ("precompiled" if is_shipped else backend.path.replace("auto", "jit"))
    return ran


def as_bytes(weight):
    tensors = (tensor.cpu().contiguous().flatten() for tensor in weight.tensors.values())
    return tuple(tensor.view(torch.uint8) for tensor in tensors)


def error_of(values, dense):
    return (values.double() - dense.double()).norm().item()


@every_call
def test_every_path_gives_the_same_bytes(backend, format, options):
    for dtype in DTYPES:
        # Where one scale serves the whole matrix, an infinity would hide all other values.
        is_shared = format == "nvfp4" or "nested" in options
        dense = awkward(dtype)[[*range(7), *range(10, 15)]] if is_shared else awkward(dtype)
        expected = packed_by(Backend("cpu", "reference"), dense, format, **options).result
        actual = packed_by(backend, dense, format, **options).result
        assert_same_bits(as_bytes(actual), as_bytes(expected))


@pytest.mark.parametrize("format", ["nf4", "int4", "int8", "fp8"])
def test_rows_longer_than_a_program_holds(backend, format):
    dense = sample(torch.bfloat16, (4, 9000))
    dense[1, -1], dense[2, 5000], dense[3, 8500] = 3, -3, torch.nan
    options = {"group_size": 9000, "symmetric": format != "int8"}
    expected = packed_by(Backend("cpu", "reference"), dense, format, **options).result
    assert_same_bits(
        as_bytes(packed_by(backend, dense, format, **options).result), as_bytes(expected)
    )


def test_those_calls_reach_every_shipped_variant():
    dense = sample(torch.bfloat16, (1, 1536))
    reached = {packed_by(TRITON, dense, format, **options).variant for format, options in CALLS}
    shipped = (variant for variant in variants.PRECOMPILED if isinstance(variant, Encode))
    assert reached >= set(map(variants.name_of, shipped))


@every_call
def test_zeros_stay_zeros_and_nothing_hides_an_infinity(format, options):
    dense = sample(shape=(4, 1536))
    dense[0] = 0
    for given in (dense, dense * 0):
        assert not fusedops.pack(given, format, **options).dequantize()[0].any()
    for bad in (torch.nan, torch.inf, -torch.inf):
        dense[2, 300] = bad
        values = fusedops.pack(dense, format, **options).dequantize()
        assert values[2, 296:304].isnan().all()
        assert values[3].isfinite().all() != (format == "nvfp4" or "nested" in options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_the_bytes_of_gguf(format, dtype):
    dense = torch.cat([sample(dtype, (8, 1536)), awkward(dtype)[[0, 1, 2, 3, 4, 5, 10, 11]]])
    expected = gguf.quantize(dense.float().numpy(), gguf.GGMLQuantizationType[format])
    assert_same_bits(fusedops.pack(dense, format).data, torch.from_numpy(expected))


@pytest.mark.parametrize("format", ["Q4_K", "Q5_K", "Q6_K"])
def test_the_k_types_are_as_exact_as_llama_cpp(format):
    dense, qtype = weights.real_dense(), gguf.GGMLQuantizationType[format]
    theirs = weights.real_gguf(format).dequantize()
    ours = torch.from_numpy(gguf.dequantize(fusedops.pack(dense, format).data.numpy(), qtype))
    assert error_of(ours, dense) <= 1.01 * error_of(theirs, dense)
    flat = awkward(torch.float32)[2:6]
    for row, values in zip(flat, fusedops.pack(flat, format).dequantize(), strict=True):
        assert error_of(values, row) < 0.03 * row.norm()


@pytest.mark.xdist_group("hosts")
@pytest.mark.parametrize("shape", [(48, 512), (7, 101)])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("format", ["nf4", "fp4"])
def test_the_codes_of_bitsandbytes(format, nested, shape):
    from bitsandbytes import functional as bnb

    dense = sample(torch.bfloat16, shape)
    weight = fusedops.pack(dense, format, nested=nested)
    packed, state = bnb.quantize_4bit(dense, quant_type=format, compress_statistics=nested)
    assert_same_bits((weight.packed, weight.code), (packed, state.code))
    outer = {}
    if nested:
        assert_same_bits(weight.nested_code, state.state2.code)
        inner = bnb.QuantState(
            weight.nested_absmax, code=weight.nested_code, blocksize=256, dtype=torch.float32
        )
        outer = {"offset": weight.nested_offset, "state2": inner}
    else:
        assert_same_bits(weight.absmax, state.absmax)
    if shape[1] % 64 == 0:  # or its decoder is wrong
        ours = bnb.QuantState(weight.absmax, shape, weight.code, 64, format, dense.dtype, **outer)
        values = bnb.dequantize_4bit(weight.packed, ours)
        assert error_of(values, dense) <= 1.001 * error_of(
            bnb.dequantize_4bit(packed, state), dense
        )


@pytest.mark.xdist_group("hosts")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_bytes_of_torchao(dtype):
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    dense = torch.cat([sample(dtype, (8, 1536)), awkward(dtype)[[0, 1, 2, 3, 4, 5, 6, 10, 11]]])
    outer = nvfp4_tensor.per_tensor_amax_to_scale(dense.abs().max())
    for format, (scales, codes, *rest) in {
        "mxfp4": mx_tensor.to_mx(dense, torch.float4_e2m1fn_x2, 32),
        "mxfp8": mx_tensor.to_mx(dense, torch.float8_e4m3fn, 32),
        "nvfp4": (*nvfp4_tensor.nvfp4_quantize(dense, 16, outer), outer),
    }.items():
        expected = tuple(part.flatten().view(torch.uint8) for part in (codes, scales, *rest))
        assert_same_bits(as_bytes(fusedops.pack(dense, format)), expected)


@pytest.mark.xdist_group("hosts")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("group_size", "columns"), [(-1, 101), (32, 512)])
@pytest.mark.parametrize(
    ("format", "symmetric"),
    [("int4", True), ("int4", False), ("int8", True), ("int8", False), ("fp8", True)],
)
def test_as_exact_as_compressed_tensors(format, symmetric, group_size, columns, dtype):
    from compressed_tensors import quantization as api
    from compressed_tensors.compressors import BaseCompressor

    dense = sample(dtype, (20, columns))
    layout = "pack-quantized" if format == "int4" else "naive-quantized"
    scheme = {
        "num_bits": int(format[-1]),
        "type": "int" if "int" in format else "float",
        "symmetric": symmetric,
    }
    scheme |= (
        {"strategy": "channel"}
        if group_size < 0
        else {"strategy": "group", "group_size": group_size}
    )
    parts, _ = written.compressed_layer(dense, layout, **scheme)

    def read(parts):
        whole = api.QuantizationScheme(targets=["Linear"], weights=api.QuantizationArgs(**scheme))
        exact = parts | {"weight_scale": parts["weight_scale"].float()}
        return BaseCompressor.get_value_from_registry(layout).decompress(exact, whole)["weight"]

    weight = fusedops.pack(dense, format, group_size=group_size, symmetric=symmetric)
    names = ("weight_packed" if format == "int4" else "weight", "weight_scale", "weight_zero_point")
    values = read(parts | dict(zip(names, weight.tensors.values(), strict=False)))
    assert torch.equal(values, weight.dequantize())
    assert error_of(values, dense) <= error_of(read(parts), dense)


@pytest.mark.parametrize("format", ENCODERS)
def test_stacks_strides_and_empty_weights(device, format):
    stack = (sample(shape=(3, 8, 256)) * torch.tensor([1, 100, 0.01])[:, None, None]).to(device)
    expected = torch.stack([fusedops.pack(matrix, format).dequantize() for matrix in stack])
    shifted = torch.cat([stack.new_zeros(1), stack.flatten()])[1:].view_as(stack)
    for layout in (stack, stack.mT.contiguous().mT, shifted, stack.clone().requires_grad_()):
        assert_same_bits(fusedops.pack(layout, format).dequantize(), expected)
    for layout in (stack[:0], stack[:, :0], stack[..., :0], stack.to("meta")):
        assert fusedops.pack(layout, format).dequantize().shape == layout.shape


@pytest.mark.parametrize("place", ["here", "meta"])
@pytest.mark.parametrize(
    ("shape", "format", "options", "message"),
    [
        ((4, 256), "Q3_K", {}, "format is 'Q3_K', but must be one of Q8_0, .*, fp8"),
        ((4, 256), "NVFP4", {}, "must be one of"),
        ((256,), "nf4", {}, r"shape \[256\], but must be \[..., N, K\]"),
        ((4, 576), "q4_k", {}, "576 columns, which is no multiple of the 256 in a group of Q4_K"),
        ((4, 40), "int8", {"group_size": 32}, "40 columns"),
        ((4, 40), "int4", {"group_size": 20}, "needs a multiple of 8"),
        ((4, 40), "int4", {"group_size": 0}, "group_size is 0"),
        ((4, 40), "nf4", {"group_size": -1}, "group_size is -1"),
        ((4, 40), "int4", {"group_size": 8.0}, "must be an integer"),
        ((4, 64), "Q4_0", {"group_size": 64}, "Q4_0 needs 32"),
        ((4, 64), "fp8", {"symmetric": False}, "only int4 and int8 have zero points"),
        ((4, 64), "Q4_1", {"symmetric": False}, "only int4 and int8 have zero points"),
        ((4, 64), "int4", {"nested": True}, "only nf4 and fp4"),
    ],
)
def test_bad_arguments(device, place, shape, format, options, message):
    with pytest.raises(RuntimeError, match=f"pack: .*{message}"):
        fusedops.pack(
            torch.ones(shape, device=device if place == "here" else place), format, **options
        )


def test_the_op(device):
    op = OPS["pack"]
    args = op.sample((6, 40), device)
    results = op.overloads.default(*args)
    outs = outs_for(op, results)
    torch.library.opcheck(op.overloads.default, args)
    torch.library.opcheck(op.overloads.out, args, outs)
    assert_same_bits(op.overloads.out(*args, **outs), results)
    batched = torch.vmap(lambda dense: op.overloads.default(dense, *args[1:]))(
        args[0].expand(2, 6, 40)
    )
    assert_same_bits(tuple(call[1] for call in batched), results)

    dense = args[0]
    for bad, changes in [
        ((dense.int(), *args[1:]), {}),
        ((dense, "int4", 12), {}),
        ((dense[:, :32], "nvfp4", 16), {}),
        ((dense[:, :32], "nvfp4", 16, True, dense.new_ones(2).float()), {}),
        (args, {"out_zero_points": results[2][:, :4].clone()}),
        (args, {"out": results[0].T.contiguous().T}),
    ]:
        messages = []
        for where in (device, "meta"):
            with pytest.raises(RuntimeError, match=r"^pack: ") as caught:
                op.overloads.out(
                    *(move(argument, where) for argument in bad),
                    **{name: move(argument, where) for name, argument in (outs | changes).items()},
                )
            messages.append(str(caught.value))
        assert messages[0] == messages[1]


@pytest.mark.parametrize("format", weighted_search.FORMATS)
def test_importance_moves_the_error_to_other_columns(device, format):
    torch.manual_seed(0)
    dense, importance = torch.randn(2, 24, 512), torch.randn(2, 512).mul(2).exp()
    dense[0, 0], importance[1, :40] = 0, 0
    packed = [
        fusedops.pack(dense.to(device), format, importance=given) for given in (importance, None)
    ]
    assert packed[0].nbytes == packed[1].nbytes
    weighed, plain = (
        ((weight.dequantize().cpu() - dense).square() * importance[:, None]).sum((1, 2))
        for weight in packed
    )
    assert (weighed < 0.8 * plain).all()


@pytest.mark.parametrize(
    ("format", "importance", "message"),
    [
        ("nf4", torch.ones(64), "importance is for"),
        ("Q4_0", torch.ones(4), r"importance has shape \[4\]"),
        ("Q4_0", -torch.ones(64), "not negative"),
        ("int4", torch.full((64,), torch.nan), "finite"),
    ],
)
def test_a_bad_importance(format, importance, message):
    with pytest.raises(RuntimeError, match=message):
        fusedops.pack(torch.ones(4, 64), format, importance=importance)
