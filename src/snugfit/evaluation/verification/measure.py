"""Runs a checkpoint beside its source, in float32 and one block of each at a time."""

from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.meta_model import MetaModel
from snugfit.data.windows import MultimodalWindow, Window
from snugfit.evaluation.verification.folded import FoldedBlock, changed_norms
from snugfit.evaluation.verification.gguf_source import stored_scheme
from snugfit.evaluation.verification.layers import isolated_errors, relative_error
from snugfit.evaluation.verification.tensors import tensor_errors
from snugfit.formats.layouts.names import CACHE_SCALES
from snugfit.model.activation_peaks import ActivationPeaks
from snugfit.model.layerwise import Handovers, LayerwiseRunner
from snugfit.model.lazy import release
from snugfit.model.loader import LazyLoader
from snugfit.model.vision import IMAGE_TOKEN
from snugfit.quantization.pruning import is_pruned
from snugfit.utils.machine import return_freed_memory
from snugfit.utils.progress import ProgressCallback

_LOGIT_ELEMENTS = 2**22  # logits made at a time
_MIN_LOGIT_ROWS = 128
_LAYERWISE_TOKENS = 32  # on which the layerwise pass is checked
_NO_TARGET = -1
_PRUNED_ROWS = 64  # enough to tell 2:4 sparsity from random zeros


@dataclass
class Measurements:
    tokens: int
    peaks: ActivationPeaks = field(default_factory=ActivationPeaks)
    loss: float = 0.0  # mean negative log-likelihood
    layerwise_error: float = 0.0  # of the logits, block by block against the model's own forward
    # These need the source.
    source_loss: float = 0.0
    kl: float = 0.0
    kl_error: float = 0.0  # the standard error of that mean over tokens
    top1: float = 0.0
    layer_errors: dict[str, float] = field(default_factory=dict)  # of each layer alone, on the source's inputs
    block_errors: list[float] = field(default_factory=list)  # of the residual stream after each block
    pruned: set[str] = field(default_factory=set)  # layers that have become 2:4 sparse, however they are stored
    tensor_errors: dict[str, float] = field(default_factory=dict)  # of tensors that no layer's error covers
    router_errors: dict[str, float] = field(default_factory=dict)  # of the logits of routers behind folded scales
    image_error: float | None = None  # of the image features, after the vision encoder and the projector


@dataclass(frozen=True)
class _BlockErrors:
    """The errors within one block, by names that are relative to it."""

    layers: dict[str, float]
    routers: dict[str, float] = field(default_factory=dict)
    folded_tensors: set[str] = field(default_factory=set)


def verification_rows(vocabulary: int) -> int:
    """How many tokens' logits are computed at a time."""
    return max(_MIN_LOGIT_ROWS, _LOGIT_ELEMENTS // vocabulary)


class _LayerwisePass:
    """One model's hidden states for the whole text, which advance one block at a time."""

    def __init__(self, loader: LazyLoader, windows: list[Window]) -> None:
        self.loader = loader
        self.meta_model = loader.meta_model
        self.layerwise = LayerwiseRunner(loader, windows)
        self.hidden = torch.empty(self.layerwise.tokens, self.layerwise.hidden_size, device="cpu")
        self.layerwise.embed(self.hidden)
        self.handovers: dict[int, bytes] = {}
        self.rounds_cache = False

    def advance(self, block: nn.Module, step: int, batches: slice = slice(None)) -> None:
        round_cache = self.loader.cache_rounding(self.meta_model.spec.steps[step])
        self.rounds_cache |= round_cache is not None
        handovers = Handovers(source=self.handovers, target=self.handovers)
        for batch in self.layerwise.batches[batches]:
            rows = batch.rows
            self.hidden[rows] = self.layerwise.run(block, step, batch, self.hidden[rows], round_cache, handovers).cpu()

    def finish(self) -> None:
        """Replaces the last block's outputs by the inputs of the output layer."""
        layerwise = self.layerwise
        pieces = [layerwise.head_inputs(batch, self.hidden[batch.rows], self.handovers) for batch in layerwise.batches]
        self.hidden = torch.cat(pieces).cpu()

    def layerwise_error(self, windows: list[Window]) -> float:
        """Compares this pass with stock transformers. A fault that both passes have would not show in their KL."""
        start = 0
        for window in windows:
            tokens = list(takewhile(lambda token: token != IMAGE_TOKEN, window[:_LAYERWISE_TOKENS]))
            if len(tokens) > 1:
                actual = self.layerwise.logits(self.hidden[start : start + len(tokens)])
                return relative_error(actual, self.layerwise.stock_logits(tokens))
            start += len(window)
        return 0.0

    def log_probabilities(self, rows: Tensor, peaks: ActivationPeaks) -> Tensor:
        name = self.meta_model.head_name
        with peaks.watching(self.layerwise.model.get_submodule(name), name):
            return self.layerwise.logits(self.hidden[rows]).log_softmax(-1)


def measure(
    model: MetaModel, source: MetaModel | None, windows: list[Window], device: torch.device, update: ProgressCallback
) -> Measurements:
    text_tokens = sum(token != IMAGE_TOKEN for window in windows for token in window)
    result = Measurements(text_tokens)
    model_pass = _LayerwisePass(LazyLoader.of(model, device, fake_quantize=True), windows)
    source_pass = _LayerwisePass(LazyLoader.of(source, device), windows) if source else None
    if source_pass and any(isinstance(window, MultimodalWindow) for window in windows):
        is_image = torch.tensor([token == IMAGE_TOKEN for window in windows for token in window], device="cpu")
        result.image_error = relative_error(model_pass.hidden[is_image], source_pass.hidden[is_image])

    num_steps = len(model.spec.steps)
    result.block_errors = [0.0] * len(model.blocks) if source else []
    for step in range(num_steps):
        update(f"layer {step + 1}/{num_steps}", step / (num_steps + 1))
        _measure_block(result, model_pass, source_pass, step)
        return_freed_memory()

    update("logits", num_steps / (num_steps + 1))
    for layerwise_pass in filter(None, (model_pass, source_pass)):
        layerwise_pass.finish()
    _measure_logits(result, model_pass, source_pass, windows)
    checked_pass = source_pass or model_pass
    if not checked_pass.rounds_cache:  # stock transformers has no FP8 KV cache
        result.layerwise_error = checked_pass.layerwise_error(windows)
    if source:
        block_prefix = f"{model.blocks_name}."
        outside_blocks = [name for name in _common_tensors(model, source) if not name.startswith(block_prefix)]
        result.tensor_errors |= tensor_errors(model, source, outside_blocks)
    return result


def _measure_block(
    result: Measurements, model_pass: _LayerwisePass, source_pass: _LayerwisePass | None, step: int
) -> None:
    """Advances both passes through one block, and compares its layers, its output and its stored tensors."""
    model = model_pass.meta_model
    index = model.spec.steps[step]
    name = model.block_names[index]
    block = model_pass.loader.block(index)
    with result.peaks.watching(block, name):
        model_pass.advance(block, step)
    if not source_pass:
        return

    source_block = source_pass.loader.block(index)
    layers = [layer for layer, _ in model.linears(index)]
    sparse = [layer for layer in layers if _is_sparse(block, layer)]
    result.pruned |= {f"{name}.{layer}" for layer in sparse if not _is_sparse(source_block, layer)}

    # The layers are compared on the first batch, which also advances the source through it.
    errors = _compare_layers(model_pass, source_pass, block, source_block, step, layers)
    result.layer_errors |= {f"{name}.{layer}": error for layer, error in errors.layers.items()}
    result.router_errors |= {f"{name}.{router}": error for router, error in errors.routers.items()}
    release(block)
    source_pass.advance(source_block, step, batches=slice(1, None))
    release(source_block)
    result.block_errors[index] = relative_error(model_pass.hidden, source_pass.hidden)

    prefix = f"{name}."
    covered = {prefix + tensor for tensor in _covered_tensors(model, index, sparse, errors)}
    source = source_pass.meta_model
    stored = [tensor for tensor in _common_tensors(model, source) if tensor.startswith(prefix)]
    result.tensor_errors |= tensor_errors(model, source, [tensor for tensor in stored if tensor not in covered])


def _compare_layers(
    model_pass: _LayerwisePass,
    source_pass: _LayerwisePass,
    block: nn.Module,
    source_block: nn.Module,
    step: int,
    layers: list[str],
) -> _BlockErrors:
    run_source = partial(source_pass.advance, source_block, step, batches=slice(1))
    if not changed_norms(block, source_block):
        return _BlockErrors(isolated_errors(block, source_block, layers, run_source))
    batch = source_pass.layerwise.batches[0]
    hidden = source_pass.hidden[batch.rows].clone()
    handovers = Handovers(dict(source_pass.handovers))
    run = partial(model_pass.layerwise.run, block, step, batch, hidden, handovers=handovers)
    folded = FoldedBlock(block, source_block, layers, is_known=not model_pass.meta_model.spec.general_reason)
    folded.compare(run, run_source)
    return _BlockErrors(folded.layer_errors, folded.router_errors, folded.folded_tensors)


def _covered_tensors(model: MetaModel, index: int, sparse: list[str], errors: _BlockErrors) -> set[str]:
    """The tensors of a block that are judged by an output's error, and so are not compared with the source's."""
    covered = errors.folded_tensors | errors.routers.keys()
    for layer, entry in model.linears(index):
        weight = f"{layer}.weight"
        if layer in sparse:
            covered.add(weight)
        elif layer not in errors.layers:
            # No text reaches some layers, such as the experts that a model's own code runs.
            covered.discard(weight)
        elif stored_scheme(model, entry) or not model.is_quantized:
            # A model that is all floats may have been dequantized. Beside quantized layers, a float one is a copy.
            covered.add(weight)
    return covered


def _common_tensors(model: MetaModel, source: MetaModel) -> list[str]:
    """The tensors that both have, except KV cache scales, which each quantizer measures for itself."""
    return [name for name in model.entries if name in source.entries and not name.endswith(CACHE_SCALES)]


def _is_sparse(block: nn.Module, layer: str) -> bool:
    module: Any = block.get_submodule(layer)
    first_rows = (module.held or module.read()).rows(slice(_PRUNED_ROWS))
    return is_pruned(first_rows.dequantize())


def _measure_logits(
    result: Measurements, model_pass: _LayerwisePass, source_pass: _LayerwisePass | None, windows: list[Window]
) -> None:
    """Adds the losses, the KL and the top-1 agreement. What a model predicts within an image is never used."""
    tokens = torch.tensor([token for window in windows for token in window], device="cpu")
    next_tokens = [token for window in windows for token in [*window[1:], _NO_TARGET]]
    targets = torch.tensor(next_tokens, device="cpu").clamp(min=_NO_TARGET)  # an image token is no target either
    text_rows = (tokens != IMAGE_TOKEN).nonzero()[:, 0]
    num_targets = max(1, int((targets[text_rows] >= 0).sum()))

    def loss(log_probabilities: Tensor, rows: Tensor) -> float:
        row_targets = targets[rows].to(log_probabilities.device)
        total = nn.functional.nll_loss(log_probabilities, row_targets, ignore_index=_NO_TARGET, reduction="sum")
        return total.item() / num_targets

    divergences = []
    vocab_size = model_pass.meta_model.config.vocab_size
    for rows in text_rows.split(verification_rows(vocab_size)):
        actual = model_pass.log_probabilities(rows, result.peaks)
        result.loss += loss(actual, rows)
        if source_pass:
            expected = source_pass.log_probabilities(rows, ActivationPeaks())
            result.source_loss += loss(expected, rows)
            agrees = actual.max(-1).indices == expected.max(-1).indices
            result.top1 += agrees.sum().item() / result.tokens
            # In place, so that no third tensor of this size is made.
            divergences.append(-actual.sub_(expected).mul_(expected.exp_()).sum(-1).cpu())
            del expected
        del actual
    if divergences:
        token_kl = torch.cat(divergences).double()
        result.kl = token_kl.mean().item()
        result.kl_error = token_kl.std(correction=0).item() / len(token_kl) ** 0.5
