"""AWQ's GEMM layout: 4-bit codes and zero points, both packed along the outputs."""

from typing import Any

from snugfit.checkpoint.header import FLOAT_DTYPES, TensorSpec
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts.entry import Entry, StoredLayer
from snugfit.formats.layouts.gptq import checked_group_size
from snugfit.formats.layouts.names import is_router

LAYOUT = "awq"


def describe(layer: StoredLayer, config: dict[str, Any]) -> Entry:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if version != "gemm":
        raise layer.error(f"AWQ's {version} layout cannot be read, only gemm")
    scales = layer.claim("scales", FLOAT_DTYPES, (None, None))
    groups, rows = scales.shape
    columns = layer.claim("qweight", ("I32",), (None, rows // 8)).shape[0]
    layer.claim("qzeros", ("I32",), (groups, rows // 8))
    stated = {
        "bits": config.get("bits", config.get("w_bit", 4)),
        "group_size": config.get("group_size", config.get("q_group_size")),
        "extra_config": config.get("extra_config"),
    }
    group_size = checked_group_size(layer, stated, bits=4, columns=columns, groups=groups)
    # The config cannot say that a grid is symmetric, but the zero points can. The first few usually settle it.
    symmetric = _zero_points_are_all_8(layer, nbytes=8) and _zero_points_are_all_8(layer, nbytes=groups * rows // 2)
    scheme = Scheme(bits=4, group_size=group_size, scale_dtype=scales.dtype, symmetric=symmetric)
    return layer.entry((rows, columns), scheme, LAYOUT)


def _zero_points_are_all_8(layer: StoredLayer, nbytes: int) -> bool:
    return set(layer.peek("qzeros", nbytes) or b"") == {0x88}


def specs(entry: Entry, scheme: Scheme) -> dict[str, TensorSpec]:
    rows, columns = entry.shape
    return {
        "qweight": TensorSpec("I32", (columns, rows // 8)),
        "qzeros": TensorSpec("I32", (scheme.groups(columns), rows // 8)),
        "scales": TensorSpec(scheme.scale_dtype, (scheme.groups(columns), rows)),
    }


def config(layers: dict[Scheme, list[Entry]], float_layers: list[str]) -> dict[str, Any]:
    scheme = next(iter(layers))
    # Engines match these as substrings, so a router's name would also skip gate_proj. They leave routers alone anyway.
    skipped = [
        name.removeprefix("re:.*").removesuffix(".*") for name in float_layers if not is_router(f"{name}.weight")
    ]
    return {
        "quant_method": "awq",
        "bits": 4,
        "group_size": scheme.group_size or -1,
        "zero_point": True,
        "version": "gemm",
        "lm_head": any(entry.stem.endswith("lm_head") for entries in layers.values() for entry in entries),
        "modules_to_not_convert": list(dict.fromkeys(skipped)),
    }
