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
    """An entry to be written. Its `tensors` are only the activation scales that are copied from `source`."""
    stem = name.removesuffix(".weight")
    if format in ("gptq", "awq") and (shape[0] * scheme.bits % 32 or shape[1] * scheme.bits % 32):
        raise InputError(
            f"{format} cannot pack {stem}, of {shape[0]} by {shape[1]}, into whole words. Use compressed-tensors."
        )
    copied = []
    if source is not None and scheme.activations == "static":
        copied = [f"{stem}.{suffix}" for suffix in compressed_tensors.ACTIVATION_PARTS if source.has(suffix)]
    layout = _LAYOUTS.get(format) or compressed_tensors.layout_for(scheme)
    return Entry(name, shape, tensors=tuple(copied), scheme=scheme, layout=layout)


def tensor_specs(format: str, entry: Entry, scheme: Scheme) -> dict[str, TensorSpec]:
    specs = _MODULES[format].specs(entry, scheme)
    return {f"{entry.stem}.{suffix}": spec for suffix, spec in specs.items()}


def quantization_config(format: str, entries: Collection[Entry], added: Collection[str] = ()) -> dict[str, Any] | None:
    """The config for these entries and the `added` tensors, or None if there is nothing to describe."""
    layers = _by_scheme(entries)
    names = list(added) + [entry.name for entry in entries]
    has_cache_scales = any(name.endswith(CACHE_SCALES) for name in names)
    if layers:
        float_layers = _float_layers(entries, use_patterns=format != "fp8")
    elif has_cache_scales and format == compressed_tensors.METHOD:
        float_layers = []
    else:
        return None
    config = _MODULES[format].config(layers, float_layers)
    if has_cache_scales:
        static_fp8 = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
        config["kv_cache_scheme"] = "static" if format == "fp8" else static_fp8
    return config


def _by_scheme(entries: Collection[Entry]) -> dict[Scheme, list[Entry]]:
    """The quantized entries by scheme, with the most common scheme first."""
    layers: dict[Scheme, list[Entry]] = {}
    for entry in entries:
        if entry.scheme:
            layers.setdefault(entry.scheme, []).append(entry)
    return dict(sorted(layers.items(), key=lambda item: -len(item[1])))


def _float_layers(entries: Collection[Entry], use_patterns: bool) -> list[str]:
    """The linear layers that are not quantized, under each name that engines know them by."""
    linears = [entry for entry in entries if _is_linear(entry)]
    quantized = [entry.stem for entry in linears if entry.scheme]

    # One pattern covers a vision module that is wholly in float.
    float_modules = []
    if use_patterns:
        for module in VISION_PARTS:
            is_stored = any(module in entry.name for entry in entries)
            if is_stored and not any(module in stem for stem in quantized):
                float_modules.append(module)

    stems = []
    if not any(stem.endswith("lm_head") for stem in quantized):
        stems.append("lm_head")  # a tied one is not stored
    for entry in linears:
        if not entry.scheme and not any(module in entry.name for module in float_modules):
            stems.append(entry.stem)
    return with_module_names(stems) + [f"re:.*{module}.*" for module in float_modules]


def _is_linear(entry: Entry) -> bool:
    return len(entry.shape) == 2 and entry.name.endswith(".weight") and "embed" not in entry.name
