"""Runs a checkpoint beside its source, in float32 and one block of each at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from snugfit.data.windows import Window
from snugfit.kernels.reference import Linear
from snugfit.model.loader import Loader
from snugfit.model.skeleton import Skeleton
from snugfit.model.walk import Batch, enter, logits_of
from snugfit.model.watch import Peaks
from snugfit.progress import Update

_LOGIT_ELEMENTS = 2**23  # logits made at a time
_LEAST_LOGIT_ROWS = 64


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


def measure(
    model: Skeleton, source: Skeleton | None, windows: list[Window], device: torch.device, update: Update
) -> Measurements:
    result = Measurements(sum(map(len, windows)))
    loader = Loader.exact(model, device)
    source_loader = Loader.exact(source, device) if source else None
    batches = enter(loader, windows)
    originals = enter(source_loader, windows) if source_loader else []
    steps = len(model.blocks) + 1
    for index, name in enumerate(model.block_names):
        update(f"layer {index + 1}/{len(model.blocks)}", index / steps)
        block = loader.block(index)
        with result.peaks.watching(block, name):
            for batch in batches:
                batch.advance(block)
        if source_loader:
            source_block = source_loader.block(index)
            layers = [] if _has_folded_scales(block, source_block) else [layer for layer, _ in model.linears(index)]
            with _comparing_layers(block, source_block, layers, name, result.layer_errors):
                originals[0].advance(source_block)
            for original in originals[1:]:
                original.advance(source_block)
            result.block_errors.append(_stream_error(batches, originals))
    update("logits", 1 - 1 / steps)
    _score(result, loader, source_loader, batches, originals)
    return result


def _has_folded_scales(block: nn.Module, source_block: nn.Module) -> bool:
    """AWQ and SmoothQuant move scales from layers into norms. Such layers are right only together."""
    ours, theirs = ([p for name, p in b.named_parameters() if "norm" in name] for b in (block, source_block))
    return not all(torch.allclose(a, b, rtol=0.02, atol=1e-4) for a, b in zip(ours, theirs, strict=True))


@contextmanager
def _comparing_layers(
    block: nn.Module, source_block: nn.Module, layers: list[str], prefix: str, errors: dict[str, float]
) -> Iterator[None]:
    def compare(name: str, module: Linear, inputs: tuple[Tensor], expected: Tensor) -> None:
        bias = 0 if module.bias is None else module.bias  # a large bias would hide a wrong weight
        errors[f"{prefix}.{name}"] = _relative_error(block.get_submodule(name)(*inputs) - bias, expected - bias)

    with ExitStack() as hooks:
        for name in layers:
            hooks.enter_context(source_block.get_submodule(name).register_forward_hook(partial(compare, name)))
        yield


def _stream_error(batches: list[Batch], originals: list[Batch]) -> float:
    return _relative_error(*(torch.cat([batch.hidden for batch in stream], 1) for stream in (batches, originals)))


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """The median over tokens. A mean would speak only of the few tokens with massive activations."""
    errors, sizes = (actual - expected).norm(dim=-1), expected.norm(dim=-1)
    return (errors / sizes.clamp(min=1e-20)).median().item()


def _score(
    result: Measurements, loader: Loader, source_loader: Loader | None, batches: list[Batch], originals: list[Batch]
) -> None:
    following = [token for batch in batches for window in batch.windows for token in [*window[1:], -1]]
    rows = max(_LEAST_LOGIT_ROWS, _LOGIT_ELEMENTS // loader.skeleton.config.vocab_size)
    scored = sum(token >= 0 for token in following)
    source_rows = source_loader and _log_probabilities(source_loader, originals, rows, Peaks())

    def loss(log_probabilities: Tensor, targets: Tensor) -> float:
        return nn.functional.nll_loss(log_probabilities, targets, ignore_index=-1, reduction="sum").item() / scored

    chunks = torch.tensor(following, device=loader.device).split(rows)
    for targets, ours in zip(chunks, _log_probabilities(loader, batches, rows, result.peaks), strict=True):
        result.loss += loss(ours, targets)
        if source_rows:
            theirs = next(source_rows)
            result.source_loss += loss(theirs, targets)
            result.top1 += (ours.max(-1).indices == theirs.max(-1).indices).sum().item() / result.tokens
            result.kl += (theirs - ours).mul_(theirs.exp_()).sum().item() / result.tokens


def _log_probabilities(loader: Loader, batches: list[Batch], rows: int, peaks: Peaks) -> Iterator[Tensor]:
    shell = loader.shell()
    for hidden in torch.cat([batch.hidden for batch in batches], 1).split(rows, 1):
        with peaks.watching(shell.get_output_embeddings(), loader.skeleton.head_name):
            logits = logits_of(shell, hidden.to(loader.device))
        yield logits.log_softmax(-1)
