"""GPTQ: codes packed along the inputs, and zero points packed along the outputs."""

import struct
from typing import Any

from snugfit.checkpoint.header import FLOAT_DTYPES, TensorSpec
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts.entry import Entry, StoredLayer
from snugfit.utils.units import ceil_div

# The layouts differ in how zero points are stored.
V1 = "gptq"  # each minus one
V1_BY_WORD = "gptq-by-word"  # each minus one, subtracted from whole words at a time
V2 = "gptq-v2"  # as they are

_PEEK_COLUMNS = 64


def describe(layer: StoredLayer, config: dict[str, Any]) -> Entry:
    scales = layer.claim("scales", FLOAT_DTYPES, (None, None))
    groups, rows = scales.shape
    num_words = layer.claim("qweight", ("I32",), (None, rows)).shape[0]
    zero_words = layer.claim("qzeros", ("I32",), (groups, None)).shape[1]
    bits = _bits(layer, config, rows, zero_words)
    columns = num_words * 32 // bits
    if layer.has("g_idx"):
        columns = layer.claim("g_idx", ("I32", "I64"), (None,)).shape[0]
    layer.claim("qweight", shape=(ceil_div(columns * bits, 32), rows))

    group_size = checked_group_size(layer, config, bits=bits, columns=columns, groups=groups)
    shuffled = _is_shuffled(layer, config, group_size or columns) and groups > 1
    layout, symmetric = _zero_point_layout(layer, config, bits)
    scheme = Scheme(bits, group_size, scale_dtype=scales.dtype, symmetric=symmetric, shuffled=shuffled)
    return layer.entry((rows, columns), scheme, layout)


def label(config: dict[str, Any]) -> str:
    """The checkpoint format that the config states."""
    if config.get("packing_format") in ("auto_round", "auto_round:gptqmodel"):  # these store zero points as they are
        return "gptq_v2"
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def checked_group_size(layer: StoredLayer, config: dict[str, Any], bits: int, columns: int, groups: int) -> int | None:
    """The layer's group size, or None for a whole row.

    The tensors decide it. But a config that says otherwise is an error, because it would mislead every engine.
    """
    stored_size = None if groups == 1 else ceil_div(columns, groups)
    stated_bits = config.get("bits", bits)
    stated_size = config.get("group_size") or stored_size or -1
    if not isinstance(stated_bits, int) or not isinstance(stated_size, int):
        raise layer.error(
            f"bits and group_size in the config must be whole numbers, not {stated_bits!r} and {stated_size!r}"
        )
    group_size = stated_size if stated_size > 0 else None
    size_matches = ceil_div(columns, group_size or columns) == groups
    has_layer_overrides = config.get("dynamic") or config.get("extra_config")
    if (stated_bits != bits or not size_matches) and not has_layer_overrides:
        raise layer.error(
            f"the config says {stated_bits} bits in groups of {stated_size}, but the tensors hold {bits} bits "
            f"in groups of {stored_size or columns}"
        )
    return group_size if size_matches else stored_size


def _bits(layer: StoredLayer, config: dict[str, Any], rows: int, zero_words: int) -> int:
    # With few rows, as in a router, several bit widths fill the same number of words.
    widths = range(2, 9) if config.get("quant_method") == "auto-round" else (2, 3, 4, 8)
    possible = [bits for bits in widths if ceil_div(rows * bits, 32) == zero_words]
    if not possible or label(config) not in ("gptq", "gptq_v2"):
        raise layer.error(f"GPTQ of {32 * zero_words // rows} bits in the {label(config)} layout cannot be read")
    if config.get("bits") in possible:
        return config["bits"]
    return possible[-1]


def _is_shuffled(layer: StoredLayer, config: dict[str, Any], group_size: int) -> bool:
    """Whether the start of g_idx shows groups whose columns are not adjacent. With headers only, the config decides."""
    if not layer.has("g_idx"):
        return False
    start = layer.peek("g_idx", 4 * _PEEK_COLUMNS)
    if start is None:
        return bool(config.get("desc_act"))
    item_format = "q" if layer.claim("g_idx").dtype == "I64" else "i"
    g_idx = [group for (group,) in struct.iter_unpack(item_format, start)]
    return any(group != column // group_size for column, group in enumerate(g_idx))


def _zero_point_layout(layer: StoredLayer, config: dict[str, Any], bits: int) -> tuple[str, bool]:
    """The layout, and whether the grid is symmetric. If it is, its zero points overrule the config's label."""
    layout = V2 if label(config) == "gptq_v2" else V1
    centred_layout = _layout_with_centred_zero_points(layer, bits)
    if centred_layout is None:
        # The config's word counts only if the zero points cannot be read.
        symmetric = bool(config.get("sym")) and layer.peek("qzeros", 1) is None
    else:
        symmetric = bool(config.get("sym", True))
        if symmetric:
            layout = centred_layout
    if layout == V1 and bits != 3 and "gptqmodel" in str(config.get("meta", "")):
        layout = V1_BY_WORD
    return layout, symmetric


def _layout_with_centred_zero_points(layer: StoredLayer, bits: int) -> str | None:
    """The layout under which the first zero points are all in the middle of the grid, if there is one."""
    start = layer.peek("qzeros", 48) or b""
    stream = int.from_bytes(start, "little")
    count = 8 * len(start) // bits
    stored_values = {(stream >> (index * bits)) & (2**bits - 1) for index in range(count)}
    midpoint = 2 ** (bits - 1)
    if stored_values == {midpoint - 1}:
        return V1
    if stored_values == {midpoint}:
        return V2
    return None


def specs(entry: Entry, scheme: Scheme) -> dict[str, TensorSpec]:
    rows, columns = entry.shape
    return {
        "qweight": TensorSpec("I32", (ceil_div(columns * scheme.bits, 32), rows)),
        "qzeros": TensorSpec("I32", (scheme.groups(columns), ceil_div(rows * scheme.bits, 32))),
        "scales": TensorSpec(scheme.scale_dtype, (scheme.groups(columns), rows)),
        "g_idx": TensorSpec("I32", (columns,)),
    }


def config(layers: dict[Scheme, list[Entry]], float_layers: list[str]) -> dict[str, Any]:
    main_scheme = next(iter(layers))
    layout = layers[main_scheme][0].layout
    result: dict[str, Any] = {
        "quant_method": "gptq",
        "bits": main_scheme.bits,
        "group_size": main_scheme.group_size or -1,
        "sym": all(scheme.symmetric for scheme in layers),
        "desc_act": any(scheme.shuffled for scheme in layers),
        "checkpoint_format": "gptq_v2" if layout == V2 else "gptq",
        "lm_head": any(entry.stem.endswith("lm_head") for entries in layers.values() for entry in entries),
    }
    skipped = [name for name in float_layers if "lm_head" not in name]
    if skipped:
        result["dynamic"] = {f"-:{_as_regex(name)}": {} for name in skipped}
    return result


def _as_regex(name: str) -> str:
    if name.startswith("re:"):
        return name.removeprefix("re:")
    return name.replace(".", r"\.") + "$"
