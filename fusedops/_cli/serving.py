"""`fusedops serve`: transformers' own server, with packed weights."""

from __future__ import annotations

import sys
from typing import Any

from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader

from fusedops import integrations

from .sources import split_name


class _PackedLoader(ModelLoader):
    def load_model_and_processor(self, *args: Any, **options: Any) -> Any:
        """The server calls this in a process of the model's own."""
        with integrations.enable("transformers", packed=True):
            return super().load_model_and_processor(*args, **options)


class _PackedServer(Serve):
    def run(self, *args: Any, **options: Any) -> None:
        self.loader.__class__ = _PackedLoader
        super().run(*args, **options)


def serve(model: str, host: str, port: int) -> int:
    name = ":".join(filter(None, split_name(model)))  # the server's spelling of a GGUF file
    print(f"Requests name this model {name!r}, or none", file=sys.stderr)
    with integrations.enable("transformers", packed=True):  # for the config and the tokenizer
        _PackedServer(name, host=host, port=port)
    return 0
