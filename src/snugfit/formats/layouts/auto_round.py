"""Intel AutoRound's own format. Its layers are stored as GPTQ, AWQ, FP8 or compressed-tensors store theirs."""

import re
from dataclasses import replace
from typing import Any

from snugfit.config.scheme import Scheme
from snugfit.formats.layouts import awq, fp8, gptq, scaled
from snugfit.formats.layouts.entry import Entry, StoredLayer
from snugfit.formats.layouts.mxfp8 import Mxfp8Scheme

METHOD = "auto-round"
_ROTATIONS = ("rotation_config", "hadamard_config", "spinquant_config", "transform_config")


def describe(layer: StoredLayer, config: dict[str, Any]) -> Entry:
    for key in _ROTATIONS:
        if config.get(key):
            raise layer.error(f"the config has a {key}, and rotated weights cannot be read")
    config = config | _overrides(layer.stem, config.get("extra_config") or {})
    if layer.has("qweight"):
        if config.get("act_bits", 16) <= 8:
            raise layer.error("AutoRound's integers with quantized activations cannot be read")
        return awq.describe(layer, config) if "awq" in packing_format(config) else gptq.describe(layer, config)
    if layer.has("weight_scale_inv"):
        return fp8.describe(layer, {"weight_block_size": config.get("weight_block_size") or config["group_size"]})
    scheme = stated_scheme(config)
    if scheme is None or scheme.kind == "int":
        raise layer.error(f"AutoRound's {config.get('data_type')} of {config.get('bits')} bits cannot be read")
    return scaled.describe_as(layer, scheme)


def packing_format(config: dict[str, Any]) -> str:
    return str(config.get("packing_format") or "auto_round:auto_gptq")


def stated_scheme(config: dict[str, Any]) -> Scheme | None:
    """None for a type that snugfit does not read."""
    data_type = str(config.get("data_type", "int"))
    bits = config["bits"]
    size = config.get("group_size", -1)
    activations = None
    if config.get("act_bits", 16) <= 8:
        activations = "dynamic" if config.get("act_dynamic", True) else "static"

    if data_type.startswith("int"):
        return Scheme(bits, size if size > 0 else None, symmetric=config.get("sym", True))
    if data_type.startswith("mx_fp") and bits == 8:
        return Mxfp8Scheme(activations=activations)
    if data_type.startswith("mx_fp") and bits == 4:
        return Scheme(4, 32, "mxfp4", activations=activations)
    if data_type.startswith("nv_fp") and bits == 4:
        return Scheme(4, 16, "nvfp4", activations="static" if activations else None)
    if not data_type.startswith("fp") or bits != 8:
        return None
    scheme = Scheme(8, None, "fp8", activations=activations)
    if isinstance(size, list):
        return replace(scheme, block_rows=size[0], group_size=size[1])
    if size == 0:  # one scale for the tensor
        return replace(scheme, block_rows=None)
    return replace(scheme, group_size=size) if size > 0 else scheme


def _overrides(stem: str, extra_config: dict[str, Any]) -> dict[str, Any]:
    """A layer's own settings. The keys are names, or patterns with a wildcard."""
    settings = extra_config.get(stem)
    if settings is None:
        matching = (extra_config[key] for key in extra_config if "*" in key and re.fullmatch(key, stem))
        settings = next(matching, {})
    return {key: value for key, value in settings.items() if value is not None}
