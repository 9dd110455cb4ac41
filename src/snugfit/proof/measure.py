"""Runs a checkpoint beside its source, in float32 and one block of each at a time."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.data.windows import Illustrated, Window
from snugfit.machine import return_freed_memory
from snugfit.model.lazy import release
from snugfit.model.loader import LazyLoader
from snugfit.model.skeleton import Skeleton
from snugfit.model.vision import IMAGE
from snugfit.model.walk import Walk
from snugfit.model.watch import Peaks
from snugfit.progress import Update
from snugfit.proof.layers import errors_alone, errors_in_place, has_folded_scales, relative_error
from snugfit.quant.pruning import is_pruned

_LOGIT_ELEMENTS = 2**22  # logits made at a time
_LEAST_LOGIT_ROWS = 128
_PRUNED_ROWS = 64  # enough to tell 2:4 sparsity from chance


@dataclass
class Measurements:
    tokens: int
    peaks: Peaks = field(default_factory=Peaks)
    loss: float = 0.0  # mean negative log-likelihood
    # These need the source.
    source_loss: float = 0.0
    kl: float = 0.0
    top1: float = 0.0
    layer_errors: dict[str, float] = field(default_factory=dict)  # of each layer alone, on the source's inputs
    block_errors: list[float] = field(default_factory=list)  # of the residual stream after each block
    pruned: set[str] = field(default_factory=set)  # layers that have become 2:4 sparse, however they are stored
    after_own_keys: set[str] = field(default_factory=set)  # layers whose error includes that of attention's keys
    image_error: float | None = None  # of what the tower and projector make of the pictures


def proof_rows(vocabulary: int) -> int:
    return max(_LEAST_LOGIT_ROWS, _LOGIT_ELEMENTS // vocabulary)


class _Pass:
    """One model's way through the text."""

    def __init__(self, loader: LazyLoader, windows: list[Window]) -> None:
        self.loader, self.walk = loader, Walk(loader, windows)
        self.hidden = torch.empty(self.walk.tokens, self.walk.width, device="cpu")
        self.walk.embed(self.hidden)

    def advance(self, block: nn.Module, index: int, batches: slice = slice(None)) -> None:
        round_cache = self.loader.cache_rounding(index)
        for batch in self.walk.batches[batches]:
            self.hidden[batch.rows] = self.walk.run(block, index, batch, self.hidden[batch.rows], round_cache).cpu()

    def log_probabilities(self, rows: Tensor, peaks: Peaks) -> Tensor:
        name = self.loader.skeleton.head_name
        with peaks.watching(self.walk.shell.get_submodule(name), name):
            return self.walk.logits(self.hidden[rows]).log_softmax(-1)


def measure(
    model: Skeleton, source: Skeleton | None, windows: list[Window], device: torch.device, update: Update
) -> Measurements:
    result = Measurements(sum(token != IMAGE for window in windows for token in window))
    ours = _Pass(LazyLoader.of(model, device, simulates=True), windows)
    theirs = _Pass(LazyLoader.of(source, device), windows) if source else None
    if theirs and any(isinstance(window, Illustrated) for window in windows):
        seen = torch.tensor([token == IMAGE for window in windows for token in window], device="cpu")
        result.image_error = relative_error(ours.hidden[seen], theirs.hidden[seen])
    steps = len(model.blocks) + 1
    for index, name in enumerate(model.block_names):
        update(f"layer {index + 1}/{len(model.blocks)}", index / steps)
        _measure_block(result, ours, theirs, index, name)
        return_freed_memory()
    update("logits", 1 - 1 / steps)
    _score(result, ours, theirs, windows)
    return result


def _measure_block(result: Measurements, ours: _Pass, theirs: _Pass | None, index: int, name: str) -> None:
    block = ours.loader.block(index)
    with result.peaks.watching(block, name):
        ours.advance(block, index)
    if not theirs:
        return
    source_block = theirs.loader.block(index)
    layers = [layer for layer, _ in ours.loader.skeleton.linears(index)]
    result.pruned |= {f"{name}.{n}" for n in layers if _is_sparse(block, n) and not _is_sparse(source_block, n)}
    first, run_source = theirs.walk.batches[0], partial(theirs.advance, source_block, index, slice(1))
    if has_folded_scales(block, source_block):
        run = partial(ours.walk.run, block, index, first, theirs.hidden[first.rows].clone())
        known = layers if ours.loader.skeleton.family.is_known else []
        errors = errors_in_place(block, source_block, known, run, run_source)
        if not any(layer.endswith("k_proj") for layer in errors):
            result.after_own_keys |= {f"{name}.{layer}" for layer in errors if layer.endswith("o_proj")}
    else:
        errors = errors_alone(block, source_block, layers, run_source)
    result.layer_errors |= {f"{name}.{layer}": error for layer, error in errors.items()}
    release(block)
    theirs.advance(source_block, index, slice(1, None))
    release(source_block)
    result.block_errors.append(relative_error(ours.hidden, theirs.hidden))


def _is_sparse(block: nn.Module, layer: str) -> bool:
    module: Any = block.get_submodule(layer)
    return is_pruned((module.held or module.read()).rows(slice(_PRUNED_ROWS)).dequantize())


def _score(result: Measurements, ours: _Pass, theirs: _Pass | None, windows: list[Window]) -> None:
    """What a model predicts in the middle of an image is never used, so it is not judged."""
    tokens = torch.tensor([token for window in windows for token in window], device="cpu")
    following = torch.tensor([token for window in windows for token in [*window[1:], -1]], device="cpu").clamp(min=-1)
    places = (tokens != IMAGE).nonzero()[:, 0]
    scored = max(1, int((following[places] >= 0).sum()))

    def loss(log_probabilities: Tensor, rows: Tensor) -> float:
        targets = following[rows].to(log_probabilities.device)
        return nn.functional.nll_loss(log_probabilities, targets, ignore_index=-1, reduction="sum").item() / scored

    for rows in places.split(proof_rows(ours.loader.skeleton.config.vocab_size)):
        actual = ours.log_probabilities(rows, result.peaks)
        result.loss += loss(actual, rows)
        if theirs:
            expected = theirs.log_probabilities(rows, Peaks())
            result.source_loss += loss(expected, rows)
            result.top1 += (actual.max(-1).indices == expected.max(-1).indices).sum().item() / result.tokens
            result.kl -= actual.sub_(expected).mul_(expected.exp_()).sum().item() / result.tokens
            del expected
        del actual
