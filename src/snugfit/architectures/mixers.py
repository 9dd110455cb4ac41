"""Calls a mixer, such as Mamba-2 or a gated delta net, for one sequence of a packed batch at a time."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import DynamicCache

from snugfit.architectures.spec import MixerSpec
from snugfit.architectures.tensors import concatenate_tokens, slice_tokens


class PendingTokens(NamedTuple):
    """A kernel's inputs from a step with draft tokens. Its state takes them in once it is known which were accepted."""

    start: int  # the position of the first
    kernel: Callable[..., Any]  # takes lengths, states and the inputs
    inputs: list[Tensor]


class MixerCache(DynamicCache):  # type: ignore[misc]
    """One sequence's convolution and recurrent state. Its keys and values are not here, but in pages."""

    start = 0  # the position of the first token that the present step computes

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.kernel_states: dict[tuple[str, str], Tensor] = {}  # of the mixers that run on snugfit's kernels
        self.pending: dict[tuple[str, str], PendingTokens] = {}

    def take_in_pending(self, key: tuple[str, str], end: int) -> None:
        """Advances one state to position `end`. Later tokens stay pending."""
        start, kernel, inputs = self.pending[key]
        count = end - start
        if count:
            kernel([count], [self.kernel_states[key]], *(x[:count] for x in inputs))
        self.pending[key] = PendingTokens(end, kernel, [x[count:] for x in inputs])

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
