"""Finds how a model can take several sequences in one row of tokens, and checks that its logits stay the same."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from snugfit.architectures.attention import PACKED, set_handler, use_attention
from snugfit.architectures.dry_pass.caching import TOLERANCE, Unsupported
from snugfit.architectures.dry_pass.paged_attention import attend
from snugfit.architectures.dry_pass.trace import Call, Trace, is_close
from snugfit.architectures.mixers import MixerCache, run_per_sequence
from snugfit.architectures.spec import AttentionSpec, MixerSpec

# The tokens of two sequences in each of two steps: prefills, and then a chunk beside a decode.
_STEPS = ([range(5), range(2)], [range(5, 8), range(2, 3)])


def find_mixers(trace: Trace, attentions: dict[str, AttentionSpec]) -> dict[str, MixerSpec]:
    """Returns the modules that need the cache for more than keys and values, by their names in the model."""
    block_calls = [call for _, call in trace.block_calls()]
    within_blocks = {inner for call in block_calls for inner in call.walk()}
    for call in trace.root.walk():
        if "update" in call.cache_uses and call.name not in attentions:
            raise Unsupported("it computes attention by its own code")
        if call not in within_blocks and any(use.startswith("update") for use in call.cache_uses):
            raise Unsupported("it keeps state outside its blocks")

    mixers = {}
    for block in block_calls:
        if block.cache_uses:
            raise Unsupported("its blocks use the cache themselves")
        for call in block.children:
            uses = {use for inner in call.walk() for use in inner.cache_uses} - {"update"}
            if uses:
                name = call.name.removeprefix(f"{block.name}.")
                mixers[call.name] = MixerSpec(name, _cache_argument(call), has_state=uses != {"get_seq_length"})
    return mixers


def _cache_argument(call: Call) -> int | str:
    return next(key for key, value in call.arguments.items() if isinstance(value, DynamicCache))


class PackedModel:
    """Runs a model as the engine's packed path does, with lists of tensors in place of pages."""

    def __init__(self, model: Any, attentions: dict[str, AttentionSpec], mixers: dict[str, MixerSpec]) -> None:
        self.model = model
        self.attention_inputs: dict[str, tuple[Tensor, Tensor, Tensor]] = {}  # of the last step, by module
        self._lengths: list[int] = []
        self._sequences: list[int] = []  # those that attention is now given
        self._caches: list[MixerCache] = []
        self._keys: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        self._values: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        use_attention(model, PACKED)
        for name, spec in attentions.items():
            set_handler(model.get_submodule(name), partial(self._attend, name, spec))
        for name, mixer in mixers.items():
            module = model.get_submodule(name)
            module.forward = partial(self._run_mixer, module.forward, mixer)

    def check(self, ids: Tensor, expected: Tensor) -> None:
        """Both sequences have the tokens `ids`, whose logits are `expected`."""
        self._restart(num_sequences=2)
        for spans in _STEPS:
            positions = [position for span in spans for position in span]
            logits = self._step(ids[:, positions], spans)
            if not is_close(logits, expected[:, positions], TOLERANCE):
                raise Unsupported("its logits change when sequences are packed")

    def record(self, trace: Trace, ids: Tensor, start: int) -> list[Call]:
        """Runs one sequence whose first token is at position `start`, and returns the calls of the blocks."""
        self._restart(num_sequences=1)
        with trace.recording(self.model):
            self._step(ids, [range(start, start + ids.shape[1])])
        return [call for _, call in trace.block_calls()]

    def _restart(self, num_sequences: int) -> None:
        self._caches = [MixerCache(config=self.model.config) for _ in range(num_sequences)]
        self._keys.clear()
        self._values.clear()

    def _step(self, ids: Tensor, spans: list[range]) -> Tensor:
        self._lengths = [len(span) for span in spans]
        self._sequences = list(range(len(spans)))
        for cache, span in zip(self._caches, spans, strict=True):
            cache.start = span.start
        position_ids = torch.tensor([[position for span in spans for position in span]], device="cpu")
        return self.model(input_ids=ids, position_ids=position_ids, use_cache=False).logits

    def _run_mixer(self, forward: Any, mixer: MixerSpec, *args: Any, **kwargs: Any) -> Any:
        def each_cache() -> Iterator[MixerCache]:
            for sequence, cache in enumerate(self._caches):
                self._sequences = [sequence]
                yield cache

        output = run_per_sequence(forward, mixer, self._lengths, each_cache(), args, kwargs)
        self._sequences = list(range(len(self._caches)))
        return output

    def _attend(
        self, name: str, spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any
    ) -> Tensor:
        self.attention_inputs[name] = (query, key, value)
        lengths = [self._lengths[sequence] for sequence in self._sequences]
        pieces = [tensor.split(lengths, 2) for tensor in (query, key, value)]
        outputs = []
        for sequence, seq_query, seq_key, seq_value in zip(self._sequences, *pieces, strict=True):
            keys = self._keys[name, sequence]
            values = self._values[name, sequence]
            keys.append(seq_key)
            values.append(seq_value)
            outputs.append(attend(spec, seq_query, torch.cat(keys, 2), torch.cat(values, 2), kwargs.get("s_aux")))
        return torch.cat(outputs, 1)
