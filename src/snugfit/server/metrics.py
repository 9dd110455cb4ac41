"""Prometheus metrics, under vLLM's names."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from snugfit.engine.scheduler import Scheduler
from snugfit.engine.sequence import Sequence

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)  # seconds


class Metrics:
    def __init__(self, model: str, scheduler: Scheduler) -> None:
        self.model = model
        self.scheduler = scheduler
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        pool = scheduler.pool
        self._gauge("num_requests_running", "Sequences in the batch.", lambda: len(scheduler.running))
        self._gauge("num_requests_waiting", "Sequences in the queue.", lambda: len(scheduler.waiting))
        self._gauge(
            "kv_cache_usage_perc",
            "The fraction of pages in use.",
            lambda: 1 - pool.num_available_pages / pool.num_pages,
        )

        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self.generation_tokens = self._counter("generation_tokens", "Tokens of answers.")
        self.prefix_cache_queries = self._counter("prefix_cache_queries", "Tokens looked for in the prefix cache.")
        self.prefix_cache_hits = self._counter("prefix_cache_hits", "Tokens found in the prefix cache.")
        self.preemptions = self._counter("num_preemptions", "Sequences sent back to the queue.")
        self._counted_preemptions = 0

        self.time_to_first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.time_per_output_token = self._histogram("request_time_per_output_token_seconds", "After the first token.")
        self.latency = self._histogram("e2e_request_latency_seconds", "From arrival to the end.")
        labels = ["model_name", "finished_reason"]
        self.finished = Counter("vllm:request_success", "Sequences that ended.", labels, registry=self.registry)

    def record_tokens(self, sequence: Sequence, num_new_tokens: int) -> None:
        """The prompt is counted with the sequence's first output."""
        self.generation_tokens.inc(num_new_tokens)
        is_first_output = len(sequence.tokens) - sequence.num_prompt_tokens == num_new_tokens
        if sequence.error or not is_first_output:
            return
        self.prompt_tokens.inc(sequence.num_prompt_tokens)
        if self.scheduler.enable_prefix_caching:
            self.prefix_cache_queries.inc(sequence.num_prompt_tokens)
        self.prefix_cache_hits.inc(sequence.num_cached_tokens)
        self.time_to_first_token.observe(time.perf_counter() - sequence.created_at)

    def record_finish(self, sequence: Sequence) -> None:
        self.finished.labels(self.model, sequence.finish_reason or "abort").inc()
        self.latency.observe(time.perf_counter() - sequence.created_at)
        decode_tokens = len(sequence.tokens) - sequence.num_prompt_tokens - 1
        if decode_tokens > 0:
            decode_seconds = sequence.last_token_at - sequence.first_token_at
            self.time_per_output_token.observe(decode_seconds / decode_tokens)

    def text(self) -> bytes:
        """All metrics, in Prometheus's text format."""
        preemptions = self.scheduler.preemptions
        self.preemptions.inc(preemptions - self._counted_preemptions)
        self._counted_preemptions = preemptions
        return generate_latest(self.registry)

    def _gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        gauge = Gauge(f"vllm:{name}", description, ["model_name"], registry=self.registry)
        gauge.labels(self.model).set_function(read)

    def _counter(self, name: str, description: str) -> Counter:
        counter = Counter(f"vllm:{name}", description, ["model_name"], registry=self.registry)
        return counter.labels(self.model)

    def _histogram(self, name: str, description: str) -> Histogram:
        histogram = Histogram(f"vllm:{name}", description, ["model_name"], registry=self.registry, buckets=_BUCKETS)
        return histogram.labels(self.model)
