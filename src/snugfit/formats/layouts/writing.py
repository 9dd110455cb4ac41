"""The tensors and config of the formats that snugfit writes."""

from collections.abc import Collection
from typing import Any

from snugfit.checkpoint.header import TensorSpec
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts import awq, compressed_tensors, fp8, gptq
from snugfit.formats.layouts.entry import Entry
from snugfit.formats.layouts.names import CACHE_SCALES, VISION_PARTS, with_module_names
from snugfit.utils.errors import InputError

_MODULES = {"compressed-tensors": compressed_tensors, "gptq": gptq, "awq": awq, "fp8": fp8}
_LAYOUTS = {"gptq": gptq.V1, "awq": awq.LAYOUT, "fp8": fp8.LAYOUT, "gguf": "gguf"}


def planned_entry(format: str, name: str, shape: tuple[int, ...], scheme: Scheme, source: Entry | None = None) -> Entry:
    """Its `tensors` are only the activation scales, which are carried over from `source` as they are."""
    stem = name.removesuffix(".weight")
    if format in ("gptq", "awq") and (shape[0] * scheme.bits % 32 or shape[1] * scheme.bits % 32):
        raise InputError(
            f"{format} cannot pack {stem}, of {shape[0]} by {shape[1]}, into whole words. Use compressed-tensors."
        )
    carried = [part for part in compressed_tensors.ACTIVATION_PARTS if source and source.has(part)]
    tensors = tuple(f"{stem}.{part}" for part in carried) if scheme.activations == "static" else ()
    return Entry(name, shape, tensors, scheme, _LAYOUTS.get(format) or compressed_tensors.layout_for(scheme))


def tensor_specs(format: str, entry: Entry, scheme: Scheme) -> dict[str, TensorSpec]:
    return {f"{entry.stem}.{part}": spec for part, spec in _MODULES[format].specs(entry, scheme).items()}


def quantization_config(format: str, entries: Collection[Entry], added: Collection[str] = ()) -> dict[str, Any] | None:
    layers: dict[Scheme, list[Entry]] = {}
    for entry in entries:
        if entry.scheme:
            layers.setdefault(entry.scheme, []).append(entry)
    cache_scales = any(name.endswith(CACHE_SCALES) for name in [*added, *(entry.name for entry in entries)])
    if not layers and not (cache_scales and format == compressed_tensors.METHOD):
        return None
    layers = dict(sorted(layers.items(), key=lambda item: -len(item[1])))
    config = _MODULES[format].config(layers, _in_float(entries, patterns=format != "fp8") if layers else [])
    if cache_scales:
        static_fp8 = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
        config["kv_cache_scheme"] = "static" if format == "fp8" else static_fp8
    return config


def _in_float(entries: Collection[Entry], patterns: bool) -> list[str]:
    """Linear layers that are not quantized, under each name that engines know them by."""
    matrices = [e for e in entries if len(e.shape) == 2 and e.name.endswith(".weight") and "embed" not in e.name]
    quantized = [entry.stem for entry in matrices if entry.scheme]
    whole_parts = [
        p for p in VISION_PARTS if patterns and any(p in e.name for e in entries) and not any(p in s for s in quantized)
    ]
    stems = [e.stem for e in matrices if not e.scheme and not any(part in e.name for part in whole_parts)]
    if not any(stem.endswith("lm_head") for stem in quantized):
        stems = ["lm_head", *stems]  # a tied one is not stored
    return [*with_module_names(stems), *(f"re:.*{part}.*" for part in whole_parts)]
