"""GGUF's block types, with the gguf library's dequantizers as the judge."""

import gguf
import pytest
import torch

from snugfit.formats.codecs.gguf_blocks import BLOCK_TYPES, decode_blocks, encode_blocks


def random_blocks(type_name, rows=5, columns=768):
    """Any bytes but those that would make a scale infinite."""
    size, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    rng = torch.Generator().manual_seed(0)
    candidates = torch.randint(256, (40 * rows * columns // size, nbytes), dtype=torch.uint8, generator=rng)
    is_finite = library_values(type_name, candidates).abs().amax(1) < 1e30
    return candidates[is_finite][: rows * columns // size].view(rows, -1)


def library_values(type_name, data):
    return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[type_name]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_blocks_have_the_librarys_values_and_are_written_back_unchanged(type_name):
    data = random_blocks(type_name)
    weight = decode_blocks(type_name, data)
    expected = library_values(type_name, data)
    assert torch.equal(weight.dequantize(), expected)
    assert torch.equal(encode_blocks(type_name, weight), data)
    for columns in (range(256, 768), range(96, 480), range(40, 56)):
        assert torch.equal(weight.slice_columns(columns).dequantize(), expected[:, columns.start : columns.stop])
