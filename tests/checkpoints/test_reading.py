"""`checkpoints.load` and `fusedops inspect`, on whole files and on damaged ones."""

import json
import os
import shutil
import struct

import gguf
import numpy as np
import pytest
import torch
import written
from oracle import assert_same_bits
from safetensors.torch import load_file, save_file
from written import edit_config, edit_tensors

import fusedops
from fusedops import PackedWeight
from fusedops._cli.main import main
from fusedops._formats import samples
from fusedops.checkpoints import CheckpointError, load

pytestmark = pytest.mark.xdist_group("hosts")
DOWN = "model.layers.0.mlp.down_proj"
GROUPS = {"strategy": "group", "group_size": 32}
SCHEMES = [
    *(("pack-quantized", {"num_bits": bits, **GROUPS}) for bits in (2, 3, 4, 6, 8)),
    *(
        (format, {"num_bits": bits, "symmetric": symmetric, **strategy})
        for format, bits in (("pack-quantized", 4), ("int-quantized", 8))
        for symmetric in (True, False)
        for strategy in ({"strategy": "tensor"}, {"strategy": "channel"}, GROUPS)
    ),
    ("pack-quantized", {"num_bits": 4, "strategy": "block", "block_structure": [8, 32]}),
    ("float-quantized", {"type": "float", "strategy": "channel"}),
    ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [8, 32]}),
    ("mxfp8-quantized", {"type": "float", "scale_dtype": "uint8", **GROUPS}),
    ("mxfp4-pack-quantized", {"type": "float", "num_bits": 4, "scale_dtype": "uint8", **GROUPS}),
    (
        "nvfp4-pack-quantized",
        {
            "type": "float",
            "num_bits": 4,
            "strategy": "tensor_group",
            "group_size": 16,
            "scale_dtype": "float8_e4m3fn",
        },
    ),
]


def save(folder, tensors, **config):
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))


def save_compressed(folder, layers, format, *schemes, **config):
    groups = {
        f"g{at}": {"targets": ["re:(a+)+$"], "weights": scheme} for at, scheme in enumerate(schemes)
    }
    tensors = {
        f"{name}.{key}": tensor for name, parts in layers.items() for key, tensor in parts.items()
    }
    save(
        folder,
        tensors,
        quant_method="compressed-tensors",
        format=format,
        config_groups=groups,
        **config,
    )


def edit_quantization(folder, **changes):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=config | changes)


def write_tensors(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    for name, (data, qtype) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[qtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda name: shutil.copytree(originals / name, tmp_path / name)


@pytest.mark.parametrize(
    ("format", "scheme"),
    SCHEMES,
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_every_scheme_of_compressed_tensors(tmp_path, device, format, scheme):
    torch.manual_seed(0)
    parts, dense = written.compressed_layer(torch.randn(24, 64) + 0.3, format, **scheme)
    save_compressed(tmp_path, {"fc": parts | {"input_scale": torch.ones(1)}}, format, scheme)
    ((name, weight),) = load(tmp_path, device).items()
    assert (name, weight.device.type) == ("fc.weight", device)
    tolerance = 2**-7 if "fp4" in format else 1e-6  # the library decodes those to bfloat16
    torch.testing.assert_close(weight.dequantize().cpu(), dense, rtol=tolerance, atol=0)


def test_config_groups_are_told_apart_by_shapes(tmp_path):
    schemes = [{"num_bits": 4, **GROUPS}, {"num_bits": 8, "strategy": "channel"}]
    layers = [
        written.compressed_layer(torch.randn(8, 64), "pack-quantized", **scheme)
        for scheme in schemes
    ]
    save_compressed(tmp_path, {"a": layers[0][0], "b": layers[1][0]}, "mixed-precision", *schemes)
    assert_same_bits(
        tuple(weight.dequantize() for weight in load(tmp_path).values()),
        (layers[0][1], layers[1][1]),
    )

    schemes[1] = schemes[0] | {"group_size": 48}
    save_compressed(tmp_path, {"a": layers[0][0]}, "pack-quantized", *schemes)
    with pytest.raises(CheckpointError, match=r"a\.weight_scale: .*more than one"):
        load(tmp_path)


def test_compressed_tensors_with_columns_out_of_order(tmp_path):
    scheme = {"num_bits": 4, **GROUPS}
    parts, dense = written.compressed_layer(torch.randn(8, 64), "pack-quantized", **scheme)
    g_idx, scales = torch.arange(64, dtype=torch.int32) % 2, parts["weight_scale"]
    save_compressed(tmp_path, {"fc": parts | {"weight_g_idx": g_idx}}, "pack-quantized", scheme)
    expected = dense / scales.repeat_interleave(32, 1) * scales[:, g_idx]
    torch.testing.assert_close(load(tmp_path)["fc.weight"].dequantize(), expected)


def test_padded_words_of_old_releases_are_refused(tmp_path):
    scheme = {"num_bits": 3, "strategy": "channel"}
    parts, _ = written.compressed_layer(torch.randn(8, 20), "pack-quantized", **scheme)
    save_compressed(tmp_path, {"fc": parts}, "pack-quantized", scheme)
    with pytest.raises(CheckpointError, match="may be padded"):
        load(tmp_path)


def test_gptq_with_settings_per_layer_in_a_side_file(tmp_path):
    dense = written.gptq(tmp_path, "llama", bits=8)
    edit_config(tmp_path, quantization_config=None)
    settings = {
        "bits": 4,
        "group_size": 128,
        "dynamic": {"+:.*": {"bits": 8, "group_size": 32}, "-:x": {}},
    }
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    weight = load(tmp_path)[DOWN + ".weight"]
    assert "g_idx" not in weight.tensors  # it is in order
    assert torch.equal(weight.dequantize(), dense.get_submodule(DOWN).weight)


def test_joined_nvfp4_experts_keep_both_global_scales(tmp_path):
    packed, scales = (
        torch.randint(256, (3, 8, 16), dtype=torch.uint8),
        torch.rand(3, 8, 2, 1).to(torch.float8_e4m3fn),
    )
    outer = torch.rand(3, 2)
    tensors = {
        "e.up_proj": packed,
        "e.up_proj_weight_scale": scales,
        "e.up_proj_weight_scale_2": outer,
    }
    save(tmp_path, tensors, quant_method="modelopt", quant_algo="NVFP4")
    halves = torch.cat([weight.dequantize() for weight in load(tmp_path).values()], 1)
    expected = (
        PackedWeight.nvfp4(packed, scales).dequantize() * outer.repeat_interleave(4, 1)[..., None]
    )
    torch.testing.assert_close(halves, expected)


def test_every_gguf_type_in_a_split_file(tmp_path):
    names = [
        format.name
        for format in fusedops.formats()
        if format.name in gguf.GGMLQuantizationType.__members__
    ]
    names.remove("Q1_0")  # the package cannot decode it
    tensors = {name: (samples.gguf((4, 256), "cpu", name)[0].numpy(), name) for name in names}
    write_tensors(tmp_path / "m.gguf", tensors, split_max_tensors=10)
    parts = sorted(tmp_path.iterdir())
    for path in (tmp_path, parts[0], parts[2]):
        for name, value in load(path).items():
            data, qtype = tensors[name][0], gguf.GGMLQuantizationType[name]
            values = value.float() if name in ("F32", "F16", "BF16") else value.dequantize()
            assert_same_bits(values, torch.tensor(gguf.dequantize(data, qtype)))
        assert len(load(path)) == len(names)
    parts[1].unlink()
    with pytest.raises(CheckpointError, match=f"{parts[1].name}: there is no such file"):
        load(parts[0])
    with pytest.raises(CheckpointError, match="part 1 of 3, but is named as part 1 of 1"):
        load(parts[0].rename(tmp_path / "whole.gguf"))


def test_gguf_nvfp4_takes_its_global_scale(tmp_path):
    data, scale = (
        samples.gguf((6, 128), "cpu", "NVFP4")[0].view(2, 3, -1).numpy(),
        np.float32([3, 5]),
    )
    write_tensors(tmp_path / "m.gguf", {"e.weight": (data, "NVFP4"), "e.scale": (scale, "F32")})
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType.NVFP4) * scale[:, None, None]
    assert torch.equal(load(tmp_path)["e.weight"].dequantize(), torch.tensor(expected))


@pytest.mark.parametrize("name", ["gguf", "awq"])
def test_files_are_mapped_and_never_written_to(copy_of, name):
    (file,) = [path for path in copy_of(name).iterdir() if path.suffix != ".json"]
    before, weights = (
        file.read_bytes(),
        [entry for entry in load(file).values() if isinstance(entry, PackedWeight)],
    )
    with open("/proc/self/maps") as maps:
        ranges = [
            [int(address, 16) for address in line.split()[0].split("-")]
            for line in maps
            if str(file) in line
        ]
    for tensor in (tensor for weight in weights for tensor in weight.tensors.values()):
        assert any(start <= tensor.data_ptr() < end for start, end in ranges)
        tensor.zero_()
    assert weights and file.read_bytes() == before


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    places = {key: f"model-0000{at % 2 + 1}-of-00002.safetensors" for at, key in enumerate(tensors)}
    for name in set(places.values()):
        save_file({key: tensors[key] for key in tensors if places[key] == name}, folder / name)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return places


def test_shards(copy_of):
    folder = copy_of("gptq")
    expected, places = load(folder)[DOWN + ".weight"].dequantize(), shard(folder)
    second, index = (
        folder / "model-00002-of-00002.safetensors",
        folder / "model.safetensors.index.json",
    )
    for path in (folder, second, index):
        assert_same_bits(load(path)[DOWN + ".weight"].dequantize(), expected)
    for extra, message in [
        ({"a": f"../gptq/{second.name}"}, "a: '../gptq.* is no file inside"),
        ({"a": str(second)}, "is no file inside"),
        ({"a": 3}, "is no file inside"),
        ({"a": "other.safetensors"}, "other.safetensors: there is no such file"),
        ({"a": second.name}, "00002.safetensors: a: the index lists it"),
    ]:
        index.write_text(json.dumps({"weight_map": places | extra}))
        with pytest.raises(CheckpointError, match=message):
            load(folder)
    index.unlink()
    os.truncate(second, second.stat().st_size - 1)
    with pytest.raises(CheckpointError, match=f"{second.name}: it is no whole safetensors file"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq", {"bits": 8}, "down_proj.qweight: it contradicts the config"),
        ("gptq", {"group_size": 64}, "down_proj.qweight: it contradicts the config"),
        ("gptq", {"bits": "four"}, 'bits: it is "four", but must be an integer'),
        ("gptq", {"checkpoint_format": "gptq_p"}, 'config.json: checkpoint_format: it is "gptq_p"'),
        ("gptq", {"format": "gptq_v2"}, "format says otherwise"),
        ("gptq", {"is_marlin_format": True}, "Marlin"),
        ("gptq", {"quant_method": "awq"}, "down_proj.qweight: it contradicts"),
        ("awq", {"version": "GEMV"}, 'version: it is "GEMV", but fusedops reads only gemm'),
        ("awq", {"quant_method": "gptq"}, "contradicts the config"),
        ("awq", {"quant_method": "fp8"}, "cannot read with quant_method fp8"),
        ("fp8", {"weight_block_size": [128, 128]}, r"scale_inv: its scales have shape \[2, 3\]"),
        ("fp8", {"weight_block_size": None}, "its scales have shape"),
        ("fp8", {"weight_block_size": [0, 1]}, "two positive integers"),
        ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("int4", {"transform_config": {"config_groups": {"u": 1}}}, "transformed weights"),
        ("int4", {"format": "marlin-24"}, "marlin-24"),
        (
            "int4",
            {"config_groups": {"g": {"weights": {"num_bits": 4, **GROUPS}}}},
            "symmetric, but has zero points",
        ),
    ],
)
def test_a_config_that_does_not_fit(copy_of, name, changes, message):
    edit_quantization(folder := copy_of(name), **changes)
    with pytest.raises(CheckpointError, match=message):
        load(folder)


@pytest.mark.parametrize("name", ["gptq", "awq", "fp8", "modelopt", "nf4", "int4", "own", "mxfp4"])
def test_no_tensor_of_a_layer_may_be_missing_or_cut(copy_of, name):
    folder = copy_of(name)
    whole = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    layer = "model.layers.0.mlp.experts.down_proj" if name in ("own", "mxfp4") else DOWN
    keys = [
        key
        for key in whole
        if key.startswith(layer) and key != layer and not key.endswith(("input_scale", "bias"))
    ]
    assert len(keys) > 1
    named = layer.replace("down_proj", "_extra_state: down_proj") if name == "own" else layer
    for key in keys:
        others = {other: tensor for other, tensor in whole.items() if other != key}
        is_ragged = (name, key.rpartition(".")[2]) in (("awq", "qweight"), ("fp8", "weight"))
        may_cut = whole[key].dim() and not is_ragged  # a shorter last block is valid
        cuts = [others | {key: whole[key][:-1]}] if may_cut else []
        for tensors in (others, *cuts):
            save_file(tensors, folder / "model.safetensors")
            with pytest.raises(CheckpointError, match=f"model.safetensors: {named}"):
                load(folder)


@pytest.mark.parametrize(
    ("name", "extra", "message"),
    [
        (
            "gptq",
            {DOWN + ".g_idx": torch.full((128,), 4, dtype=torch.int32)},
            "outside its 4 groups",
        ),
        ("awq", {"model.layers.0.mlp.act.scales": torch.ones(128)}, "scales an activation"),
        ("awq", {DOWN + ".weight": torch.ones(64, 128)}, "the file also has"),
        ("modelopt", {DOWN + ".pre_quant_scale": torch.ones(128)}, "pre_quant_scale"),
    ],
)
def test_a_tensor_that_changes_the_meaning(copy_of, name, extra, message):
    edit_tensors(folder := copy_of(name), lambda tensors: tensors.update(extra))
    with pytest.raises(CheckpointError, match=message):
        load(folder)


def test_damaged_gguf_files(tmp_path):
    file, data = tmp_path / "m.gguf", samples.gguf((4, 64), "cpu", "Q8_0")[0].numpy()
    write_tensors(file, {"first": (data, "Q8_0"), "last": (data, "Q8_0")})
    whole = file.read_bytes()
    sizes = struct.pack("<QQI", 64, 4, 8)
    for content, message in [
        (whole[:-40], "last: the file is cut"),
        (whole[:60], "ends inside its header"),
        (b"", "no whole GGUF file"),
        (b"version https://git-lfs", "no whole GGUF file"),
        (
            whole.replace(sizes, struct.pack("<QQI", 64, 4, 2), 1),
            "first: its place does not fit Q4_0",
        ),
        (
            whole.replace(sizes, struct.pack("<QQI", 64, 4, 15), 1),
            "first: fusedops does not read Q8_K",
        ),
        (whole.replace(sizes, struct.pack("<QQI", 2**63, 2, 8), 1), "is impossible"),
        (whole[:8] + struct.pack("<Q", 2**40) + whole[16:], "tensors, but the limit is 65536"),
        (whole[:16] + struct.pack("<Q", 2**40) + whole[24:], "keys, but the limit is 65536"),
        (whole.replace(b"first\2\0\0\0", b"first\xff\xff\0\0"), "dimensions for first"),
        (whole[:4] + whole[4:8][::-1] + whole[8:], "big-endian"),
    ]:
        file.write_bytes(content)
        with pytest.raises(CheckpointError, match=f"m.gguf: .*{message}"):
            load(file)


def test_paths_without_a_checkpoint(tmp_path):
    torch.save({}, tmp_path / "pytorch_model.bin")
    os.mkfifo(tmp_path / "pipe")
    for path, message in [
        (".", "pickles are not read"),
        ("pytorch_model.bin", "no whole safetensors"),
        ("absent", "no such file"),
        ("pipe", "no such file"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load(tmp_path / path)
    for name in ("a.gguf", "b.GGUF"):
        (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=r"name one of a\.gguf, b\.GGUF"):
        load(tmp_path)


def test_inspect(copy_of, capsys):
    folder = copy_of("awq")
    assert main(["inspect", str(folder)]) == 0
    (row,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("awq, ")]
    assert row.split()[-4:-1] == ["14", "73,728", f"{4 + 20 / 32:.2f}"]
    edit_tensors(folder, lambda tensors: tensors.update({"\x1b[2J.qweight": torch.ones(1)}))
    assert main(["inspect", str(folder)]) == 1
    printed = capsys.readouterr().out
    assert row in printed and r"\x1b[2J.scales is missing" in printed
