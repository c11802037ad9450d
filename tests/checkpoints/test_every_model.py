"""Each of transformers' causal language models is quantized, saved, reloaded and converted."""

import re
from pathlib import Path

import pytest
import small_models as small
import torch
from backends import needs_tested_transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fusedops
from fusedops._cli.main import main


@torch.no_grad()
def logits(model):
    return model(**small.prompts(7), use_cache=False).logits


def survives(architecture, folder):
    """None if the dense model does not survive transformers' own saving, at these sizes."""
    try:
        model = small.dense_model(small.config_of(architecture))
        model.save_pretrained(folder / "dense")
        torch.testing.assert_close(
            logits(type(model).from_pretrained(folder / "dense")), logits(model)
        )
    except Exception:
        return None
    expected = logits(fusedops.nn.quantize_model(model, "Q8_0", experts=True, embeddings=True))
    model.save_pretrained(folder / "packed")
    with fusedops.integrations.enable("transformers", packed=True):
        again = type(model).from_pretrained(folder / "packed")
    assert main(["convert", str(folder / "packed"), str(folder / "out"), "--dtype=float32"]) == 0
    for loaded in (again, type(model).from_pretrained(folder / "out")):
        assert (logits(loaded) - expected).norm() <= 1e-3 * expected.norm()
    return True


@pytest.mark.slow
@needs_tested_transformers
@pytest.mark.filterwarnings("ignore")
def test_every_causal_language_model(tmp_path):
    count = 0
    for architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        print(architecture)
        count += bool(survives(architecture, tmp_path / architecture))
    page = (Path(__file__).parents[2] / "docs/layers.md").read_text()
    assert re.findall(r"all (\d+) causal", page) == [str(count)]
