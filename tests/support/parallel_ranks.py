"""What each of two ranks runs for test_sharding.py. The oracle is the dense model on one rank."""

import datetime
import json
import sys

import pytest
import torch
import torch.distributed as dist
import weights
import written
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusedops
from fusedops._parameter.sharding import gathered as whole_of
from fusedops.nn import QuantizedEmbedding, QuantizedLinear, dequantize_model, quantize_model
from fusedops.nn._settings import as_json

JOBS = []


def job(function):
    JOBS.append(function)


def stored_bytes(model):
    held = [getattr(tensor, "_local_tensor", tensor) for tensor in model.state_dict().values()]
    return sum(tensor.untyped_storage().nbytes() for tensor in held)


def assert_close(actual, expected):
    assert (actual - expected).norm() <= 2e-5 * expected.norm()


def assert_fused(ran, lookups=0):
    others = [name for _, name in ran.kernels if not name.startswith("linear")]
    assert len(others) == lookups < len(ran.kernels) and ran.path != "reference", ran


def mlp(name):
    torch.manual_seed(0)
    first, second = (
        QuantizedLinear.from_weight(weights.make(name, *shape), torch.randn(shape[0]))
        for shape in ((512, 256), (256, 512))
    )
    return nn.Sequential(first, nn.ReLU(), second)


def in_columns_and_rows(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def zeroed(model):
    for key, tensor in model.state_dict().items():
        if not key.endswith("_extra_state"):
            getattr(tensor, "_local_tensor", tensor).zero_()
    return model


def check_every_format(shard, folder):
    for name in weights.MAKERS:
        model, whole = mlp(name), mlp(name)
        dense = dequantize_model(mlp(name))
        shard(model)
        assert stored_bytes(model) < 0.65 * stored_bytes(whole), name
        x = torch.randn(3, 256, requires_grad=True)
        for _ in range(2):
            ran, expected = fusedops.explain(model, x), dense(x)
            assert_fused(ran)
            assert_close(ran.result, expected)
            ran.result.sum().backward()
            assert_close(x.grad, *torch.autograd.grad(expected.sum(), x))
            x.grad = None
        assert_close(model[2].bias.grad.full_tensor(), torch.full([256], 6.0))

        full = {key: whole_of(tensor) for key, tensor in states.get_model_state_dict(model).items()}
        gathered = [QuantizedLinear.from_state_dict(full, f"{at}.") for at in (0, 2)]
        assert_close(gathered[1](gathered[0](x).relu()), expected)
        checkpoint.save(model.state_dict(), checkpoint_id=f"{folder}/{name}")
        checkpoint.load(state := zeroed(model).state_dict(), checkpoint_id=f"{folder}/{name}")
        model.load_state_dict(state)
        with torch.no_grad():
            assert_close(model(x), expected)
            options = states.StateDictOptions(full_state_dict=True)
            states.set_model_state_dict(zeroed(model), whole.state_dict(), options=options)
            assert_close(model(x), expected)


@job
def tensor_parallel(mesh, folder):
    check_every_format(lambda model: in_columns_and_rows(model, mesh), folder)


@job
def fully_sharded(mesh, folder):
    check_every_format(
        lambda model: fully_shard(model, mesh=mesh, reshard_after_forward=True), folder
    )


@job
def uneven_rows(mesh, folder):
    torch.manual_seed(0)
    x, ids = torch.randn(2, 256), torch.tensor([[0, 6, 3, 4]])
    for name in ("Q4_K", "nf4", "fp8"):
        odd = weights.make(name, 7, 256)
        style = ColwiseParallel(output_layouts=Replicate())
        head = parallelize_module(QuantizedLinear.from_weight(odd), mesh, style)
        assert_close(head(x), x @ odd.dequantize().T)
        table = parallelize_module(
            QuantizedEmbedding(odd), mesh, RowwiseParallel(input_layouts=Replicate())
        )
        assert table.packed_weight.shape[0] == 4 - mesh.get_local_rank()
        assert torch.equal(table(ids), odd.dequantize()[ids])
        for weight in (odd, weights.make(name, 1, 256)):
            policy = MixedPrecisionPolicy(torch.bfloat16)
            layer = fully_shard(QuantizedLinear.from_weight(weight), mesh=mesh, mp_policy=policy)
            with torch.no_grad():
                assert torch.equal(layer(x), fusedops.linear(x.bfloat16(), weight))


@job
def refusals(mesh, folder):
    def layer(name):
        return QuantizedLinear.from_weight(weights.make(name, 8, 256))

    with pytest.raises(ValueError, match="2 ranks cannot share in whole blocks of Q4_K"):
        parallelize_module(layer("Q4_K"), mesh, RowwiseParallel())
    with pytest.raises(ValueError, match="2 ranks cannot share in whole blocks of awq"):
        fully_shard(layer("awq"), mesh=mesh)
    with pytest.raises(ValueError, match="use fully_shard"):
        FullyShardedDataParallel(layer("Q4_K"), device_id=torch.device("cpu"))


@job
def shards_of_the_first_release(mesh, folder):
    model, rank = in_columns_and_rows(mlp("Q4_K"), mesh), mesh.get_local_rank()
    settings = json.loads(bytes(model[0]._extra_state.tolist()))
    data = weights.make("Q4_K", 256, 256).data.flip(0)

    def state(rank):
        named = as_json(settings | {"shard": f"shard {rank} of 2 along 0"})
        return {"weight_data": data, "_extra_state": named}

    model[0].load_state_dict(state(rank), strict=False)
    assert model[0].packed_weight.data.equal(data)
    with pytest.raises(RuntimeError, match=f"saved as shard {1 - rank} of 2"):
        model[0].load_state_dict(state(1 - rank), strict=False)


def packed(architecture):
    model = written.model_of(architecture, hidden_size=128, head_dim=32)
    return quantize_model(model, "Q8_0", experts=True, embeddings=True)


def loaded(folder, **options):
    with fusedops.integrations.enable("transformers", packed=True):
        return written.load(folder, **options)


@job
def adapters(mesh, folder):
    import peft

    def fully(model):
        for module in (*model.base_model.model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    def trained(wrap, batch):
        options = {"target_parameters": ["mlp.experts.down_proj"], "modules_to_save": ["lm_head"]}
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
        model = wrap(inner := peft.get_peft_model(packed("qwen3_moe"), config))
        for _ in range(2):
            model(batch, labels=batch).loss.backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        assert sum(key.endswith(("_data", "_data_0")) for key in inner.state_dict()) == 14
        return written.logits(inner)

    def alone(model):
        return model

    both = torch.cat([written.IDS, written.IDS.flip(1)])
    mine = both[mesh.get_local_rank(), None]
    for wrap in (nn.parallel.DistributedDataParallel, fully):
        assert_close(trained(wrap, mine), trained(alone, both))


@job
def transformers_plans(mesh, folder):
    from transformers.distributed import DistributedConfig

    experts = {"ep_size": 2} if hasattr(DistributedConfig, "ep_size") else {}  # else tp cuts them
    for architecture, sizes in [
        ("llama", {"tp_size": 2}),
        ("gemma3_text", {"tp_size": 2}),
        ("qwen3_moe", {"tp_size": 2} | experts),
        ("gpt_oss", {"fsdp_size": 2} | experts),
        ("gemma3_text", {"fsdp_size": 2}),
        ("qwen3_moe", {"fsdp_size": 2}),
    ]:
        whole = packed(architecture)
        whole.save_pretrained(f"{folder}/whole")
        dist.barrier()
        model = loaded(f"{folder}/whole", distributed_config=DistributedConfig(**sizes))
        assert stored_bytes(model.model.layers) < 0.65 * stored_bytes(whole.model.layers), (
            architecture,
            sizes,
        )
        ran = fusedops.explain(written.logits, model)
        assert_fused(ran, lookups=1)
        assert_close(ran.result, written.logits(whole))
        model.save_pretrained(f"{folder}/saved")
        dist.barrier()
        written.assert_same_model(loaded(f"{folder}/saved"), whole)
        dist.barrier()


@job
def saving_what_torch_has_sharded(mesh, folder):
    model = packed("llama")
    expected, columns = written.logits(model), ColwiseParallel()
    plan = {"up_proj": columns, "gate_proj": columns, "down_proj": RowwiseParallel()}
    parallelize_module(model.model.layers[0].mlp, mesh, plan)
    fully_shard(model.model.layers[1], mesh=mesh)
    model.save_pretrained(folder)
    dist.barrier()
    assert_close(written.logits(loaded(folder)), expected)


def main(rank, folder, names):
    limit = datetime.timedelta(seconds=120)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=limit)
    mesh = init_device_mesh("cpu", (2,))
    for function in JOBS:
        if not names or function.__name__ in names:
            function(mesh, f"{folder}/{function.__name__}")
    dist.destroy_process_group()
    print("done")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
