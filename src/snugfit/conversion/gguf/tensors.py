"""The tensors of a GGUF file: their shapes and types, and their bytes, made a few rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from snugfit.checkpoint.gguf.placement import Piece, Placement
from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.constants import chunk_elements
from snugfit.config.gguf_mixes import gguf_scheme
from snugfit.conversion.compatibility.plan import Move, Plan
from snugfit.conversion.gguf.language_model import LanguageModel
from snugfit.conversion.regrid import converted_weight
from snugfit.formats.codecs import read_weight
from snugfit.formats.codecs.gguf_blocks import BLOCK_TYPES, encode_blocks
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.weights import CodebookWeight, IntegerWeight, SuperblockWeight, Weight


class _Part(NamedTuple):
    """What one parameter gives to a tensor."""

    move: Move
    placement: Placement
    piece: Piece


@dataclass(frozen=True)
class GgufTensor:
    name: str
    type_name: str
    parts: list[_Part] = field(default_factory=list)  # one, or one for each expert

    @property
    def shape(self) -> tuple[int, ...]:
        part = self.parts[0]
        shape = _shape_of(part)
        return shape if part.piece.expert is None else (len(self.parts), *shape)

    @property
    def nbytes(self) -> int:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type_name]]
        return prod(self.shape) // block_size * block_bytes

    def chunks(self, checkpoint: Checkpoint) -> Iterator[Tensor]:
        for part in sorted(self.parts, key=lambda part: part.piece.expert or 0):
            scheme = part.move.target.scheme
            if scheme:
                weight = converted_weight(checkpoint, part.move, scheme)
            else:
                weight = read_weight(checkpoint, part.move.source)
            if part.piece.rows is not None:
                weight = weight.rows(torch.from_numpy(part.piece.rows))
            if len(part.move.target.shape) == 2 and not part.piece.transposed_heads:
                yield from (self._encoded(chunk, part) for chunk in weight.row_chunks(chunk_elements(on_gpu=False)))
            else:
                yield self._encoded(weight, part)

    def _encoded(self, weight: Weight, part: _Part) -> Tensor:
        placement = part.placement
        if self.type_name in BLOCK_TYPES:
            assert isinstance(weight, IntegerWeight | CodebookWeight | SuperblockWeight)
            data = encode_blocks(self.type_name, weight)
        else:
            values = torch.as_tensor(placement.to_gguf(weight.dequantize().numpy()))
            data = values.to(DTYPES[self.type_name])
        if placement.column_heads is not None:
            heads = torch.from_numpy(placement.column_heads)
            data = data.unflatten(1, (len(heads), -1))[:, heads]
        if part.piece.transposed_heads:
            data = data.unflatten(0, (part.piece.transposed_heads, -1)).transpose(1, 2)
        return data.contiguous()


def gguf_tensors(model: LanguageModel, plan: Plan) -> dict[str, GgufTensor]:
    moves = {move.source: move for move in plan.moves}
    tensors: dict[str, GgufTensor] = {}
    for parameter, placement in model.placements.items():
        move = moves.get(model.source.entries[parameter])
        if move is None:  # a bias of zeros that a quantizer added
            continue
        for piece in placement.pieces:
            part = _Part(move, placement, piece)
            type_name = _type_of(part)
            tensor = tensors.setdefault(piece.name, GgufTensor(piece.name, type_name))
            if tensor.type_name != type_name:
                model.refuse(f"experts must share a type, and {parameter} is {type_name} among {tensor.type_name}")
            tensor.parts.append(part)
    return tensors


def stays_packed(placement: Placement, piece: Piece, columns: int, type_name: str) -> bool:
    """Whether all that is done to the weight on its way moves whole blocks, and llama.cpp takes it quantized."""
    if piece.transposed_heads or _needs_float32(placement, piece):
        return False
    num_heads = 1 if placement.column_heads is None else len(placement.column_heads)
    return columns // num_heads % BLOCK_TYPES[type_name].size == 0


def _needs_float32(placement: Placement, piece: Piece) -> bool:
    is_router = "ffn_gate_inp" in piece.name
    is_plain = placement.values == "same" and placement.form == "same"
    return is_router or not is_plain or not piece.name.endswith(".weight")


def _type_of(part: _Part) -> str:
    """float32 holds any weight exactly, so it serves where no smaller type will."""
    target = part.move.target
    if target.scheme:
        type_name = gguf_scheme(target.scheme).type_name
        return type_name if stays_packed(part.placement, part.piece, target.shape[1], type_name) else "F32"
    if len(target.shape) != 2 or _needs_float32(part.placement, part.piece):
        return "F32"
    return str(part.move.dtype) if part.move.dtype in ("F16", "BF16") else "F32"


def _shape_of(part: _Part) -> tuple[int, ...]:
    placement = part.placement
    shape = part.move.target.shape or (1,)
    if part.piece.rows is not None:
        shape = (len(part.piece.rows), *shape[1:])
    if placement.form == "conv":
        return shape[0], shape[-1]
    if placement.gguf_shape:
        return tuple(torch.empty(shape, device="meta").view(placement.gguf_shape).shape)
    num_heads = part.piece.transposed_heads
    if num_heads:
        return num_heads, shape[1], shape[0] // num_heads
    num_heads = placement.pieces[0].transposed_heads
    if num_heads:  # MLA's values have a dimension for the heads, as its keys do
        return num_heads, shape[0] // num_heads, shape[1]
    return shape
