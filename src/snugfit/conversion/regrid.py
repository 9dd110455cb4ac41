"""Puts a source weight on the grid that its move asks for."""

from dataclasses import replace

import torch

from snugfit.checkpoint.reader import Checkpoint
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
    if move.rounds_again:
        weight = read_weight(source, move.source)
        peak = largest_magnitude(weight) if needs_peak(scheme) else 0.0
        return round_to_nearest(weight, grid_of(scheme, weight.shape[1], peak))
    parts = (read_weight(source, part) for part in move.source.parts or [move.source])
    first, *others = (_regridded(part, scheme, move) if isinstance(part, IntegerWeight) else part for part in parts)
    return first.joined(others) if others else first


def checked_against_data(source: Checkpoint, plan: Plan) -> Plan:
    """Adds what headers cannot tell: scales that do not fit, group orders that differ, and zero points of 0."""
    moves, has_zero = [], False
    for move in plan.moves:
        before, after = move.source.scheme, move.target.scheme
        if before and after and after.kind == "int" and not move.rounds_again:
            v1_zeros = move.target.layout == V1 and not after.symmetric
            if v1_zeros or move.source.parts or before.scale_dtype != after.scale_dtype:
                read = (read_weight(source, part) for part in move.source.parts or [move.source])
                parts = [part for part in read if isinstance(part, IntegerWeight)]
                has_zero |= v1_zeros and any(not part.zero_points().all() for part in parts)
                move = _with_losses(move, parts, after)
        moves.append(move)
    if has_zero:  # v1 stores each less one, and its readers disagree on what that means for 0
        moves = [replace(m, target=replace(m.target, layout=V2)) if m.target.layout == V1 else m for m in moves]
    return replace(plan, moves=moves)


def _with_losses(move: Move, parts: list[IntegerWeight], scheme: Scheme) -> Move:
    if any(not torch.equal(part.group_indices(), parts[0].group_indices()) for part in parts):
        loss = "the parts of a fused layer order their groups differently, so weights are rounded again"
        return replace(move, loss=loss, rounds_again=True)
    narrowed = [(part.scales.float(), part.scales.to(DTYPES[scheme.scale_dtype]).float()) for part in parts]
    if not all(new.isfinite().all() for _, new in narrowed):
        raise InputError(
            f"{move.source.stem} has scales that {scheme.scale_dtype} cannot hold. Use compressed-tensors."
        )
    if not all(torch.equal(old, new) for old, new in narrowed):
        return replace(move, loss=f"scales are rounded to {scheme.scale_dtype}")
    return move


def _regridded(weight: IntegerWeight, scheme: Scheme, move: Move) -> IntegerWeight:
    words, zeros, scales = weight.words, weight.zero_points(), weight.scales
    if scheme.symmetric and (weight.zeros is not None or weight.bits != scheme.bits):
        codes = weight.codes().short() - zeros[:, weight.group_indices()] + 2 ** (scheme.bits - 1)
        if codes.min() < 0 or codes.max() >= 2**scheme.bits:
            raise InputError(
                f"{move.source.stem} has zero points, though the config calls it symmetric. Set sym to false."
            )
        words = pack(codes, scheme.bits)
    elif weight.bits != scheme.bits:
        words = pack(weight.codes(), scheme.bits)
    group_of = weight.group_of
    if move.source.scheme and (old := move.source.scheme.group_size) != scheme.group_size:
        starts = torch.arange(0, weight.columns, scheme.group_size or weight.columns) // (old or weight.columns)
        zeros, scales, group_of = zeros[:, starts], scales[:, starts], None
    elif group_of is not None and not scheme.shuffled and (group_of.diff() < 0).any():
        raise InputError(f"{move.source.stem} has shuffled groups, though its first columns are in order.")
    return IntegerWeight(words, scales, scheme.bits, weight.columns, None if scheme.symmetric else zeros, group_of)
