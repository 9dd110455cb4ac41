"""GPTQ: codes packed down the inputs, zero points packed along the outputs."""

import struct
from typing import Any

from snugfit.checkpoint.header import FLOAT_DTYPES, TensorSpec
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts.entry import Entry, Layer
from snugfit.utils.units import ceil_div

# How zero points are stored: each less one; the same by subtracting from whole words; or as they are.
V1, V1_BY_WORD, V2 = "gptq", "gptq-by-word", "gptq-v2"
_PEEK_COLUMNS = 64


def describe(layer: Layer, config: dict[str, Any]) -> Entry:
    scales = layer.take("scales", FLOAT_DTYPES, (None, None))
    groups, rows = scales.shape
    words = layer.take("qweight", ("I32",), (None, rows)).shape[0]
    zero_words = layer.take("qzeros", ("I32",), (groups, None)).shape[1]
    # A few rows, as in a router, fill one word at several widths.
    widths = [bits for bits in (2, 3, 4, 8) if ceil_div(rows * bits, 32) == zero_words]
    if not widths or label(config) not in ("gptq", "gptq_v2"):
        raise layer.error(f"GPTQ of {32 * zero_words // rows} bits in the {label(config)} layout cannot be read")
    bits = config["bits"] if config.get("bits") in widths else widths[-1]
    columns = layer.take("g_idx", ("I32", "I64"), (None,)).shape[0] if layer.has("g_idx") else words * 32 // bits
    layer.take("qweight", shape=(ceil_div(columns * bits, 32), rows))
    group_size = checked_group_size(layer, config, bits, columns, groups)
    order = layer.peek("g_idx", 4 * _PEEK_COLUMNS) if layer.has("g_idx") else b""
    shuffled = bool(config.get("desc_act")) if order is None else not _adjacent(layer, order, group_size or columns)
    stored = stored_convention(layer, bits)
    symmetric = bool(config.get("sym", stored is not None)) and (stored is not None or layer.peek("qzeros", 1) is None)
    labelled = V2 if label(config) == "gptq_v2" else V1
    layout = stored if symmetric and stored else labelled
    if layout == V1 and bits != 3 and "gptqmodel" in str(config.get("meta", "")):
        layout = V1_BY_WORD
    scheme = Scheme(bits, group_size, scale_dtype=scales.dtype, symmetric=symmetric, shuffled=shuffled and groups > 1)
    return layer.entry((rows, columns), scheme, layout)


def label(config: dict[str, Any]) -> str:
    if config.get("packing_format") in ("auto_round", "auto_round:gptqmodel"):  # these store zero points as they are
        return "gptq_v2"
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def checked_group_size(layer: Layer, config: dict[str, Any], bits: int, columns: int, groups: int) -> int | None:
    """The tensors decide, but a config that says otherwise would mislead every engine."""
    own = None if groups == 1 else ceil_div(columns, groups)
    stated_bits, stated = config.get("bits", bits), config.get("group_size") or own or -1
    if not isinstance(stated_bits, int) or not isinstance(stated, int):
        raise layer.error(
            f"bits and group_size in the config must be whole numbers, not {stated_bits!r} and {stated!r}"
        )
    fits = ceil_div(columns, stated if stated > 0 else columns) == groups
    if (stated_bits != bits or not fits) and not (config.get("dynamic") or config.get("extra_config")):
        raise layer.error(
            f"the config says {stated_bits} bits in groups of {stated}, but the tensors hold {bits} bits "
            f"in groups of {own or columns}"
        )
    return (stated if stated > 0 else None) if fits else own


def stored_convention(layer: Layer, bits: int) -> str | None:
    """The convention under which the first zero points are all in the middle of the grid, if there is one."""
    start = layer.peek("qzeros", 48) or b""
    stream, count = int.from_bytes(start, "little"), 8 * len(start) // bits
    fields = frozenset(stream >> (index * bits) & (2**bits - 1) for index in range(count))
    return {frozenset([2 ** (bits - 1) - 1]): V1, frozenset([2 ** (bits - 1)]): V2}.get(fields)


def _adjacent(layer: Layer, start: bytes, group_size: int) -> bool:
    code = "q" if start and layer.take("g_idx").dtype == "I64" else "i"
    return all(group == column // group_size for column, (group,) in enumerate(struct.iter_unpack(code, start)))


def specs(entry: Entry, scheme: Scheme) -> dict[str, TensorSpec]:
    rows, columns = entry.shape
    return {
        "qweight": TensorSpec("I32", (ceil_div(columns * scheme.bits, 32), rows)),
        "qzeros": TensorSpec("I32", (scheme.groups(columns), ceil_div(rows * scheme.bits, 32))),
        "scales": TensorSpec(scheme.scale_dtype, (scheme.groups(columns), rows)),
        "g_idx": TensorSpec("I32", (columns,)),
    }


def config(layers: dict[Scheme, list[Entry]], in_float: list[str]) -> dict[str, Any]:
    scheme, entries = next(iter(layers.items()))
    stems = [entry.stem for some in layers.values() for entry in some]
    skipped = [name for name in in_float if "lm_head" not in name]
    return {
        "quant_method": "gptq",
        "bits": scheme.bits,
        "group_size": scheme.group_size or -1,
        "sym": all(scheme.symmetric for scheme in layers),
        "desc_act": any(scheme.shuffled for scheme in layers),
        "checkpoint_format": "gptq_v2" if entries[0].layout == V2 else "gptq",
        "lm_head": any(stem.endswith("lm_head") for stem in stems),
    } | ({"dynamic": {f"-:{_pattern(name)}": {} for name in skipped}} if skipped else {})


def _pattern(name: str) -> str:
    return name.removeprefix("re:") if name.startswith("re:") else name.replace(".", r"\.") + "$"
