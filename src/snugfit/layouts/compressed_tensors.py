"""compressed-tensors' `pack-quantized` layout, for symmetric 4-bit and 8-bit weights."""

import struct
from collections.abc import Mapping
from typing import Any

from snugfit.checkpoint.header import FLOAT_DTYPES, TensorSpec
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.errors import InputError
from snugfit.layouts.entry import Entry, Scheme

METHOD = "compressed-tensors"
PACKED = "pack-quantized"


def specs(stem: str, shape: tuple[int, ...], scheme: Scheme, scale_dtype: str) -> dict[str, TensorSpec]:
    rows, columns = shape
    return {
        f"{stem}.weight_packed": TensorSpec("I32", (rows, -(-columns * scheme.bits // 32))),
        f"{stem}.weight_scale": TensorSpec(scale_dtype, (rows, scheme.groups(columns))),
        f"{stem}.weight_shape": TensorSpec("I64", (2,)),
    }


def quantization_config(targets: Mapping[str, Scheme], ignore: list[str]) -> dict[str, Any]:
    """`targets` maps a module's class name to its scheme."""
    groups = {
        f"group_{index}": {
            "format": PACKED,
            "targets": [target],
            "weights": {
                "type": "int",
                "num_bits": scheme.bits,
                "symmetric": True,
                "strategy": "group" if scheme.group_size else "channel",
                "group_size": scheme.group_size,
                "dynamic": False,
            },
            "input_activations": None,
            "output_activations": None,
        }
        for index, (target, scheme) in enumerate(targets.items())
    }
    return {
        "quant_method": METHOD,
        "format": PACKED,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignore,
        "kv_cache_scheme": None,
    }


def entries(checkpoint: Checkpoint, config: dict[str, Any]) -> list[Entry]:
    schemes = [_scheme(checkpoint, group, config) for group in config.get("config_groups", {}).values()]
    stems = [name.removesuffix(".weight_packed") for name in checkpoint.tensors if name.endswith(".weight_packed")]
    return [_entry(checkpoint, stem, schemes) for stem in stems]


def _scheme(checkpoint: Checkpoint, group: dict[str, Any], config: dict[str, Any]) -> Scheme:
    match group.get("weights", {}):
        case {"type": "int", "num_bits": 4 | 8 as bits, "symmetric": True} as weights if (
            group.get("format") or config.get("format")
        ) == PACKED and weights.get("actorder") not in ("group", "dynamic", True):
            return Scheme(bits, weights.get("group_size") if weights.get("strategy") == "group" else None)
    raise InputError(f"{checkpoint.folder / CONFIG}: only symmetric W4A16 and W8A16 weights can be read.")


def _entry(checkpoint: Checkpoint, stem: str, schemes: list[Scheme]) -> Entry:
    for part in ("weight_shape", "weight_scale"):
        if f"{stem}.{part}" not in checkpoint.tensors:
            raise InputError(f"{checkpoint.folder}: {stem}.{part} is missing.")
    shape = struct.unpack("<2q", b"".join(checkpoint.pieces(f"{stem}.weight_shape")))
    for scheme in schemes:
        for dtype in FLOAT_DTYPES:
            expected = specs(stem, shape, scheme, dtype)
            stored = {name: checkpoint.tensors[name] for name in expected}
            if all((stored[name].dtype, stored[name].shape) == (s.dtype, s.shape) for name, s in expected.items()):
                return Entry(f"{stem}.weight", shape, tuple(expected), scheme)
    raise InputError(f"{checkpoint.folder}: the tensors of {stem} fit no bit width and group size in {CONFIG}.")
