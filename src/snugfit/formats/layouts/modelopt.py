"""NVIDIA ModelOpt's layers, after `checkpoint/modelopt.py` has renamed their tensors."""

from dataclasses import replace
from typing import Any

from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.presets import SCHEMES
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts import fp8, scaled
from snugfit.formats.layouts.entry import Entry, StoredLayer
from snugfit.formats.layouts.mxfp8 import Mxfp8Scheme
from snugfit.utils.errors import InputError

MIXED = "MIXED_PRECISION"
_SCHEMES = {
    "FP8": SCHEMES["FP8"],
    "W8A16_FP8": Scheme(8, None, "fp8", block_rows=None),
    "FP8_PER_CHANNEL_PER_TOKEN": SCHEMES["FP8_DYNAMIC"],
    "FP8_PB_WO": SCHEMES["FP8_BLOCK"],  # despite its name, vLLM rounds the activations
    "FP8_BLOCK_SCALES": SCHEMES["FP8_BLOCK"],
    "MXFP8": Mxfp8Scheme(activations="dynamic"),
    "NVFP4": SCHEMES["NVFP4"],
    "NVFP4_AWQ": SCHEMES["NVFP4"],
    "W4A16_NVFP4": SCHEMES["NVFP4A16"],
    "MXFP4": SCHEMES["MXFP4"],
    "W4A16_MXFP4": SCHEMES["MXFP4A16"],
    "W8A16": Scheme(8, None),
}


def algorithms(config: dict[str, Any]) -> list[str]:
    """The values of `quant_algo` that the model's layers have."""
    return list(dict.fromkeys(_algorithm(section) for section in _sections(config)))


def stated_schemes(config: dict[str, Any]) -> list[Scheme]:
    """Those with activations come first. A layer that stores no scale for them then does without."""
    schemes = dict.fromkeys(_scheme(section) for section in _sections(config))
    return sorted(schemes, key=lambda scheme: scheme.activations is None)


def require_readable(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    for algorithm in algorithms(config):
        if algorithm not in _SCHEMES:
            raise InputError(f"{checkpoint.folder}: ModelOpt's {algorithm} cannot be read, only {', '.join(_SCHEMES)}.")
    for name in checkpoint.tensors:
        if name.endswith("pre_quant_scale"):
            raise InputError(f"{checkpoint.folder}: {name} scales a layer's inputs, as AWQ does, and cannot be read.")
        if name.endswith("_weight_scale"):
            raise InputError(f"{checkpoint.folder}: {name}: ModelOpt's experts can be read only if stored one by one.")


def describe(layer: StoredLayer, config: dict[str, Any], schemes: list[Scheme]) -> Entry:
    """The tensors decide among the stated `schemes`, since experts are listed under other names than they have."""
    if layer.has("weight_scale_inv"):
        return fp8.describe(layer, {"weight_block_size": [128, 128]})
    named = config["quantized_layers"].get(layer.stem)
    errors = []
    for scheme in [_scheme(named)] if named else schemes:
        try:
            return scaled.describe_as(StoredLayer(layer.checkpoint, layer.stem), scheme)
        except InputError as error:
            errors.append(error)
    raise errors[0] if errors else layer.error("it is quantized, and the config has no quant_algo for it")


def _sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    if config["quant_algo"] == MIXED:
        return list(config["quantized_layers"].values())
    return [config] if config["quant_algo"] else []


def _algorithm(section: dict[str, Any]) -> str:
    return str(section.get("quant_algo")).upper()


def _scheme(section: dict[str, Any]) -> Scheme:
    scheme = _SCHEMES[_algorithm(section)]
    assert scheme
    block_size = section.get("group_size")
    if block_size and scheme.block_rows not in (1, None):
        return replace(scheme, group_size=block_size, block_rows=block_size)
    return scheme
