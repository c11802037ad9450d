import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import written
from backends import needs_tested_transformers

import fusedops
from fusedops._ops.registry import OPS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Tiny models in folders with the samples' names, which transformers prefers to the hub's."""
    from transformers import AutoTokenizer

    root = tmp_path_factory.mktemp("models")
    file = root / "unsloth/SmolLM2-135M-Instruct-GGUF/SmolLM2-135M-Instruct-Q4_K_M.gguf"
    file.parent.mkdir(parents=True)
    written.write_gguf(file, "llama")
    dense = root / "HuggingFaceTB/SmolLM2-135M-Instruct"
    written.model_of("llama").save_pretrained(dense)
    AutoTokenizer.from_pretrained(file.parent, gguf_file=file.name).save_pretrained(dense)
    return root


@pytest.mark.parametrize("page", [page for page, samples in SAMPLES.items() if samples])
def test_the_code_samples_run(page, models, monkeypatch):
    monkeypatch.chdir(models)
    names = {"torch": torch, "fusedops": fusedops}
    try:
        for sample in SAMPLES[page]:
            exec(sample, names)
    finally:
        fusedops.integrations.disable("transformers")


def test_the_documented_schemas_are_the_real_ones():
    documented = [line for page in PAGES for line in page.read_text().splitlines()]
    for op in OPS.values():
        schema = str(op.overloads.default._schema)
        assert schema.removeprefix("fusedops::").removesuffix(" -> Tensor") in documented


PRIVATE_NAMES = re.findall(
    r"^\| `([\w.]+)` \| (`_.*`) \|$", (ROOT / "docs/architecture.md").read_text(), re.M
)


def test_the_listed_private_names_are_in_use():
    ours = "".join(file.read_text() for file in ROOT.glob("fusedops/**/*.py"))
    names = [name for _, row in PRIVATE_NAMES for name in re.findall(r"\w+", row)]
    assert names and [name for name in names if not re.search(rf"\b{name}\b", ours)] == []


@needs_tested_transformers
@pytest.mark.parametrize(("module", "row"), PRIVATE_NAMES, ids=dict(PRIVATE_NAMES))
def test_a_host_still_has_the_private_names_that_we_use(module, row):
    source = inspect.getsource(importlib.import_module(module))
    gone = [name for name in re.findall(r"\w+", row) if not re.search(rf"\b{name}\b", source)]
    assert not gone, f"{module} has renamed {', '.join(gone)}: search fusedops/ for its uses"


def test_the_tables_show_the_recorded_figures():
    code = "import tables; print(tables.with_tables(open('../docs/benchmarks.md').read()), end='')"
    drawn = subprocess.check_output(
        [sys.executable, "-c", code], cwd=ROOT / "benchmarks", text=True
    )
    assert "<!-- table:" in drawn
    assert drawn == (ROOT / "docs/benchmarks.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        anchors = [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"
