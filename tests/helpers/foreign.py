"""Checkpoints in other tools' layouts, packed by plain integer arithmetic from the formats' descriptions."""

from typing import NamedTuple

import numpy as np
import torch

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs import read_weight
from tests.helpers.tiny import edit_json, edit_tensors


class _Quantized(NamedTuple):
    codes: torch.Tensor  # [rows, columns]
    scales: torch.Tensor  # [rows, groups]
    zeros: torch.Tensor  # [rows, groups]
    g_idx: torch.Tensor  # each column's group

    def dequantize(self):
        return (self.codes - self.zeros[:, self.g_idx]) * self.scales[:, self.g_idx].float()


def _pack_int32(codes, bits):
    """Packs the codes along the last dimension, low bits first."""
    code_bits = (codes.numpy()[..., None] >> np.arange(bits)) & 1
    stream = code_bits.reshape(*codes.shape[:-1], -1).astype(np.uint8)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[-1] % 32)])
    packed = np.packbits(stream, -1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def _round_to_nearest(weight, order, bits, group_size, sym):
    """`order` gives each column's position, and neighbouring positions form a group."""
    max_code = 2**bits - 1
    groups = weight[:, order.argsort()].unflatten(1, (-1, group_size))
    low = groups.amin(2).clamp(max=0)
    high = groups.amax(2).clamp(min=0)
    if sym:
        scales = (2 * torch.maximum(-low, high) / max_code).half()
        zeros = torch.full_like(low, 2 ** (bits - 1)).long()
    else:
        scales = ((high - low) / max_code).half()
        zeros = (-low / scales).round().long().clamp(max=max_code)
    g_idx = order // group_size
    codes = (weight / scales[:, g_idx]).round().long() + zeros[:, g_idx]
    return _Quantized(codes.clamp(0, max_code), scales, zeros, g_idx)


def _gptq_tensors(stem, quantized, bits, checkpoint_format):
    zeros = quantized.zeros.T
    if checkpoint_format == "gptq":  # unlike gptq_v2, it stores each zero point less one
        zeros = zeros - 1
    return {
        stem + "qweight": _pack_int32(quantized.codes, bits).T.contiguous(),
        stem + "qzeros": _pack_int32(zeros % 2**bits, bits),
        stem + "scales": quantized.scales.T.contiguous(),
        stem + "g_idx": quantized.g_idx.int(),
    }


def _is_text_linear(name, tensor):
    return ".layers." in name and tensor.ndim == 2 and "vision" not in name


def to_gptq(folder, bits=4, group=32, sym=True, shuffled=False, stored="gptq", label=None, wanted=lambda name: True):
    """Quantizes a folder in place. Returns its tensors as floats that hold the same values.

    `stored` is the checkpoint format that is written, and `label` the one that the config claims, if it differs.
    """
    generator = torch.Generator().manual_seed(bits)
    expected = {}

    def quantize(tensors):
        expected.update({name: tensor.float() for name, tensor in tensors.items()})
        names = [name for name, tensor in tensors.items() if _is_text_linear(name, tensor) and wanted(name)]
        for name in names:
            weight = tensors.pop(name).float()
            columns = weight.shape[1]
            group_size = group if group > 0 else columns
            order = torch.randperm(columns, generator=generator) if shuffled else torch.arange(columns)
            quantized = _round_to_nearest(weight, order, bits, group_size, sym)
            expected[name] = quantized.dequantize()
            tensors.update(_gptq_tensors(name.removesuffix("weight"), quantized, bits, stored))

    edit_tensors(folder, quantize)
    config = {"bits": bits, "group_size": group, "sym": sym, "desc_act": shuffled, "checkpoint_format": label or stored}
    edit_json(folder / "config.json", quantization_config=config | {"quant_method": "gptq"})
    return expected


def weights_of(folder, trust_remote_code=False):
    """Every weight as snugfit reads it, by its module's name."""
    meta_model = MetaModel(Checkpoint(folder), trust_remote_code)
    return {name: read_weight(meta_model.checkpoint, entry).dequantize() for name, entry in meta_model.entries.items()}


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
