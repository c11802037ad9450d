"""A seeded fuzzer of checkpoints and their configs. FUSEDOPS_DAMAGED_FILES sets how many."""

import json
import os
import random
import resource
import shutil
import time

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file

from fusedops import PackedWeight
from fusedops.checkpoints import CheckpointError, load

pytestmark = pytest.mark.xdist_group("hosts")
_ODD_VALUES = [
    None,
    -1,
    0,
    3,
    2**70,
    1.5,
    float("nan"),
    True,
    "",
    "x",
    [],
    [1],
    [2**40, 1],
    {},
    {"a": 1},
]


def _damaged_json(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        value = value.copy()
        key = rng.choice([*value] if isinstance(value, dict) else range(len(value)))
        value[key] = _damaged_json(value[key], rng)
        return value
    return rng.choice(_ODD_VALUES)


def _damage(folder, rng):
    file = rng.choice(
        [
            path
            for path in sorted(folder.iterdir())
            if path.is_file() and "generation" not in path.name
        ]
    )
    content, kind = bytearray(file.read_bytes()), rng.randrange(4)
    if file.suffix == ".json":
        config = json.loads(content)
        if config.get("quantization_config"):
            config["quantization_config"] = _damaged_json(config["quantization_config"], rng)
        else:
            config = _damaged_json(config, rng)
        content = json.dumps(config).encode()
    elif kind == 0:
        content = content[: rng.randrange(len(content) - 32)]
    elif kind == 1 or file.suffix == ".gguf":
        for _ in range(rng.randint(1, 3)):
            content[rng.randrange(3000)] = rng.choice([0, 255, 48, 57, rng.randrange(256)])
    else:
        tensors = load_file(file)
        key = rng.choice(sorted(tensors))
        tensor, other = (
            tensors[key].clone(),
            rng.choice([torch.int8, torch.int32, torch.float16, torch.bool, torch.float8_e4m3fn]),
        )
        choices = [
            tensor.flatten(),
            tensor[None],
            tensor.flatten()[:0],
            tensor.flatten()[0],
            tensor.float().to(other),
            tensor.flatten()[1:],
        ]
        content = safetensors.torch.save(tensors | {key: rng.choice(choices)})
    file.unlink()  # it may still be mapped
    file.write_bytes(content)
    return file


def _values(folder):
    return {
        name: entry.dequantize()
        for name, entry in load(folder).items()
        if isinstance(entry, PackedWeight)
    }


def test_damaged_at_random(originals, tmp_path):
    """Each load works or raises a CheckpointError. No change of a config changes a weight."""
    folders = {
        folder.name: shutil.copytree(folder, tmp_path / folder.name)
        for folder in sorted(originals.iterdir())
    }
    wholes = {name: _values(folder) for name, folder in folders.items()}
    refused, count = 0, int(os.environ.get("FUSEDOPS_DAMAGED_FILES", 400))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for seed in range(count):
        rng = random.Random(seed)
        name = rng.choice(sorted(folders))
        file, started = _damage(folders[name], rng), time.process_time()
        try:
            found = _values(folders[name])
        except CheckpointError as error:
            refused += 1
            assert str(folders[name]) in str(error), seed
        else:
            for key in found.keys() & wholes[name].keys() if file.suffix == ".json" else ():
                assert torch.equal(found[key], wholes[name][key]), (seed, key)
        assert time.process_time() - started < 20, seed
        file.unlink()
        shutil.copyfile(originals / name / file.name, file)
    assert count / 3 < refused < count
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 500_000
