"""The engine: it takes sequences from any thread, and steps until they have their tokens."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from snugfit.config.engine_config import EngineConfig
from snugfit.engine.model_runner import ModelRunner
from snugfit.engine.page_pool import PagePool
from snugfit.engine.scheduler import Scheduler
from snugfit.engine.sequence import MultimodalItem, Sequence
from snugfit.engine.snapshot_pool import SnapshotPool
from snugfit.engine.speculative import Proposer
from snugfit.engine.stepper import Stepper
from snugfit.model.encoded_images import EncodedImages
from snugfit.model.forward_context import ScheduledSequence
from snugfit.utils.errors import ContextError, InputError
from snugfit.utils.machine import return_freed_memory

_WARM_UP_TOKENS = 4


class Engine:
    """Any number of threads and open streams may share an engine. Whoever needs a token runs the next step for all."""

    def __init__(self, runner: ModelRunner, config: EngineConfig, draft: ModelRunner | None = None) -> None:
        self.runner = runner
        cache_size = runner.cache_size
        self.max_model_len = cache_size.max_model_len
        num_sliding_pages = runner.sliding_pages_per_seq * cache_size.num_seqs
        self.scheduler = Scheduler(
            replace(config.scheduler, max_num_seqs=runner.placement.max_num_seqs),
            pool=PagePool(cache_size.num_pages),
            sliding_pool=PagePool(num_sliding_pages, max_pages_per_seq=runner.sliding_pages_per_seq),
            enable_prefix_caching=config.cache.enable_prefix_caching and not runner.prefix_caching_obstacle,
            snapshots=SnapshotPool(cache_size.num_snapshots) if cache_size.num_snapshots else None,
        )
        self.proposer = Proposer.of(runner, config.scheduler, draft)
        self.stepper = Stepper(runner, self.scheduler, self.proposer)
        self._lock = threading.RLock()

    def warm_up(self, images: EncodedImages | None = None) -> None:
        """Runs a few tokens of text or of `images`, so that a misplaced tensor fails now and not at a request."""
        tokens = [0] * _WARM_UP_TOKENS
        if images:
            tokens = tokens[: images.num_tokens]
            images = replace(images, two_way_masks={}).part(range(len(tokens)))
        scheduled = ScheduledSequence(tokens, start=0, seq_len=len(tokens), pages=[0], sliding_pages=[0], images=images)
        self.runner.forward([scheduled], [-1])
        if images:
            return
        if self.proposer and self.proposer.mtp:
            layer = self.proposer.mtp.layer
            layer.likeliest_tokens(layer.advance([scheduled], self.runner.hidden_states))
        self._warm_up_adapters(scheduled.part(0, 1))

    def _warm_up_adapters(self, plain: ScheduledSequence) -> None:
        """Each runs beside the base, as in a mixed batch."""
        slots = [adapter.slot for adapter in self.runner.meta_model.adapters if adapter.slot]
        batch_size = max(1, self.scheduler.max_num_seqs - 1)
        for start in range(0, len(slots), batch_size):
            adapted = [replace(plain, adapter=slot, id=-slot) for slot in slots[start : start + batch_size]]
            self.runner.forward([plain, *adapted], [-1])

    def capture_graphs(self) -> None:
        """Call it before any request."""
        self.runner.capture_graphs()
        if self.proposer and self.proposer.draft:
            self.proposer.draft.capture_graphs()

    def encode_images(self, inputs: dict[str, Any], adapter: int = 0) -> EncodedImages:
        with self._lock:
            encoded = self.runner.encode_images(inputs, adapter)
            return_freed_memory()
            return encoded

    def count_image_features(self, inputs: dict[str, Any]) -> list[int]:
        assert self.runner.model.image_encoder
        with self._lock, torch.inference_mode():
            return self.runner.model.image_encoder.count_features(inputs)

    def fit_to_context(self, sequence: Sequence) -> None:
        """Refuses a prompt that is too long for the context, and lowers `max_tokens` to what is left of it."""
        num_tokens = sequence.num_prompt_tokens
        if not num_tokens:
            raise InputError("The prompt is empty.")
        if num_tokens + min(1, sequence.max_tokens) > self.max_model_len:
            raise ContextError(
                f"The prompt has {num_tokens:,} tokens, and the context holds {self.max_model_len:,} in all."
            )
        sequence.max_tokens = min(sequence.max_tokens, self.max_model_len - num_tokens)

    @contextmanager
    def submitted(self, sequences: list[Sequence]) -> Iterator[None]:
        """Queues the sequences. Leaving the block aborts the unfinished ones, and frees their pages."""
        for sequence in sequences:
            self.fit_to_context(sequence)
        with self._lock:
            for sequence in sequences:
                self.scheduler.add(sequence)
        try:
            yield
        finally:
            with self._lock:
                for sequence in sequences:
                    self.scheduler.remove(sequence)

    def complete(self, sequences: list[Sequence], after_step: Callable[[], None] = lambda: None) -> None:
        """Submits the sequences, and steps until all have finished."""
        with self.submitted(sequences), self._lock:
            for sequence in sequences:
                while not sequence.finish_reason:
                    self.step()
                    after_step()
                if sequence.error:
                    raise sequence.error

    def stream_tokens(self, sequence: Sequence) -> Iterator[int]:
        """Yields the answer of a submitted sequence, and steps whenever it needs another token."""
        position = sequence.num_prompt_tokens
        while True:
            with self._lock:
                while position == len(sequence.tokens) and not sequence.finish_reason:
                    self.step()
            if position == len(sequence.tokens):
                break
            yield sequence.tokens[position]
            position += 1
        if sequence.error:
            raise sequence.error

    def logits(
        self,
        tokens: list[int],
        multimodal_items: tuple[MultimodalItem, ...] = (),
        position_ids: list[list[int]] | None = None,
        adapter: int = 0,
    ) -> Tensor:
        """The logits of a whole prompt: [tokens, vocabulary], on the CPU."""

        def store(start: int, logits: Tensor) -> None:
            result[start : start + len(logits)].copy_(logits)

        sequence = Sequence(
            tokens,
            max_tokens=0,
            multimodal_items=multimodal_items,
            position_ids=position_ids,
            on_prompt_logits=store,
            adapter=adapter,
        )
        self.fit_to_context(sequence)  # before the result is allocated
        result = torch.empty(len(tokens), self.runner.vocab_size, device="cpu")
        self.complete([sequence])
        return result

    def step(self) -> list[Sequence]:
        """Returns the sequences that have gained a token or ended."""
        return self.stepper.step()
