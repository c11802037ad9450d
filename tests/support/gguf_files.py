"""The GGUF files that llama.cpp's converter made, and copies of them with changes."""

import warnings
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from fusedops.integrations import enable

FOLDER = Path(__file__).parents[1] / "data/gguf"
NAMES = sorted(file.stem for file in FOLDER.glob("*.gguf"))
EXPECTED = load_file(FOLDER / "logits.safetensors")


def auto_class(name):
    return transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM


def load(file, packed=True, **options):
    """A sample by its name, or a path."""
    file = FOLDER / f"{file}.gguf" if isinstance(file, str) else file
    # sdpa leaves out Gemma's soft caps.
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    with enable("transformers", packed=packed), warnings.catch_warnings():
        warnings.filterwarnings("error", "fusedops")
        return auto_class(file.stem).from_pretrained(file.parent, gguf_file=file.name, **options)


@torch.no_grad()
def logits(model):
    ids = EXPECTED["ids"].to(model.device)
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(ids, use_cache=False, **inputs).logits[0].cpu()[EXPECTED["positions"]]


def error(model, name):
    return float((logits(model) - EXPECTED[name]).norm() / EXPECTED[name].norm())


def write(path, keys, tensors=None, **splitting):
    """`tensors` has arrays, or pairs of bytes and their type."""
    keys = dict(keys)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", "llama"), **splitting)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    for key, value in keys.items():
        (adders | {str: writer.add_string}).get(type(value), writer.add_array)(key, value)
    for name, value in (tensors or {}).items():
        data, kind = value if isinstance(value, tuple) else (np.asarray(value, np.float32), None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(name):
    reader = gguf.GGUFReader(FOLDER / f"{name}.gguf")
    keys = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    return keys, {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}


def changed(folder, name, keys=None, tensors=None, **splitting):
    """None removes a key or a tensor."""
    merged = (old | (new or {}) for old, new in zip(read(name), (keys, tensors), strict=True))
    kept = [{key: value for key, value in group.items() if value is not None} for group in merged]
    return write(folder / f"{name}.gguf", *kept, **splitting)


def requantized(name, tensor, kind):
    """Its bytes in another type."""
    kind = gguf.GGMLQuantizationType[kind]
    return gguf.quantize(gguf.dequantize(*read(name)[1][tensor]), kind), kind
