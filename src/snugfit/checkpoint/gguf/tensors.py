"""A GGUF's language model as the tensors of a checkpoint, under transformers' names and in its order of rows."""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize
from numpy.typing import NDArray

from snugfit.checkpoint.gguf import rope
from snugfit.checkpoint.gguf.header import TensorInfo
from snugfit.checkpoint.gguf.metadata import Metadata
from snugfit.checkpoint.gguf.names import possible_names
from snugfit.checkpoint.gguf.placement import Piece, Placement, placement_of
from snugfit.checkpoint.gguf.rows import (
    DerivedTensor,
    RowReader,
    all_floats,
    computed_rows,
    float_rows,
    gathered_rows,
    stored_rows,
)
from snugfit.checkpoint.header import FLOAT_DTYPES, Dequantized, HeldTensor, StoredTensor
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

_PACKED_TYPES = re.compile("Q[45]_[01]|Q8_0|Q[2-6]_K|IQ4_NL|IQ4_XS|MXFP4")
_GROUP_SIZE = 32  # the most columns that share a scale
_FUSED_EXPERTS = "ffn_gate_up_exps"


def language_tensors(metadata: Metadata, config: Mapping[str, Any]) -> dict[str, StoredTensor]:
    """A packed layer is a tensor of bytes, named `weight_<TYPE>`. Any other is in floats."""
    num_experts = metadata.shape("ffn_down_exps.weight")[0] if metadata.has("ffn_down_exps.weight") else 0
    tensors: dict[str, StoredTensor] = {}
    taken: set[tuple[str, int | None]] = set()
    unpacked: Counter[str] = Counter()
    for name in possible_names(config, num_experts):
        placement = _placement_in(metadata, name, config)
        if placement is None:
            continue
        places = {(piece.name, piece.expert) for piece in placement.pieces}
        if places & taken:
            continue
        taken |= places
        parts = [_part(metadata, piece) for piece in placement.pieces]
        _check_rows(metadata, placement, parts)
        type_name = parts[0].type.name
        if _has_heads_within_blocks(placement, parts[0]):  # bytes cannot be put in order, so the decoder does it
            order = np.argsort(np.asarray(placement.column_heads))
            tensors[f"{name}_head_order"] = HeldTensor("I64", order.shape, metadata.path, 0, order.data.cast("B"))
            placement = replace(placement, column_heads=None)
        if not _keeps_its_bytes(placement, parts):
            tensors[name] = _in_floats(placement, parts)
            unpacked.update({part.type.name for part in parts}.difference(FLOAT_DTYPES))
        elif type_name in FLOAT_DTYPES:
            tensors[name] = _as_stored(placement, parts, type_name, _shape(name, placement, parts))
        else:
            shape = (_num_rows(parts), parts[0].row_bytes)
            tensors[f"{name}_{type_name}"] = _as_stored(placement, parts, "U8", shape)

    _refuse_left_over(metadata, {name for name, _ in taken}, config["num_hidden_layers"])
    if unpacked:
        counts = ", ".join(f"{count} in {type_name}" for type_name, count in unpacked.most_common())
        log.warning("%s has tensors that cannot stay packed, and take the memory of floats: %s.", metadata.path, counts)
    return tensors


def _placement_in(metadata: Metadata, name: str, config: Mapping[str, Any]) -> Placement | None:
    """None if the file does not hold the tensor."""
    placement = placement_of(name, config)
    if placement is None:
        return None
    first = placement.pieces[0]
    if first.transposed_heads and first.name not in metadata.tensors:  # early files have MLA's matrix whole
        placement = Placement((Piece(first.name.replace("attn_k_b", "attn_kv_b")),))
    if name.endswith("in_proj_qkvz.weight") and first.name not in metadata.tensors:  # and Qwen3-Next's
        placement = Placement((Piece(first.name.replace("attn_qkv", "ssm_in")),))
    is_held = all(_stored_name(metadata, piece.name) in metadata.tensors for piece in placement.pieces)
    return placement if is_held else None


def _stored_name(metadata: Metadata, name: str) -> str:
    if name in metadata.tensors:
        return name
    return name.replace("ffn_gate_exps", _FUSED_EXPERTS).replace("ffn_up_exps", _FUSED_EXPERTS)


def _part(metadata: Metadata, piece: Piece) -> TensorInfo:
    """The piece's own rows of the GGUF tensor."""
    stored_name = _stored_name(metadata, piece.name)
    part = metadata.tensors[stored_name]
    if piece.expert is not None:
        if piece.expert >= part.shape[0] or len(part.shape) < 2:
            raise InputError(f"{metadata.path}: {stored_name} has shape {list(part.shape)}, and so too few experts.")
        expert_bytes = part.nbytes // part.shape[0]
        part = replace(part, shape=part.shape[1:], offset=part.offset + piece.expert * expert_bytes)
    if stored_name != piece.name:
        half = replace(part, shape=(part.shape[0] // 2, *part.shape[1:]))
        return replace(half, offset=half.offset + half.nbytes) if "ffn_up" in piece.name else half
    if len(part.shape) > 2 and not piece.transposed_heads:
        return replace(part, shape=(math.prod(part.shape[:-1]), part.shape[-1]))
    return part


def _check_rows(metadata: Metadata, placement: Placement, parts: list[TensorInfo]) -> None:
    for piece, part in zip(placement.pieces, parts, strict=True):
        num_rows = part.shape[0] * part.shape[-1] if piece.transposed_heads else part.shape[0]
        if piece.rows is not None and len(piece.rows) != num_rows:
            raise InputError(
                f"{metadata.path}: {piece.name} has {num_rows} rows, but the file's keys call for {len(piece.rows)}."
            )


def _has_heads_within_blocks(placement: Placement, part: TensorInfo) -> bool:
    if placement.column_heads is None or not _PACKED_TYPES.fullmatch(part.type.name):
        return False
    block_size, _ = GGML_QUANT_SIZES[part.type]
    head_dim = part.shape[-1] // len(placement.column_heads)
    return head_dim % block_size != 0 and head_dim % _GROUP_SIZE == 0


def _keeps_its_bytes(placement: Placement, parts: list[TensorInfo]) -> bool:
    first = parts[0]
    if placement.values != "same" or any(piece.transposed_heads for piece in placement.pieces):
        return False
    if any(part.type != first.type for part in parts):
        return False
    if first.type.name in FLOAT_DTYPES:
        return True
    if placement.column_heads is not None:
        block_size, _ = GGML_QUANT_SIZES[first.type]
        head_dim = first.shape[-1] // len(placement.column_heads)
        if head_dim % block_size:
            return False
    is_packed = _PACKED_TYPES.fullmatch(first.type.name) is not None
    return is_packed and len(first.shape) == 2 and placement.form == "same"


def _as_stored(placement: Placement, parts: list[TensorInfo], dtype: str, shape: tuple[int, ...]) -> StoredTensor:
    first = parts[0]
    if placement.pieces[0].rows is None and placement.column_heads is None:
        return StoredTensor(dtype, shape, first.file.path, first.offset)
    read_rows = _in_order(placement, [stored_rows(part) for part in parts])
    return DerivedTensor(dtype, shape, first.file.path, first.offset, read_rows)


def _in_floats(placement: Placement, parts: list[TensorInfo]) -> StoredTensor:
    readers = []
    matrices = []
    for piece, part in zip(placement.pieces, parts, strict=True):
        _require_dequantizer(piece.name, part)
        if piece.transposed_heads:
            num_heads, columns, head_rows = part.shape
            readers.append(_transposed_heads(part))
            matrices.append(replace(part, shape=(num_heads * head_rows, columns)))
        elif len(part.shape) == 1 or placement.form == "vector":
            readers.append(_vector(part))
            matrices.append(part)
        else:
            readers.append(float_rows(part))
            matrices.append(part)
    read_stored = _in_order(placement, readers)

    def read_rows(start: int, stop: int) -> NDArray[np.float32]:
        return placement.from_gguf(np.asarray(read_stored(start, stop), np.float32))

    shape = _shape("", placement, matrices)
    coarsest = min(parts, key=lambda part: part.nbytes / math.prod(part.shape))
    tensor = DerivedTensor("F32", shape, parts[0].file.path, parts[0].offset, read_rows)
    if coarsest.type.name in FLOAT_DTYPES:
        return tensor
    return replace(tensor, dequantized=Dequantized(coarsest.type.name, sum(part.nbytes for part in parts)))


def _transposed_heads(part: TensorInfo) -> RowReader:
    return computed_rows(lambda: all_floats(part).swapaxes(1, 2).reshape(-1, part.shape[1]))


def _vector(part: TensorInfo) -> RowReader:
    return computed_rows(lambda: all_floats(part).ravel())


def _require_dequantizer(name: str, part: TensorInfo) -> None:
    _, block_bytes = GGML_QUANT_SIZES[part.type]
    try:
        dequantize(np.zeros(block_bytes, np.uint8), part.type)
    except NotImplementedError:
        raise InputError(
            f"{part.file.path}: {name} is in {part.type.name}, which the gguf library cannot read."
        ) from None


def _in_order(placement: Placement, readers: list[RowReader]) -> RowReader:
    positions = [piece.rows for piece in placement.pieces if piece.rows is not None]
    read = gathered_rows(readers, positions) if positions else readers[0]
    if placement.column_heads is None:
        return read
    heads = np.argsort(placement.column_heads)

    def read_with_heads_in_order(start: int, stop: int) -> NDArray[np.generic]:
        return read(start, stop).reshape(stop - start, len(heads), -1)[:, heads]

    return read_with_heads_in_order


def _num_rows(parts: list[TensorInfo]) -> int:
    return sum(part.shape[0] for part in parts)


def _shape(name: str, placement: Placement, parts: list[TensorInfo]) -> tuple[int, ...]:
    shape = (_num_rows(parts), *parts[0].shape[1:])
    if placement.form == "vector":
        return (math.prod(shape),)
    if placement.form == "conv":
        return shape[0], 1, shape[-1]
    if name.endswith("shared_expert_gate.weight"):  # a matrix of one row, which some files give as a vector
        return 1, math.prod(shape)
    return shape


def _refuse_left_over(metadata: Metadata, taken: set[str], num_blocks: int) -> None:
    """Blocks after the last are for multi-token prediction. Any other unread tensor would change the model."""
    read = {_stored_name(metadata, name) for name in taken} | set(rope.TABLES)
    extra_blocks = tuple(f"blk.{index}." for index in range(num_blocks, metadata["block_count"]))
    for name in metadata.tensors:
        is_second_copy = name.endswith("attn_kv_b.weight") and metadata.has("attn_k_b.weight")
        if name not in read and not name.startswith(extra_blocks) and not is_second_copy:
            raise InputError(f"{metadata.path} has {name}, which snugfit cannot place in {metadata.architecture}.")
