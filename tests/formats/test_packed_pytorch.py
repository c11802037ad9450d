"""The packed formats under torch.compile, torch.export and vmap."""

import oracle
import pytest
import torch
from compiling import compile_and_run
from oracle import assert_same_bits
from registered import OPS, PACKED_OPS

import fusedops


class EveryFormat(torch.nn.Module):
    """Takes each op's tensors, and keeps its other arguments."""

    def __init__(self, device):
        super().__init__()
        self.calls = [OPS[name].sample((32, 64), device) for name in PACKED_OPS]
        self.inputs = tuple(
            argument for args in self.calls for argument in args if torch.is_tensor(argument)
        )
        self.calls = [
            [... if torch.is_tensor(argument) else argument for argument in args]
            for args in self.calls
        ]

    def forward(self, *tensors, ops=fusedops):
        remaining = iter(tensors)
        return [
            getattr(ops, name)(
                *[next(remaining) if argument is ... else argument for argument in args]
            )
            * 2
            for name, args in zip(PACKED_OPS, self.calls, strict=True)
        ]

    def check(self, results):
        for result, expected in zip(results, self.forward(*self.inputs, ops=oracle), strict=True):
            assert_same_bits(result, expected)


def test_inductor_calls_the_prebuilt_kernels(device):
    model = EveryFormat(device)
    compiled = compile_and_run(model, *model.inputs)
    assert sorted(compiled.prebuilt) == sorted(PACKED_OPS)
    model.check(compiled.result)


def test_export_and_aot_inductor(device, tmp_path):
    model = EveryFormat(device)
    torch.export.save(torch.export.export(model, model.inputs), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    model.check(program.module()(*model.inputs))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "aot.pt2"))
    model.check(torch._inductor.aoti_load_package(path)(*model.inputs))


@pytest.mark.parametrize("name", PACKED_OPS)
def test_dynamic_shapes_compile_once(device, name):
    sample = OPS[name].sample((32, 64), device)
    constants = [argument for argument in sample if not torch.is_tensor(argument)]

    def call(*tensors):
        args = [*tensors, *constants]
        if name == "dequantize_bnb4":
            args = [*tensors[:3], 64, [tensors[0].shape[0], 2], *tensors[3:]]
        elif name == "dequantize_packed":
            args[5] = tensors[0].shape[1] * 8
        return getattr(fusedops, name)(*args)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(416, 768), (544, 1280)]:
            tensors = [
                argument
                for argument in OPS[name].sample(shape, device)
                if torch.is_tensor(argument)
            ]
            assert_same_bits(compiled(*tensors), call(*tensors))


@pytest.mark.parametrize("name", PACKED_OPS)
def test_vmap(device, name):
    first, *rest = OPS[name].sample((32, 64), device)
    batch = torch.stack([first, first.flip(0)])
    result = torch.vmap(lambda first: getattr(fusedops, name)(first, *rest))(batch)
    assert_same_bits(result, torch.stack([getattr(oracle, name)(first, *rest) for first in batch]))
