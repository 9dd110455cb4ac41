"""Describes a layer of a compressed-tensors checkpoint.

Its tensors say how it is stored, and the first config group that fits them says the rest.
"""

import struct
from dataclasses import replace
from typing import Any

from snugfit.checkpoint.header import FLOAT_DTYPES
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts import compressed_tensors as ct
from snugfit.formats.layouts import mxfp8
from snugfit.formats.layouts.entry import Entry, StoredLayer
from snugfit.utils.errors import InputError
from snugfit.utils.units import ceil_div

_SCALE_DTYPES = {"nvfp4": ("F8_E4M3", *FLOAT_DTYPES), "mxfp4": mxfp8.EXPONENT_DTYPES}


def describe(layer: StoredLayer, config: dict[str, Any]) -> Entry:
    if config.get("transform_config"):
        raise layer.error("the config has a transform_config, and rotated weights cannot be read")
    errors = []
    for scheme in _candidate_schemes(config, layer.stem):
        attempt = StoredLayer(layer.checkpoint, layer.stem)  # so that a failed attempt leaves no claims
        try:
            return describe_as(attempt, scheme)
        except InputError as error:
            errors.append(f"{error} The config says {scheme}.")

    if layer.has("bitmask") and not layer.has("weight_scale"):  # pruned and not quantized
        shape = _claim_bitmask(layer, FLOAT_DTYPES)
        dtype = layer.claim("compressed").dtype
        scheme = Scheme(bits=16, group_size=None, kind="float", scale_dtype=dtype, sparse=True)
        return layer.entry(shape, scheme, ct.BITMASK)
    if errors:
        raise InputError(errors[0])
    raise layer.error("it is quantized, and the config has no group for it")


def _candidate_schemes(config: dict[str, Any], stem: str) -> list[Scheme]:
    """Groups that name the layer come first, then those that target Linear, then the rest, as names may be stale."""

    def priority(group: dict[str, Any]) -> tuple[bool, bool]:
        targets = group.get("targets") or []
        is_named = stem in targets or any(ct.matches(target, stem) for target in targets if target.startswith("re:"))
        return not is_named, "Linear" not in targets

    groups = config.get("config_groups") or {}
    return [ct.scheme_of(group) for group in sorted(groups.values(), key=priority) if group.get("weights")]


def describe_as(layer: StoredLayer, scheme: Scheme) -> Entry:
    """Raises InputError if the layer's tensors do not fit `scheme`."""
    if layer.has("scale_packed"):
        return _describe_marlin_24(layer, scheme)
    layout, shape = _claim_codes(layer, scheme)
    if _is_mxfp8(layer, scheme):
        scales = layer.claim("weight_scale", mxfp8.EXPONENT_DTYPES)
        scheme = mxfp8.Mxfp8Scheme(activations=scheme.activations, activation_config=scheme.activation_config)
    else:
        scales = layer.claim("weight_scale", _SCALE_DTYPES.get(scheme.kind, FLOAT_DTYPES))
        scheme = replace(scheme, scale_dtype=scales.dtype)
    scheme = replace(scheme, shuffled=layer.has("weight_g_idx"), sparse=layout == ct.BITMASK)

    for suffix, spec in ct.specs(layer.entry(shape, scheme, layout), scheme).items():
        if suffix in ("weight", "weight_packed", "weight_shape"):
            continue  # claimed above
        if suffix == "weight_scale" and scheme.block_rows is None:  # a single scale, which may have no dimension
            layer.claim(suffix, FLOAT_DTYPES, (1,) if scales.shape else ())
        elif suffix == "weight_zero_point" and layer.claim(suffix).dtype == "I8":  # early versions did not pack these
            layer.claim(suffix, shape=scales.shape)
        else:
            layer.claim(suffix, shape=spec.shape)

    # Early writers stored the zero points of a symmetric grid too, as zeros.
    if scheme.symmetric and layer.has("weight_zero_point") and not any(layer.peek("weight_zero_point", 2**24) or b""):
        layer.claim("weight_zero_point")
    layer.claim_if_present(*ct.ACTIVATION_PARTS)
    return layer.entry(shape, scheme, layout)


def _is_mxfp8(layer: StoredLayer, scheme: Scheme) -> bool:
    if isinstance(scheme, mxfp8.Mxfp8Scheme):
        return True
    has_its_groups = (scheme.kind, scheme.block_rows, scheme.group_size) == ("fp8", 1, mxfp8.GROUP_SIZE)
    return has_its_groups and layer.claim("weight_scale").dtype in mxfp8.EXPONENT_DTYPES


def _claim_codes(layer: StoredLayer, scheme: Scheme) -> tuple[str, tuple[int, ...]]:
    """Claims the tensors that hold the quantized values, and returns the layout and the layer's real shape."""
    if layer.has("bitmask"):
        return ct.BITMASK, _claim_bitmask(layer, ("I8", "F8_E4M3"))
    if not layer.has("weight_packed"):
        dtype = "I8" if scheme.kind == "int" else "F8_E4M3"
        return ct.PLAIN, layer.claim("weight", (dtype,), (None, None)).shape
    if scheme.kind in ("nvfp4", "mxfp4"):
        rows, row_bytes = layer.claim("weight_packed", ("U8",), (None, None)).shape
        return ct.FP4, (rows, 2 * row_bytes)
    return _claim_packed_integers(layer, scheme)


def _claim_packed_integers(layer: StoredLayer, scheme: Scheme) -> tuple[str, tuple[int, int]]:
    rows, num_words = layer.claim("weight_packed", ("I32",), (None, None)).shape
    shape_dtype = layer.claim("weight_shape", ("I64", "I32"), (2,)).dtype
    shape_bytes = layer.peek("weight_shape", 16)
    if shape_bytes:
        _, columns = struct.unpack("<2q" if shape_dtype == "I64" else "<2i", shape_bytes)
    else:
        columns = num_words * 32 // scheme.bits
    if scheme.kind == "int" and 2 <= scheme.bits <= 8:
        for layout in (ct.PACKED, ct.LOOSE):
            if num_words == ct.words_for(columns, scheme.bits, layout):
                return layout, (rows, columns)
    raise layer.error(f"{num_words} words do not hold {columns} weights of {scheme.bits} bits")


def _claim_bitmask(layer: StoredLayer, dtypes: tuple[str, ...]) -> tuple[int, int]:
    rows, kept_columns = layer.claim("compressed", dtypes, (None, None)).shape
    columns = 2 * kept_columns
    layer.claim("bitmask", ("U8",), (rows, ceil_div(columns, 8)))
    layer.claim("shape")
    return rows, columns


def _describe_marlin_24(layer: StoredLayer, scheme: Scheme) -> Entry:
    tiles, words_per_tile = layer.claim("weight_packed", ("I32",), (None, None)).shape
    rows = words_per_tile * 2 // scheme.bits
    columns = 32 * tiles
    if scheme.bits not in (4, 8) or rows % 64:
        raise layer.error(f"marlin-24 does not hold {rows} rows of {scheme.bits} bits")
    layer.claim("meta", ("I16",), (tiles, 2 * rows))
    layer.claim("scale_packed", ("F16",), (scheme.groups(columns), rows))
    return layer.entry((rows, columns), replace(scheme, sparse=True), ct.MARLIN_24)
