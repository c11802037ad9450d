"""A variant is a kernel, compiled for one choice of its fields. These are all that ship.

Its name is the kernel's, then each field that differs from its default:
`runs-x=int8-out=float16-lanes=8`.
"""

from __future__ import annotations

from .kernels import KERNELS
from .kernels.row import Variant

ARCHITECTURES = (75, 80, 90, 100, 120)
_BY_NAME = {kind.__name__.lower(): kind for kind in KERNELS}


def name_of(variant: Variant) -> str:
    fields = [
        f"{name}={value if isinstance(value, str) else int(value)}"
        for name, value in variant._asdict().items()
        if value != variant._field_defaults.get(name)
    ]
    return "-".join([type(variant).__name__.lower(), *fields])


def parse(name: str) -> Variant:
    kernel, *fields = name.split("-")
    pairs = (field.split("=") for field in fields)
    return _BY_NAME[kernel](
        **{key: int(value) if value.isdigit() else value for key, value in pairs}
    )


# By name, since tuples of two classes may compare equal.
PRECOMPILED = [*{name_of(each): each for row in KERNELS.values() for each in row.shipped}.values()]
