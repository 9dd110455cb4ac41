import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from hypothesis import given
from hypothesis import strategies as st

from snugfit.weights import IntegerWeight
from snugfit.weights.packing import pack, unpack

sizes = st.integers(1, 70)
bit_counts = st.integers(2, 8)


@given(bit_counts, sizes, sizes)
def test_packing_round_trips_and_matches_the_compressed_tensors_library(bits, rows, columns):
    torch.manual_seed(rows * columns)
    codes = torch.randint(2**bits, (rows, columns))
    words = pack(codes, bits)
    assert torch.equal(pack(codes.T.contiguous().T, bits), words)
    assert torch.equal(unpack(words, bits, columns).long(), codes)
    assert torch.equal(words, pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits))


@given(bit_counts, sizes, st.integers(1, 4), sizes, st.integers(1, 500))
def test_row_chunks_join_to_the_whole_weight(bits, rows, groups, group_size, elements):
    torch.manual_seed(rows)
    levels = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, groups * group_size))
    scales = torch.randn(rows, groups).bfloat16()
    weight = IntegerWeight.from_levels(levels, scales, bits)
    chunks = list(weight.row_chunks(elements))
    expected = levels * scales.float().repeat_interleave(group_size, 1)
    assert torch.equal(torch.cat([chunk.dequantize() for chunk in chunks]), expected)
    assert sum(chunk.nbytes for chunk in chunks) == weight.nbytes


@pytest.mark.parametrize("bits", range(2, 9))
def test_a_transposed_column_is_packed(bits):
    column = torch.randint(2**bits, (64, 1), dtype=torch.uint8)
    assert torch.equal(unpack(pack(column.T, bits), bits, 64), column.T)
