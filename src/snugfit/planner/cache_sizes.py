"""The sizes of cache that the planner tries. Each list is ascending, so that it can be bisected."""

from dataclasses import replace

from snugfit.architectures.spec import ModelSpec
from snugfit.config.engine_config import EngineConfig
from snugfit.planner.costs import KVCacheSize

_CONTEXT_STEP = 256
_USEFUL_CONTEXT = 2048  # rather than go below this, weights are offloaded
_CONTEXT_BEFORE_EXPERTS = 32768  # once experts are offloaded anyway, more of them make room for this much
_KV_ITEMSIZE = 2  # enough to weigh state against keys and values


class CacheSizes:
    """A cache shrinks to pages for fewer sequences, then to state for fewer, and then to a shorter context."""

    def __init__(self, spec: ModelSpec, config: EngineConfig) -> None:
        self.spec = spec
        self.cache = config.cache
        self.max_num_seqs = config.scheduler.max_num_seqs
        self.useful_len = min(spec.max_model_len, max(_USEFUL_CONTEXT, spec.image_tokens + 2 * _CONTEXT_STEP))
        self.state_bytes = _state_bytes(spec)
        self.token_bytes = _token_bytes(spec)

    def without_offload(self) -> list[KVCacheSize]:
        cache = self.cache
        if cache.max_model_len:
            return self._with_more_state(KVCacheSize(cache.max_model_len, cache.num_seqs, cache.num_seqs))
        *shorter, full = self._single_sequences(self.useful_len, self.spec.max_model_len)
        several = [KVCacheSize(full.max_model_len, num_seqs) for num_seqs in range(2, cache.num_seqs + 1)]
        return shorter + self._with_more_state(full) + several

    def with_offloaded_experts(self) -> list[KVCacheSize]:
        if self.cache.max_model_len:
            return self.with_offload()
        max_len = max(self.useful_len, min(self.spec.max_model_len, _CONTEXT_BEFORE_EXPERTS))
        return self._single_sequences(self.useful_len, max_len)

    def with_offload(self) -> list[KVCacheSize]:
        """The context gets shorter than is useful only if even offload is not enough."""
        if self.cache.max_model_len:
            return [self._with_modest_state(self.cache.max_model_len, self.cache.num_seqs)]
        min_len = min(self.useful_len, self.spec.image_tokens + _CONTEXT_STEP)
        return self._single_sequences(min_len, self.useful_len)

    def _single_sequences(self, min_len: int, max_len: int) -> list[KVCacheSize]:
        return [self._with_modest_state(length, num_seqs=1) for length in context_lengths(min_len, max_len)]

    def _with_modest_state(self, max_model_len: int, num_seqs: int) -> KVCacheSize:
        """Where memory is short, the running sequences' state takes no more than their keys and values do."""
        if not self.state_bytes:
            return KVCacheSize(max_model_len, num_seqs)
        max_running = max(num_seqs, num_seqs * max_model_len * self.token_bytes // self.state_bytes)
        return KVCacheSize(max_model_len, num_seqs, min(max_running, self.max_num_seqs))

    def _with_more_state(self, size: KVCacheSize) -> list[KVCacheSize]:
        """This size, and each with state for more sequences, up to all that the scheduler may run."""
        if not (self.state_bytes and size.max_running):
            return [replace(size, max_running=None)]
        return [replace(size, max_running=count) for count in range(size.max_running, self.max_num_seqs + 1)]


def context_lengths(min_len: int, max_len: int) -> list[int]:
    """The lengths that a search tries, ascending: the two ends, and the round numbers between them."""
    step = _CONTEXT_STEP * max(1, max_len // 2**18)
    first_round = min_len + -min_len % step
    return sorted({min_len, *range(first_round, max_len, step), max_len})


def _state_bytes(spec: ModelSpec) -> int:
    """What each running sequence holds, however short it is."""
    cross_attention = sum(2 * spec.cross_attention_elements(block) for block in spec.blocks)  # in 16 bits
    return cross_attention + sum(block.cache.state_bytes for block in spec.blocks)


def _token_bytes(spec: ModelSpec) -> int:
    """About what one more token of context takes."""
    elements = 0
    for block in spec.blocks:
        elements += block.cache.elements_per_token
        for attention in block.attentions:
            if attention.kv_source is not None or attention.reach:
                continue
            if attention.mla:
                elements += attention.mla.kv_lora_rank + attention.mla.qk_rope_head_dim
            else:
                elements += 2 * attention.num_kv_heads * attention.head_dim
    return _KV_ITEMSIZE * elements
