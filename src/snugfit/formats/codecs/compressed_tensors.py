"""compressed-tensors' dense layouts. It packs integers the way IntegerWeight holds them."""

import torch
from torch import Tensor

from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.fp8 import one_per_block
from snugfit.formats.codecs.tensors import LayerTensors
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.compressed_tensors import LOOSE
from snugfit.formats.layouts.mxfp8 import Mxfp8Scheme
from snugfit.utils.errors import InputError
from snugfit.weights import CodebookWeight, Float8Weight, IntegerWeight, Weight
from snugfit.weights.codebook import float4_codebook
from snugfit.weights.packing import pack, unpack


def read_packed(tensors: LayerTensors, scheme: Scheme) -> IntegerWeight:
    words = tensors["weight_packed"]
    if tensors.entry.layout == LOOSE:
        words = pack(_unpack_loose(words, scheme.bits, tensors.columns), scheme.bits)
    zeros = None if scheme.symmetric else _packed_zero_points(tensors, scheme)
    scales = tensors.per_row("weight_scale", scheme)
    group_of = tensors.group_indices("weight_g_idx", scheme)
    return IntegerWeight.simplest(words, scales, bits=scheme.bits, zeros=zeros, group_of=group_of)


def encode_packed(weight: IntegerWeight, entry: Entry) -> dict[str, Tensor]:
    tensors = {
        "weight_packed": weight.words,
        "weight_scale": one_per_block(weight.scales, entry),
        "weight_shape": torch.tensor(weight.shape, device="cpu"),
    }
    zeros = pack(weight.zero_points().T, weight.bits).T
    return tensors | _optional_tensors(weight, entry, zeros)


def read_plain(tensors: LayerTensors, scheme: Scheme) -> Weight:
    return from_values(tensors["weight"], tensors, scheme)


def from_values(values: Tensor, tensors: LayerTensors, scheme: Scheme) -> Weight:
    """Builds a weight from unpacked int8 or float8 `values` [rows, columns] and the layer's stored scales."""
    scales = tensors.float_scales("weight_scale", scheme)
    if scheme.kind == "fp8":
        return Float8Weight(values, scales, scheme.group_size or tensors.columns)
    midpoint = 2 ** (scheme.bits - 1)
    if int(values.min()) < -midpoint or int(values.max()) >= midpoint:
        raise InputError(
            f"{tensors.checkpoint.folder}: {tensors.entry.stem} holds values beyond the config's {scheme.bits} bits."
        )
    zeros = None if scheme.symmetric else _plain_zero_points(tensors, scheme)
    group_of = tensors.group_indices("weight_g_idx", scheme)
    words = pack(values.short() + midpoint, scheme.bits)
    return IntegerWeight.simplest(words, scales, bits=scheme.bits, zeros=zeros, group_of=group_of)


def encode_plain(weight: IntegerWeight | Float8Weight, entry: Entry) -> dict[str, Tensor]:
    scales = one_per_block(weight.scales, entry)
    if isinstance(entry.scheme, Mxfp8Scheme):
        scales = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    if isinstance(weight, Float8Weight):
        return {"weight_scale": scales, "weight": weight.values}
    midpoint = 2 ** (weight.bits - 1)
    levels = weight.codes().short() - midpoint
    zeros = one_per_block(weight.zero_points().short() - midpoint, entry)
    return {"weight_scale": scales, "weight": levels} | _optional_tensors(weight, entry, zeros)


def read_fp4(tensors: LayerTensors, scheme: Scheme) -> CodebookWeight:
    words = tensors["weight_packed"]
    scales = tensors["weight_scale"]
    codebook = float4_codebook(torch.device("cpu"))
    if scheme.kind == "mxfp4":
        return CodebookWeight(words, scales.view(torch.float8_e8m0fnu), codebook, tensors.columns)
    global_scale = tensors["weight_global_scale"].item()
    return CodebookWeight(words, scales, codebook, tensors.columns, divisor=global_scale)


def encode_fp4(weight: CodebookWeight, entry: Entry) -> dict[str, Tensor]:
    if weight.scales.dtype == torch.float8_e8m0fnu:
        return {"weight_packed": weight.words, "weight_scale": weight.scales.view(torch.uint8)}
    global_scale = torch.tensor([weight.divisor], device="cpu")
    return {"weight_packed": weight.words, "weight_scale": weight.scales, "weight_global_scale": global_scale}


def _unpack_loose(words: Tensor, bits: int, count: int) -> Tensor:
    """Unpacks each word by itself, which skips the spare bits at its top."""
    return unpack(words[..., None], bits, 32 // bits).flatten(1)[:, :count]


def _packed_zero_points(tensors: LayerTensors, scheme: Scheme) -> Tensor:
    stored = tensors["weight_zero_point"]
    if stored.dtype == torch.int8:  # early versions did not pack these
        return _plain_zero_points(tensors, scheme)
    if tensors.entry.layout == LOOSE:
        return _unpack_loose(stored.T, scheme.bits, tensors.rows).T
    return unpack(stored.T, scheme.bits, tensors.rows).T


def _plain_zero_points(tensors: LayerTensors, scheme: Scheme) -> Tensor:
    signed = tensors.per_row("weight_zero_point", scheme).short()
    return (signed + 2 ** (scheme.bits - 1)).to(torch.uint8)


def _optional_tensors(weight: IntegerWeight, entry: Entry, zeros: Tensor) -> dict[str, Tensor]:
    tensors = {}
    if entry.scheme and not entry.scheme.symmetric:
        tensors["weight_zero_point"] = zeros
    if entry.scheme and entry.scheme.shuffled:
        tensors["weight_g_idx"] = weight.group_indices()
    return tensors
