"""The tensors and config of the formats that snugfit writes."""

from collections.abc import Collection, Mapping
from typing import Any

from snugfit.checkpoint.header import TensorSpec
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts import awq, compressed_tensors, fp8, gguf, gptq
from snugfit.formats.layouts.entry import Entry
from snugfit.formats.layouts.names import CACHE_SCALES, vision_module
from snugfit.utils.errors import InputError

_MODULES = {"compressed-tensors": compressed_tensors, "gptq": gptq, "awq": awq, "fp8": fp8, "gguf": gguf}
_LAYOUTS = {"gptq": gptq.V1, "awq": awq.LAYOUT, "fp8": fp8.LAYOUT, "gguf": gguf.LAYOUT}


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


def quantization_config(
    format: str, entries: Collection[Entry], added: Collection[str], modules: Mapping[str, str]
) -> dict[str, Any] | None:
    """The config for these entries and the `added` tensors, or None if there is nothing to describe.

    `modules` has the stem that each of the model's linear layers is written under, by transformers' name for it.
    """
    layers = _by_scheme(entries)
    names = list(added) + [entry.name for entry in entries]
    has_cache_scales = any(name.endswith(CACHE_SCALES) for name in names)
    if layers:
        float_layers = _float_layers(entries, modules, use_patterns=format != "fp8")
    elif has_cache_scales and format == compressed_tensors.METHOD:
        float_layers = []
    else:
        return None
    config = _MODULES[format].config(layers, float_layers)
    for group in config.get("config_groups", {}).values():
        stems = set(group["targets"])
        group["targets"] += [module for module, stem in modules.items() if stem in stems and module not in stems]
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


def _float_layers(entries: Collection[Entry], modules: Mapping[str, str], use_patterns: bool) -> list[str]:
    """The linear layers that are not quantized. vLLM knows them by their stored names, and transformers by its own."""
    quantized = {entry.stem for entry in entries if entry.scheme}
    names = []
    if not any(stem.endswith("lm_head") for stem in quantized):
        names.append("lm_head")  # a tied one is not stored
    names += [entry.stem for entry in entries if _is_linear(entry) and not entry.scheme]
    for module, stem in modules.items():
        if stem not in quantized:
            names += [stem, module]

    # One pattern covers a vision module that is wholly in float.
    float_modules = []
    if use_patterns:
        quantized_names = quantized | {module for module, stem in modules.items() if stem in quantized}
        for module in dict.fromkeys(filter(None, map(vision_module, names))):
            if not any(module in name for name in quantized_names):
                float_modules.append(module)
    uncovered = [name for name in dict.fromkeys(names) if vision_module(name) not in float_modules]
    return uncovered + [f"re:.*{module}.*" for module in float_modules]


def _is_linear(entry: Entry) -> bool:
    return len(entry.shape) == 2 and entry.name.endswith(".weight") and "embed" not in entry.name
