"""Runs a checkpoint beside its source, in float32 and one block of each at a time."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.meta_model import MetaModel
from snugfit.data.windows import MultimodalWindow, Window
from snugfit.evaluation.verification.folded import FoldedBlock, changed_norms
from snugfit.evaluation.verification.layers import errors_alone, relative_error
from snugfit.evaluation.verification.tensors import tensor_errors
from snugfit.formats.layouts.names import CACHE_SCALES
from snugfit.model.activation_peaks import ActivationPeaks
from snugfit.model.layerwise import LayerwiseRunner
from snugfit.model.lazy import release
from snugfit.model.loader import LazyLoader
from snugfit.model.vision import IMAGE_TOKEN
from snugfit.quantization.pruning import is_pruned
from snugfit.utils.machine import return_freed_memory
from snugfit.utils.progress import ProgressCallback

_LOGIT_ELEMENTS = 2**22  # logits made at a time
_MIN_LOGIT_ROWS = 128
_LAYERWISE_TOKENS = 32  # on which a walk is checked
_PRUNED_ROWS = 64  # enough to tell 2:4 sparsity from chance


@dataclass
class Measurements:
    tokens: int
    peaks: ActivationPeaks = field(default_factory=ActivationPeaks)
    loss: float = 0.0  # mean negative log-likelihood
    layerwise_error: float = 0.0  # of the logits, block by block against the model's own forward
    # These need the source.
    source_loss: float = 0.0
    kl: float = 0.0
    top1: float = 0.0
    layer_errors: dict[str, float] = field(default_factory=dict)  # of each layer alone, on the source's inputs
    block_errors: list[float] = field(default_factory=list)  # of the residual stream after each block
    pruned: set[str] = field(default_factory=set)  # layers that have become 2:4 sparse, however they are stored
    tensor_errors: dict[str, float] = field(default_factory=dict)  # of those that no layer's error answers for
    router_errors: dict[str, float] = field(default_factory=dict)  # of the logits of those behind folded scales
    image_error: float | None = None  # of what the tower and projector make of the pictures


def verification_rows(vocabulary: int) -> int:
    return max(_MIN_LOGIT_ROWS, _LOGIT_ELEMENTS // vocabulary)


class _Pass:
    """One model's way through the text."""

    def __init__(self, loader: LazyLoader, windows: list[Window]) -> None:
        self.loader, self.layerwise = loader, LayerwiseRunner(loader, windows)
        self.hidden = torch.empty(self.layerwise.tokens, self.layerwise.hidden_size, device="cpu")
        self.layerwise.embed(self.hidden)

    def advance(self, block: nn.Module, index: int, batches: slice = slice(None)) -> None:
        round_cache = self.loader.cache_rounding(index)
        for batch in self.layerwise.batches[batches]:
            self.hidden[batch.rows] = self.layerwise.run(
                block, index, batch, self.hidden[batch.rows], round_cache
            ).cpu()

    def layerwise_error(self, window: Window) -> float:
        """Both models take the same walk, so a wrong one would not show between them."""
        tokens = window[:_LAYERWISE_TOKENS]
        expected = self.layerwise.logits_in_one_pass(tokens)
        return relative_error(self.layerwise.logits(self.hidden[: len(tokens)]), expected)

    def log_probabilities(self, rows: Tensor, peaks: ActivationPeaks) -> Tensor:
        name = self.loader.meta_model.head_name
        with peaks.watching(self.layerwise.shell.get_submodule(name), name):
            return self.layerwise.logits(self.hidden[rows]).log_softmax(-1)


def measure(
    model: MetaModel, source: MetaModel | None, windows: list[Window], device: torch.device, update: ProgressCallback
) -> Measurements:
    result = Measurements(sum(token != IMAGE_TOKEN for window in windows for token in window))
    ours = _Pass(LazyLoader.of(model, device, simulates=True), windows)
    theirs = _Pass(LazyLoader.of(source, device), windows) if source else None
    if theirs and any(isinstance(window, MultimodalWindow) for window in windows):
        seen = torch.tensor([token == IMAGE_TOKEN for window in windows for token in window], device="cpu")
        result.image_error = relative_error(ours.hidden[seen], theirs.hidden[seen])
    steps = len(model.blocks) + 1
    for index, name in enumerate(model.block_names):
        update(f"layer {index + 1}/{len(model.blocks)}", index / steps)
        _measure_block(result, ours, theirs, index, name)
        return_freed_memory()
    update("logits", 1 - 1 / steps)
    _score(result, ours, theirs, windows)
    if not model.family.is_known:  # the others' walk is tested against transformers
        result.layerwise_error = (theirs or ours).layerwise_error(windows[0])
    if source:
        in_blocks = f"{model.blocks_name}."
        names = [name for name in _shared_names(model, source) if not name.startswith(in_blocks)]
        result.tensor_errors |= tensor_errors(model, source, names)
    return result


def _measure_block(result: Measurements, ours: _Pass, theirs: _Pass | None, index: int, name: str) -> None:
    block = ours.loader.block(index)
    with result.peaks.watching(block, name):
        ours.advance(block, index)
    if not theirs:
        return
    model = ours.loader.meta_model
    source = theirs.loader.meta_model
    source_block = theirs.loader.block(index)
    layers = [layer for layer, _ in model.linears(index)]
    sparse = [layer for layer in layers if _is_sparse(block, layer)]
    result.pruned |= {f"{name}.{layer}" for layer in sparse if not _is_sparse(source_block, layer)}
    # A model that is all floats may have been dequantized. Beside quantized layers, a dense float one is a copy.
    judged = {f"{layer}.weight" for layer, entry in model.linears(index) if entry.scheme or not model.is_quantized} | {
        f"{layer}.weight" for layer in sparse
    }
    run_source = partial(theirs.advance, source_block, index, slice(1))
    if changed_norms(block, source_block):
        first = theirs.layerwise.batches[0]
        run = partial(ours.layerwise.run, block, index, first, theirs.hidden[first.rows].clone())
        folded = FoldedBlock(block, source_block, layers, model.family.is_known)
        folded.compare(run, run_source)
        errors = folded.layer_errors
        judged |= folded.folded_tensors | folded.router_errors.keys()
        result.router_errors |= {f"{name}.{router}": error for router, error in folded.router_errors.items()}
    else:
        errors = errors_alone(block, source_block, layers, run_source)
    result.layer_errors |= {f"{name}.{layer}": error for layer, error in errors.items()}
    release(block)
    theirs.advance(source_block, index, slice(1, None))
    release(source_block)
    result.block_errors.append(relative_error(ours.hidden, theirs.hidden))
    # No text reaches some layers, such as the experts that a model's own code runs.
    judged -= {f"{layer}.weight" for layer in layers if layer not in errors and layer not in sparse}
    prefix = f"{name}."
    stored = [tensor.removeprefix(prefix) for tensor in _shared_names(model, source) if tensor.startswith(prefix)]
    result.tensor_errors |= tensor_errors(model, source, [prefix + tensor for tensor in stored if tensor not in judged])


def _shared_names(model: MetaModel, source: MetaModel) -> list[str]:
    """Each quantizer measures its own cache scales."""
    return [name for name in model.all_entries if name in source.all_entries and not name.endswith(CACHE_SCALES)]


def _is_sparse(block: nn.Module, layer: str) -> bool:
    module: Any = block.get_submodule(layer)
    return is_pruned((module.held or module.read()).rows(slice(_PRUNED_ROWS)).dequantize())


def _score(result: Measurements, ours: _Pass, theirs: _Pass | None, windows: list[Window]) -> None:
    """What a model predicts in the middle of an image is never used, so it is not judged."""
    tokens = torch.tensor([token for window in windows for token in window], device="cpu")
    following = torch.tensor([token for window in windows for token in [*window[1:], -1]], device="cpu").clamp(min=-1)
    places = (tokens != IMAGE_TOKEN).nonzero()[:, 0]
    scored = max(1, int((following[places] >= 0).sum()))

    def loss(log_probabilities: Tensor, rows: Tensor) -> float:
        targets = following[rows].to(log_probabilities.device)
        return nn.functional.nll_loss(log_probabilities, targets, ignore_index=-1, reduction="sum").item() / scored

    for rows in places.split(verification_rows(ours.loader.meta_model.config.vocab_size)):
        actual = ours.log_probabilities(rows, result.peaks)
        result.loss += loss(actual, rows)
        if theirs:
            expected = theirs.log_probabilities(rows, ActivationPeaks())
            result.source_loss += loss(expected, rows)
            result.top1 += (actual.max(-1).indices == expected.max(-1).indices).sum().item() / result.tokens
            result.kl -= actual.sub_(expected).mul_(expected.exp_()).sum().item() / result.tokens
            del expected
        del actual
