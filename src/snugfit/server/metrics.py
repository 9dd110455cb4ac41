"""Prometheus metrics, under vLLM's names."""

import time
from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from snugfit.engine.scheduler import Scheduler
from snugfit.engine.sequence import Sequence

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class Metrics:
    def __init__(self, model: str, scheduler: Scheduler) -> None:
        self.model, self.scheduler, self.registry = model, scheduler, CollectorRegistry()
        ProcessCollector(registry=self.registry)
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "num_requests_running": ("Sequences in the batch.", lambda: len(scheduler.running)),
            "num_requests_waiting": ("Sequences in the queue.", lambda: len(scheduler.waiting)),
            "kv_cache_usage_perc": (
                "The share of pages held.",
                lambda: 1 - scheduler.pool.available / scheduler.pool.size,
            ),
        }
        for name, (meaning, read) in gauges.items():
            self._new(Gauge, name, meaning).set_function(read)
        self.prompt = self._new(Counter, "prompt_tokens", "Tokens of prompts.")
        self.generated = self._new(Counter, "generation_tokens", "Tokens of answers.")
        self.queries = self._new(Counter, "prefix_cache_queries", "Tokens looked for in the prefix cache.")
        self.hits = self._new(Counter, "prefix_cache_hits", "Tokens found there.")
        self.preemptions = self._new(Counter, "num_preemptions", "Sequences sent back to the queue.")
        self.first = self._new(Histogram, "time_to_first_token_seconds", "From arrival.", buckets=_SECONDS)
        self.each = self._new(Histogram, "request_time_per_output_token_seconds", "After the first.", buckets=_SECONDS)
        self.whole = self._new(Histogram, "e2e_request_latency_seconds", "From arrival to the end.", buckets=_SECONDS)
        labels = ["model_name", "finished_reason"]
        self.finished = Counter("vllm:request_success", "Sequences that ended.", labels, registry=self.registry)
        self._preempted = 0

    def count(self, sequence: Sequence, gained: int) -> None:
        self.generated.inc(gained)
        if not sequence.error and len(sequence.tokens) - sequence.prompt_tokens == gained:
            self.prompt.inc(sequence.prompt_tokens)
            self.queries.inc(sequence.prompt_tokens * self.scheduler.enable_prefix_caching)
            self.hits.inc(sequence.num_cached_tokens)
            self.first.observe(time.perf_counter() - sequence.created_at)

    def finish(self, sequence: Sequence) -> None:
        self.finished.labels(self.model, sequence.finish_reason or "abort").inc()
        self.whole.observe(time.perf_counter() - sequence.created_at)
        if (later := len(sequence.tokens) - sequence.prompt_tokens - 1) > 0:
            self.each.observe((sequence.last_token_at - sequence.first_token_at) / later)

    def text(self) -> bytes:
        now = self.scheduler.preemptions
        self.preemptions.inc(now - self._preempted)
        self._preempted = now
        return generate_latest(self.registry)

    def _new(self, kind: Any, name: str, meaning: str, **options: Any) -> Any:
        return kind(f"vllm:{name}", meaning, ["model_name"], registry=self.registry, **options).labels(self.model)
