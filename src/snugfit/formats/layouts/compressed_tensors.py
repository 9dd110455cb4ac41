"""compressed-tensors. A layer's tensors say how it is stored, and the first config group that fits says the rest."""

import json
import re
import struct
from dataclasses import replace
from typing import Any

from snugfit.checkpoint.header import FLOAT_DTYPES, TensorSpec
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts.entry import Entry, Layer
from snugfit.formats.layouts.names import with_module_names
from snugfit.formats.layouts.roles import role_of
from snugfit.utils.errors import InputError
from snugfit.utils.units import ceil_div

METHOD = "compressed-tensors"
PACKED, PLAIN, FP4, BITMASK, MARLIN_24 = "ct-packed", "ct-plain", "ct-fp4", "ct-bitmask", "ct-marlin-24"
LOOSE = "ct-loose"  # as early versions packed widths that do not divide 32: none straddles two words
_SCALE_DTYPES = {"nvfp4": ("F8_E4M3", *FLOAT_DTYPES), "mxfp4": ("U8", "F8_E8M0")}
_STATED_SCALE_DTYPES = {"nvfp4": "torch.float8_e4m3fn", "mxfp4": "torch.uint8"}
ACTIVATION_PARTS = ("input_scale", "input_zero_point", "input_global_scale")
_FORMATS = {"fp8": "float-quantized", "nvfp4": "nvfp4-pack-quantized", "mxfp4": "mxfp4-pack-quantized"}


def describe(layer: Layer, config: dict[str, Any]) -> Entry:
    if config.get("transform_config"):
        raise layer.error("the config has a transform_config, and rotated weights cannot be read")
    errors = []
    for scheme in _schemes(config, layer.stem):
        try:
            return _describe_as(Layer(layer.checkpoint, layer.stem), scheme)
        except InputError as error:
            errors.append(f"{error} The config says {scheme}.")
    if layer.has("bitmask") and not layer.has("weight_scale"):  # pruned and not quantized
        shape = _bitmask_shape(layer, FLOAT_DTYPES)
        return layer.entry(shape, Scheme(16, None, "float", layer.take("compressed").dtype, sparse=True), BITMASK)
    raise InputError(errors[0]) if errors else layer.error("it is quantized, and the config has no group for it")


def matches(pattern: str, name: str) -> bool:
    return bool(re.match(pattern[3:], name)) if pattern.startswith("re:") else pattern == name


def _schemes(config: dict[str, Any], stem: str) -> list[Scheme]:
    """Groups that name the layer come first, then those that take a class. Names may be stale, so all come."""

    def rank(group: dict[str, Any]) -> tuple[bool, bool]:
        targets = group.get("targets") or []
        named = stem in targets or any(matches(target, stem) for target in targets if target.startswith("re:"))
        return not named, "Linear" not in targets

    groups = sorted((config.get("config_groups") or {}).values(), key=rank)
    return [scheme_of(group) for group in groups if group.get("weights")]


def scheme_of(group: dict[str, Any]) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations") or None
    strategy, bits = weights.get("strategy"), weights["num_bits"]
    block_rows: int | None = 1
    size = weights.get("group_size") if strategy in ("group", "tensor_group") else None
    if strategy in ("tensor", "block"):
        block = weights.get("block_structure") or (None, None)
        block_rows, size = map(int, block.split("x")) if isinstance(block, str) else block
    kind = "int" if weights.get("type", "int") == "int" else "fp8" if bits == 8 else "nvfp4" if size == 16 else "mxfp4"
    activations = inputs and ("dynamic" if inputs.get("dynamic") is True else "static")
    scheme = Scheme(bits, size, kind, symmetric=weights.get("symmetric", True), block_rows=block_rows)
    return replace(scheme, activations=activations, activation_config=inputs and json.dumps(inputs))


def _describe_as(layer: Layer, scheme: Scheme) -> Entry:
    if layer.has("scale_packed"):
        return _describe_marlin_24(layer, scheme)
    shape: tuple[int, ...]
    if layer.has("bitmask"):
        layout, shape = BITMASK, _bitmask_shape(layer, ("I8", "F8_E4M3"))
    elif not layer.has("weight_packed"):
        layout, shape = (
            PLAIN,
            layer.take("weight", ("I8",) if scheme.kind == "int" else ("F8_E4M3",), (None, None)).shape,
        )
    elif scheme.kind in ("nvfp4", "mxfp4"):
        rows, width = layer.take("weight_packed", ("U8",), (None, None)).shape
        layout, shape = FP4, (rows, 2 * width)
    else:
        layout, shape = _packed_layout(layer, scheme)
    scheme = replace(
        scheme,
        scale_dtype=layer.take("weight_scale", _SCALE_DTYPES.get(scheme.kind, FLOAT_DTYPES)).dtype,
        shuffled=layer.has("weight_g_idx"),
        sparse=layout == BITMASK,
    )
    entry = layer.entry(shape, scheme, layout)
    for part, spec in specs(entry, scheme).items():
        if part == "weight_scale" and scheme.block_rows is None:
            layer.take(part, FLOAT_DTYPES, (1,) if layer.take(part).shape else ())
        elif part == "weight_zero_point" and layer.take(part).dtype == "I8":  # early versions did not pack these
            layer.take(part, shape=layer.take("weight_scale").shape)
        elif part not in ("weight", "weight_packed", "weight_shape"):
            layer.take(part, shape=spec.shape)
    if scheme.symmetric and layer.has("weight_zero_point") and not any(layer.peek("weight_zero_point", 2**24) or b""):
        layer.take("weight_zero_point")  # early writers kept these zeros
    layer.take_any(*ACTIVATION_PARTS)
    return layer.entry(shape, scheme, layout)


def _packed_layout(layer: Layer, scheme: Scheme) -> tuple[str, tuple[int, int]]:
    rows, words = layer.take("weight_packed", ("I32",), (None, None)).shape
    wide = layer.take("weight_shape", ("I64", "I32"), (2,)).dtype == "I64"
    stated = layer.peek("weight_shape", 16)
    columns = struct.unpack("<2q" if wide else "<2i", stated)[1] if stated else words * 32 // scheme.bits
    if scheme.kind == "int" and 2 <= scheme.bits <= 8:
        for layout in (PACKED, LOOSE):
            if words == _words(columns, scheme.bits, layout):
                return layout, (rows, columns)
    raise layer.error(f"{words} words do not hold {columns} weights of {scheme.bits} bits")


def _words(count: int, bits: int, layout: str) -> int:
    return ceil_div(count, 32 // bits) if layout == LOOSE else ceil_div(count * bits, 32)


def _bitmask_shape(layer: Layer, dtypes: tuple[str, ...]) -> tuple[int, int]:
    rows, kept = layer.take("compressed", dtypes, (None, None)).shape
    layer.take("bitmask", ("U8",), (rows, ceil_div(2 * kept, 8)))
    layer.take("shape")
    return rows, 2 * kept


def _describe_marlin_24(layer: Layer, scheme: Scheme) -> Entry:
    tiles, width = layer.take("weight_packed", ("I32",), (None, None)).shape
    rows, columns = width * 2 // scheme.bits, 32 * tiles
    if scheme.bits not in (4, 8) or rows % 64:
        raise layer.error(f"marlin-24 does not hold {rows} rows of {scheme.bits} bits")
    layer.take("meta", ("I16",), (tiles, 2 * rows))
    layer.take("scale_packed", ("F16",), (scheme.groups(columns), rows))
    return layer.entry((rows, columns), replace(scheme, sparse=True), MARLIN_24)


def layout_for(scheme: Scheme) -> str:
    """Integers are packed, but for W8A8: only its kernels read a weight from each byte."""
    if scheme.kind == "int":
        return PLAIN if is_w8a8(scheme) else PACKED
    return PLAIN if scheme.kind == "fp8" else FP4


def is_w8a8(scheme: Scheme) -> bool:
    return bool(scheme.activations) and scheme.bits == 8 and scheme.symmetric and scheme.group_size is None


def specs(entry: Entry, scheme: Scheme) -> dict[str, TensorSpec]:
    rows, columns = entry.shape
    scales = scheme.scale_shape(rows, columns) if scheme.block_rows else (1,)
    parts = {"weight_scale": TensorSpec(scheme.scale_dtype, scales)}
    if entry.layout == PACKED:
        parts["weight_packed"] = TensorSpec("I32", (rows, ceil_div(columns * scheme.bits, 32)))
        parts["weight_shape"] = TensorSpec("I64", (2,))
    elif entry.layout == FP4:
        parts["weight_packed"] = TensorSpec("U8", (rows, columns // 2))
    else:
        parts["weight"] = TensorSpec("I8" if scheme.kind == "int" else "F8_E4M3", entry.shape)
    if not scheme.symmetric:
        packed = TensorSpec("I32", (_words(rows, scheme.bits, entry.layout), scheme.groups(columns)))
        parts["weight_zero_point"] = packed if entry.layout in (PACKED, LOOSE) else TensorSpec("I8", scales)
    if scheme.shuffled:
        parts["weight_g_idx"] = TensorSpec("I32", (columns,))
    if scheme.kind == "nvfp4":
        parts["weight_global_scale"] = TensorSpec("F32", (1,))
    return parts


def config(layers: dict[Scheme, list[Entry]], in_float: list[str]) -> dict[str, Any]:
    groups = {}
    for index, (scheme, entries) in enumerate(layers.items()):
        groups[f"group_{index}"] = {
            "format": _FORMATS.get(scheme.kind)
            or ("int-quantized" if entries[0].layout == PLAIN else "pack-quantized"),
            "targets": _by_name(entries) if index else _by_class(entries),  # a name takes precedence over a class
            "weights": _weight_arguments(scheme),
            "input_activations": activation_arguments(scheme, entries[0]),
            "output_activations": None,
        }
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": METHOD,
        "format": "mixed-precision" if len(formats) > 1 else next(iter(formats), "dense"),
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": in_float,
        "kv_cache_scheme": None,
    }


def _by_class(entries: list[Entry]) -> list[str]:
    targets = list(dict.fromkeys("Embedding" if role_of(e.name) == "embedding" else "Linear" for e in entries))
    if any(entry.stem.endswith("lm_head") for entry in entries):
        targets.append("re:.*lm_head")  # no Linear to vLLM
    return targets


def _by_name(entries: list[Entry]) -> list[str]:
    """Engines have their own names for an expert's layers. A block's experts share one scheme."""
    stems = [entry.stem for entry in entries]
    blocks = [match[1] for stem in stems if (match := re.search(r"(layers\.\d+)\..*\.experts\.", stem))]
    patterns = [rf"re:.*{re.escape(block)}\..*\.experts\..*" for block in dict.fromkeys(blocks)]
    if any(role_of(entry.name) == "embedding" for entry in entries):
        patterns.append("Embedding")  # some of vLLM's models give theirs no name
    return with_module_names([stem for stem in stems if ".experts." not in stem]) + patterns


def _weight_arguments(scheme: Scheme) -> dict[str, Any]:
    grouping: dict[str, Any] = {"strategy": "channel" if scheme.block_rows else "tensor", "group_size": None}
    if scheme.block_rows not in (1, None):
        grouping |= {"strategy": "block", "block_structure": [scheme.block_rows, scheme.group_size]}
    elif scheme.group_size:
        grouping = {"strategy": "tensor_group" if scheme.kind == "nvfp4" else "group", "group_size": scheme.group_size}
    return {
        "type": "int" if scheme.kind == "int" else "float",
        "num_bits": scheme.bits,
        "symmetric": scheme.symmetric,
        **grouping,
        "dynamic": False,
        **({"actorder": "group"} if scheme.shuffled else {}),
        **({"scale_dtype": _STATED_SCALE_DTYPES[scheme.kind]} if scheme.kind in _STATED_SCALE_DTYPES else {}),
    }


def activation_arguments(scheme: Scheme, example: Entry) -> dict[str, Any] | None:
    if not scheme.activations:
        return None
    if scheme.activation_config:
        return json.loads(scheme.activation_config)
    if scheme.kind in ("nvfp4", "mxfp4"):
        return _weight_arguments(scheme) | {"dynamic": "local" if scheme.kind == "nvfp4" else True}
    dynamic = scheme.activations == "dynamic"
    grouping: dict[str, Any] = {"strategy": "token" if dynamic else "tensor"}
    if dynamic and scheme.block_rows not in (1, None):
        grouping = {"strategy": "group", "group_size": scheme.group_size}
    kind = "int" if scheme.kind == "int" else "float"
    return {
        "type": kind,
        "num_bits": 8,
        "symmetric": not example.has("input_zero_point"),
        "dynamic": dynamic,
        **grouping,
    }
