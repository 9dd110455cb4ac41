"""Adapters for the engine, which applies them as it runs and leaves the base's weights as they are stored."""

import os
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from snugfit.architectures.adapters.changes import Change, have_same_values
from snugfit.architectures.adapters.matching import changes_of
from snugfit.architectures.adapters.values import ChangedParameter, changed_config
from snugfit.architectures.linears import linear_names
from snugfit.checkpoint.adapters.adapter import ADAPTER_TENSOR, Adapter
from snugfit.checkpoint.adapters.side_files import assembled_folder, changes_prompts
from snugfit.checkpoint.header import HeldTensor, StoredTensor
from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs.tensors import bytes_of
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.views import transposed
from snugfit.utils.errors import InputError

if TYPE_CHECKING:
    from snugfit.architectures.meta_model import MetaModel


@dataclass(frozen=True, eq=False)
class UnmergedAdapter:
    """In slot 0 it is part of the model, and applies to every sequence. Any other is chosen by its name."""

    slot: int
    name: str
    changes: dict[str, Change]
    layers: frozenset[str]  # the weights of all the model's packed layers and tables
    prompt_folder: Path | None = None  # of its tokenizer, chat template and settings, if they are not the base's

    @cached_property
    def swapped(self) -> frozenset[str]:
        """The parameters that the model's own code reads, and that so must be exchanged before a pass."""
        biases = {weight.removesuffix("weight") + "bias" for weight in self.layers}
        return frozenset(self.changes.keys() - self.layers - biases)

    @cached_property
    def runs_apart(self) -> str | None:
        """Why its sequences cannot share a pass with those of other adapters, or None."""
        if self.slot == 0:
            return None
        for name, change in self.changes.items():
            if "experts." in name and "shared" not in name:
                return "it changes routed experts"
            if name in self.swapped or (change.saved and name in self.layers):
                return f"it replaces {name}"
        return None


def with_own_adapter(checkpoint: Checkpoint, base: "MetaModel") -> "MetaModel":
    """For a model that is an adapter. What it saved whole, or changed outside the packed layers, is loaded merged."""
    assert checkpoint.adapter
    changes = changes_of(checkpoint.adapter, base)
    layers = _layers(base)
    checkpoint = copy(checkpoint)
    checkpoint.config = changed_config(base, changes, is_merged=False)
    checkpoint.files = base.checkpoint.files
    checkpoint.tensors = dict(base.checkpoint.tensors)
    replaced: dict[str, Entry] = {}
    unmerged = {}
    for name, change in changes.items():
        if name in layers:
            unmerged[name] = replace(change, saved=None)
            tensor = change.saved
        else:
            tensor = _merged_tensor(base, name, change)
        if tensor:
            stored_name = f"{ADAPTER_TENSOR}{len(replaced)}"
            checkpoint.tensors[stored_name] = tensor
            entry = Entry(stored_name, tensor.shape, (stored_name,))
            replaced[name] = transposed(entry) if change.is_transposed and tensor is change.saved else entry
    for name in (f"{base.embedding_name}.weight", f"{base.head_name}.weight"):  # they may no longer be tied
        replaced.setdefault(name, base.entries[name])

    model = type(base)(checkpoint, base.trust_remote_code, replaced=replaced)
    model.adapters = [UnmergedAdapter(0, "", {name: change for name, change in unmerged.items() if change}, layers)]
    return model


def with_named_adapters(base: "MetaModel", paths: Iterable[tuple[str, str | os.PathLike[str]]]) -> "MetaModel":
    """Each adapter's own statement of its base is not used, as in vLLM. Its shapes must fit."""
    model = copy(base)
    model.adapters = list(base.adapters)
    layers = _layers(base)
    for slot, (name, path) in enumerate(paths, 1):
        if base.checkpoint.adapter:
            raise InputError("--lora-modules needs a base model, and MODEL is an adapter. List it with the others.")
        adapter = Adapter.open(path)
        changes = {}
        for parameter, change in changes_of(adapter, base).items():
            _require_same_vocabulary(base, name, parameter, change)
            if _repeats_base(base, parameter, change.saved):
                change = replace(change, saved=None)
            if change:
                changes[parameter] = change
        folder = base.checkpoint.folder
        prompt_folder = assembled_folder(adapter, folder) if changes_prompts(adapter.folder, folder) else None
        model.adapters.append(UnmergedAdapter(slot, name, changes, layers, prompt_folder))
    return model


def _layers(base: "MetaModel") -> frozenset[str]:
    return frozenset(f"{module}.weight" for module in (*linear_names(base.model), *base.tables, base.head_name))


def _merged_tensor(base: "MetaModel", name: str, change: Change) -> StoredTensor | None:
    """Such a parameter is small, as a router is. In float32, merging rounds nothing."""
    if not (change.low_rank or change.token_rows):
        return change.saved
    require_no_bias(name, change)
    if base.checkpoint.is_described:
        return None
    values = ChangedParameter(base, name, change).merged().contiguous()
    return HeldTensor("F32", tuple(values.shape), base.checkpoint.folder, 0, bytes_of(values))


def require_no_bias(name: str, change: Change) -> None:
    if change.low_rank and change.low_rank.read_bias:
        raise InputError(f"lora_bias is not supported on {name}, which is not one of the model's packed layers.")


def _require_same_vocabulary(base: "MetaModel", name: str, parameter: str, change: Change) -> None:
    num_rows = base.entries[parameter].shape[:1]
    if change.saved and not change.is_transposed and change.saved.shape[:1] != num_rows:
        raise InputError(
            f"The adapter {name} has a vocabulary of {change.saved.shape[0]:,} tokens, and the base {num_rows[0]:,}. "
            "--lora-modules needs the same for all. Give this adapter as MODEL."
        )


def _repeats_base(base: "MetaModel", parameter: str, saved: StoredTensor | None) -> bool:
    """PEFT saves the embedding and the head of any adapter that targets one of them."""
    entry = base.entries[parameter]
    if saved is None or base.checkpoint.is_described or entry.scheme or not entry.is_contiguous:
        return False
    return have_same_values(saved, base.checkpoint.tensors[entry.tensors[0]])
