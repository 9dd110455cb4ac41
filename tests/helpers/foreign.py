"""Checkpoints in other tools' layouts, packed by plain integer arithmetic from the formats' descriptions."""

import numpy as np
import torch

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs import read_weight
from tests.helpers.tiny import edit_json, edit_tensors


def words(codes, bits):
    """Along the last dimension, low bits first."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1).astype(np.uint8)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[-1] % 32)])
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, -1, bitorder="little")).view(np.int32))


def to_gptq(folder, bits=4, group=32, sym=True, shuffled=False, stored="gptq", label=None, wanted=lambda name: True):
    """Quantizes a folder in place. Returns its tensors as floats that hold the same values."""
    generator, expected = torch.Generator().manual_seed(bits), {}

    def quantize(tensors):
        expected.update({name: tensor.float() for name, tensor in tensors.items()})
        for name in [
            n for n in tensors if ".layers." in n and tensors[n].ndim == 2 and "vision" not in n and wanted(n)
        ]:
            weight = tensors.pop(name).float()
            size = group if group > 0 else weight.shape[1]
            order = torch.randperm(weight.shape[1], generator=generator) if shuffled else torch.arange(weight.shape[1])
            g_idx = order // size
            groups = weight[:, order.argsort()].unflatten(1, (-1, size))
            low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
            scales = ((2 * torch.maximum(-low, high) if sym else high - low) / (2**bits - 1)).half()
            zeros = (
                torch.full_like(low, 2 ** (bits - 1)).long()
                if sym
                else (-low / scales).round().long().clamp(max=2**bits - 1)
            )
            codes = ((weight / scales[:, g_idx]).round().long() + zeros[:, g_idx]).clamp(0, 2**bits - 1)
            expected[name] = (codes - zeros[:, g_idx]) * scales[:, g_idx].float()
            stem = name.removesuffix("weight")
            tensors[stem + "qweight"] = words(codes, bits).T.contiguous()
            tensors[stem + "qzeros"] = words((zeros.T - int(stored == "gptq")) % 2**bits, bits)
            tensors[stem + "scales"], tensors[stem + "g_idx"] = scales.T.contiguous(), g_idx.int()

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
