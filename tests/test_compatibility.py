"""What programs and stored files rely on. A release only adds to tests/data/released/."""

import inspect
import re
import shutil
from pathlib import Path

import gguf_files
import oracle
import pytest
import torch
from backends import needs_tested_transformers
from oracle import assert_same_bits
from safetensors.torch import load_file

import fusedops
from fusedops.nn import QuantizedEmbedding, QuantizedExperts, QuantizedLinear

RELEASED = Path(__file__).parent / "data/released"


def schemas():
    names = torch._C._dispatch_get_all_op_names()
    # Exported programs and compiled packages also hold these private ops.
    stored = re.compile(r"fusedops::.*|_fusedops::(\w+_as|fused)")
    for name in filter(stored.fullmatch, names):
        op, _, overload = name.partition(".")
        yield str(torch._C._get_schema(op, overload))


def signatures():
    def described(name, function):
        signature = inspect.signature(function)
        plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        return f"{name}{inspect.Signature(plain)}"

    for module in (
        fusedops,
        fusedops.checkpoints,
        fusedops.fuser,
        fusedops.integrations,
        fusedops.nn,
    ):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_error = inspect.isclass(value) and issubclass(value, BaseException)
            yield described(path, value) if callable(value) and not is_error else path
            if inspect.isclass(value):
                ours = [base for base in value.__mro__ if base.__module__.startswith("fusedops")]
                is_layer = issubclass(value, torch.nn.Module)
                inherited = {*dir(torch.nn.Module)} - {"forward"} if is_layer else set()
                members = {name for base in ours for name in vars(base) if name[0] != "_"}
                for member in members - inherited:
                    attribute = getattr(value, member)
                    is_method = inspect.isfunction(attribute) or inspect.ismethod(attribute)
                    yield (
                        described(f"{path}.{member}", attribute)
                        if is_method
                        else f"{path}.{member}"
                    )


def grew_from(line, earlier):
    """By arguments with defaults, at the end; in a schema, that is before its `out` tensors."""
    parts = re.fullmatch(r"(.*?)((?:, \*, Tensor\(a!\).*)?\) -> .*|\))", earlier)
    added = r"(, \*|, (\S+ )?\w+=[^,]+)+"
    return bool(parts and re.fullmatch(re.escape(parts[1]) + added + re.escape(parts[2]), line))


def test_every_released_schema_and_signature_still_holds():
    lines, pinned = {*schemas(), *signatures()}, {*(RELEASED / "api.txt").read_text().splitlines()}
    assert [old for old in pinned - lines if not any(grew_from(new, old) for new in lines)] == []


def test_a_stored_program_gives_its_stored_results():
    stored = load_file(RELEASED / "program.safetensors")
    program = torch.export.load(RELEASED / "program.pt2")
    ran = fusedops.explain(program.module(), stored.pop("x"))
    assert len(ran.kernels) == len(stored) - 1  # quantize_dynamic has two results
    assert_same_bits(ran.result, tuple(stored[str(at)] for at in range(len(stored))))


def test_stored_layers_give_their_stored_weights():
    stored = load_file(RELEASED / "layers.safetensors")
    names = [key.removeprefix("dense.") for key in stored if key.startswith("dense.")]
    assert len(names) == 10
    for name in names:
        layer = QuantizedLinear.from_state_dict(stored, f"{name}.")
        assert_same_bits(layer.weight.half(), stored[f"dense.{name}"])
        assert_same_bits(layer.bias, stored[f"{name}.bias"])


def test_a_pickled_layer_opens():
    layer = torch.load(RELEASED / "layer.pt", weights_only=False)
    assert_same_bits(layer.weight, oracle.dequantize_gguf(layer.weight_data, "Q4_K"))
    assert_same_bits(layer(torch.eye(256)), layer.weight.T + layer.bias)


def test_stored_embeddings_and_experts_give_their_stored_weights():
    stored = load_file(RELEASED / "model_layers.safetensors")
    pickled = torch.load(RELEASED / "model_layers.pt", weights_only=False)
    kinds = {
        "embedding": QuantizedEmbedding,
        "experts": QuantizedExperts,
        "linear": QuantizedLinear,
    }
    assert len(pickled) == 12
    for name, unpickled in pickled.items():
        kind, dense = kinds[name.partition("_")[0]], stored[f"dense.{name}"]
        for layer in (unpickled, kind.from_state_dict(stored, f"{name}.")):
            assert type(layer) is kind
            assert_same_bits(layer.packed_weight.dequantize(torch.half), dense)
            if kind is QuantizedEmbedding:
                assert_same_bits(layer(torch.arange(len(dense))).half(), dense)
            else:
                assert_same_bits(layer.bias, stored[f"{name}.bias"])


@needs_tested_transformers
def test_pickled_models_from_from_pretrained_open(tmp_path):
    models = torch.load(RELEASED / "pretrained.pt", weights_only=False)
    assert gguf_files.error(models["gguf"], "starcoder2") < 2e-5
    stored = load_file(RELEASED.parent / "safetensors/auto_round_gptq/logits.safetensors")
    models["gptq"].save_pretrained(tmp_path)
    with fusedops.integrations.enable("transformers", packed=True):
        again = type(models["gptq"]).from_pretrained(tmp_path)
    for model in (models["gptq"], again):
        assert (model(stored["ids"]).logits - stored["logits"]).norm() < 3e-3 * stored[
            "logits"
        ].norm()


@pytest.fixture(scope="module")
def stored_models(tmp_path_factory):
    """Pickles, state dicts and folders of a6c658a: tied layers, Conv1D, and stacks in parts."""
    shutil.unpack_archive(RELEASED / "models.zip", folder := tmp_path_factory.mktemp("models"))
    return folder


@needs_tested_transformers
@pytest.mark.parametrize("name", ["gemma", "gpt2", "gpt_oss", "qwen3_moe"])
def test_stored_models_open(stored_models, tmp_path, name):
    def assert_right(model):
        ran = fusedops.explain(model, torch.arange(3, 11)[None])
        assert sum(kernel.startswith("linear") for _, kernel in ran.kernels) >= 4
        torch.testing.assert_close(ran.result.logits, expected)

    def loaded(folder):
        with fusedops.integrations.enable("transformers", packed=True):
            return transformers.AutoModelForCausalLM.from_pretrained(folder)

    import transformers

    expected = load_file(stored_models / "outputs.safetensors")[name]
    pickled = torch.load(stored_models / "models.pt", weights_only=False)[name]
    from_folder = loaded(stored_models / name)
    assert_right(from_folder)
    pickled.save_pretrained(tmp_path)
    for model in (pickled, loaded(tmp_path)):
        assert_right(model)
        assert model.num_parameters() == from_folder.num_parameters()
    for tensor in from_folder.state_dict().values():
        tensor.zero_()
    from_folder.load_state_dict(torch.load(stored_models / "states.pt")[name])
    assert_right(from_folder)
    dense = fusedops.nn.dequantize_model(pickled)
    torch.testing.assert_close(dense(torch.arange(3, 11)[None]).logits, expected)
