"""RoPE whose frequencies depend on a sequence's length."""

from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.tensors import concatenate_tokens, slice_tokens

_Spans = Callable[[], list[tuple[int, int]]]


def switch_rope_per_sequence(model: nn.Module, threshold: int, spans: _Spans) -> None:
    """transformers switches long RoPE's frequencies for a whole batch, by the last position in it.

    `spans()` gives each sequence's number of tokens in the pass, and its whole length.
    """
    for module in model.modules():
        if hasattr(module, "rope_type"):
            module.forward = partial(_per_sequence, module.forward, threshold, spans)


def modules_with_dynamic_rope(model: nn.Module) -> list[nn.Module]:
    """These read the last position on the host, to choose their frequencies."""
    kinds = {module: str(getattr(module, "rope_type", "")) for module in model.modules()}
    return [module for module, kind in kinds.items() if "dynamic" in kind or "longrope" in kind]


def _per_sequence(
    forward: Any, threshold: int, spans: _Spans, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not spans():
        return forward(x, position_ids, *args, **kwargs)

    @cache
    def for_all_tokens(is_long: bool) -> Any:
        positions = position_ids if is_long else position_ids.clamp(max=threshold - 1)
        # One more position selects the frequencies, and is dropped from the result.
        selector = torch.full_like(positions[..., :1], threshold if is_long else 0)
        return forward(x, torch.cat([positions, selector], -1), *args, **kwargs)

    outputs = []
    lengths: list[int] = []
    start = 0
    for is_long, alike in groupby(spans(), key=lambda span: span[1] > threshold):
        length = sum(num_tokens for num_tokens, _ in alike)
        outputs.append(slice_tokens(for_all_tokens(is_long), range(start, start + length), position_ids.shape[-1] + 1))
        lengths.append(length)
        start += length
    return concatenate_tokens(outputs, lengths)
