"""Calls a mixer, such as Mamba-2 or a gated delta net, for one sequence of a packed batch at a time."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from snugfit.architectures.spec import MixerSpec
from snugfit.architectures.tensors import concatenate_tokens, slice_tokens


class MixerCache(DynamicCache):  # type: ignore[misc]
    """One sequence's convolution and recurrent state. Its keys and values are not here, but in pages."""

    start = 0  # the position of the first token that the present step computes

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.kernel_states: dict[tuple[str, str], Tensor] = {}  # of the mixers that run on snugfit's kernels

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.start


def run_per_sequence(
    forward: Callable[..., Any],
    mixer: MixerSpec,
    lengths: list[int],
    caches: Iterable[MixerCache],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Each of `caches` is taken just before its sequence is run."""
    outputs = []
    start = 0
    for length, cache in zip(lengths, caches, strict=True):
        seq_args, seq_kwargs = slice_tokens((list(args), kwargs), range(start, start + length), sum(lengths))
        if isinstance(mixer.cache_argument, int):
            seq_args[mixer.cache_argument] = cache
        else:
            seq_kwargs[mixer.cache_argument] = cache
        outputs.append(forward(*seq_args, **seq_kwargs))
        start += length
    return outputs[0] if len(outputs) == 1 else concatenate_tokens(outputs, lengths)


def new_cache(model: Any) -> Any:
    """The cache for a sequence on the general path. It is None where the model makes one of its own class."""
    return DynamicCache(config=model.config) if model._supports_default_dynamic_cache() else None


def cache_keyword(model: Any) -> str:
    """The name under which a model takes its cache, and returns it."""
    return "state" if "state" in inspect.signature(model.forward).parameters else "cache"
