"""Describes a quantized layer by the properties with which engines choose a kernel for it."""

from dataclasses import dataclass

from snugfit.config.presets import WHOLE_ROW
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.compressed_tensors import activation_arguments, kind_of
from snugfit.formats.layouts.names import fused_set
from snugfit.formats.layouts.roles import role_of

_LAST_OF_FUSED = ("v_proj", "up_proj", "w3", "with_mqa", "in_proj_z", "in_proj_a")
_DOWN = ("down_proj", "w2")
_MARLIN_TILE = 128


@dataclass(frozen=True)
class LayerFacts:
    name: str  # the last part of it, such as q_proj
    role: str
    layout: str
    kind: str
    bits: int
    symmetric: bool
    grid: str  # the bits, and a z if there are zero points
    scales: str  # one for each tensor, row, group or block
    group_size: int
    group_step: int  # the largest of 32, 16 and 1 that divides the group size
    block: str
    inputs: str  # none, or their type and bits, such as int8
    input_scales: str  # none, static, or the strategy of dynamic scales: token, group or tensor
    symmetric_inputs: bool
    partial_group: bool  # a row's last group or block is incomplete
    uneven_blocks: bool  # on either side, a short block follows whole ones
    straddles: bool  # the last block of rows would run on into the next part of a fused layer
    hidden_in_tiles: bool  # 128 divides the hidden size


def layer_facts(name: str, entry: Entry, scheme: Scheme) -> LayerFacts:
    rows, columns = entry.shape[-2:]
    stem = name.removesuffix(".weight")
    inputs = activation_arguments(scheme, entry) or {}
    partial_block = bool(scheme.block_rows and rows % scheme.block_rows)
    hidden_size = rows if stem.endswith(_DOWN) else columns
    input_scales = scheme.activations or "none"
    if scheme.activations == "dynamic":
        input_scales = str(inputs.get("strategy"))
    return LayerFacts(
        name=stem.rpartition(".")[2],
        role=role_of(name),
        layout=entry.parts[0].layout if entry.parts else entry.layout,
        kind=kind_of(scheme),
        bits=scheme.bits,
        symmetric=scheme.symmetric,
        grid=str(scheme.bits) if scheme.symmetric else f"{scheme.bits}z",
        scales=_scales(scheme),
        group_size=scheme.group_size or WHOLE_ROW,
        group_step=_group_step(scheme.group_size),
        block=f"{scheme.block_rows}x{scheme.group_size}",
        inputs=f"{inputs.get('type', 'int')}{inputs.get('num_bits', 8)}" if inputs else "none",
        input_scales=input_scales,
        symmetric_inputs=inputs.get("symmetric", True),
        partial_group=bool(scheme.group_size and columns % scheme.group_size and columns > 1),
        uneven_blocks=_is_uneven(rows, scheme.block_rows) or _is_uneven(columns, scheme.group_size),
        straddles=partial_block and fused_set(stem) != stem and not stem.endswith(_LAST_OF_FUSED),
        hidden_in_tiles=hidden_size % _MARLIN_TILE == 0,
    )


def _group_step(group_size: int | None) -> int:
    """One scale for a whole row suits every kernel, so it counts as a multiple of 32."""
    if not group_size or group_size % 32 == 0:
        return 32
    return 16 if group_size % 16 == 0 else 1


def _is_uneven(length: int, block: int | None) -> bool:
    return block is not None and length > block and length % block != 0


def _scales(scheme: Scheme) -> str:
    if scheme.block_rows is None:
        return "tensor"
    if scheme.block_rows > 1:
        return "block"
    return "group" if scheme.group_size else "row"
