"""Converts a source weight to its target scheme: by repacking it exactly where possible, and otherwise by RTN."""

from dataclasses import replace

import torch
from torch import Tensor

from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.gguf_types import GgufScheme
from snugfit.config.scheme import Scheme
from snugfit.conversion.compatibility.plan import Move, Plan
from snugfit.formats.codecs import read_weight
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.formats.layouts.gptq import V1, V2
from snugfit.quantization.nearest import largest_magnitude, round_to_nearest
from snugfit.quantization.schemes import grid_of, needs_peak
from snugfit.utils.errors import InputError
from snugfit.weights import IntegerWeight, Weight
from snugfit.weights.packing import pack


def converted_weight(source: Checkpoint, move: Move, scheme: Scheme) -> Weight:
    if move.requantize:
        weight = read_weight(source, move.source)
        peak = largest_magnitude(weight) if needs_peak(scheme) else 0.0
        return round_to_nearest(weight, grid_of(scheme, weight.shape[1], peak))
    parts = []
    for entry in move.source.parts or [move.source]:
        part = read_weight(source, entry)
        if isinstance(part, IntegerWeight) and not isinstance(scheme, GgufScheme):
            part = _repacked(part, scheme, move)
        parts.append(part)
    first, *others = parts
    return first.joined(others) if others else first


def checked_against_data(source: Checkpoint, plan: Plan) -> Plan:
    """Corrects the plan for what only the tensor data shows.

    Scales may not fit the target's dtype, the parts of a fused layer may order their groups differently,
    and GPTQ v1 cannot hold a zero point of 0.
    """
    moves = []
    needs_v2 = False
    for move in plan.moves:
        before = move.source.scheme
        after = move.target.scheme
        if before and after and after.kind == "int" and not move.requantize:
            has_v1_zero_points = move.target.layout == V1 and not after.symmetric
            if has_v1_zero_points or move.source.parts or before.scale_dtype != after.scale_dtype:
                parts = _read_integer_parts(source, move)
                if has_v1_zero_points and any(not part.zero_points().all() for part in parts):
                    needs_v2 = True  # v1 stores each zero point less one, and its readers disagree on what 0 becomes
                move = _with_losses(move, parts, after)
        moves.append(move)
    if needs_v2:
        moves = [_as_gptq_v2(move) for move in moves]
    return replace(plan, moves=moves)


def _read_integer_parts(source: Checkpoint, move: Move) -> list[IntegerWeight]:
    parts = (read_weight(source, entry) for entry in move.source.parts or [move.source])
    return [part for part in parts if isinstance(part, IntegerWeight)]


def _as_gptq_v2(move: Move) -> Move:
    if move.target.layout != V1:
        return move
    return replace(move, target=replace(move.target, layout=V2))


def _with_losses(move: Move, parts: list[IntegerWeight], scheme: Scheme) -> Move:
    if any(not torch.equal(part.group_indices(), parts[0].group_indices()) for part in parts):
        loss = "the parts of a fused layer order their groups differently, so weights are rounded again"
        return replace(move, loss=loss, requantize=True)
    is_exact = True
    for part in parts:
        converted_scales = part.scales.to(DTYPES[scheme.scale_dtype]).float()
        if not converted_scales.isfinite().all():
            raise InputError(
                f"{move.source.stem} has scales that {scheme.scale_dtype} cannot hold. Use compressed-tensors."
            )
        if not torch.equal(part.scales.float(), converted_scales):
            is_exact = False
    if is_exact:
        return move
    return replace(move, loss=f"scales are rounded to {scheme.scale_dtype}")


def _repacked(weight: IntegerWeight, scheme: Scheme, move: Move) -> IntegerWeight:
    """The same values with the scheme's bits, symmetry and group size."""
    words = _repacked_codes(weight, scheme, move.source.stem)
    zeros = weight.zero_points()
    scales = weight.scales
    group_of = weight.group_of
    source_scheme = move.source.scheme
    if source_scheme and source_scheme.group_size != scheme.group_size:
        # Each smaller group repeats the scale and zero point of the source group that contains it.
        group_starts = torch.arange(0, weight.columns, scheme.group_size or weight.columns)
        source_groups = group_starts // (source_scheme.group_size or weight.columns)
        zeros = zeros[:, source_groups]
        scales = scales[:, source_groups]
        group_of = None
    elif group_of is not None and not scheme.shuffled and (group_of.diff() < 0).any():
        raise InputError(f"{move.source.stem} has shuffled groups, though its first columns are in order.")
    return IntegerWeight(
        words=words,
        scales=scales,
        bits=scheme.bits,
        columns=weight.columns,
        zeros=None if scheme.symmetric else zeros,
        group_of=group_of,
    )


def _repacked_codes(weight: IntegerWeight, scheme: Scheme, stem: str) -> Tensor:
    if scheme.symmetric and (weight.zeros is not None or weight.bits != scheme.bits):
        # Shift the codes so that every group's zero point is the middle of the new range.
        middle = 2 ** (scheme.bits - 1)
        codes = weight.codes().short() - weight.zero_points()[:, weight.group_indices()] + middle
        if codes.min() < 0 or codes.max() >= 2**scheme.bits:
            raise InputError(f"{stem} has zero points, though the config calls it symmetric. Set sym to false.")
        return pack(codes, scheme.bits)
    if weight.bits != scheme.bits:
        return pack(weight.codes(), scheme.bits)
    return weight.words
