"""Gives the tensors of NVIDIA's ModelOpt the names and meanings that they have in compressed-tensors."""

import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.checkpoint.header import StoredTensor
from snugfit.checkpoint.jsonfile import read_json
from snugfit.utils.errors import InputError

METHOD = "modelopt"
CONFIG_FILE = "hf_quant_config.json"
_CACHE_SCALES = (".k_proj.k_scale", ".v_proj.v_scale")
_CACHE_OFFSETS = (".k_proj.k_bias", ".v_proj.v_bias")
_MIN_NORMAL_FLOAT32 = 2.0**-126


@dataclass(frozen=True)
class _Reciprocal(StoredTensor):
    """One over a stored float32."""

    stored: StoredTensor

    def read_into(self, buffer: memoryview, start: int) -> None:
        (value,) = struct.unpack("<f", next(self.stored.pieces()))
        if abs(value) < _MIN_NORMAL_FLOAT32:  # the scale of a layer that is all zeros
            value = _MIN_NORMAL_FLOAT32
        buffer[:] = struct.pack("<f", 1 / value)[start : start + buffer.nbytes]


def modelopt_config(config: Mapping[str, Any], folder: Path, files: Collection[str]) -> dict[str, Any] | None:
    """ModelOpt's description of the model, in one form wherever it is stored. None if another tool wrote the model."""
    text_config = config.get("text_config")
    stated: Any = config.get("quantization_config")
    if not stated and isinstance(text_config, dict):
        stated = text_config.get("quantization_config")
    if not stated and CONFIG_FILE in files:
        stated = read_json(folder / CONFIG_FILE)
    elif not _is_modelopts(stated):
        return None

    details = stated.get("quantization", stated)
    layers = (details.get("quantized_layers") or {}) if isinstance(details, dict) else None
    if not isinstance(layers, dict) or not all(isinstance(layer, dict) for layer in layers.values()):
        raise InputError(f"{folder}: ModelOpt's config is malformed: quantization and its layers must be objects.")
    cache = details.get("kv_cache_quant_algo") or details.get("kv_cache_scheme")
    if isinstance(cache, dict):
        cache = f"FP{cache.get('num_bits')}"
    return {
        "quant_method": METHOD,
        "quant_algo": str(details.get("quant_algo") or "").upper(),
        "group_size": details.get("group_size"),
        "quantized_layers": layers,
        "kv_cache_quant_algo": str(cache or "").upper(),
    }


def _is_modelopts(config: Any) -> bool:
    if not isinstance(config, dict):
        return False
    if config.get("quant_method"):
        return str(config["quant_method"]).lower().startswith(METHOD)
    return "quant_algo" in config or "quantization" in config


def has_other_cache(config: Mapping[str, Any]) -> bool:
    """Whether the KV cache's scales are for another type than FP8. They may clip the keys of an FP8 cache."""
    return config["kv_cache_quant_algo"] not in ("", "FP8", "NONE")


def renamed(tensors: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> dict[str, StoredTensor]:
    result = {}
    for name, tensor in tensors.items():
        stem, _, suffix = name.rpartition(".")
        if name.endswith(_CACHE_SCALES + _CACHE_OFFSETS) and has_other_cache(config):
            continue
        if name.endswith(_CACHE_SCALES):
            attention = stem.rpartition(".")[0]
            result[f"{attention}.{suffix}"] = tensor
        elif suffix == "weight" and tensor.dtype == "U8":
            result[f"{stem}.weight_packed"] = tensor
        elif suffix == "weight_scale_2":
            result[f"{stem}.weight_global_scale"] = _reciprocal(name, tensor)
        elif suffix == "input_scale" and f"{stem}.weight_scale_2" in tensors:
            result[f"{stem}.input_global_scale"] = _reciprocal(name, tensor)
        else:
            result[name] = tensor
    return result


def _reciprocal(name: str, tensor: StoredTensor) -> StoredTensor:
    """ModelOpt multiplies by NVFP4's global scales, and compressed-tensors divides by them."""
    if tensor.dtype != "F32" or tensor.shape not in ((), (1,)):
        raise InputError(f"{tensor.path}: {name} is {tensor.dtype} {list(tensor.shape)}, and not one float32.")
    return _Reciprocal("F32", (1,), tensor.path, tensor.offset, stored=tensor)
