"""The quantizer by which transformers' `from_pretrained` gets a checkpoint from our reader."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import MODEL_MAPPING
from transformers.integrations.accelerate import compute_module_sizes, get_device, offload_weight
from transformers.modeling_utils import load_state_dict

from fusedops._parameter.hosting import on_host
from fusedops._parameter.tensor import frozen
from fusedops._runtime.paths import quickest_dtype
from fusedops.checkpoints import _locating, _safetensors
from fusedops.checkpoints._contents import Contents
from fusedops.nn._holder import showing_parameters
from fusedops.nn._pretrained import SavedConfig, Saver, note_packing

from . import _host_experts, _placing
from ._arranging import Arranged


def _keys_in(file: str) -> list[str]:
    if not file.endswith(".safetensors"):
        return [*load_state_dict(file, map_location="meta")]
    with safe_open(file, "pt") as opened:
        return opened.keys()


def looks_packed(model: Any, files: list[str] | None) -> bool:
    usual = {key.rpartition(".")[2] for key in model.state_dict()}
    try:
        keys = [key for file in files or () for key in _keys_in(file)]
    except (OSError, SafetensorError):
        return False  # the host's own loading reports it
    return any(
        key.endswith(_safetensors.TELLTALES) and key.rpartition(".")[2] not in usual for key in keys
    )


def _main_device(device_map: Any) -> torch.device:
    if isinstance(device_map, str):  # "auto" or one of its kin
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    places = [torch.device(place) for place in (device_map or {}).values() if place != "disk"]
    return next((place for place in places if place.type != "cpu"), torch.device("cpu"))


class Loader(Saver):
    """The host calls these methods in their order. The model then gets a plain Saver.

    Args:
        stated: the config's `quantization_config`.
        recipe: how to quantize a dense checkpoint.
        keeps_packed: else the model is dense.
        options: those of `from_pretrained`.
        config: the model's.
    """

    def __init__(
        self,
        stated: dict[str, Any] | None,
        recipe: dict[str, Any] | None,
        keeps_packed: bool,
        device_map: Any,
        options: dict[str, Any],
        config: Any,
    ) -> None:
        super().__init__(SavedConfig(), pre_quantized=True)
        self._stated, self._recipe, self._keeps_packed = stated, recipe, keeps_packed
        self._device, self._gguf_file = _main_device(device_map), ""
        self._config, self._device_map = config, device_map
        self._budgets: dict[Any, int] = {}
        self._hosted: list[str] = []
        self._is_eager = options.get("attn_implementation", config._attn_implementation) == "eager"
        self._may_mismatch = bool(options.get("ignore_mismatched_sizes"))
        self._state: dict[str, Any] | None = None
        self._packed: dict[str, Any] = {}
        self._contents: Contents | None = None
        self._arranged: Any = None
        self._model: Any = None

    def read_header(self, gguf_file: str) -> None:
        self._gguf_file = gguf_file

    def update_dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        """None means that neither the user nor the file states one."""
        if not dtype and self._gguf_file and self._keeps_packed:
            return quickest_dtype(self._device, self._has_no_dense_products)
        return dtype or torch.get_default_dtype()

    def _has_no_dense_products(self) -> bool:
        """Or next to none, since a mixture's routers stay dense."""
        kind = MODEL_MAPPING.get(type(self._config), None)
        if self._is_eager or not getattr(kind, "_supports_sdpa", False):
            return False
        entries = _locating.read(self._gguf_file).entries.values()
        matrices = [entry for entry in entries if len(entry.shape) > 1]
        dense = sum(matrix.shape.numel() for matrix in matrices if torch.is_tensor(matrix))
        return dense < 0.01 * sum(matrix.shape.numel() for matrix in matrices)

    def preprocess_model(self, model: Any, dtype: Any = None, **options: Any) -> None:
        if not (files := options.get("checkpoint_files")):
            raise ValueError("fusedops loads packed weights from files, and not from a state_dict")
        self._model = model
        if not (self._stated or self._recipe or self._gguf_file or looks_packed(model, files)):
            self._keeps_packed = False  # a side file has outlived its quantized weights
            return
        super().preprocess_model(model, dtype, **options)
        config = {"quantization_config": self._stated, "model_type": model.config.model_type}
        self._contents = _locating.read_files(files, config).whole()
        _placing.widen_kept_modules(model, dtype)

    def get_state_dict(self, gguf_file: str, model: Any) -> dict[str, Any]:
        return {}

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """The first hook that knows the model's conversions. The device map is made after it."""
        if self._contents is None:
            return conversions
        contents, self._contents = self._contents, None
        with torch.device("cpu"):  # whatever the user's default is
            self._prepare_state(self._model, contents, conversions)
        if isinstance(self._device_map, dict):
            self._keep_experts_on_host(self._device_map, _host_experts.as_mapped, self._device_map)
        return []

    def _prepare_state(self, model: Any, contents: Contents, conversions: list[Any]) -> None:
        self._arranged = arranged = Arranged(contents, model, conversions, self._may_mismatch)
        self._keeps_packed &= bool(self._recipe or arranged.sources)
        if self._recipe:
            _placing.quantize(model, arranged.tensors, contents, self._recipe, arranged.ties)
        elif self._keeps_packed:
            _placing.keep_packed(model, arranged.tensors, contents)
        self._state, self._packed = (
            _placing.dense_state(model, arranged),
            _placing.take_packed(model),
        )

    def adjust_max_memory(self, max_memory: Any) -> Any:
        self._budgets = dict(max_memory)
        return max_memory

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        """It gets the map that "auto" has become."""
        places = {*(device_map or {}).values()} if self._budgets else set()
        if self._packed and self._device.type == "cuda" and places & {"cpu", "disk"}:
            size = int(compute_module_sizes(self._model, self)[0][""])
            self._keep_experts_on_host(
                device_map, _host_experts.within_budgets, size, self._budgets
            )

    def _keep_experts_on_host(self, device_map: dict[str, Any], decide: Any, *facts: Any) -> None:
        """Changes the map in place: such experts count as the GPU's, so nothing is offloaded."""
        try:
            if not (placement := decide(self._model, *facts)):
                return
            packings = [self._packed[name].packing for name in placement.hosted]
            moved = on_host(packings, placement.device, self._arranged.contents.release_pages)
        except (_host_experts.DoesNotFit, RuntimeError) as error:
            self._model._why_experts_are_offloaded = f"its experts could not be pinned: {error}"
            return
        self._packed.update(zip(placement.hosted, map(frozen, moved), strict=True))
        self._hosted = placement.hosted
        device_map.clear()
        device_map[""] = placement.device

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        """By this the host reserves a GPU's memory."""
        return 0 if param_name in self._hosted else param.element_size()

    @property
    def has_state(self) -> bool:
        return self._state is not None

    def load(self, theirs: Any, model: Any, settings: Any) -> Any:
        """`theirs` is the host's function that places a state dict."""
        state, self._state = self._state or {}, None
        packed, self._packed = self._packed, {}
        _placing.check_shards(model, packed)
        if settings.sharded_metadata:
            index = Path(settings.pretrained_model_name_or_path, "model.safetensors.index.json")
            _locating.shards_named_in(index, settings.sharded_metadata["weight_map"])
        on_disk = {name for name in packed if get_device(settings.device_map, name) == "disk"}
        # The host ties the others once their sources are loaded.
        tied = {
            name
            for name, source in model.all_tied_weights_keys.items()
            if name in packed and packed[name] is packed.get(source)
        }
        state |= {name: packed[name] for name in packed.keys() - on_disk - tied}
        ours = {"hf_quantizer": self, "weight_mapping": [], "sharded_metadata": None}
        settings = dataclasses.replace(settings, **ours, dtype_plan={})
        with showing_parameters():
            report, index = theirs(model, state, None, settings)
        for path in {name.rpartition(".")[0] for name in on_disk}:
            for key, tensor in _placing.as_bytes(model, path, packed).items():
                offload_weight(tensor, key, settings.disk_offload_folder, index)
        report.missing_keys -= on_disk - tied
        _placing.check_shards(model, packed)
        _placing.leave_the_files(model, self._arranged.contents)
        if self._keeps_packed:
            _placing.warn_of_decoding(self._arranged.sources)
        return report, index

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        gguf, self._arranged, self._model = self._arranged and self._arranged.gguf, None, None
        if gguf and gguf.suppressed and model.can_generate():
            model.generation_config.suppress_tokens = gguf.suppressed
        if self._keeps_packed:
            model.hf_quantizer = Saver(SavedConfig(), pre_quantized=True)
            note_packing(model, [""])
            return model.hf_quantizer.postprocess_model(model)
        for name in ("hf_quantizer", "quantization_method", "is_quantized", "_weight_conversions"):
            vars(model).pop(name, None)
        return model
