"""compressed-tensors: the tensors of its layouts, and the translation between its config and a Scheme."""

import json
import re
from typing import Any

from snugfit.checkpoint.header import TensorSpec
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts.entry import Entry
from snugfit.formats.layouts.mxfp8 import Mxfp8Scheme
from snugfit.formats.layouts.roles import role_of
from snugfit.utils.units import ceil_div

METHOD = "compressed-tensors"

PACKED = "ct-packed"
LOOSE = "ct-loose"  # how early versions packed bit widths that do not divide 32: no code straddles two words
PLAIN = "ct-plain"  # one byte for each weight
FP4 = "ct-fp4"
BITMASK = "ct-bitmask"
MARLIN_24 = "ct-marlin-24"

ACTIVATION_PARTS = ("input_scale", "input_zero_point", "input_global_scale")
_FLOAT_FORMATS = {
    "fp8": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}
_STATED_SCALE_DTYPES = {"nvfp4": "torch.float8_e4m3fn", "mxfp4": "torch.uint8", "mxfp8": "torch.uint8"}


def matches(pattern: str, name: str) -> bool:
    """Whether an item of `targets` or `ignore` names this layer."""
    if pattern.startswith("re:"):
        return bool(re.match(pattern.removeprefix("re:"), name))
    return pattern == name


def scheme_of(group: dict[str, Any]) -> Scheme:
    """The scheme that one of the `config_groups` describes."""
    weights = group["weights"]
    strategy = weights.get("strategy")
    bits = weights["num_bits"]

    block_rows: int | None = 1
    group_size = None
    if strategy in ("group", "tensor_group"):
        group_size = weights.get("group_size")
    elif strategy in ("tensor", "block"):
        block = weights.get("block_structure") or (None, None)
        if isinstance(block, str):
            block = [int(size) for size in block.split("x")]
        block_rows, group_size = block

    if weights.get("type", "int") == "int":
        kind = "int"
    elif bits == 8:
        kind = "fp8"
    elif group_size == 16:
        kind = "nvfp4"
    else:
        kind = "mxfp4"

    activations = None
    activation_config = None
    if inputs := group.get("input_activations"):
        activations = "dynamic" if inputs.get("dynamic") is True else "static"
        activation_config = json.dumps(inputs)

    return Scheme(
        bits=bits,
        group_size=group_size,
        kind=kind,
        symmetric=weights.get("symmetric", True),
        block_rows=block_rows,
        activations=activations,
        activation_config=activation_config,
    )


def kind_of(scheme: Scheme) -> str:
    """As engines tell them apart."""
    return "mxfp8" if isinstance(scheme, Mxfp8Scheme) else scheme.kind


def layout_for(scheme: Scheme) -> str:
    """The layout to write. Integers are packed, except in W8A8, whose kernels read one weight from each byte."""
    if scheme.kind == "int":
        return PLAIN if is_w8a8(scheme) else PACKED
    return PLAIN if scheme.kind == "fp8" else FP4


def is_w8a8(scheme: Scheme) -> bool:
    return bool(scheme.activations) and scheme.bits == 8 and scheme.symmetric and scheme.group_size is None


def words_for(num_codes: int, bits: int, layout: str) -> int:
    if layout == LOOSE:
        return ceil_div(num_codes, 32 // bits)
    return ceil_div(num_codes * bits, 32)


def specs(entry: Entry, scheme: Scheme) -> dict[str, TensorSpec]:
    rows, columns = entry.shape
    scale_shape = scheme.scale_shape(rows, columns) if scheme.block_rows else (1,)
    scale_dtype = "U8" if isinstance(scheme, Mxfp8Scheme) else scheme.scale_dtype
    tensors = {"weight_scale": TensorSpec(scale_dtype, scale_shape)}
    if entry.layout == PACKED:
        tensors["weight_packed"] = TensorSpec("I32", (rows, words_for(columns, scheme.bits, PACKED)))
        tensors["weight_shape"] = TensorSpec("I64", (2,))
    elif entry.layout == FP4:
        tensors["weight_packed"] = TensorSpec("U8", (rows, columns // 2))
    else:
        tensors["weight"] = TensorSpec("I8" if scheme.kind == "int" else "F8_E4M3", entry.shape)
    if not scheme.symmetric:
        if entry.layout in (PACKED, LOOSE):
            num_words = words_for(rows, scheme.bits, entry.layout)
            tensors["weight_zero_point"] = TensorSpec("I32", (num_words, scheme.groups(columns)))
        else:
            tensors["weight_zero_point"] = TensorSpec("I8", scale_shape)
    if scheme.shuffled:
        tensors["weight_g_idx"] = TensorSpec("I32", (columns,))
    if scheme.kind == "nvfp4":
        tensors["weight_global_scale"] = TensorSpec("F32", (1,))
    return tensors


def config(layers: dict[Scheme, list[Entry]], float_layers: list[str]) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = {}
    for index, (scheme, entries) in enumerate(layers.items()):
        groups[f"group_{index}"] = {
            "format": _format_name(scheme, entries[0].layout),
            # A name takes precedence over a class, so the first group gets whatever the others do not name.
            "targets": _class_targets(entries) if index == 0 else _name_targets(entries),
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
        "ignore": float_layers,
        "kv_cache_scheme": None,
    }


def _format_name(scheme: Scheme, layout: str) -> str:
    if scheme.kind in _FLOAT_FORMATS:
        return _FLOAT_FORMATS[kind_of(scheme)]
    return "int-quantized" if layout == PLAIN else "pack-quantized"


def _class_targets(entries: list[Entry]) -> list[str]:
    classes = ["Embedding" if role_of(entry.name) == "embedding" else "Linear" for entry in entries]
    targets = list(dict.fromkeys(classes))
    if any(entry.stem.endswith("lm_head") for entry in entries):
        targets.append("re:.*lm_head")  # in vLLM it is not a Linear
    return targets


def _name_targets(entries: list[Entry]) -> list[str]:
    """Engines have their own names for an expert's layers, so a pattern covers each block's. They share a scheme."""
    stems = [entry.stem for entry in entries]
    moe_blocks = []
    for stem in stems:
        match = re.search(r"(layers\.\d+)\..*\.experts\.", stem)
        if match:
            moe_blocks.append(match[1])
    patterns = [rf"re:.*{re.escape(block)}\..*\.experts\..*" for block in dict.fromkeys(moe_blocks)]
    if any(role_of(entry.name) == "embedding" for entry in entries):
        patterns.append("Embedding")  # some of vLLM's models give theirs no name
    return [stem for stem in stems if ".experts." not in stem] + patterns


def _weight_arguments(scheme: Scheme) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "type": "int" if scheme.kind == "int" else "float",
        "num_bits": scheme.bits,
        "symmetric": scheme.symmetric,
        "strategy": "channel" if scheme.block_rows else "tensor",
        "group_size": None,
    }
    if scheme.block_rows not in (1, None):
        arguments["strategy"] = "block"
        arguments["block_structure"] = [scheme.block_rows, scheme.group_size]
    elif scheme.group_size:
        arguments["strategy"] = "tensor_group" if scheme.kind == "nvfp4" else "group"
        arguments["group_size"] = scheme.group_size
    arguments["dynamic"] = False
    if scheme.shuffled:
        arguments["actorder"] = "group"
    if kind_of(scheme) in _STATED_SCALE_DTYPES:
        arguments["scale_dtype"] = _STATED_SCALE_DTYPES[kind_of(scheme)]
    return arguments


def activation_arguments(scheme: Scheme, example: Entry) -> dict[str, Any] | None:
    """A scheme's `input_activations`. `example` is one of its layers, which shows whether there are zero points."""
    if not scheme.activations:
        return None
    if scheme.activation_config:
        return json.loads(scheme.activation_config)
    if kind_of(scheme) in _STATED_SCALE_DTYPES:
        return _weight_arguments(scheme) | {"dynamic": "local" if scheme.kind == "nvfp4" else True}
    is_dynamic = scheme.activations == "dynamic"
    arguments: dict[str, Any] = {
        "type": "int" if scheme.kind == "int" else "float",
        "num_bits": 8,
        "symmetric": not example.has("input_zero_point"),
        "dynamic": is_dynamic,
        "strategy": "token" if is_dynamic else "tensor",
    }
    if is_dynamic and scheme.block_rows not in (1, None):
        arguments["strategy"] = "group"
        arguments["group_size"] = scheme.group_size
    return arguments
