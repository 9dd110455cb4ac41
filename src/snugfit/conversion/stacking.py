"""Stacks experts that are written in floats, where transformers would not find them one by one."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.stacks import Stack
from snugfit.checkpoint.reader import Checkpoint
from snugfit.conversion.compatibility.plan import Move, Plan
from snugfit.formats.codecs import read_weight
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.formats.layouts import Entry


def with_experts_stacked(plan: Plan, model: MetaModel) -> Plan:
    """transformers gives random weights to the experts that it does not find, with no error."""
    move_of = {move.source: move for move in plan.moves}
    stacked: set[Entry] = set()
    stacks = []
    for name, stack in model.name_map.stacks.items():
        entries = [model.entries[parameter] for parameter in stack.parameters]
        moves = [move_of[entry] for entry in entries if entry in move_of]
        are_apart_in_floats = len(moves) == len(entries) and not any(move.target.scheme for move in moves)
        if not are_apart_in_floats or model.name_map.is_stacked_by_transformers(moves[0].target.name):
            continue
        dtype = str(moves[0].dtype)
        compute = partial(_stacked, model.checkpoint, stack, entries, DTYPES[dtype])
        tensors = tuple(tensor for entry in entries for tensor in entry.tensors)
        source = Entry(name, stack.shape, tensors, compute=compute)
        stacks.append(Move(source, Entry(name, stack.shape, (name,)), dtype, loss=moves[0].loss))
        stacked.update(entries)
    return replace(plan, moves=[move for move in plan.moves if move.source not in stacked] + stacks)


def _stacked(checkpoint: Checkpoint, stack: Stack, entries: list[Entry], dtype: torch.dtype) -> Tensor:
    result = torch.empty(stack.shape, dtype=dtype, device="cpu")
    by_output = result.mT if stack.is_transposed else result
    layer_rows = stack.layer_rows(by_output.shape[1])
    for index, entry in enumerate(entries):
        expert, layer = divmod(index, len(layer_rows))
        rows = layer_rows[layer]
        by_output[expert, rows.start : rows.stop : rows.step] = read_weight(checkpoint, entry).dequantize()
    return result
