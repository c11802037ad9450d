"""Makes dense the copies that PEFT keeps of `modules_to_save`, since adapters store them so."""

from __future__ import annotations

import weakref

from torch.nn import Module, ModuleDict
from torch.nn.modules.module import register_module_module_registration_hook

from fusedops._parameter.tensor import PackedTensor

_holders: weakref.WeakSet[Module] = weakref.WeakSet()


def _on_registration(parent: Module, name: str, child: Module | None) -> None:
    if name == "modules_to_save" and isinstance(child, ModuleDict):
        _holders.add(child)
    elif type(parent) is ModuleDict and parent in _holders and child is not None:
        for weight in child.parameters():
            if isinstance(weight, PackedTensor):
                weight.unwrap()


register_module_module_registration_hook(_on_registration)
