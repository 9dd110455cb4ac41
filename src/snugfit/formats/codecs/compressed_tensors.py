"""compressed-tensors' dense layouts. It packs integers the way IntegerWeight holds them."""

import torch
from torch import Tensor

from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.fp8 import shared_scales
from snugfit.formats.codecs.tensors import Parts
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.compressed_tensors import LOOSE
from snugfit.utils.errors import InputError
from snugfit.weights import CodebookWeight, Float8Weight, IntegerWeight, Weight
from snugfit.weights.codebook import float4_codebook
from snugfit.weights.packing import pack, unpack


def read_packed(parts: Parts, scheme: Scheme) -> IntegerWeight:
    def codes(words: Tensor, count: int) -> Tensor:
        if parts.entry.layout != LOOSE:
            return unpack(words, scheme.bits, count)
        return unpack(words[..., None], scheme.bits, 32 // scheme.bits).flatten(1)[:, :count]

    words, zeros = parts["weight_packed"], None
    if parts.entry.layout == LOOSE:
        words = pack(codes(words, parts.columns), scheme.bits)
    if not scheme.symmetric:
        stored = parts["weight_zero_point"]
        zeros = _plain_zeros(parts, scheme) if stored.dtype == torch.int8 else codes(stored.T, parts.rows).T
    scales, groups = parts.by_row("weight_scale", scheme), parts.group_indices("weight_g_idx", scheme)
    return IntegerWeight.simplest(words, scales, scheme.bits, zeros, groups)


def encode_packed(weight: IntegerWeight, entry: Entry) -> dict[str, Tensor]:
    parts = {
        "weight_packed": weight.words,
        "weight_scale": shared_scales(weight.scales, entry),
        "weight_shape": torch.tensor(weight.shape, device="cpu"),
    }
    return parts | _optional(weight, entry, pack(weight.zero_points().T, weight.bits).T)


def read_plain(parts: Parts, scheme: Scheme) -> Weight:
    return from_values(parts["weight"], parts, scheme)


def from_values(values: Tensor, parts: Parts, scheme: Scheme) -> Weight:
    """`values` are int8 or float8, one a weight."""
    scales = parts.by_row("weight_scale", scheme)
    if scheme.kind == "fp8":
        return Float8Weight(values, scales, scheme.group_size or parts.columns)
    middle = 2 ** (scheme.bits - 1)
    if int(values.min()) < -middle or int(values.max()) >= middle:
        raise InputError(
            f"{parts.checkpoint.folder}: {parts.entry.stem} holds values beyond the config's {scheme.bits} bits."
        )
    zeros = None if scheme.symmetric else _plain_zeros(parts, scheme)
    groups = parts.group_indices("weight_g_idx", scheme)
    return IntegerWeight.simplest(pack(values.short() + middle, scheme.bits), scales, scheme.bits, zeros, groups)


def encode_plain(weight: IntegerWeight | Float8Weight, entry: Entry) -> dict[str, Tensor]:
    scales = {"weight_scale": shared_scales(weight.scales, entry)}
    if isinstance(weight, Float8Weight):
        return scales | {"weight": weight.values}
    levels, zeros = (codes.short() - 2 ** (weight.bits - 1) for codes in (weight.codes(), weight.zero_points()))
    return scales | {"weight": levels} | _optional(weight, entry, shared_scales(zeros, entry))


def read_fp4(parts: Parts, scheme: Scheme) -> CodebookWeight:
    codebook = float4_codebook(torch.device("cpu"))
    if scheme.kind == "mxfp4":
        return CodebookWeight(
            parts["weight_packed"], parts["weight_scale"].view(torch.float8_e8m0fnu), codebook, parts.columns
        )
    divisor = parts["weight_global_scale"].item()
    return CodebookWeight(parts["weight_packed"], parts["weight_scale"], codebook, parts.columns, divisor)


def encode_fp4(weight: CodebookWeight, entry: Entry) -> dict[str, Tensor]:
    if weight.scales.dtype == torch.float8_e8m0fnu:
        return {"weight_packed": weight.words, "weight_scale": weight.scales.view(torch.uint8)}
    divisor = torch.tensor([weight.divisor], device="cpu")
    return {"weight_packed": weight.words, "weight_scale": weight.scales, "weight_global_scale": divisor}


def _plain_zeros(parts: Parts, scheme: Scheme) -> Tensor:
    return (parts.by_row("weight_zero_point", scheme).short() + 2 ** (scheme.bits - 1)).to(torch.uint8)


def _optional(weight: IntegerWeight, entry: Entry, zeros: Tensor) -> dict[str, Tensor]:
    parts = {}
    if entry.scheme and not entry.scheme.symmetric:
        parts["weight_zero_point"] = zeros
    if entry.scheme and entry.scheme.shuffled:
        parts["weight_g_idx"] = weight.group_indices()
    return parts
