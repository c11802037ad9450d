"""Which figures of results.json each table of the docs shows."""

from __future__ import annotations

from typing import NamedTuple


class Column(NamedTuple):
    device: str
    group: str  # {} stands for the row
    contender: str = "fusedops"  # or several, with |: the fastest of them, by name
    figure: str = "us"  # shown in milliseconds for a CPU; or "floor", or a unit that was recorded


class Table(NamedTuple):
    subject: str
    rows: str | dict[str, str]  # names, or names by their labels
    columns: dict[str, Column]


_PEERS = "humming|bitsandbytes|torch int4|llama.cpp"
_LIBRARIES = "bitsandbytes|comfy_kitchen|torchao|vllm_gguf"
_COMMON = {
    "int4": "int4",
    "GPTQ, 4 bits": "gptq4",
    "AWQ": "awq",
    "NF4, nested": "nf4",
    "MXFP4": "mxfp4",
    "int8": "int8",
    "FP8": "fp8",
    "Q4_K": "Q4_K",
}
_GGUF = {name: name for name in ("Q4_0", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS")}
_WORKLOADS = {
    "scale, float32": "scale",
    "chain, divisors 1 and 2": "chain_1_2",
    "chain, divisors 3 and 7": "chain_3_7",
    "dequantize, first axis": "first_axis",
    "dequantize, last axis": "last_axis",
    "groups of 128": "group_128",
    "FP8, 128 x 128": "fp8_128x128",
}
_FUNCTIONS = {
    "Llama's RoPE": "llama_rope",
    "gpt-oss's RoPE": "gpt_oss_rope",
    "GPT-J's RoPE": "gptj_rope",
    "diffusers' RoPE": "diffusers_rope",
    "SwiGLU": "swiglu",
    "GeGLU": "geglu",
    "GPT-2's GELU": "gpt2_gelu",
    "Llama's RMSNorm": "llama_rms_norm",
    "Gemma's RMSNorm": "gemma_rms_norm",
    "adaLN": "ada_ln",
    "residual, RMSNorm, FP8": "add_norm_fp8",
    "SiLU-mul, FP8": "silu_mul_fp8",
}


def _beside_torch(device: str, group: str) -> dict[str, Column]:
    return {
        "fusedops": Column(device, group),
        "eager": Column(device, group, "eager"),
        "`torch.compile`": Column(device, group, "compile"),
    }


def _layer(device: str, *tokens: int) -> dict[str, Column]:
    with_peers = [count for count in tokens if count < 256]
    groups = {count: f"layer {{}}, {count} tokens" for count in tokens}
    return {
        **{f"{count} token{'s' * (count > 1)}": Column(device, groups[count]) for count in tokens},
        **{f"Peer, {count}": Column(device, groups[count], _PEERS) for count in with_peers},
    }


def _dense(device: str, *tokens: int) -> Table:
    columns = {"dense bfloat16": Column(device, "layer int4, {} tokens", "dense")}
    columns["dequantize, then `F.linear`"] = columns["dense bfloat16"]._replace(
        contender="dequantize first"
    )
    return Table("Tokens", " ".join(map(str, tokens)), columns)


TABLES = {
    "H100 layer": Table(
        "Format",
        {**_COMMON, **_GGUF, "NVFP4": "nvfp4", "GPTQ with `g_idx`": "gptq4_g_idx"},
        _layer("cuda", 1, 16, 64, 128, 256),
    ),
    "H100 dense layer": _dense("cuda", 1, 16, 64, 128, 256),
    "H100 prompts": Table(
        "Weight, and tokens",
        {
            f"{label}, {tokens}": f"{name}, {tokens}"
            for label, name in [("int4", "int4"), ("Q4_K", "Q4_K"), ("FP8 by rows", "fp8_rows")]
            for tokens in (512, 1024, 2048)
        },
        {
            name: Column("cuda", "layer {} tokens", name)
            for name in ("fusedops", "FP8 activations", "dense")
        },
    ),
    "H100 experts": Table(
        "Tokens",
        "1 16 256 2048",
        {
            "Q4_K": Column("cuda", "experts Q4_K, {} tokens"),
            "MXFP4": Column("cuda", "experts mxfp4, {} tokens"),
            "dense `torch._grouped_mm`": Column("cuda", "experts Q4_K, {} tokens", "grouped_mm"),
        },
    ),
    "H100 float32 experts": Table(
        "Tokens",
        "1 16 64 256 2048",
        {
            label: Column("cuda", f"float32 experts {name}, {{}} tokens")
            for label, name in _COMMON.items()
            if name in ("gptq4", "awq", "mxfp4", "fp8", "Q4_K")
        }
        | {"Q4_K, dequantized": Column("cuda", "float32 experts Q4_K, {} tokens", "dequantize")},
    ),
    "H100 backward": Table(
        "Tokens",
        "256 2048",
        {
            "Q4_K": Column("cuda", "backward experts Q4_K, {} tokens"),
            "Q4_K, dequantized": Column("cuda", "backward experts Q4_K, {} tokens", "dequantize"),
        },
    ),
    "CPU products": Table(
        "Format",
        {"dense bfloat16": "dense", "int4": "int4", "AWQ": "awq", "NF4": "nf4"}
        | {name: name for name in ("Q4_K", "Q6_K", "Q8_0")},
        {
            title: Column(device, "product {}", contender, figure)
            for title, device, contender, figure in [
                ("EPYC, 1 token", "cpu avx2", "fusedops", "ms for 1"),
                ("EPYC, 16", "cpu avx2", "fusedops", "ms for 16"),
                ("AMX, 1", "cpu xeon", "fusedops", "ms for 1"),
                ("AMX, 16", "cpu xeon", "fusedops", "ms for 16"),
                ("Error, %", "cpu avx2", "fusedops", "% error"),
                ("llama.cpp's", "cpu avx2", "llama.cpp", "% error"),
            ]
        },
    ),
    "CPU beside llama.cpp": Table(
        "Tokens a second",
        {
            f"{model}, {label}": f"{name} {case}"
            for model, name in [("SmolLM2-135M, Q4_K_M", "SmolLM2"), ("Qwen3-1.7B, Q4_K", "Qwen3")]
            for label, case in [
                ("generating", "generating"),
                ("after 2048 tokens", "long"),
                ("a prompt of 512", "prompt"),
            ]
        },
        {
            name: Column("cpu avx2", "model {}", name, "tokens a second")
            for name in ("fusedops", "llama.cpp")
        },
    ),
    "H100 ops": Table(
        "Workload",
        _WORKLOADS,
        {
            **_beside_torch("cuda", "{} dense"),
            "`quantized_decomposed`": Column("cuda", "{} dense", "quantized_decomposed"),
            "torchao": Column("cuda", "{} dense", "torchao"),
            "Of the floor": Column("cuda", "{} dense", figure="floor"),
            "Transposed": Column("cuda", "{} transposed", figure="floor"),
            "Odd": Column("cuda", "{} odd", figure="floor"),
        },
    ),
    "CPU ops": Table(
        "Workload",
        _WORKLOADS,
        {
            **_beside_torch("cpu", "{} dense"),
            "fusedops, `out=`": Column("cpu", "{} dense", "fusedops_out"),
        },
    ),
    "dequantize": Table(
        "Format",
        "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S "
        "IQ2_XS IQ2_XXS IQ1_S IQ1_M TQ1_0 TQ2_0 Q1_0 Q2_0 MXFP4 NVFP4 nf4 nf4_nested mxfp4 "
        "mxfp4_transposed nvfp4 nvfp4_comfy gptq2 gptq3 gptq4 gptq8 gptq4_transposed gptq4_g_idx "
        "gptq4_g_idx_transposed awq awq_transposed int3 int4 packed8",
        {
            "H100 us": Column("cuda", "packed {}"),
            "Of the floor": Column("cuda", "packed {}", figure="floor"),
            "`torch.compile` us": Column("cuda", "packed {}", "compile"),
            "Library us": Column("cuda", "packed {}", _LIBRARIES),
            "CPU ms": Column("cpu", "packed {}"),
        },
    ),
    "CPU quantize": Table(
        "Scales",
        {
            "given: per row, int8": "static_row_int8",
            "dynamic: per row, int8": "dynamic_row_int8",
            "dynamic: per group of 128, FP8": "dynamic_group_128_fp8",
        },
        _beside_torch("cpu", "quantize {}"),
    ),
    "pack": Table(
        "Format",
        "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K nf4 fp4 mxfp4 mxfp8 nvfp4 int4 int8 fp8",
        {
            "H100 us": Column("cuda", "pack {}"),
            "Of the floor": Column("cuda", "pack {}", figure="floor"),
            "Library us": Column("cuda", "pack {}", "its library"),
            "CPU ms": Column("cpu", "pack {}"),
            "Library ms": Column("cpu", "pack {}", "its library"),
        },
    ),
    "H100 compiled": Table(
        "Workload",
        _WORKLOADS,
        {
            "our op": Column("cuda", "{} relu_bias", "op_compiled"),
            '`"fusedops"`': Column("cuda", "{} relu_bias", "plain_rewritten"),
            '`"inductor"`': Column("cuda", "{} relu_bias", "plain_compiled"),
        },
    ),
    "H100 fuse": Table(
        "Workload",
        {
            "graph": "graph",
            "scale": "scale",
            "chain": "chain_1_2",
            "dequantize, first axis": "first_axis",
            "dequantize, last axis": "last_axis",
            "eight float32 steps": "eight_steps",
            "`silu(gate) * up`, bfloat16": "swiglu",
        },
        {
            **_beside_torch("cuda", "fuse {}"),
            "Of the floor": Column("cuda", "fuse {}", figure="floor"),
        },
    ),
    "H100 model functions": Table("Function", _FUNCTIONS, _beside_torch("cuda", "fuse model {}")),
    "CPU fuse": Table("Function", _FUNCTIONS, _beside_torch("cpu avx2", "fuse model {}")),
    "H100 quantize": Table(
        "Scales",
        {
            f"{source}: {label}, {name}": f"{kind}_{block}_{name.lower()}"
            for source, kind in (("given", "static"), ("dynamic", "dynamic"))
            for label, block, name in [
                ("per tensor", "tensor", "FP8"),
                ("per row", "row", "int8"),
                ("per column", "column", "int8"),
                ("per group of 32", "group_32", "int8"),
                ("per group of 128", "group_128", "FP8"),
                ("128 x 128", "128x128", "FP8"),
            ]
        },
        {
            **_beside_torch("cuda", "quantize {}"),
            "comfy-kitchen": Column("cuda", "quantize {}", "comfy_kitchen"),
            "Of the floor": Column("cuda", "quantize {}", figure="floor"),
        },
    ),
    "H100 blocks": Table(
        "Shape and block",
        {
            "16 x 4096, the tensor": "16x4096_by_16x4096",
            "512 x 53248, a row": "512x53248_by_1x53248",
            "163840 x 100, a row": "163840x100_by_1x100",
            "16384 x 1001, a row": "16384x1001_by_1x1001",
            "4096 x 4096, 32 x 1": "4096x4096_by_32x1",
            "4096 x 4096, 128 x 1": "4096x4096_by_128x1",
        },
        {
            "fusedops": Column("cuda", "shapes dynamic_{}"),
            "`torch.compile`": Column("cuda", "shapes dynamic_{}", "compile"),
        },
    ),
    "H100 call cost": Table(
        "Workload",
        {
            "scale, 2048 x 1024": "scale",
            "chain, 512 x 256": "chain",
            "dequantize, first axis, 512 x 1024": "first_axis",
            "dequantize, last axis, 16 x 32 x 1024": "last_axis",
            "`quantize_dynamic` per token, 16 x 4096": "quantize per token",
            "Q4_K, 256 x 512": "packed Q4_K",
            "nested NF4, 256 x 512": "packed nf4_nested",
            "`fuse`, the graph workload": "fuse graph",
            "`fuse`, residual, RMSNorm and FP8 of one token": "fuse norm",
        },
        {
            **_beside_torch("cuda", "{} call cost"),
            "fusedops in grad mode": Column("cuda", "{} autograd cost", "grad_mode"),
            "fusedops, with a closure": Column("cuda", "{} call cost", "fusedops_closure"),
        },
    ),
    "H100 linear call cost": Table(
        "Format",
        {"Q4_K": "Q4_K", "GPTQ": "gptq4", "NF4, nested": "nf4"},
        {
            f"{name}{label}": Column("cuda", f"linear {{}} {mode} call cost", contender)
            for label, mode in (("", "inference_mode"), (", `no_grad`", "no_grad"))
            for name, contender in (("`linear`", "fusedops"), ("`F.linear`", "dense"))
        },
    ),
    "H100 startup": Table(
        "Step",
        {
            "`import fusedops`, after torch": "import",
            "first call of a precompiled kernel, at most": "op",
            "first call of `fuse`: the graph workload": "graph",
            "first call of `fuse`: RMSNorm and FP8": "norm",
        },
        {
            "Empty cache": Column("cuda", "startup {}", "with Triton", "ms"),
            "From the disk cache": Column("cuda", "startup {}", "without Triton", "ms"),
        },
    ),
    "H100 FLUX": Table(
        "Tokens",
        "512 4096",
        {
            "With fusedops": Column("cuda", "FLUX, {} tokens"),
            "With FP8 activations": Column("cuda", "FLUX, {} tokens", "FP8 activations"),
            "Stock diffusers": Column("cuda", "FLUX, {} tokens", "diffusers"),
            "Dense bfloat16 weights": Column("cuda", "FLUX, {} tokens", "dense"),
        },
    ),
    "GPU models": Table(
        "Model",
        {
            "Llama-3-8B": "8B 1x8",
            "the same, with top-k, top-p and a repetition penalty": "8B-sampled 1x8",
            "the same, after 4096 tokens": "8B 1x4096",
            "the same, batch 16": "8B 16x8",
            "the same, checks of 8 drafted tokens": "8B-drafts 1x8",
            "the same, with Q4_K_M's types": "8B-mixed 1x8",
            "the same, as AWQ with a dense head": "8B-AWQ 1x8",
            "the same, as NF4 with a dense head": "8B-NF4 1x8",
            "Qwen3-1.7B": "1.7B 1x8",
            "Qwen3-30B-A3B": "30B 1x8",
            "Gemma 3 12B": "Gemma 1x8",
            "gpt-oss-20b, with its experts alone in MXFP4": "gpt-oss 1x8",
            "Qwen3.5-9B": "Qwen3.5 1x8",
        },
        {
            name: Column("cuda models", "model {}", name, "tokens a second")
            for name in ("fusedops", "llama.cpp", "stock")
        },
    ),
    "GPU getting ready": Table(
        "Model, and its prompt",
        {
            "Llama-3-8B, 8 tokens": "8B 1x8",
            "Qwen3-1.7B, 8 tokens": "1.7B 1x8",
            "Qwen3-30B-A3B, 8 tokens": "30B 1x8",
            "Qwen3.5-9B, 8 tokens, which are not replayed": "Qwen3.5 1x8",
        },
        {
            title: Column("cuda models", "model {}", figure=figure)
            for title, figure in [
                ("Getting ready, s", "s to get ready"),
                ("To the first token, ms", "ms to the first token"),
            ]
        },
    ),
    "GPU too small": Table(
        "Budget, and prompt",
        {
            "7 GB, 8 tokens": "30B-7GB 1x8",
            "7 GB, 2048 tokens": "30B-7GB 1x2048",
            "3 GB, 8 tokens": "30B-3GB 1x8",
        },
        {
            title: Column("cuda models", "model {}", figure=figure)
            for title, figure in [
                ("Tokens a second", "tokens a second"),
                ("The prompt's", "prompt tokens a second"),
                ("GB on the GPU", "GB at the peak"),
                ("GB on the host", "GB to load"),
            ]
        },
    ),
    "CPU models": Table(
        "Checkpoint",
        {"dense, 269 MB": "dense", "GGUF Q4_K_M, 105 MB": "Q4_K_M", "NF4, 112 MB": "nf4"},
        {
            title: Column("cpu models", "model {} 1x8", contender, figure)
            for title, contender, figure in [
                ("Tokens a second", "fusedops", "tokens a second"),
                ("`disable_compile=True`", "plain", "tokens a second"),
                ("Stock", "stock", "tokens a second"),
                ("Loading s", "fusedops", "s to load"),
                ("Loading s, stock", "stock", "s to load"),
                ("Peak GB", "fusedops", "GB at the peak"),
                ("Peak GB, stock", "stock", "GB at the peak"),
            ]
        },
    ),
}
