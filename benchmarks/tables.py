"""Writes the docs' tables from results.json. Each stands under a line `<!-- table: NAME -->`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

import results

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class Column(NamedTuple):
    device: str
    group: str  # {} stands for the row
    contender: str = "fusedops"  # or several, with |: the fastest of them, by name
    figure: str = "us"  # shown in milliseconds for a CPU; or "floor"


class Table(NamedTuple):
    subject: str
    rows: str | dict[str, str]  # names, or names by their labels
    columns: dict[str, Column]


NAMES = {
    "comfy_kitchen": "comfy-kitchen",
    "humming": "Humming",
    "vllm_gguf": "vLLM",
    "torch int4": "torch's int4",
}
_PEERS = "humming|bitsandbytes|torch int4|llama.cpp"
_LIBRARIES = "bitsandbytes|comfy_kitchen|torchao|vllm_gguf"
_COMMON = {
    "pack-quantized, 4 bits": "packed4",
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


def _beside_torch(device: str, group: str) -> dict[str, Column]:
    return {
        "fusedops": Column(device, group),
        "eager": Column(device, group, "eager"),
        "`torch.compile`": Column(device, group, "compile"),
    }


def _layer(device: str, *tokens: int) -> dict[str, Column]:
    groups = {own: f"layer {{}}, {own} tokens" for own in tokens}
    return {
        **{f"{own} token{'s' * (own > 1)}": Column(device, groups[own]) for own in tokens},
        **{f"Peer, {own}": Column(device, groups[own], _PEERS) for own in tokens[:2]},
    }


def _dense(device: str, *tokens: int) -> Table:
    columns = {"dense bfloat16": Column(device, "layer packed4, {} tokens", "dense")}
    columns["dequantize, then `F.linear`"] = columns["dense bfloat16"]._replace(
        contender="dequantize first"
    )
    return Table("Tokens", " ".join(map(str, tokens)), columns)


TABLES = {
    "H100 layer": Table(
        "Format",
        {**_COMMON, **_GGUF, "NVFP4": "nvfp4", "GPTQ with `g_idx`": "gptq4_g_idx"},
        _layer("cuda", 1, 16, 64),
    ),
    "H100 dense layer": _dense("cuda", 1, 16, 64),
    "H100 experts": Table(
        "Tokens",
        "1 16 256",
        {
            "Q4_K": Column("cuda", "experts Q4_K, {} tokens"),
            "MXFP4": Column("cuda", "experts mxfp4, {} tokens"),
            "dense `torch._grouped_mm`": Column("cuda", "experts Q4_K, {} tokens", "grouped_mm"),
        },
    ),
    "CPU layer": Table("Format", {**_COMMON, **_GGUF}, _layer("cpu", 1, 16, 512)),
    "CPU dense layer": _dense("cpu", 1, 16, 512),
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
        "gptq4_g_idx_transposed awq awq_transposed packed3 packed4 packed8",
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
    "CPU fuse": Table(
        "Function",
        {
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
        },
        _beside_torch("cpu", "fuse model {}"),
    ),
}


def _cell(stored: dict[str, Any], column: Column, row: str) -> str:
    group = stored[column.device]["figures"].get(column.group.format(row), {})
    names = column.contender.split("|")
    found = [
        (group[own][column.figure], own) for own in names if column.figure in group.get(own, {})
    ]
    if not found:
        return ""
    value, name = min(found)
    if column.figure == "floor":
        return f"{value:.0%}"
    value /= 1000 if column.device == "cpu" else 1
    text = f"{value:.1f}" if value < 10 else f"{value:.0f}"
    return f"{text} {NAMES.get(name, name)}" if len(names) > 1 else text


def _lines(stored: dict[str, Any], name: str) -> list[list[str]]:
    if name == "machines":
        return [
            ["Device", "Versions"],
            *([own["device"], own["versions"]] for own in stored.values()),
        ]
    subject, rows, columns = TABLES[name]
    labelled = {own: own for own in rows.split()} if isinstance(rows, str) else rows
    return [
        [subject, *columns],
        *(
            [label, *(_cell(stored, column, row) for column in columns.values())]
            for label, row in labelled.items()
        ),
    ]


def with_tables(page: str) -> str:
    stored = results.read()

    def table(match: re.Match[str]) -> str:
        head, *body = (f"| {' | '.join(own)} |\n" for own in _lines(stored, match[1]))
        rule = "|---" * (head.count("|") - 1) + "|\n"
        return "".join([f"<!-- table: {match[1]} -->\n", head, rule, *body])

    return re.sub(r"<!-- table: (.*) -->\n(?:\|.*\n)*", table, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text()))
