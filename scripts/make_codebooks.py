"""Write csrc/core/codebooks.inc from the `gguf` package: python scripts/make_codebooks.py"""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Any

import gguf.quants

from fusedops._triton_kernels.facts.formats import CODEBOOKS

HEADER = """\
// Written by scripts/make_codebooks.py. The IQ codebooks are constants of the GGUF format, taken
// from the gguf package (MIT licence, copyright 2023 Georgi Gerganov).
// Each is its levels, then a digit per value that picks one of them.
"""


def render() -> str:
    text = HEADER
    for name in CODEBOOKS:
        quant: Any = getattr(gguf.quants, name)
        quant.init_grid()
        digits = "".join(str(quant.grid_map.index(value)) for value in quant.grid.ravel())
        lines = "\n".join(f' "{line}"' for line in textwrap.wrap(digits, 96))
        text += f"// {name}\n{{{{{', '.join(map(str, quant.grid_map))}}},\n{lines}}},\n"
    return text


if __name__ == "__main__":
    (Path(__file__).parent.parent / "csrc/core/codebooks.inc").write_text(render())
