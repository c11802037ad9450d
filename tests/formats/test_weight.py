"""PackedWeight: its values, its slices, and its way through PyTorch."""

import io
import pickle
import re

import gguf
import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
import weights
from backends import DEVICES, move
from oracle import assert_same_bits, random_bits, random_values
from registered import OPS
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree

import fusedops
from fusedops import PackedWeight
from fusedops._triton_kernels.facts.encoders import ENCODERS

every_format = pytest.mark.parametrize("name", weights.MAKERS)
F8 = torch.float8_e4m3fn


def test_every_format_has_a_sample():
    found = {name: weights.make(name, 16, 256).format for name in weights.MAKERS}
    assert {*found.values()} == {row.name for row in fusedops.formats()}
    assert all(found.get(format, format) == format for format in found.values())


@pytest.mark.parametrize("format", ENCODERS)
def test_a_format_has_one_name(device, format):
    weight = fusedops.pack(torch.randn(8, 256, device=device), format)
    layer = fusedops.nn.QuantizedLinear.from_weight(weight)
    assert weight.format == layer.packed_weight.format == format
    assert format in {row.name for row in fusedops.formats()}
    for shown in (weight, layer, layer.weight):
        assert re.search(rf"[( ]{format}[,)]", repr(shown))


def test_a_weight_without_data_has_a_name():
    weight = fusedops.pack(torch.randn(8, 256), "nf4")
    fake = _pytree.tree_map(FakeTensorMode().from_tensor, weight)
    assert fake.format == weight.to("meta").format == "bnb4"


@every_format
def test_values(backend, name):
    weight = weights.make(name, 16, 256, [2])
    expected = weights.dense(weight, torch.bfloat16)
    moved = weight.to(backend.device)
    assert (moved.shape, moved.device.type) == ((2, 16, 256), backend.device)
    assert moved.nbytes == sum(tensor.nbytes for tensor in weight.tensors.values())
    assert_same_bits(backend.explain(moved.dequantize, torch.bfloat16).result, expected)
    fake = weight.to("meta").dequantize(torch.bfloat16)
    assert (fake.shape, fake.dtype, fake.is_contiguous()) == (expected.shape, expected.dtype, True)


def test_nothing_is_copied_and_out_is_filled(device):
    args = OPS["dequantize_awq"].sample((64, 32), device)[:-1]
    weight = PackedWeight.awq(*args)
    assert [*weight.tensors] == ["qweight", "scales", "qzeros"]
    assert all(
        tensor is given for tensor, given in zip(weight.tensors.values(), args, strict=False)
    )
    assert repr(weight).startswith("PackedWeight(awq, shape=[32, 64], device=")
    out = torch.empty(64, 32, device=device).T
    assert weight.dequantize(out=out) is out
    assert_same_bits(out, weights.dense(weight))


@every_format
def test_narrow_keeps_the_values(name):
    weight = weights.make(name, 256, 512, [3])
    expected = weights.dense(weight)
    for dim, start, length in [(0, 1, 2), (-2, 128, 128), (2, 256, 256), (-1, 0, 256), (1, 0, 0)]:
        part = weight.narrow(dim, start, length)
        assert part.format == weight.format
        assert_same_bits(part.dequantize(), expected.narrow(dim, start, length))


@every_format
def test_narrow_anywhere_is_right_or_refused(name):
    weight = weights.make(name, 40, 512)
    expected = weights.dense(weight)
    for dim, start, length in [
        (0, 3, 13),
        (0, 8, 32),
        (1, 5, 43),
        (1, 32, 96),
        (1, 128, 8),
        (1, -64, 64),
    ]:
        try:
            part = weight.narrow(dim, start, length)
        except RuntimeError as refusal:
            assert str(refusal).startswith("PackedWeight.narrow: ")
            has_one_scale = name in ("int8", "int3_per_row", "int4_g_idx")
            assert not has_one_scale and (dim == 1 or name in ("awq", "awq_by_64", "fp8"))
        else:
            assert_same_bits(part.dequantize(), expected.narrow(dim, start, length))


@pytest.mark.parametrize("name", ["Q4_K", "gptq4", "awq", "int4", "mxfp4", "int8"])
@pytest.mark.parametrize("dim", [0, 1])
def test_narrow_at_blocks_shares_memory(name, dim):
    weight = weights.make(name, 512, 512)
    for part, whole in zip(
        *(source.tensors.values() for source in (weight.narrow(dim, 256, 256), weight)), strict=True
    ):
        assert part.untyped_storage() is whole.untyped_storage()


def test_bad_arguments():
    data = torch.zeros(2, 144, dtype=torch.uint8)
    weight = PackedWeight.gguf(data, "Q4_K")
    for call, message in [
        (
            lambda: PackedWeight.gguf(data[0], "Q4_K"),
            "gguf: the weight has shape [256], but must be",
        ),
        (lambda: PackedWeight.gguf(data, 15), "qtype is 'Q8_K', but must be one of Q4_0"),
        (lambda: PackedWeight.gguf(data, 99), "qtype is 'GGUF type 99', but"),
        (lambda: PackedWeight.gguf(data, "gptq"), "qtype is 'GPTQ', but"),
        (lambda: PackedWeight.gguf([1], "Q4_K"), "data is a list, but must be a tensor"),
        (lambda: PackedWeight.gguf(np.zeros((1, 1), ">f4"), "F32"), "data is an array of >f4"),
        (
            lambda: PackedWeight.awq(data.int(), data, None, 1.5),
            "group_size is 1.5, but must be an",
        ),
        (lambda: PackedWeight.affine(data, 1.0, None, [2, 1, 1]), "block_size is [2, 1, 1], but"),
        (lambda: PackedWeight.affine(data, 1.0, None, [0, 1]), "block_size is [0, 1], but needs"),
        (
            lambda: PackedWeight.affine(data, data[:, :1], None, [1, 144]),
            "pass scales.view(torch.float8_e8m0fnu)",
        ),
        (
            lambda: PackedWeight.mxfp4(data, data[:, :9].to("meta")),
            "scales is on meta, but packed is on cpu",
        ),
        (lambda: weight.narrow(2, 0, 1), "dim is 2, which is out of range for shape [2, 256]"),
        (lambda: weight.narrow(0, 1, 2), "start is 1 and length is 2, but the size is 2"),
        (lambda: weight.dequantize(torch.int8), "out_dtype is int8, but must be one of"),
    ]:
        with pytest.raises(RuntimeError, match=re.escape(message)):
            call()
    with pytest.raises(TypeError):
        weight.to(torch.float16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({6: "Q9"}, "format is 'Q9', but must be one of Q4_0,"),
        ({7: [4]}, "options is [4], but pack_quantized takes 3"),
        ({1: None}, "scales must be a tensor, but is None"),
        ({5: torch.ones(1)}, "pack_quantized has no tensor in place 5"),
        (
            {3: torch.zeros(3, dtype=torch.int32)},
            "g_idx has shape [3], but packed (shape [8, 16]) needs [128]",
        ),
    ],
)
def test_the_op_checks_what_no_constructor_made(change, message):
    args = [
        change.get(at, argument)
        for at, argument in enumerate(weights.make("int4", 8, 128)._arguments)
    ]
    for device in [*DEVICES, "meta"]:
        with pytest.raises(RuntimeError, match=re.escape(f"dequantize_weight: {message}")):
            torch.ops.fusedops.dequantize_weight(*(move(argument, device) for argument in args))


@pytest.mark.parametrize("name", ["Q4_K", "nf4", "nvfp4", "gptq4_g_idx", "int8"])
def test_pytorch_takes_it(device, name):
    class Model(torch.nn.Module):
        def forward(self, weight):
            return weight.dequantize(torch.half) * weight.shape[0]

    weight = weights.make(name, 32, 256).to(device)
    expected = weights.dense(weight, torch.half) * 32
    torch.library.opcheck(torch.ops.fusedops.dequantize_weight.default, weight._arguments)
    assert _pytree.tree_leaves(weight) == [*weight.tensors.values()]
    torch.save(weight, saved := io.BytesIO())
    saved.seek(0)
    torch.export.save(torch.export.export(Model(), (weight,)), exported := io.BytesIO())
    torch.compiler.reset()
    for call in (
        torch.compile(Model(), fullgraph=True, backend="aot_eager"),
        torch.export.load(exported).module(),
    ):
        assert_same_bits(call(weight), expected)
    assert_same_bits(Model()(torch.load(saved, weights_only=True)), expected)


def test_it_pickles_and_is_made_inside_a_compiled_function():
    weight = weights.make("gptq4", 32, 256)
    assert_same_bits(pickle.loads(pickle.dumps(weight)).dequantize(), weights.dense(weight))
    made = torch.compile(
        lambda *tensors: PackedWeight.gptq(*tensors, None, 4, 128).dequantize(),
        fullgraph=True,
        backend="aot_eager",
    )
    assert_same_bits(made(*weight.tensors.values()), weights.dense(weight))


def as_array(tensor):
    array = oracle.to_numpy(tensor).copy()
    array.flags.writeable = False
    return array


def with_other_sign(tensor):
    return tensor.view(
        {torch.uint8: torch.int8, torch.int32: torch.uint32}.get(tensor.dtype, tensor.dtype)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.weight])
def test_other_spellings_of_the_same_tensors(name):
    args = OPS[name].sample((32, 256), "cpu")
    expected = getattr(oracle, name)(*args)
    spellings = [lambda at, tensor: as_array(tensor)]
    if not OPS[name].affine:  # where a sign is part of the value
        spellings.append(lambda at, tensor: with_other_sign(tensor))
    if name not in ("dequantize_gguf", "dequantize_mxfp4"):
        spellings.append(lambda at, tensor: tensor[None, ..., None] if at else tensor)
    for spell in spellings:
        spelled = [
            spell(at, argument) if torch.is_tensor(argument) else argument
            for at, argument in enumerate(args)
        ]
        assert_same_bits(getattr(fusedops, name)(*spelled), expected)


def test_a_gguf_file_is_taken_as_its_reader_maps_it(request):
    for tensor in gguf.GGUFReader(
        request.config.rootpath / "tests/data/distilgpt2-slice.gguf"
    ).tensors:
        weight = PackedWeight.gguf(tensor.data, tensor.tensor_type)
        assert weight.tensors["data"].data_ptr() == tensor.data.ctypes.data
        expected = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type).copy())
        assert_same_bits(weight.dequantize(), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_single_scale_and_dimensions_of_size_1(device, compiled):
    q, words = random_values((4, 8), F8).to(device), random_bits((4, 2), torch.int32).to(device)
    scales, one = (
        torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device),
        torch.full([1], 3.0, device=device),
    )

    def calls(blocks, single, per_row):
        return (
            fusedops.dequantize_per_block(q, blocks, None, [2, 4]),
            fusedops.dequantize_per_block(q, single, None, [2, 4]),
            fusedops.dequantize_packed(words, per_row, None, 4, -1, 16),
            PackedWeight.affine(q, single, None, [2, 4]).dequantize(),
        )

    torch.compiler.reset()
    lenient = torch.compile(calls, fullgraph=True, backend="aot_eager", disable=not compiled)
    assert_same_bits(
        lenient(scales.view(2, 1, 2, 1), one, scales.flatten()),
        calls(scales, one.expand(2, 2), scales.view(4, 1)),
    )


def test_scales_along_another_axis_are_not_guessed_at():
    with pytest.raises(RuntimeError, match=re.escape("scales has shape [1, 4], but q")):
        fusedops.dequantize_per_block(torch.ones(4, 4).to(F8), torch.ones(1, 4), None, [1, 4])


def test_arrays_of_other_floats_and_backwards():
    q = np.array([1, -240, 3], ml_dtypes.float8_e4m3fnuz)[::-1]
    assert fusedops.dequantize_per_tensor(q, np.float32(2)).tolist() == [6, -480, 2]


def test_g_idx_may_be_empty_or_keep_the_groups_of_other_shards():
    qweight, scales = (
        torch.full((1, 8), 0x99999999 - 2**32, dtype=torch.int32),
        torch.tensor([[1.0], [2.0]]),
    )
    g_idx = torch.tensor([1, 0] * 4, dtype=torch.int32)
    assert (
        fusedops.dequantize_gptq(qweight, scales.expand(2, 8), None, g_idx, 4, 8)[:, 0].tolist()
        == [2, 1] * 4
    )
    assert fusedops.dequantize_gptq(
        qweight, scales[1], None, g_idx[:0], 4, 8
    ).unique().tolist() == [2]


def test_a_layer_that_bitsandbytes_repacked_for_its_cpu_kernel_is_refused():
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional._convert_weight_packed_for_cpu(
        *functional.quantize_4bit(torch.randn(64, 256))
    )
    for call in (fusedops.dequantize_bnb4, PackedWeight.bnb4, torch.ops.fusedops.dequantize_bnb4):
        with pytest.raises(RuntimeError, match="bitsandbytes has repacked this layer"):
            call(packed, state.absmax, state.code, state.blocksize, state.shape)
