import re
from pathlib import Path

import pytest
import torch

import fusedops
from fusedops._ops.registry import OPS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}


@pytest.mark.parametrize("page", [page for page, samples in SAMPLES.items() if samples])
def test_the_code_samples_run(page):
    names = {"torch": torch, "fusedops": fusedops}
    for sample in SAMPLES[page]:
        exec(sample, names)


def test_the_documented_schemas_are_the_real_ones():
    documented = [line for page in PAGES for line in page.read_text().splitlines()]
    for op in OPS.values():
        schema = str(op.overloads.default._schema)
        assert schema.removeprefix("fusedops::").removesuffix(" -> Tensor") in documented
